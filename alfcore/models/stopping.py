"""Early stopping, for each member of an ensemble."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SMOOTHING = 0.95
# A fresh optimizer first undoes some of the last fit, so these checks stop no member.
_GRACE = 8


class EarlyStopping:
    """A member stops once the moving average of its validation loss rises.

    Args:
        parameters: Each has the members on its first axis, unless there is only one loss.
        losses: `[members]`, before any training.
    """

    def __init__(self, parameters: Sequence[Tensor], losses: Tensor) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]
        self._best = [parameter.clone() for parameter in self._parameters]
        self._average, self._lowest, self._checks = losses, losses, 0
        self.is_active = torch.ones_like(losses, dtype=torch.bool)

    @property
    def is_over(self) -> bool:
        return not self.is_active.any()

    def check(self, losses: Tensor) -> None:
        improved = self.is_active & (losses < self._lowest)
        self._lowest = torch.where(improved, losses, self._lowest)
        for best, parameter in zip(self._best, self._parameters, strict=True):
            best.copy_(torch.where(improved.view(-1, *[1] * (best.ndim - 1)), parameter, best))
        average = self._average.lerp(losses, 1 - _SMOOTHING)
        self._checks += 1
        if self._checks > _GRACE:
            self.is_active &= average <= self._average
        self._average = average

    def restore(self) -> None:
        """Give each member the best weights that it had before it stopped."""
        for best, parameter in zip(self._best, self._parameters, strict=True):
            parameter.copy_(best)
