"""The operations that make, join, reduce and index tensors, by their names in a trace.

Each takes the schedule, a blank tensor like its result, and the operation's own arguments. One
that raises `NotImplementedError` leaves the operation to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alfcore.tracing.native import indexing, products
from alfcore.tracing.native.pointwise import builtin, exp
from alfcore.tracing.native.schedule import Draw, Schedule
from alfcore.tracing.native.values import Layout, Value, constant, predicate, where

Dims = int | Sequence[int] | None
_LONG_SUM = 2**14
"""Over more terms than this, a running sum in float32 would drift."""


def _filled(number: Any, like: Tensor) -> Value:
    if isinstance(number, Value):
        return number.to(like.dtype).expand(like.shape)
    return constant(number, like.dtype, like.shape)


def _filling(number: float) -> Callable[..., Value]:
    return lambda _, like, *__, **___: _filled(number, like)


def _noise(draw: Callable[[Tensor], Tensor]) -> Callable[..., Value]:
    """In place, torch draws the same numbers several times sooner."""

    def drawn(schedule: Schedule, like: Tensor, *_: Any, **__: Any) -> Value:
        noise = schedule.blank(Layout.of(like), like.dtype)
        schedule.steps.append(Draw(draw, noise))
        return noise

    return drawn


def _arange(_: Schedule, like: Tensor, *ends: float, **__: Any) -> Value:
    start, step = (0, 1) if len(ends) == 1 else (ends[0], (*ends[2:], 1)[0])
    counts = Value.position(Layout.dense(like.shape))
    if (start, step) == (0, 1):
        return counts
    return (counts.to(torch.float64) if like.is_floating_point() else counts) * step + start


def _cat(schedule: Schedule, like: Tensor, pieces: Sequence[Value], dim: int = 0) -> Value:
    if len(pieces := [piece for piece in pieces if piece.numel]) == 1:
        return pieces[0]
    whole, start = schedule.blank(like.shape, like.dtype), 0
    for piece in pieces:
        part = partial(torch.narrow, dim=dim, start=start, length=piece.shape[dim])
        schedule.write(whole.viewed(part), piece)
        start += piece.shape[dim]
    return whole


def _stack(schedule: Schedule, like: Tensor, pieces: Sequence[Value], dim: int = 0) -> Value:
    return _cat(schedule, like, [x.viewed(lambda x: x.unsqueeze(dim)) for x in pieces], dim)


def _roll(
    schedule: Schedule, like: Tensor, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()
) -> Value:
    if len(dims) != 1 or not x.numel:
        raise NotImplementedError
    [dim], [shift] = dims, shifts
    cut = -shift % x.shape[dim]
    tail = x.viewed(lambda x: x.narrow(dim, cut, x.shape[dim] - cut))
    return _cat(schedule, like, [tail, x.viewed(lambda x: x.narrow(dim, 0, cut))], dim)


def _part_of_zeros(view: Callable[..., Tensor]) -> Callable[..., Value]:
    """The gradient of a view that takes a part of a tensor."""

    def backward(schedule: Schedule, like: Tensor, gradient: Value, _: Any, *place: int) -> Value:
        whole = schedule.copy(_filled(0, like))
        schedule.write(whole.viewed(lambda x: view(x, *place)), gradient)
        return whole

    return backward


def reduced(schedule: Schedule, combine: str, x: Value, dim: Dims) -> Value:
    """With the reduced dimensions kept."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    shape = list(x.shape)
    for each in dims if shape else ():
        shape[each] = 1
    if tuple(shape) == x.shape:
        return x
    if combine == "sum" and x.dtype == torch.float32 and x.numel > _LONG_SUM * math.prod(shape):
        return reduced(schedule, combine, x.to(torch.float64), dim).to(x.dtype)
    result = schedule.copy(constant(_neutral(combine, x.dtype), x.dtype, shape))
    schedule.write(result.expand(x.shape), x, combine)
    return result


def _neutral(combine: str, dtype: torch.dtype) -> float:
    """The number that changes no other when the two are combined."""
    lowest, highest = -math.inf, math.inf
    if dtype == torch.bool:
        lowest, highest = False, True
    elif not dtype.is_floating_point:
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return {"sum": 0, "product": 1, "maximum": lowest, "minimum": highest}[combine]


def _shaped(kept: Value, like: Tensor) -> Value:
    """Without the reduced dimensions, if the result has none."""
    return kept.viewed(lambda x: x.view(like.shape))


def _reduce(
    combine: str, schedule: Schedule, like: Tensor, x: Value, dim: Dims = None, *_: Any, **__: Any
) -> Value:
    return _shaped(reduced(schedule, combine, x.to(like.dtype), dim), like)


def _any_or_all(
    combine: str, schedule: Schedule, like: Tensor, x: Value, dim: Dims = None, *_: Any
) -> Value:
    if dim is not None and not isinstance(dim, int) and not dim:  # here that means none, not all
        raise NotImplementedError
    return _reduce(combine, schedule, like, x.to(torch.bool), dim)


