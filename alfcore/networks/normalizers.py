"""Running normalisers. Calling one reads its statistics; only `update` writes them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks.encoders import leaf_kind
from alfcore.ops.returns import running_sum
from alfcore.ops.statistics import masked_moments
from alfcore.specs import TensorSpec
from alfcore.specs.masks import is_for_networks
from alfcore.specs.tensor_spec import Dims
from alfcore.steps import TimeStep


class Normalizer(nn.Module):
    """Standardises a tensor by the mean and deviation of all it was updated with.

    It starts as the identity. An element that has not varied is shifted but not scaled.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    deviation: Tensor

    def __init__(self, shape: Dims = (), clip: float = 10.0) -> None:
        super().__init__()
        self.clip = clip
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", TensorSpec(shape).zeros())
        self.register_buffer("variance", TensorSpec(shape).zeros())
        self.register_buffer("deviation", TensorSpec(shape).ones())

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.deviation).clamp(-self.clip, self.clip)

    @torch.no_grad()
    def update(self, values: Tensor, valid: Tensor) -> None:
        """Take in `values`, `[*outer, *shape]`, where `valid`, `[*outer]`, is true."""
        shift, variance = masked_moments(values - self.mean, valid)
        self.count += valid.sum()
        share = valid.sum() / self.count.clamp_min(1)
        # The variances of two groups merge as in Chan et al. (1979).
        self.variance += share * (variance - self.variance + (1 - share) * shift.square())
        self.mean += share * shift
        deviation = self.variance.sqrt()
        is_rounding = deviation <= 1e-6 * self.mean.abs() + 1e-12
        self.deviation.copy_(torch.where(is_rounding, 1.0, deviation))


class ObservationNormalizer(nn.Module):
    """A `Normalizer` for each leaf of quantities. Images, categories and masks pass through."""

    def __init__(self, spec: Nest, clip: float = 10.0) -> None:
        super().__init__()
        self.positions, self.leaves = [], nn.ModuleList()
        for position, (path, leaf) in enumerate(nest.flatten_with_path(spec)):
            is_read = not isinstance(spec, Mapping) or is_for_networks(path)
            if leaf_kind(leaf) == "quantity" and is_read:
                self.positions.append(position)
                self.leaves.append(Normalizer(leaf.shape, clip))
        self.output_spec = self._map(spec, lambda _, leaf: TensorSpec(leaf.shape))

    def forward(self, observation: Nest) -> Any:
        return self._map(observation, lambda normalizer, leaf: normalizer(leaf))

    def update(self, observation: Nest, valid: Tensor) -> None:
        self._map(observation, lambda normalizer, leaf: normalizer.update(leaf, valid))

    def _map(self, observation: Nest, func: Any) -> Nest:
        flat = nest.flatten(observation)
        for position, normalizer in zip(self.positions, self.leaves, strict=True):
            flat[position] = func(normalizer, flat[position])
        return nest.pack_sequence_as(observation, flat)


class RewardNormalizer(nn.Module):
    """Divides rewards by the deviation of their discounted running sum (Engstrom et al. 2020).

    That keeps values near unit scale. The running sum, one number for each environment, is state
    that the caller carries through `accumulate`.
    """

    state_spec = TensorSpec(())

    def __init__(self, gamma: float, clip: float = 10.0) -> None:
        super().__init__()
        self.gamma, self.returns = gamma, Normalizer((), clip)

    def forward(self, reward: Tensor) -> Tensor:
        return (reward / self.returns.deviation).clamp(-self.returns.clip, self.returns.clip)

    def accumulate(self, time_step: TimeStep, state: Tensor) -> Tensor:
        """The running sum up to and including a step with a scalar reward."""
        return torch.where(time_step.is_first(), 0.0, self.gamma * state + time_step.reward)

    def update(self, time_step: TimeStep, state: Tensor, valid: Tensor) -> None:
        """Take in the valid transitions of a sequence, from the state that went into it, `[B]`."""
        kept = self.gamma * ~time_step.is_first()
        rewards = torch.where(time_step.is_first(), 0.0, time_step.reward)
        sums = running_sum(torch.cat([state[None], rewards]), torch.cat([0 * kept[:1], kept]))
        self.returns.update(sums[2:], valid[:-1])
