"""Two ways to keep what a critic predicts near unit size, whatever the size of the rewards."""

from typing import Any

import torch
from torch import Tensor, nn

from alfcore.networks.inputs.normalizers import Normalizer
from alfcore.ops import running_sum
from alfcore.steps import TimeStep

_FOLLOWED_ENVS = 32
"""So many environments are sample enough, and a buffer cannot grow with their number."""
_LEAST_SPREAD = 1e-4
"""Of the targets, relative to their size. Any less is mostly the rounding of float32."""


class ReturnScale(nn.Module):
    """The number that replayed rewards are divided by, as in SimbaV2 (Lee et al. 2025).

    It follows the discounted sum of each episode's rewards so far. The scale, `value`, is that
    sum's standard deviation, or more where the largest sum would else be above `limit`. It is 1
    until there has been a reward.

    Args:
        gamma: The discount factor.
        limit: No sum so far, divided by the scale, is larger than this in size.
    """

    value: Tensor
    sums: Tensor
    largest: Tensor

    def __init__(self, gamma: float, limit: float = 5.0) -> None:
        super().__init__()
        self.gamma, self.limit, self.statistics = gamma, limit, Normalizer()
        self.register_buffer("value", torch.ones(()))
        self.register_buffer("sums", torch.zeros(_FOLLOWED_ENVS))
        self.register_buffer("largest", torch.zeros(()))

    @torch.no_grad()
    def update(self, steps: TimeStep, valid: Tensor) -> None:
        """Take in the next `[T, B]` steps, with scalar rewards. Row 0 was the last one before."""
        followed = slice(min(valid.shape[1], _FOLLOWED_ENVS))
        counts = valid[:-1, followed]
        goes_on = ~steps.is_first()[:, followed]
        so_far = self.sums[None, followed] * goes_on[:1]
        terms = torch.cat([so_far, steps.reward[1:, followed] * counts])
        sums = running_sum(terms, self.gamma * goes_on)
        self.sums[followed] = sums[-1]
        self.statistics.update(sums[1:], counts)
        self.largest.clamp_(min=sums.abs().max())
        scale = torch.maximum(self.statistics.variance.sqrt(), self.largest / self.limit)
        self.value.copy_(torch.where(scale > 0, scale, 1.0))


class PopArt(nn.Module):
    """A value head whose layer learns standardised values (van Hasselt et al. 2016).

    Its outputs are in the units of the targets. When their statistics move, the layer is adjusted,
    so that no prediction changes.

    Args:
        layer: The linear layer that gives a value.
        rate: The weight of each new batch of targets in the statistics.
    """

    mean: Tensor
    deviation: Tensor
    updates: Tensor

    def __init__(self, layer: nn.Linear, rate: float = 0.05) -> None:
        super().__init__()
        self.layer, self.rate = layer, rate
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("deviation", torch.ones(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, features: Tensor) -> Any:
        return self.mean + self.deviation * self.layer(features)

    @torch.no_grad()
    def update(self, targets: Tensor) -> None:
        """Move the statistics towards those of `targets`, `[N]`, unless all of those are equal."""
        batch_mean = targets.mean()
        variance = (targets - batch_mean).square().mean()
        if not variance.sqrt() > _LEAST_SPREAD * batch_mean.abs():
            return
        share = (1 / self.updates.add_(1)).clamp_min(self.rate)
        shift = batch_mean - self.mean
        variance = torch.lerp(self.deviation.square(), variance + (1 - share) * shift**2, share)
        mean, deviation = self.mean + share * shift, variance.sqrt()
        self.layer.weight.mul_(self.deviation / deviation)
        self.layer.bias.mul_(self.deviation).add_(self.mean - mean).div_(deviation)
        self.mean.copy_(mean)
        self.deviation.copy_(deviation)
