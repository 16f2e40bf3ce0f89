"""Lazy tensors: a `Value` is the C++ expression for one element, and computes nothing yet."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
}
"""The dtypes that loops compute with. They can only copy the others."""


class Layout(NamedTuple):
    """Where each element of a tensor lies in its memory, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def dense(cls, shape: Sequence[int]) -> "Layout":
        return cls.of(torch.empty(tuple(shape), device="meta"))

    @property
    def is_broadcast(self) -> bool:
        axes = zip(self.shape, self.strides, strict=True)
        return any(size > 1 and not stride for size, stride in axes)

    def without_gaps(self) -> "Layout":
        """That of a copy, whose dimensions lie in the same order."""
        return Layout.of(self.blank().clone())

    def blank(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor without data, on which torch's own views work out their layouts."""
        unbounded = 2**48  # torch checks that a layout fits its memory
        return torch.empty(unbounded, dtype=dtype, device="meta").as_strided(*self)


@dataclass(eq=False)
class Buffer:
    """A piece of memory: an input, an output, a result of torch's, or part of the arena."""

    nbytes: int


Operand: TypeAlias = "Value | Buffer | Layout"
"""In code, a buffer stands for its address, and a layout for the position of the element."""
_LOAD = "elements<{type}>({0})[{1}]"


@dataclass(frozen=True, eq=False)
class Value:
    """An element is `code`, formatted with the `operands`. Those have the value's own shape."""

    code: str
    operands: tuple[Operand, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    cost: int = 0
    """About how many additions it takes to compute an element."""

    @classmethod
    def load(cls, buffer: Buffer, layout: Layout, dtype: torch.dtype) -> "Value":
        return cls(_LOAD, (buffer, layout), layout.shape, dtype)

    @classmethod
    def position(cls, layout: Layout) -> "Value":
        return cls("{0}", (layout,), layout.shape, torch.int64)

    @property
    def is_stored(self) -> bool:
        return self.code == _LOAD

    @property
    def buffer(self) -> Buffer:
        """The memory that a stored value, or an indexed one, reads."""
        return self.operands[0]  # type: ignore[return-value]

    @property
    def layout(self) -> Layout:
        """Where a stored value lies in its buffer."""
        return self.operands[1]  # type: ignore[return-value]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def parts(self) -> Iterator[Operand]:
        """The value and all that it is made of, at any depth."""
        yield self
        for operand in self.operands:
            yield from operand.parts() if isinstance(operand, Value) else [operand]

    @functools.cached_property
    def buffers(self) -> set[Buffer]:
        return {part for part in self.parts() if isinstance(part, Buffer)}

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Value":
        """The same view of everything that it reads. torch raises an error if that needs a copy."""
        shape = tuple(view(Layout.dense(self.shape).blank()).shape)

        def move(part: Any) -> Any:
            if isinstance(part, Value):
                return replace(part, operands=tuple(map(move, part.operands)), shape=shape)
            return Layout.of(view(part.blank())) if isinstance(part, Layout) else part

        return move(self)  # type: ignore[no-any-return]

    def expand(self, shape: Sequence[int]) -> "Value":
        return self if self.shape == tuple(shape) else self.viewed(lambda x: x.expand(tuple(shape)))

    def to(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.dtype else replace(formula("{0}", self), dtype=dtype)

    def __neg__(self) -> "Value":
        return formula("-{0}", self)

    def __add__(self, other: Any) -> "Value":
        return formula("{0} + {1}", self, other)

    def __sub__(self, other: Any) -> "Value":
        return formula("{0} - {1}", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return formula("{1} - {0}", self, other)

    def __mul__(self, other: Any) -> "Value":
        return self if other == 1 else formula("{0} * {1}", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return formula("{0} / {1}", self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return formula("{1} / {0}", self, other)

    def __lt__(self, other: Any) -> "Value":
        return predicate("{0} < {1}", self, other)

    def __gt__(self, other: Any) -> "Value":
        return predicate("{0} > {1}", self, other)

    __radd__, __rmul__ = __add__, __mul__


def constant(number: float, dtype: torch.dtype, shape: Sequence[int] = ()) -> Value:
    if not dtype.is_floating_point and not isinstance(number, float):
        code = f"{int(number) % 2**64}ULL"  # the most negative integer has no literal
    elif math.isfinite(number):
        code = repr(float(number))
    else:
        code = repr(number).replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')
    return Value(code, (), tuple(shape), dtype)


def formula(code: str, *operands: Any, cost: int = 1) -> Value:
    """A function of values and numbers, which are broadcast. It has the first value's dtype."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype, shape = values[0].dtype, broadcast([value.shape for value in values])
    parts = tuple(
        part.expand(shape) if isinstance(part, Value) else constant(part, dtype, shape)
        for part in operands
    )
    return Value(code, parts, shape, dtype, cost + sum(value.cost for value in values))


def predicate(code: str, *operands: Any) -> Value:
    return replace(formula(code, *operands), dtype=torch.bool)


def where(condition: Value, chosen: Any, other: Any) -> Value:
    return formula("{2} ? {0} : {1}", chosen, other, condition)


def broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if len(set(shapes)) == 1:
        return shapes[0]
    return tuple(torch.broadcast_tensors(*(Layout.dense(s).blank() for s in shapes))[0].shape)
