"""A schedule as machine code: its C++ source, and the calls of torch in between."""

import array
import ctypes
import threading
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from alfcore.tracing import kernels
from alfcore.tracing.native.arena import Arena
from alfcore.tracing.native.schedule import Schedule, TorchCall
from alfcore.tracing.native.values import Buffer, Value

_HERE = Path(__file__).parent
_DONE, _OUT_OF_RANGE = 0, -1


class Program:
    """Runs a schedule on contiguous tensors of the traced shapes and dtypes.

    It finds its buffers in slots: the inputs, the outputs, the results of torch, and the arena. The
    C++ function returns wherever torch is needed, and is then called again to go on from there.
    """

    def __init__(self, schedule: Schedule, cache: Path) -> None:
        self._schedule = schedule
        self._forms = [(output.shape, output.dtype) for output in schedule.outputs]
        calls = [step for step in schedule.steps if isinstance(step, TorchCall)]
        of_torch = [result.buffer for call in calls for result in call.results if result]
        slotted = [*schedule.inputs, *(output.buffer for output in schedule.outputs), *of_torch]
        self._slots = {buffer: slot for slot, buffer in enumerate(slotted)}
        self._arena, self.lock = Arena(schedule, self._slots), threading.Lock()
        self._own = [self._arena.memory] * (len(of_torch) + 1)
        self.calls = self._plan_calls()
        self.run = self._build(cache)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        binding = Binding(self, inputs, self._blank_outputs(), self._own)
        binding()
        return binding.outputs

    def bind(
        self, inputs: list[Tensor], stacks: list[Tensor], into: list[Tensor] | None
    ) -> "Binding | None":
        """On a row of each stack and then `inputs`. None if the results do not fit `into`."""
        if into and [(stack.shape[1:], stack.dtype) for stack in into] != self._forms:
            return None
        binding = Binding(self, [*stacks, *inputs], into or self._blank_outputs(), self._own)
        binding.go_by_rows(range(len(stacks)))
        binding.go_by_rows(len(stacks) + len(inputs) + n for n in range(len(into or ())))
        return binding

    def _blank_outputs(self) -> list[Tensor]:
        return [torch.empty(shape, dtype=dtype) for shape, dtype in self._forms]

    def _plan_calls(self) -> list[Callable[["Binding", int], object]]:
        calls, alive, last_steps = [], [], self._schedule.last_steps()
        for number, step in enumerate(self._schedule.steps):
            if isinstance(step, TorchCall):
                spent = [buffer for buffer in alive if last_steps[buffer] < number]
                alive = [buffer for buffer in alive if buffer not in spent]
                alive += [result.buffer for result in step.results if result]
                calls.append(self._call_of(step, [self._slots[buffer] for buffer in spent]))
        return calls

    def _call_of(self, step: TorchCall, spent: list[int]) -> Callable[["Binding", int], object]:
        """`spent` are the slots of earlier results, which nothing reads any more."""
        fixed: Any = map_aggregate((tuple(step.args), step.kwargs), self._in_arena)
        if not (spent or any(buffer in self._slots for buffer in step.buffers)):
            in_place = partial(step.operation, *fixed[0], **fixed[1])
            return lambda binding, row: in_place()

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

    def _build(self, cache: Path) -> Any:
        # Without contraction, a value that two loops both compute rounds alike in each.
        own = (_HERE / "prelude.h").read_text() + self._source(), "-ffp-contract=off"
        shared = (_HERE / "products.h").read_text(), "-ffp-contract=fast"
        library, products = kernels.load([own, shared], cache)
        address = ctypes.cast(products.product, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "product").value = address
        return library.run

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
        head = (
            'extern "C" int run(const Slot* slots, int row, int stop) {\nswitch (stop) {\ncase 0:'
        )
        return "\n".join([*functions, head, *lines])

    def _address(self, buffer: Buffer) -> str:
        if buffer in self._slots:
            return f"slots[{self._slots[buffer]}].at(row)"
        return f"slots[{len(self._slots)}].start + {self._arena.offsets[buffer]}"


class Binding:
    """A program with a tensor in each slot. Call it to run the program."""

    def __init__(
        self, program: Program, inputs: list[Tensor], outputs: list[Tensor], own: list[Tensor]
    ) -> None:
        self._program, self.outputs = program, outputs
        self._tensors = [*inputs, *outputs, *own]
        self._kept = list(map(Tensor.untyped_storage, inputs))  # even if their `data` is replaced
        self._table = array.array("Q", bytes(16 * len(self._tensors)))
        """For each slot, its address and the bytes from one row to the next."""
        self._table[::2] = array.array("Q", map(Tensor.data_ptr, self._tensors))
        self._pointer = ctypes.c_void_p(self._table.buffer_info()[0])

    def __call__(self, row: int = 0) -> None:
        program, stop = self._program, 0
        with program.lock:  # for its arena
            while (stop := program.run(self._pointer, row, stop)) > _DONE:
                program.calls[stop - 1](self, row)
        if stop == _OUT_OF_RANGE:
            raise IndexError("An index is out of range in a compiled step. debug=True shows where.")

    def go_by_rows(self, slots: Iterable[int]) -> None:
        """Let the program see only the row of these tensors that a call names."""
        for slot in slots:
            self._table[2 * slot + 1] = self._tensors[slot].nbytes // len(self._tensors[slot])

    def replace(self, slot: int, tensor: Tensor) -> None:
        self._tensors[slot], self._table[2 * slot] = tensor, tensor.data_ptr()

    def tensor(self, slot: int, row: int) -> Tensor:
        return self._tensors[slot][row] if self._table[2 * slot + 1] else self._tensors[slot]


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
    is_laid_out = tensor.stride() == strides
    return tensor if is_laid_out else tensor.new_empty_strided(shape, strides).copy_(tensor)