def _mean(schedule: Schedule, like: Tensor, x: Value, *args: Any, **_: Any) -> Value:
    return _reduce("sum", schedule, like, x, *args) / (x.numel // max(like.numel(), 1))


def _vector_norm(
    schedule: Schedule, like: Tensor, x: Value, order: float = 2, *args: Any, **_: Any
) -> Value:
    if order != 2 or x.dtype != like.dtype:
        raise NotImplementedError
    return builtin("sqrt", _reduce("sum", schedule, like, x * x, *args))


def _extreme(
    combine: str, schedule: Schedule, like: Any, x: Value, dim: int | None = None, *_: Any
) -> Any:
    """`max` or `min`: along a dimension, with the first place where it stands."""
    if dim is None:
        return _reduce(combine, schedule, like, x)
    if not isinstance(dim, int) or not x.shape:
        raise NotImplementedError
    x, size = schedule.stored(x), x.shape[dim]
    extreme = reduced(schedule, combine, x, dim)
    strides = tuple(int(each == dim % len(x.shape)) for each in range(len(x.shape)))
    is_extreme = predicate("({0} == {1}) | ({0} != {0})", x, extreme)
    places = where(is_extreme, Value.position(Layout(x.shape, strides)), size)
    return _shaped(extreme, like[0]), _reduce("minimum", schedule, like[1], places, dim)


def _place_of(
    combine: str, schedule: Schedule, like: Tensor, x: Value, dim: int | None = None, *_: Any
) -> Any:
    if dim is None:
        raise NotImplementedError
    return _extreme(combine, schedule, (like, like), x, dim)[1]


def _softmax(schedule: Schedule, _: Tensor, x: Value, dim: int, __: bool) -> Value:
    x = schedule.stored(x)
    powers = schedule.stored(exp(x - reduced(schedule, "maximum", x, dim)))
    return powers / reduced(schedule, "sum", powers, dim)


def _log_softmax(schedule: Schedule, _: Tensor, x: Value, dim: int, __: bool) -> Value:
    x = schedule.stored(x)
    shifted = x - reduced(schedule, "maximum", x, dim)
    total = reduced(schedule, "sum", schedule.stored(exp(shifted)), dim)
    return shifted - schedule.stored(builtin("log", total))


def _softmax_backward(
    schedule: Schedule, _: Tensor, gradient: Value, y: Value, dim: int, __: Any
) -> Value:
    gradient, y = schedule.stored(gradient), schedule.stored(y)
    return y * (gradient - reduced(schedule, "sum", gradient * y, dim))


def _log_softmax_backward(
    schedule: Schedule, _: Tensor, gradient: Value, y: Value, dim: int, __: Any
) -> Value:
    gradient = schedule.stored(gradient)
    return gradient - exp(y) * reduced(schedule, "sum", gradient, dim)


def _matmul(schedule: Schedule, like: Tensor, left: Value, right: Value) -> Value:
    if products.suits(left, right):
        return products.product(schedule, left, right)
    if not products.is_thin(left, right):
        raise NotImplementedError
    left = schedule.stored(left).viewed(lambda x: x.unsqueeze(-1))
    right = schedule.stored(right).viewed(lambda x: x.unsqueeze(-3))
    return _reduce("sum", schedule, like, left * right, -2)


def _add_matmul(
    schedule: Schedule, like: Tensor, bias: Value, left: Value, right: Value, **scales: float
) -> Value:
    if scales:
        raise NotImplementedError
    return _matmul(schedule, like, left, right) + bias


OPERATIONS: dict[str, Callable[..., Any]] = {
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "_to_copy": lambda _, like, x, **__: x,
    "addmm": _add_matmul,
    "all": partial(_any_or_all, "minimum"),
    "amax": partial(_reduce, "maximum"),
    "amin": partial(_reduce, "minimum"),
    "any": partial(_any_or_all, "maximum"),
    "arange": _arange,
    "argmax": partial(_place_of, "maximum"),
    "argmin": partial(_place_of, "minimum"),
    "baddbmm": _add_matmul,
    "bmm": _matmul,
    "cat": _cat,
    "clone": lambda _, like, x, **__: x,
    "copy": lambda _, like, __, source, *___: _filled(source, like),
    "fill": lambda _, like, __, number: _filled(number, like),
    "full": lambda _, like, __, number, **___: _filled(number, like),
    "full_like": lambda _, like, __, number, **___: _filled(number, like),
    "linalg_vector_norm": _vector_norm,
    "max": partial(_extreme, "maximum"),
    "mean": _mean,
    "min": partial(_extreme, "minimum"),
    "mm": _matmul,
    "new_full": lambda _, like, __, ___, number, **____: _filled(number, like),
    "prod": partial(_reduce, "product"),
    "roll": _roll,
    "scalar_tensor": lambda _, like, number, **__: _filled(number, like),
    "select_backward": _part_of_zeros(torch.select),
    "slice_backward": _part_of_zeros(torch.ops.aten.slice.Tensor),
    "stack": _stack,
    "sum": partial(_reduce, "sum"),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _filling(1)),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], _filling(0)),
    **dict.fromkeys(["empty", "empty_like", "new_empty"], _filling(0)),
    **dict.fromkeys(["rand", "rand_like"], _noise(Tensor.uniform_)),
    **dict.fromkeys(["randn", "randn_like"], _noise(Tensor.normal_)),
    **indexing.READS,
}
