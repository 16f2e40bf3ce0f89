"""A program together with the tensors that it runs on."""

import array
import ctypes
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from alfcore.tracing.native.program import Program

_FIELDS = 4
"""The number of fields of a `Slot` in `prelude.h`."""
DONE, OUT_OF_RANGE = 0, -1
"""What the C++ function returns, unless it is the number of a call that it needs of torch."""


class Stack(NamedTuple):
    """A tensor of which a call sees only one row. If it has just two, those take turns."""

    tensor: Tensor
    ahead: int = 0
    """The row that a call sees, less the one that it names."""

    def row(self, named: int) -> Tensor:
        return self.tensor[(named + self.ahead) % len(self.tensor)]


class Binding:
    """A program with a tensor in each of its slots. Call it to run the program."""

    def __init__(self, program: "Program", tensors: list[Tensor], outputs: list[Tensor]) -> None:
        self._program, self._tensors, self.outputs = program, tensors, outputs
        self._kept: list[Any] = list(map(Tensor.untyped_storage, tensors))
        """The memory stays, even if a tensor is given other `data`."""
        self._table = _entry(0) * len(tensors)
        """The `Slot`s of `prelude.h`, one after another."""
        self._table[::_FIELDS] = self._addresses()
        self._stacks: dict[int, Stack] = {}
        self._pointer = ctypes.c_void_p(self._table.buffer_info()[0])

    def __call__(self, row: int = 0) -> None:
        program, stop = self._program, 0
        with program.lock:  # for its arena
            while (stop := program.library.run(self._pointer, row, stop)) > DONE:
                program.calls[stop - 1](self, row)
        _require_in_range(stop)

    def run_rows(self, rows: range) -> None:
        """Run on each row. If only uniform noise is needed of torch, the loop stays in C++."""
        program = self._program
        if program.uniform_sizes is None or rows.step != 1:
            for row in rows:
                self(row)
            return
        # One draw gives the numbers that many small ones would, in the same order.
        noise = torch.empty(len(rows), sum(program.uniform_sizes.values()), dtype=torch.float32)
        table, start = self._table[:], noise.uniform_().data_ptr()
        for slot, size in program.uniform_sizes.items():
            table[_place(slot)] = _entry(start, noise.nbytes // len(rows), ahead=-rows.start)
            start += size * noise.itemsize
        with program.lock:
            pointer = ctypes.c_void_p(table.buffer_info()[0])
            _require_in_range(program.library.run_rows(pointer, rows.start, rows.stop))

    @property
    def is_current(self) -> bool:
        """Whether each tensor still lies where it did."""
        return self._table[::_FIELDS] == self._addresses()

    def go_by_rows(self, slot: int, stack: Stack) -> None:
        tensor, self._stacks[slot] = stack.tensor, stack
        row_bytes, row_mask = tensor.stride(0) * tensor.itemsize, 1 if len(tensor) == 2 else -1
        self._table[_place(slot)] = _entry(tensor.data_ptr(), row_bytes, stack.ahead, row_mask)

    def replace(self, slot: int, tensor: Tensor) -> None:
        """Put a tensor of the same layout in a slot."""
        self._tensors[slot] = self._kept[slot] = tensor
        self._table[_FIELDS * slot] = tensor.data_ptr()
        if slot in self._stacks:
            self._stacks[slot] = Stack(tensor, self._stacks[slot].ahead)

    def tensor(self, slot: int, row: int) -> Tensor:
        return self._stacks[slot].row(row) if slot in self._stacks else self._tensors[slot]

    def _addresses(self) -> "array.array[int]":
        return array.array("q", map(Tensor.data_ptr, self._tensors))


def _entry(
    start: int, row_bytes: int = 0, ahead: int = 0, row_mask: int = -1
) -> "array.array[int]":
    return array.array("q", [start, row_bytes, ahead, row_mask])


def _place(slot: int) -> slice:
    return slice(_FIELDS * slot, _FIELDS * (slot + 1))


def _require_in_range(outcome: int) -> None:
    if outcome == OUT_OF_RANGE:
        raise IndexError("An index is out of range in a compiled step. debug=True shows where.")
