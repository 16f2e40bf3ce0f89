"""A compiled graph as it is called: with all of its inputs, laid out in any way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from alfcore.tracing import native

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

    def bind(
        self, inputs: list[Tensor], stacks: Sequence[Tensor] = (), into: Sequence[native.Stack] = ()
    ) -> native.Binding | None:
        """The kernel on `[*a row of each stack, *inputs]`, if it can read them where they are.

        It writes to that row of each stack `into`, or else to outputs of the binding's own.
        """
        given = [*stacks, *inputs]
        packed = [given[position] for position in self.used]
        stacked = sum(position < len(stacks) for position in self.used)
        read = [*(stack[0] for stack in packed[:stacked]), *packed[stacked:]]
        if not (isinstance(self.kernel, native.Program) and all(map(Tensor.is_contiguous, read))):
            return None
        return self.kernel.bind(packed[stacked:], packed[:stacked], into)
