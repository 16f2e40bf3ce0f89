"""ReBRAC (Tarasov et al. 2023), of which TD3+BC (Fujimoto and Gu 2021) is a setting."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import override

from alfcore import ops
from alfcore.algorithms.q_learning.ddpg import TD3
from alfcore.algorithms.toolkit.transitions import Transitions
from alfcore.nest import Nest
from alfcore.networks import MLP, Backbone
from alfcore.options import Count, NonNegative, Rate
from alfcore.steps import Experience, LossInfo


class ReBRAC(TD3):
    """TD3 that stays near the recorded actions, in the actor's loss and in the critic's target.

    It learns from a dataset with rewards, and takes continuous actions with finite bounds.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("Pendulum-v1", seed=0)
        >>> specs = env.observation_spec(), env.action_spec()
        >>> td3_bc = ReBRAC(*specs, actor_penalty=0.4, critic_penalty=0, critic_backbone=None)
        >>> data = alfcore.record(td3_bc, env, episodes=1, explore=True)
        >>> "train/distance" in alfcore.train(td3_bc, data=data, steps=64, progress=False).metrics
        True
    """

    learns_from: ClassVar = "data"

    search_space: ClassVar = {"actor_penalty": {"low": 0.01, "high": 2.0, "log": True}, "noise": []}

    hidden_sizes: Sequence[Count] = (128, 128)
    critic_backbone: Backbone | None = MLP(norm="layer")
    interleave: bool = True
    target_rate: Rate | None = 0.02
    actor_penalty: NonNegative = 0.25
    """The weight of the actor's mean squared distance from the recorded action, beside a Q of size
    1. Raise it if the policy does worse than the data, and lower it if it does no better."""
    critic_penalty: NonNegative = 0.05
    """The same distance at the next step lowers the critic's target by so much reward."""

    @override
    def next_bonus(self, experience: Experience, batch: Transitions, action: Nest) -> Tensor:
        # The row on which an episode was cut off has no recorded action.
        is_known = ~batch.next(experience.time_step.is_last())
        distance = self.distance(action, batch.next(experience.action))
        return self.in_critic_units(-self.critic_penalty * torch.where(is_known, distance, 0.0))

    @override
    def loss_of_action(
        self, experience: Experience, batch: Transitions, action: Nest, q: Tensor
    ) -> LossInfo:
        lowest, distance = q.amin(0), self.distance(action, batch.action)
        size = ops.masked_mean(lowest.detach().abs(), batch.now(experience.valid)).clamp_min(1e-8)
        loss = self.actor_penalty * distance - lowest / size
        return LossInfo({"actor": loss}, {"distance": distance})

    def distance(self, action: Nest, recorded: Nest) -> Tensor:
        """The mean squared difference of two actions, as if their bounds were -1 and 1."""
        inputs = self.critic.values.continuous_inputs
        return (torch.cat(inputs(action), -1) - torch.cat(inputs(recorded), -1)).square().mean(-1)
