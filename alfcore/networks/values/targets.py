"""Copies of a network that gradients do not reach."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from alfcore.networks.weights import Weights, parts_of
from alfcore.steps.experience import is_readable

Module = TypeVar("Module", bound=nn.Module)

_moved: ContextVar[set["Target[Any]"] | None] = ContextVar("moved_targets", default=None)


class Target(nn.Module, Generic[Module]):
    """A target network: a frozen copy, `network`, that follows its original from behind.

    Args:
        original: The network that is trained.
        rate: The share of the way to the original that a move covers. 1 is a hard copy. With
            `None` there is no copy, and `network` is the original itself.
        every: It moves on one of this many calls of `follow`.

    Examples:
        >>> from torch import nn
        >>> layer = nn.LayerNorm(1)
        >>> target = Target(layer, rate=0.25)
        >>> layer.bias.data += 8
        >>> target.follow()
        >>> target.network.bias.item()
        2.0
    """

    calls: Tensor
    network: Module

    def __init__(self, original: Module, rate: float | None = 0.005, every: int = 1) -> None:
        super().__init__()
        if rate is None:  # not as a submodule, which would be saved twice
            vars(self)["network"] = original
        else:
            self.network = copy.deepcopy(original).requires_grad_(False)
        self.rate, self.every = rate, every
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self._own, self._original = Weights(self.network), Weights(original)

    def follow(self) -> None:
        """Move the weights and buffers towards the original's. Call this in `after_update`."""
        moved = _moved.get()
        if self.rate is None or self in (moved or ()):
            return
        if moved is not None:
            moved.add(self)
        calls = self.calls.add_(1)
        if self.every > 1 and not is_readable(calls):
            self._move_if(calls % self.every == 0, self.rate)
        elif self.every == 1 or int(calls) % self.every == 0:
            self._move_if(True, self.rate)

    def is_target_of(self, module: nn.Module) -> bool:
        """Whether `module` is the original."""
        return list(map(id, Weights(module).read())) == list(map(id, self._original.read()))

    def catch_up(self) -> None:
        """Become a copy of the original, as is needed after that has been given other weights."""
        if self.rate is not None:
            self._move_if(True, 1.0)

    @torch.no_grad()
    def _move_if(self, is_due: Tensor | bool, rate: float) -> None:
        share = rate * is_due
        for own, original in zip(self._own.read(), self._original.read(), strict=True):
            if own.is_floating_point():
                own.lerp_(original, share)
            else:
                own.copy_(original.where(torch.as_tensor(is_due, device=own.device), own))


@contextmanager
def moving_targets_once() -> Iterator[None]:
    """Inside the block a target moves once, even if both a base class and a subclass move it."""
    token = _moved.set(set())
    try:
        yield
    finally:
        _moved.reset(token)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Inside the block, gradients pass through the module to its inputs, but not to its weights.

    The module's mode stays as it is. Add `mode(module, training=False)` to keep BatchNorm from
    updating its statistics.
    """
    tables = [part._parameters for part in parts_of(module) if part._parameters]
    originals = [table.copy() for table in tables]
    try:
        for table in tables:
            table.update({name: p.detach() for name, p in table.items() if p is not None})  # type: ignore[misc]
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)
