"""The steps of a program in their order: loops, products and calls of torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alfcore.tracing.native.loops import loop_nest
from alfcore.tracing.native.values import Buffer, Layout, Value, constant


class Kernel(NamedTuple):
    """The body of a C++ function of the buffers `b0`, `b1` and so on."""

    body: str
    buffers: list[Buffer]


class TorchCall(NamedTuple):
    """An operation that torch carries out. Its tensors are stored values."""

    operation: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Value | None]
    """For each result, where the later steps expect it; None if they do not."""
    reads: list[Buffer]

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.reads, *(result.buffer for result in self.results if result)]


class Draw(NamedTuple):
    """torch fills a stored value with random numbers, by `Tensor.uniform_` or `Tensor.normal_`."""

    fill: Callable[[Tensor], Tensor]
    noise: Value

    @property
    def buffers(self) -> list[Buffer]:
        return [self.noise.buffer]

    @property
    def is_plain_uniform(self) -> bool:
        return self.fill is Tensor.uniform_ and self.noise.dtype == torch.float32


class Schedule:
    def __init__(self) -> None:
        self.steps: list[Kernel | TorchCall | Draw] = []
        self.inputs: list[Buffer] = []
        self.outputs: list[Value] = []
        self.threads = torch.get_num_threads()
        self.is_out_of_range = self.copy(constant(False, torch.bool))
        """Set if an index has been out of range. It is clamped, so that no step goes astray."""

    def blank(self, shape: Sequence[int] | Layout, dtype: torch.dtype) -> Value:
        """New memory, of a shape or in a dense layout."""
        layout = shape if isinstance(shape, Layout) else Layout.dense(shape)
        return Value.load(Buffer(math.prod(layout.shape) * dtype.itemsize), layout, dtype)

    def copy(self, value: Value, layout: Layout | None = None) -> Value:
        """By default it is laid out like what the value reads, so that no loop has to transpose."""
        copied = self.blank(layout or _natural_layout(value), value.dtype)
        self.write(copied, value)
        return copied

    def stored(self, value: Value) -> Value:
        return value if value.is_stored else self.copy(value)

    def write(self, target: Value, value: Value, combine: str = "set") -> None:
        """Add the loops that write `value` to a stored or indexed `target`."""
        if not target.numel:
            return
        if _reads_other_places(value, target):
            value = self.copy(value)
        value = value.to(target.dtype).expand(target.shape)
        self.steps.append(Kernel(*loop_nest(target, value, combine, self.threads)))

    def last_steps(self) -> dict[Buffer, int]:
        """For each buffer, the number of the last step that needs it."""
        last = {buffer: number for number, step in enumerate(self.steps) for buffer in step.buffers}
        return last | {self.is_out_of_range.buffer: len(self.steps)}


def _natural_layout(value: Value) -> Layout:
    """That of the first thing that it reads without broadcasting."""
    for part in value.parts():
        if isinstance(part, Layout) and not part.is_broadcast:
            return part.without_gaps()
    return Layout.dense(value.shape)


def _reads_other_places(value: Value, target: Value) -> bool:
    """Whether writing one element of the target may change the value of another."""
    return target.buffer in value.buffers and not all(
        target.is_stored and part.is_stored and part.layout == target.layout
        for part in value.parts()
        if isinstance(part, Value) and target.buffer in part.operands
    )
