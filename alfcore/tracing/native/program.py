"""A schedule as machine code: its memory, its C++ source, and the calls of torch in between."""

import array
import ctypes
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from alfcore.tracing import kernels
from alfcore.tracing.native.schedule import Schedule, TorchCall
from alfcore.tracing.native.values import Buffer, Layout, Value

_HERE = Path(__file__).parent
_CACHE_LINE = 64
_DONE, _OUT_OF_RANGE = 0, -1

Call = Callable[[list[Any], "array.array[int]"], None]
"""Reads and sets the tensors in a program's slots, and their addresses."""


class Program:
    """Runs a schedule. What lives only during a call lies in one arena, which is laid out once.

    The other buffers have slots: the inputs, the outputs, the arena, and the results of torch.
    The C++ function returns wherever torch is needed, and is then called again to go on from there.
    """

    def __init__(self, schedule: Schedule, cache: Path) -> None:
        self._schedule, self._lock = schedule, threading.Lock()
        self._outputs = [(output.shape, output.dtype) for output in schedule.outputs]
        calls = [step for step in schedule.steps if isinstance(step, TorchCall)]
        of_torch = [result.buffer for call in calls for result in call.results if result]
        slotted = [*schedule.inputs, *(x.buffer for x in schedule.outputs), None, *of_torch]
        self._slots = {buffer: slot for slot, buffer in enumerate(slotted)}
        self._last_steps = {b: n for n, step in enumerate(schedule.steps) for b in step.buffers}
        self._last_steps[schedule.is_out_of_range.buffer] = len(schedule.steps)
        self._offsets, size = self._plan_arena()
        self._arena = torch.empty(size, dtype=torch.uint8)
        self._own = [self._arena, *[self._arena] * len(of_torch)]
        self._calls = self._plan_calls()
        self._run = self._build(cache)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        """The outputs for contiguous tensors of the traced shapes and dtypes."""
        run, outputs = self.bind(inputs)
        run()
        return outputs

    def bind(self, inputs: list[Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
        """A function that runs it on these very tensors, and the outputs that each run writes."""
        outputs = [torch.empty(shape, dtype=dtype) for shape, dtype in self._outputs]
        tensors = [*inputs, *outputs, *self._own]
        addresses = array.array("Q", map(Tensor.data_ptr, tensors))
        return partial(self._execute, tensors, addresses, addresses.buffer_info()[0]), outputs

    def _execute(self, tensors: list[Any], addresses: "array.array[int]", table: int) -> None:
        with self._lock:  # for the arena
            stop = 0
            while (stop := self._run(table, stop)) > _DONE:
                self._calls[stop - 1](tensors, addresses)
        if stop == _OUT_OF_RANGE:
            raise IndexError("An index is out of range in a compiled step. debug=True shows where.")

    def _plan_arena(self) -> tuple[dict[Buffer, int], int]:
        """An offset for each buffer without a slot, in the smallest free block that holds it."""
        blocks: dict[Buffer, tuple[int, int]] = {}
        free: list[tuple[int, int]] = []
        size = 0
        for number, step in enumerate(self._schedule.steps):
            own = [buffer for buffer in dict.fromkeys(step.buffers) if buffer not in self._slots]
            for buffer in (buffer for buffer in own if buffer not in blocks):
                needed = -(-buffer.nbytes // _CACHE_LINE) * _CACHE_LINE
                # The latest to be freed is the likeliest to be in the processor's cache.
                if fitting := [block for block in free[::-1] if needed <= block[0] <= 4 * needed]:
                    blocks[buffer] = min(fitting, key=lambda block: block[0])
                    free.remove(blocks[buffer])
                else:
                    blocks[buffer], size = (needed, size), size + needed
            free += [blocks[buffer] for buffer in own if self._last_steps[buffer] == number]
        return {buffer: offset for buffer, (_, offset) in blocks.items()}, size

    def _plan_calls(self) -> list[Call]:
        calls, alive = [], []
        for number, step in enumerate(self._schedule.steps):
            if isinstance(step, TorchCall):
                spent = [buffer for buffer in alive if self._last_steps[buffer] < number]
                alive = [buffer for buffer in alive if buffer not in spent]
                alive += [result.buffer for result in step.results if result]
                calls.append(self._call_of(step, [self._slots[buffer] for buffer in spent]))
        return calls

    def _call_of(self, step: TorchCall, spent: list[int]) -> Call:
        """`spent` are the slots of earlier results, which nothing reads any more."""
        results = [
            result and (self._slots[result.buffer], result.layout) for result in step.results
        ]
        fixed: Any = map_aggregate((tuple(step.args), step.kwargs), self._in_arena)
        is_fixed = not any(buffer in self._slots for buffer in step.reads)

        def call(tensors: list[Any], addresses: "array.array[int]") -> None:
            for slot in spent:
                tensors[slot] = None
            args, kwargs = fixed if is_fixed else map_aggregate(fixed, partial(self._at, tensors))
            given = step.operation(*args, **kwargs)
            each = given if isinstance(given, list | tuple) else [given]
            for tensor, result in zip(each, results, strict=False):
                if result and tensor is not None:
                    tensors[result[0]] = tensor = _laid_out(tensor, result[1])
                    addresses[result[0]] = tensor.data_ptr()

        return call

    def _in_arena(self, argument: Any) -> Any:
        if not isinstance(argument, Value) or argument.buffer in self._slots:
            return argument
        start = self._offsets[argument.buffer]
        return _view(self._arena[start : start + argument.buffer.nbytes], argument)

    def _at(self, tensors: list[Tensor], argument: Any) -> Any:
        is_slotted = isinstance(argument, Value)
        return _view(tensors[self._slots[argument.buffer]], argument) if is_slotted else argument

    def _build(self, cache: Path) -> Any:
        source = (_HERE / "prelude.h").read_text() + self._source()
        products = (_HERE / "products.h").read_text()
        # Elsewhere, a value that two loops both compute must round alike in each.
        own, shared = kernels.load(
            [(source, "-ffp-contract=off"), (products, "-ffp-contract=fast")], cache
        )
        address = ctypes.cast(shared.product, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(own, "product").value = address
        own.run.argtypes = ctypes.c_void_p, ctypes.c_int
        return own.run

    def _source(self) -> str:
        names: dict[str, str] = {}
        functions, lines, stops = [], [], 0
        for step in self._schedule.steps:
            if isinstance(step, TorchCall):
                stops += 1
                lines.append(f"return {stops};\ncase {stops}:")
                continue
            if step.body not in names:
                name = names[step.body] = f"kernel{len(names)}"
                parameters = ", ".join(f"void* __restrict b{n}" for n in range(len(step.buffers)))
                functions.append(f"KERNEL void {name}({parameters}) {{\n{step.body}\n}}")
            lines.append(f"{names[step.body]}({', '.join(map(self._address, step.buffers))});")
        fault = self._address(self._schedule.is_out_of_range.buffer)
        lines.append(f"}}\nreturn *(bool*)({fault}) ? {_OUT_OF_RANGE} : {_DONE};\n}}")
        head = 'extern "C" int run(char** slots, int stop) {\nswitch (stop) {\ncase 0:'
        return "\n".join([*functions, head, *lines])

    def _address(self, buffer: Buffer) -> str:
        if buffer in self._slots:
            return f"slots[{self._slots[buffer]}]"
        return f"slots[{self._slots[None]}] + {self._offsets[buffer]}"


def _view(memory: Tensor, value: Value) -> Tensor:
    """A stored value as a tensor, given one that starts where its buffer does."""
    if memory.dtype != value.dtype:
        memory = memory.as_strided([memory.numel()], [1]).view(value.dtype)
    shape, strides, offset = value.layout
    return memory.as_strided(shape, strides, memory.storage_offset() + offset)


def _laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    if tensor.stride() == layout.strides:
        return tensor
    return tensor.new_empty_strided(layout.shape, layout.strides).copy_(tensor)
