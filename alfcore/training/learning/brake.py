"""Slowing the changes of a policy down, whichever rule makes them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from alfcore.networks.network import device_of


class Brake:
    """Lets some modules make only a share of each change. Optimizers see the full gradients.

    Attributes:
        pace: That share. At 0 the modules stay as they are. Change it in place.
        parameters: They are slowed in each update.
        statistics: The running statistics, which change a policy as much as its weights do. They
            are slowed in each iteration.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        together = nn.ModuleList(modules)
        self.parameters = set(together.parameters())
        self.statistics = [buffer for buffer in together.buffers() if buffer.is_floating_point()]
        self.pace = torch.zeros((), device=device_of(together))


@contextmanager
def slowed(tensors: Sequence[Tensor], pace: Tensor) -> Iterator[None]:
    """Keep only the share `pace` of what the block adds to the tensors."""
    starts = [tensor.detach().clone() for tensor in tensors]
    yield
    with torch.no_grad():
        for tensor, start in zip(tensors, starts, strict=True):
            tensor.copy_(start + pace * (tensor - start))
