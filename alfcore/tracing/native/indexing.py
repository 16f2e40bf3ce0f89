"""Reading and writing the elements that tensors of indices choose."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alfcore.tracing.native.schedule import Schedule
from alfcore.tracing.native.values import Layout, Value, broadcast, constant, formula, predicate


def _chosen(
    schedule: Schedule, source: Value, layout: Layout, indices: Mapping[int, Value], wraps: bool
) -> Value:
    """The elements of a stored value at `layout`, moved along each dimension by its index.

    With `wraps`, a negative index counts from the end.
    """
    moves = []
    for dim, index in indices.items():
        size, index = source.shape[dim], schedule.stored(index.to(torch.int64))
        if not size:
            raise NotImplementedError
        if wraps:
            index = formula("{0} < 0 ? {0} + {1} : {0}", index, size)
        is_outside = predicate("(unsigned long long){0} >= {1}", index, size)
        schedule.write(schedule.is_out_of_range.expand(index.shape), is_outside, "maximum")
        inside = formula("(unsigned long long){0} < {1} ? {0} : 0", index, size)
        moves.append((inside * source.layout.strides[dim]).expand(layout.shape))
    operands = source.buffer, layout, sum(moves[1:], moves[0])
    return Value("elements<{type}>({0})[{1} + {2}]", operands, layout.shape, source.dtype, cost=2)


def _along(schedule: Schedule, source: Value, dim: int, index: Value) -> Value:
    """As `torch.gather` chooses them."""
    if not source.shape or not index.shape:
        raise NotImplementedError
    strides = list(source.layout.strides)
    strides[dim] = 0
    layout = Layout(index.shape, tuple(strides), source.layout.offset)
    return _chosen(schedule, source, layout, {dim: index}, wraps=False)


def _at(
    schedule: Schedule, source: Value, indices: Sequence[Value | None], wraps: bool = True
) -> Value:
    """As `source[indices]` chooses them."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise NotImplementedError
    chosen = broadcast([index.shape for index in given.values()])
    axes = list(zip(source.shape, source.layout.strides, strict=True))
    kept = [axis for dim, axis in enumerate(axes) if dim not in given]
    # The indices' dimensions take the place of neighbours that they index, and else come first.
    start = min(given) if max(given) - min(given) == len(given) - 1 else 0
    axes = [*kept[:start], *((size, 0) for size in chosen), *kept[start:]]
    shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    widened = (..., *[None] * len(kept[start:]))
    given = {dim: index.viewed(lambda x: x[widened]) for dim, index in given.items()}
    return _chosen(schedule, source, Layout(shape, strides, source.layout.offset), given, wraps)


def _rows(schedule: Schedule, source: Value, dim: int, index: Value) -> Value:
    """As `torch.index_select` chooses them."""
    if not source.shape:
        raise NotImplementedError
    indices = [*[None] * (dim % len(source.shape)), index.viewed(lambda x: x.view(-1))]
    return _at(schedule, source, indices, wraps=False)


def _gather(schedule: Schedule, _: Tensor, x: Value, dim: int, index: Value, **__: Any) -> Value:
    return _along(schedule, schedule.stored(x), dim, index)


def _embedding(schedule: Schedule, _: Tensor, table: Value, index: Value, *__: Any) -> Value:
    return _at(schedule, schedule.stored(table), [index], wraps=False)


def _scatter(
    schedule: Schedule, target: Value, dim: int, index: Value, source: Any, **how: str
) -> None:
    if "reduce" in how:
        raise NotImplementedError
    places = _along(schedule, target, dim, index)
    if isinstance(source, Value):
        source = source.viewed(lambda x: x[tuple(map(slice, index.shape))])
    else:
        source = constant(source, target.dtype)
    schedule.write(places, source, **how)


def _index_put(
    schedule: Schedule, target: Value, indices: Sequence[Any], source: Value, adds: bool = False
) -> None:
    places = _at(schedule, target, indices)
    if len(source.shape) > len(places.shape):
        raise NotImplementedError
    schedule.write(places, source, "sum" if adds else "set")


def _index_copy(schedule: Schedule, target: Value, dim: int, index: Value, source: Value) -> None:
    schedule.write(_rows(schedule, target, dim, index), source)


def _index_add(
    schedule: Schedule, target: Value, dim: int, index: Value, source: Value, alpha: float = 1
) -> None:
    schedule.write(_rows(schedule, target, dim, index), source * alpha, "sum")


READS: dict[str, Callable[..., Value]] = {
    "embedding": _embedding,
    "gather": _gather,
    "index": lambda schedule, _, x, indices: _at(schedule, schedule.stored(x), indices),
    "index_select": lambda schedule, _, x, *where: _rows(schedule, schedule.stored(x), *where),
}
WRITES: dict[str, Callable[..., None]] = {
    "index_add": _index_add,
    "index_copy": _index_copy,
    "index_put": _index_put,
    "scatter": _scatter,
    "scatter_add": lambda *arguments: _scatter(*arguments, combine="sum"),
}
"""These take the schedule and a stored value, and write to a part of that."""
