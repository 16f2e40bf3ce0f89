"""Conservative Q-learning (Kumar et al. 2020)."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import override

from alfcore import nest
from alfcore.algorithms.base.q_actor import QTrainState
from alfcore.algorithms.q_learning.sac import SAC
from alfcore.distributions import SquashedNormal
from alfcore.nest import Nest
from alfcore.networks import mode
from alfcore.options import Count, NonNegative
from alfcore.specs import ActionMasks
from alfcore.steps import AlgStep, Experience


class CQL(SAC):
    """SAC whose critics value the recorded action above the others, unless rewards say otherwise.

    It learns from a dataset with rewards, and takes any actions with finite bounds. It is exact and
    cheap for discrete ones.
    """

    learns_from: ClassVar = "data"

    search_space: ClassVar = {"conservatism": {"low": 0.1, "high": 10.0, "log": True}}

    hidden_sizes: Sequence[Count] = (128, 128)
    conservatism: NonNegative = 1.0
    """The weight of the gap between a soft maximum of Q and the recorded action's Q. It suits
    rewards of about 1."""
    action_samples: Count = 4
    """The soft maximum over continuous actions draws so many from the policy, and as many
    uniformly."""

    @override
    def build(self) -> None:
        super().build()
        self.masks = ActionMasks(self.observation_spec, self.action_spec)

    @override
    def train_step(self, experience: Experience, state: QTrainState) -> AlgStep:
        step, batch = super().train_step(experience, state), self.transitions(experience)
        features, values = step.output, self.critic.values
        with torch.no_grad(), mode(self.actor, training=False):
            floats, log_density = self.candidates(self.actor(features.actor, batch.observation))
        with mode(values, training=False):  # so that BatchNorm treats both terms alike
            highest = values.soft_maximum(features.critic, floats, self.masks(batch.observation))
            recorded = values.of(features.critic, batch.action)
        if floats:  # the integral over them, by importance sampling
            highest = (highest - log_density).logsumexp(1) - math.log(2 * self.action_samples)
        gap = highest - recorded  # [critics, W, B]
        critic_loss = step.info.losses["critic"] + self.conservatism * gap.sum(0)
        info = step.info.with_losses(critic=critic_loss).with_metrics(gap=gap.mean(0))
        return step._replace(info=info)

    def candidates(self, policy: Nest) -> tuple[list[Tensor], Tensor | float]:
        """K draws of each continuous leaf, `[K, W, B, ...]`, and their log-density, `[K, W, B]`."""
        floats: list[Tensor] = []
        log_density: Tensor | float = 0.0
        for leaf in nest.flatten(policy):
            if isinstance(leaf, SquashedNormal):
                own = leaf.rsample((self.action_samples,))
                uniform = leaf.spec.sample(
                    (self.action_samples, *leaf.batch_shape), None, own.device
                )
                of_own = leaf.log_prob(own)
                of_uniform = torch.full_like(of_own, leaf.uniform_log_density)
                floats.append(torch.cat([own, uniform]))
                log_density = log_density + torch.cat([of_own, of_uniform])
        return floats, log_density
