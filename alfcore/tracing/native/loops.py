"""The C++ loops that write a value, element by element."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from alfcore.tracing.native.values import C_TYPES, Buffer, Layout, Operand, Value

COMBINERS = {
    "set": "{1}",
    "sum": "{0} + {1}",
    "product": "{0} * {1}",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
}
"""How an element that is written joins the one that is there."""

_LANES = 16
_WORTH_THREADS = 2**15


class Axis(NamedTuple):
    """One loop. It has a stride for each layout that the loops go through."""

    size: int
    strides: tuple[int, ...]


def loop_nest(target: Value, value: Value, combine: str, threads: int) -> tuple[str, list[Buffer]]:
    """The body of a function that writes `value` to `target`, and the buffers that it takes.

    Where the target is broadcast, the loops reduce. Where it is indexed, they scatter.
    """
    parts = [*target.parts(), *value.parts()]
    buffers = list(dict.fromkeys(part for part in parts if isinstance(part, Buffer)))
    layouts = list(dict.fromkeys(part for part in parts if isinstance(part, Layout)))
    *outer, inner = axes = _axes(target.shape, layouts, layouts.index(target.layout))
    statements = _Statements(buffers, layouts, axes)
    result, place = statements.name(value), statements.code(target)

    def repeats(axis: Axis) -> bool:
        """Whether two turns of this loop may write to one place."""
        return not (target.is_stored and axis.strides[layouts.index(target.layout)])

    def join(into: str, new: str) -> str:
        return f"{into} = {COMBINERS[combine].format(into, new)};"

    heads = [f"for (Index i{n} = 0; i{n} < {axis.size}; i{n}++)" for n, axis in enumerate(axes)]
    lines = [*statements.lines, join(place, result)]
    if inner.size == 1:
        return "\n".join(["const Index i0 = 0;", *lines]), buffers
    has_threads = threads > 1 and target.numel >= _WORTH_THREADS and not repeats(axes[0])
    if has_threads and not outer:
        lines = ["#pragma omp parallel for simd", heads[-1], "{", *lines, "}"]
    elif not repeats(inner):
        lines = [*_vectorised(inner), heads[-1], "{", *lines, "}"]
    elif target.is_stored and combine == "sum":
        lines = [f"{c_type(target.dtype)} total = 0;", *_vectorised(inner, "reduction(+: total)")]
        lines += [heads[-1], "{", *statements.lines, join("total", result), "}"]
        lines += ["{", f"const Index i{len(outer)} = 0;", join(place, "total"), "}"]
    else:
        lines = [heads[-1], "{", *lines, "}"]
    if outer:
        lines = ["#pragma omp parallel for" if has_threads else "", *heads[:-1], "{", *lines, "}"]
    return "\n".join(lines), buffers


def c_type(dtype: torch.dtype) -> str:
    return C_TYPES.get(dtype, f"Opaque<{dtype.itemsize}>")


def _vectorised(axis: Axis, clause: str = "") -> list[str]:
    return [f"#pragma omp simd {clause}"] if axis.size >= _LANES else []


def _axes(shape: Sequence[int], layouts: list[Layout], written: int) -> list[Axis]:
    """The loops from the outermost in, in the order of memory, and joined where they can be."""
    each = zip(shape, zip(*(layout.strides for layout in layouts), strict=True), strict=True)
    axes: list[Axis] = []
    for size, strides in sorted(each, key=lambda axis: (-max(axis[1]), -axis[1][written])):
        if axes and axes[-1].strides == tuple(size * stride for stride in strides):
            axes[-1] = Axis(axes[-1].size * size, strides)
        elif size > 1:
            axes.append(Axis(size, strides))
    if not axes:
        return [Axis(1, (0,) * len(layouts))]

    def cost_as_innermost(axis: Axis) -> float:
        scattered = sum(stride > 1 for stride in axis.strides)
        return (1 + _LANES * scattered / 2) / min(axis.size, _LANES)

    innermost = min(reversed(axes), key=cost_as_innermost)
    return [*(axis for axis in axes if axis is not innermost), innermost]


class _Statements:
    """The body of the innermost loop. It computes each distinct expression once."""

    def __init__(self, buffers: list[Buffer], layouts: list[Layout], axes: list[Axis]) -> None:
        self._buffers, self._layouts, self._axes = buffers, layouts, axes
        self._names: dict[tuple[str, torch.dtype], str] = {}
        self.lines: list[str] = []

    def name(self, operand: Operand) -> str:
        if isinstance(operand, Buffer):
            return f"b{self._buffers.index(operand)}"
        if isinstance(operand, Layout):
            strides = (axis.strides[self._layouts.index(operand)] for axis in self._axes)
            terms = (f" + i{n} * {stride}" for n, stride in enumerate(strides) if stride)
            return f"{operand.offset}{''.join(terms)}"
        key = code, dtype = self.code(operand), operand.dtype
        if key not in self._names:
            self._names[key] = f"v{len(self._names)}"
            self.lines.append(f"const {c_type(dtype)} {self._names[key]} = {code};")
        return self._names[key]

    def code(self, value: Value) -> str:
        return value.code.format(*map(self.name, value.operands), type=c_type(value.dtype))
