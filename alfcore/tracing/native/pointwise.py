"""The formulas of torch's element-wise operations, by the names that they have in a trace.

Each gets its tensors in the dtype that it computes in. One that raises `NotImplementedError`
leaves the operation to torch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from alfcore.tracing.native.values import Value, formula, predicate, where

_COSTLY = 10
# The C library takes one element at a time. Beyond this many, torch's vectorised forms are faster.
_FEW = 4096
_FROM_LIBRARY = [
    "acos",
    "asin",
    "atan",
    "atan2",
    "cos",
    "cosh",
    "erf",
    "expm1",
    "log",
    "log10",
    "log1p",
    "log2",
    "sin",
    "sinh",
    "tan",
]

exp, tanh = (partial(formula, f"{name}_of({{0}})", cost=_COSTLY) for name in ("exp", "tanh"))
maximum = partial(formula, "maximum({0}, {1})")
minimum = partial(formula, "minimum({0}, {1})")


def builtin(name: str, *operands: Any, cost: int = 1) -> Value:
    """A function of floats that the compiler knows."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
    if not dtype.is_floating_point:
        raise NotImplementedError
    suffix = "f" if dtype == torch.float32 else ""
    places = ", ".join(f"{{{n}}}" for n in range(len(operands)))
    return formula(f"__builtin_{name}{suffix}({places})", *operands, cost=cost)


def _from_library(name: str, *operands: Any) -> Value:
    value = builtin(name, *operands, cost=_COSTLY)
    if value.numel > _FEW:
        raise NotImplementedError
    return value


def clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _abs(x: Value) -> Value:
    return builtin("fabs", x) if x.dtype.is_floating_point else where(x < 0, -x, x)


def _sign(x: Value) -> Value:
    return formula("({0} > 0) - ({0} < 0)", x)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def _div(a: Value, b: Value | float, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise NotImplementedError
    return a / b


def _remainder(a: Any, b: Any) -> Value:
    if not isinstance(a, Value):
        raise NotImplementedError
    if a.dtype.is_floating_point:
        rest = _from_library("fmod", a, b)
    elif isinstance(b, int) and b > 0:  # a divisor of 0 would end the process
        rest = formula("{0} % {1}", a, b)
    else:
        raise NotImplementedError
    return formula("({0} != 0) & (({0} < 0) != ({1} < 0)) ? {0} + {1} : {0}", rest, b)


def _floor_divide(a: Value | int, b: Value | int) -> Value:
    if not isinstance(a, Value) or a.dtype.is_floating_point:
        raise NotImplementedError
    return (a - _remainder(a, b)) / b


def _pow(base: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value) or exponent not in (1, 2, 3):
        return _from_library("pow", base, exponent)
    return formula(" * ".join(["{0}"] * int(exponent)), base)


def _lerp(start: Value, end: Value, weight: Any) -> Value:
    """From the nearer end, so that weights of 0 and 1 give the ends exactly."""
    code = "({2} < 0.5f) & ({2} > -0.5f) ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1 - {2})"
    return formula(code, start, end, weight, cost=3)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, _from_library("log1p", exp(x * beta)) / beta)


def _softplus_backward(gradient: Value, x: Value, beta: float, threshold: float) -> Value:
    return where(x * beta > threshold, gradient, gradient * _sigmoid(x * beta))


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x, (exp(x * input_scale) - 1) * alpha) * scale


def _elu_backward(
    gradient: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return gradient * where(x > 0, scale, slope * input_scale)


def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    code = "{0} != {0} ? {1} : {0} == {4} ? {2} : {0} == -{4} ? {3} : {0}"
    return formula(code, x, nan or 0, *ends, math.inf, cost=3)


def _huber_loss(x: Value, target: Value, reduction: int = 1, delta: float = 1.0) -> Value:
    if reduction:
        raise NotImplementedError
    error = _abs(x - target)
    return where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))


def _huber_loss_backward(
    gradient: Value, x: Value, target: Value, reduction: int, delta: float
) -> Value:
    if reduction:
        raise NotImplementedError
    return gradient * clamp(x - target, -delta, delta)


ARITHMETIC: dict[str, Callable[..., Value]] = {
    "abs": _abs,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "bitwise_and": partial(formula, "{0} & {1}"),
    "bitwise_not": lambda x: formula("!{0}" if x.dtype == torch.bool else "~{0}", x),
    "bitwise_or": partial(formula, "{0} | {1}"),
    "bitwise_xor": partial(formula, "{0} ^ {1}"),
    "ceil": partial(builtin, "ceil"),
    "clamp": clamp,
    "clamp_max": minimum,
    "clamp_min": maximum,
    "div": _div,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "exp": exp,
    "floor": partial(builtin, "floor"),
    "floor_divide": _floor_divide,
    "huber_loss": _huber_loss,
    "huber_loss_backward": _huber_loss_backward,
    "lerp": _lerp,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "maximum": maximum,
    "minimum": minimum,
    "mul": lambda a, b: a * b,
    "nan_to_num": _nan_to_num,
    "neg": lambda x: -x,
    "pow": _pow,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: maximum(x, 0),
    "remainder": _remainder,
    "rsqrt": lambda x: 1 / builtin("sqrt", x),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "sgn": _sign,
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "sign": _sign,
    "silu": lambda x: x * _sigmoid(x),
    "silu_backward": lambda gradient, x: gradient * _sigmoid(x) * (1 + x * (1 - _sigmoid(x))),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "sqrt": partial(builtin, "sqrt", cost=3),
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "tanh": tanh,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "threshold_backward": partial(formula, "{1} <= {2} ? 0 : {0}"),
    "where": where,
    **{name: partial(_from_library, name) for name in _FROM_LIBRARY},
}
"""These compute in the dtype of their result."""

PREDICATES: dict[str, Callable[..., Value]] = {
    name: partial(predicate, code)
    for name, code in {
        "eq": "{0} == {1}",
        "ge": "{0} >= {1}",
        "gt": "{0} > {1}",
        "isnan": "{0} != {0}",
        "le": "{0} <= {1}",
        "logical_and": "({0} != 0) & ({1} != 0)",
        "logical_not": "{0} == 0",
        "logical_or": "({0} != 0) | ({1} != 0)",
        "lt": "{0} < {1}",
        "ne": "{0} != {1}",
    }.items()
}
"""These compute in the dtype that their arguments promote to."""
