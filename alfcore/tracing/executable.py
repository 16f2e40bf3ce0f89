"""A compiled graph as it is called: with all of its inputs, and for all of its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from alfcore.tracing import native

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]
"""Takes contiguous tensors of the shapes that it was built for."""


@dataclass(frozen=True)
class Executable:
    """Calls a kernel, which takes only the inputs that it uses and gives only what is new."""

    kernel: Kernel
    used: list[int]
    """The positions of the inputs that the kernel takes."""
    written: list[int]
    """The positions of the inputs that it writes to."""
    results: list[int]
    """The positions of the results in `[*inputs, *the kernel's outputs]`."""

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        packed = list(map(Tensor.contiguous, map(inputs.__getitem__, self.used)))
        known = [*inputs, *self.kernel(packed)]
        for position in self.written:
            if not inputs[position].is_contiguous():
                inputs[position].copy_(packed[self.used.index(position)])
        return list(map(known.__getitem__, self.results))

    def bind(self, inputs: list[Tensor]) -> tuple[Callable[[], object], list[Tensor]] | None:
        """A quicker call for these very inputs, and the tensors that get its results; if it can."""
        packed = [inputs[position] for position in self.used]
        if not (isinstance(self.kernel, native.Program) and all(map(Tensor.is_contiguous, packed))):
            return None
        run, outputs = self.kernel.bind(packed)
        known = [*inputs, *outputs]
        return run, [known[position] for position in self.results]
