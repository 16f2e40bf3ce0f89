"""The base of the algorithms that learn Q-values, from replay or from rollouts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from typing_extensions import override

from alfcore.algorithms.base.declared import group_option
from alfcore.algorithms.base.neural import Neural
from alfcore.algorithms.toolkit.critic import Critic
from alfcore.algorithms.toolkit.option_groups import RewardOptions, ValueHeadOptions
from alfcore.networks import ActionValues, EncodingNetwork, ReturnScale
from alfcore.steps import Experience, TimeStep


class ValueBased(Neural):
    """The base of algorithms with a critic of actions.

    A subclass calls `build_critic` in `build`. If it has `RewardOptions`, `with_scalar_reward`
    gives rewards in the critic's units, and `unscaled` turns values back into the environment's.
    """

    @override
    def build(self) -> None:
        super().build()
        is_scaled = group_option(self, RewardOptions, "normalize_rewards")
        self.return_scale = ReturnScale(self.gamma) if is_scaled else None

    def build_encoder(self, ignore: Sequence[str] = ()) -> EncodingNetwork:
        """The network from a percept to the features that a backbone reads.

        It encodes each leaf that is not under a path of `ignore`. With memory it adds one layer and
        the core, and the encoded leaves stay beside the core's output. If the action has a
        `PointerSpec`, the features are `Keyed`.
        """
        options = self.encoder_options()
        options.update(hidden_sizes=self.hidden_sizes[:1] if self.memory else (), backbone=None)
        options.update(ignore=ignore, pointers=self.action_spec)
        return EncodingNetwork(self.percept_spec, shortcut=True, **options)

    def build_critic(self, **options: Any) -> Critic:
        """A critic with the algorithm's backbone and value head.

        Args:
            options: Arguments for `ActionValues`, such as `members=2`.
        """
        encoder = self.build_encoder()
        values = ActionValues(encoder.output_size, self.action_spec, **self.q_options() | options)
        return Critic(encoder, values)

    def q_options(self) -> dict[str, Any]:
        """The arguments of `ActionValues` that the options give: its backbone and its head."""
        head = group_option(self, ValueHeadOptions, "value_head")
        return self.backbone_options(critic=True) | {"head": head}

    @override
    def with_scalar_reward(self, time_step: TimeStep) -> TimeStep:
        steps = super().with_scalar_reward(time_step)
        return steps._replace(reward=self.in_critic_units(steps.reward))

    def in_critic_units(self, reward: Tensor) -> Tensor:
        """A reward of the environment, in the units of the critic."""
        return reward if self.return_scale is None else reward / self.return_scale.value

    def unscaled(self, value: Tensor) -> Tensor:
        """A value of the critic, in the units of the environment's rewards."""
        return value if self.return_scale is None else value * self.return_scale.value

    @override
    def after_iteration(self, experience: Experience) -> None:
        super().after_iteration(experience)
        if self.return_scale is not None:
            steps = super().with_scalar_reward(experience.time_step)
            self.return_scale.update(steps, experience.valid)
