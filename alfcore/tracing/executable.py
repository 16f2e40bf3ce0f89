"""A compiled graph as it is called: with all of its inputs, laid out in any way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from alfcore.tracing.native import Binding, Program, Stack

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]
"""Takes contiguous tensors of the shapes that it was built for, and returns new ones."""


@dataclass(frozen=True)
class Executable:
    """Calls a kernel, which takes only the inputs that it uses."""

    kernel: Kernel
    used: list[int]
    """The positions of the inputs that the kernel takes."""
    written: list[int]
    """The positions of the inputs that it writes to."""

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        packed = list(map(Tensor.contiguous, map(inputs.__getitem__, self.used)))
        outputs = list(self.kernel(packed))
        for position in self.written:
            if not inputs[position].is_contiguous():
                inputs[position].copy_(packed[self.used.index(position)])
        return outputs

    def bind(self, inputs: Sequence[Tensor | Stack], into: Sequence[Stack] = ()) -> Binding | None:
        """The kernel on these very inputs, if it can read them where they are.

        It writes to a row of each stack `into`, or else to outputs of the binding's own.
        """
        if not isinstance(self.kernel, Program):
            return None
        packed = [inputs[position] for position in self.used]
        is_dense = all(_row_of(each, 0).is_contiguous() for each in packed)
        return self.kernel.bind(packed, into) if is_dense else None

    def run_rows(
        self, inputs: Sequence[Tensor | Stack], into: Sequence[Stack], rows: range
    ) -> None:
        """Call it for each row in turn, and write its results to that row of the stacks `into`."""
        if binding := self.bind(inputs, into):
            binding.run_rows(rows)
            return
        for row in rows:
            results = self([_row_of(each, row) for each in inputs])
            for stack, result in zip(into, results, strict=True):
                stack.row(row).copy_(result)


def _row_of(given: Tensor | Stack, row: int) -> Tensor:
    return given.row(row) if isinstance(given, Stack) else given
