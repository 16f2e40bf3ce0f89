"""Copies of a network that gradients do not reach."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from alfcore.networks.weights import Weights

Module = TypeVar("Module", bound=nn.Module)


class Target(nn.Module, Generic[Module]):
    """A frozen copy, `network`, that follows its original from behind.

    Once in `every` calls of `follow`, it moves the share `rate` of the way. So a rate of 1
    makes periodic hard copies.
    """

    calls: Tensor

    def __init__(self, original: Module, rate: float = 0.005, every: int = 1) -> None:
        super().__init__()
        self.network = copy.deepcopy(original).requires_grad_(False)
        self.rate, self.every = rate, every
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self._own, self._original = Weights(self.network), Weights(original)

    @torch.no_grad()
    def follow(self) -> None:
        """Call this in `after_update`."""
        is_due = self.calls.add_(1) % self.every == 0
        share = self.rate * is_due
        for own, original in zip(self._own.read(), self._original.read(), strict=True):
            if own.is_floating_point():
                own.lerp_(original, share)
            else:
                own.copy_(torch.where(is_due, original, own))


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Inside the block, gradients pass through the module to its inputs, but not to its weights."""
    weights = Weights(module, list(module.parameters()))
    with weights.replaced([weight.detach() for weight in weights.read()]):
        yield
