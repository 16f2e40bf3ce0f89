"""The weight of the entropy bonus in maximum-entropy reinforcement learning."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.distributions import Categorical
from alfcore.nest import Nest


class Entropy(NamedTuple):
    """A policy's entropy and its target. Each is `[..., 2]`: for continuous and discrete leaves."""

    value: Tensor
    target: Tensor


class Temperature(nn.Module):
    """The weight of an entropy bonus, learned so that the entropy meets a target.

    Continuous and discrete leaves of the action have a temperature each. The entropy of a
    continuous leaf is measured as if its bounds were -1 and 1.

    Args:
        action_spec: Any nest of actions with finite bounds.
        initial: Where both temperatures start.
        learn: Whether `loss` trains them.
        continuous_entropy: The target for each continuous element.
        discrete_entropy: The target for discrete leaves, as a share of the most that masks allow.
    """

    def __init__(
        self,
        action_spec: Nest,
        initial: float = 0.2,
        learn: bool = True,
        continuous_entropy: float = -1.0,
        discrete_entropy: float = 0.3,
    ) -> None:
        super().__init__()
        self.log_value = nn.Parameter(torch.full((2,), math.log(initial)), learn)
        floats = [spec for spec in nest.flatten(action_spec) if spec.is_continuous]
        radii = [np.broadcast_to(spec.center_and_radius()[1], spec.shape) for spec in floats]
        self._log_volume = sum(float(np.log(radius[radius > 0]).sum()) for radius in radii)
        self._continuous_target = continuous_entropy * sum(spec.numel for spec in floats)
        self._discrete_share, self._has_floats = discrete_entropy, bool(floats)

    def sample(self, policy: Nest) -> tuple[list[Tensor | Categorical], Entropy]:
        """The leaves of an action for a critic to value, and the policy's entropy.

        Continuous leaves are drawn, with a gradient. Discrete leaves stay distributions, which
        `ActionValues` averages over exactly.
        """
        leaves: list[Tensor | Categorical] = []
        distributions = nest.flatten(policy)
        continuous = discrete = most = self.log_value.new_zeros(distributions[0].batch_shape)
        for leaf in distributions:
            if isinstance(leaf, Categorical):
                discrete, most = discrete + leaf.entropy(), most + leaf.max_entropy()
                leaves.append(leaf)
            else:
                leaves.append(drawn := leaf.rsample())
                continuous = continuous - leaf.log_prob(drawn)
        values = [continuous - self._log_volume, discrete]
        targets = [torch.full_like(most, self._continuous_target), self._discrete_share * most]
        return leaves, Entropy(torch.stack(values, -1), torch.stack(targets, -1))

    def bonus(self, entropy: Entropy) -> Tensor:
        """The temperature times the entropy. Its gradient reaches the policy alone."""
        return (self.log_value.detach().exp() * entropy.value).sum(-1)

    def loss(self, entropy: Entropy) -> Tensor:
        """The loss that lowers a temperature while its entropy is above target, or raises it."""
        return (self.log_value * (entropy.value - entropy.target).detach()).sum(-1)

    def metrics(self, entropy: Entropy) -> dict[str, Tensor]:
        """The whole entropy, and the temperature: that of the continuous leaves, if any."""
        continuous, discrete = self.log_value.detach().exp()
        temperature = continuous if self._has_floats else discrete
        return {"entropy": entropy.value.sum(-1), "temperature": temperature}
