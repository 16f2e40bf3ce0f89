"""A schedule as machine code: its C++ source, and the calls of torch in between."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from alfcore.tracing import kernels
from alfcore.tracing.native.arena import Arena
from alfcore.tracing.native.binding import DONE, OUT_OF_RANGE, Binding, Stack
from alfcore.tracing.native.schedule import Draw, Kernel, Schedule, TorchCall
from alfcore.tracing.native.values import Buffer, Value

_HERE = Path(__file__).parent
_DRIVER = """
extern "C" int run(const Slot* slots, int row, int stop) {{
switch (stop) {{
case 0:
{steps}
}}
return *(bool*)({is_out_of_range}) ? {OUT_OF_RANGE} : {DONE};
}}

// For slots that already hold all that torch would be asked for.
extern "C" int run_rows(const Slot* slots, int start, int end) {{
int stop = {DONE};
for (int row = start; row < end && stop == {DONE}; row++)
  while ((stop = run(slots, row, stop)) > {DONE}) {{}}
return stop;
}}
"""
Call = Callable[[Binding, int], object]
"""What torch does between two parts of the C++ function, for a binding and a row."""


class Program:
    """Runs a schedule on contiguous tensors of the traced shapes and dtypes.

    It finds its buffers in slots: the inputs, the outputs, the noise, the results of torch, and the
    arena. The C++ function returns wherever torch is needed, and is called again to go on.
    """

    def __init__(self, schedule: Schedule, cache: Path) -> None:
        self._schedule = schedule
        self._forms = [(output.shape, output.dtype) for output in schedule.outputs]
        draws = [step for step in schedule.steps if isinstance(step, Draw)]
        calls = [step for step in schedule.steps if isinstance(step, TorchCall)]
        self._noise = {draw.noise.buffer: _blank_like(draw.noise) for draw in draws}
        of_torch = [result.buffer for call in calls for result in call.results if result]
        outputs = [output.buffer for output in schedule.outputs]
        slotted = [*schedule.inputs, *outputs, *self._noise, *of_torch]
        self._slots = {buffer: slot for slot, buffer in enumerate(slotted)}
        self._arena, self.lock = Arena(schedule, self._slots), threading.Lock()
        self._own = [*self._noise.values(), *[self._arena.memory] * (len(of_torch) + 1)]
        self.uniform_sizes: dict[int, int] | None = None
        """By slot, the numbers of each draw, if uniform noise is all that it needs of torch."""
        if not calls and all(draw.is_plain_uniform for draw in draws):
            self.uniform_sizes = {self._slots[x]: noise.numel() for x, noise in self._noise.items()}
        self.calls = self._plan_calls()
        # Without contraction, a value that two loops both compute rounds alike in each.
        source = (_HERE / "prelude.h").read_text() + self._source()
        self._loading = kernels.start_loading(source, "-ffp-contract=off", cache), _products(cache)

    @functools.cached_property
    def library(self) -> ctypes.CDLL:
        """The machine code. The compiler works in the background until this is first needed."""
        library, products = (loading.result() for loading in self._loading)
        address = ctypes.cast(products.product, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "product").value = address
        return library

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = self._blank_outputs()
        Binding(self, [*inputs, *outputs, *self._own], outputs)()
        return outputs

    def bind(self, inputs: Sequence[Tensor | Stack], into: Sequence[Stack]) -> Binding | None:
        """None if the results do not fit `into`. Without that, the binding has its own outputs."""
        if into and [(x.tensor.shape[1:], x.tensor.dtype) for x in into] != self._forms:
            return None
        given = [*inputs, *(into or self._blank_outputs())]
        tensors = [each.tensor if isinstance(each, Stack) else each for each in given]
        binding = Binding(self, tensors + self._own, tensors[len(inputs) :])
        for slot, each in enumerate(given):
            if isinstance(each, Stack):
                binding.go_by_rows(slot, each)
        return binding

    def _blank_outputs(self) -> list[Tensor]:
        return [torch.empty(shape, dtype=dtype) for shape, dtype in self._forms]

    def _plan_calls(self) -> list[Call]:
        calls: list[Call] = []
        alive: list[Buffer] = []
        last_steps = self._schedule.last_steps()
        for number, step in enumerate(self._schedule.steps):
            if isinstance(step, Draw):
                calls.append(partial(_draw, step.fill, self._noise[step.noise.buffer]))
            elif isinstance(step, TorchCall):
                spent = [buffer for buffer in alive if last_steps[buffer] < number]
                alive = [buffer for buffer in alive if buffer not in spent]
                alive += [result.buffer for result in step.results if result]
                calls.append(self._call_of(step, [self._slots[buffer] for buffer in spent]))
        return calls

    def _call_of(self, step: TorchCall, spent: list[int]) -> Call:
        """`spent` are the slots of earlier results, which nothing reads any more."""
        fixed: Any = map_aggregate((tuple(step.args), step.kwargs), self._in_arena)

        def call(binding: Binding, row: int) -> None:
            def at_hand(argument: Any) -> Any:
                if not isinstance(argument, Value):
                    return argument
                return _view(binding.tensor(self._slots[argument.buffer], row), argument)

            for slot in spent:
                binding.replace(slot, self._arena.memory)
            args, kwargs = map_aggregate(fixed, at_hand)
            given = step.operation(*args, **kwargs)
            each = given if isinstance(given, list | tuple) else [given]
            for tensor, result in zip(each, step.results, strict=False):
                if result and tensor is not None:
                    binding.replace(self._slots[result.buffer], _laid_out(tensor, result))

        return call

    def _in_arena(self, argument: Any) -> Any:
        if not isinstance(argument, Value) or argument.buffer in self._slots:
            return argument
        start = self._arena.offsets[argument.buffer]
        return _view(self._arena.memory[start : start + argument.buffer.nbytes], argument)

    def _source(self) -> str:
        names: dict[str, str] = {}
        functions, lines, stops = [], [], 0
        for step in self._schedule.steps:
            if not isinstance(step, Kernel):
                stops += 1
                lines.append(f"return {stops};\ncase {stops}:")
                continue
            if step.body not in names:
                name = names[step.body] = f"kernel{len(names)}"
                parameters = ", ".join(f"void* __restrict b{n}" for n in range(len(step.buffers)))
                functions.append(f"KERNEL void {name}({parameters}) {{\n{step.body}\n}}")
            lines.append(f"{names[step.body]}({', '.join(map(self._address, step.buffers))});")
        fault = self._address(self._schedule.is_out_of_range.buffer)
        codes = {"DONE": DONE, "OUT_OF_RANGE": OUT_OF_RANGE}
        driver = _DRIVER.format(steps="\n".join(lines), is_out_of_range=fault, **codes)
        return "\n".join([*functions, driver])

    def _address(self, buffer: Buffer) -> str:
        if buffer in self._slots:
            return f"slots[{self._slots[buffer]}].at(row)"
        return f"slots[{len(self._slots)}].start + {self._arena.offsets[buffer]}"


@functools.cache
def _products(cache: Path) -> Future[ctypes.CDLL]:
    return kernels.start_loading((_HERE / "products.h").read_text(), "-ffp-contract=fast", cache)


def _draw(fill: Callable[[Tensor], Tensor], noise: Tensor, _: Binding, __: int) -> None:
    fill(noise)


def _blank_like(value: Value) -> Tensor:
    return torch.empty_strided(value.shape, value.layout.strides, dtype=value.dtype)


def _view(memory: Tensor, value: Value) -> Tensor:
    """A stored value as a tensor, given one that starts where its buffer does."""
    if memory.dtype != value.dtype:
        memory = memory.as_strided([memory.numel()], [1]).view(value.dtype)
    shape, strides, offset = value.layout
    return memory.as_strided(shape, strides, memory.storage_offset() + offset)


def _laid_out(tensor: Tensor, expected: Value) -> Tensor:
    shape, strides, _ = expected.layout
    if (tensor.shape, tensor.dtype) != (shape, expected.dtype):
        raise RuntimeError(f"torch traced a result as {expected.dtype} {shape}, but gave another.")
    tensor = tensor.resolve_conj().resolve_neg()
    is_laid_out = tensor.stride() == strides
    return tensor if is_laid_out else tensor.new_empty_strided(shape, strides).copy_(tensor)
