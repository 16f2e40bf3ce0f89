"""A program together with the tensors that it runs on."""

import array
import ctypes
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from alfcore.tracing.native.program import Program

DONE, OUT_OF_RANGE = 0, -1
"""What the C++ function returns, unless it is the number of a call that it needs of torch."""


class Binding:
    """A program with a tensor in each of its slots. Call it to run the program."""

    def __init__(self, program: "Program", tensors: list[Tensor], outputs: list[Tensor]) -> None:
        self._program, self._tensors, self.outputs = program, tensors, outputs
        self._kept: list[Any] = list(map(Tensor.untyped_storage, tensors))
        """The memory stays, even if a tensor is given other `data`."""
        self._table = array.array("Q", bytes(16 * len(tensors)))
        """For each slot, its address and the bytes from one row to the next."""
        self._table[::2] = self._addresses()
        self._stacks: set[int] = set()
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
        if program.uniform_sizes is None:
            for row in rows:
                self(row)
            return
        # One draw gives the numbers that many small ones would, in the same order.
        noise = torch.empty(len(rows), sum(program.uniform_sizes.values()), dtype=torch.float32)
        table, row_bytes = array.array("Q", self._table), 4 * noise.shape[1]
        address = noise.uniform_().data_ptr() - rows.start * row_bytes
        for slot, size in program.uniform_sizes.items():
            table[2 * slot], table[2 * slot + 1] = address % 2**64, row_bytes
            address += 4 * size
        with program.lock:
            pointer = ctypes.c_void_p(table.buffer_info()[0])
            _require_in_range(program.library.run_rows(pointer, rows.start, rows.stop))

    @property
    def is_current(self) -> bool:
        """Whether each tensor still lies where it did."""
        return self._table[::2] == self._addresses()

    def replace(self, slot: int, tensor: Tensor, is_stack: bool = False) -> None:
        """Fill a slot. Of a stack, the program sees only the row that a call names."""
        self._tensors[slot] = self._kept[slot] = tensor
        self._table[2 * slot] = tensor.data_ptr()
        if is_stack:
            self._table[2 * slot + 1] = tensor.stride(0) * tensor.itemsize
            self._stacks.add(slot)

    def tensor(self, slot: int, row: int) -> Tensor:
        return self._tensors[slot][row] if slot in self._stacks else self._tensors[slot]

    def _addresses(self) -> "array.array[int]":
        return array.array("Q", map(Tensor.data_ptr, self._tensors))


def _require_in_range(outcome: int) -> None:
    if outcome == OUT_OF_RANGE:
        raise IndexError("An index is out of range in a compiled step. debug=True shows where.")
