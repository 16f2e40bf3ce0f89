"""The base of the Q-learners, which act by their critic and have no actor."""

from torch import Tensor
from typing_extensions import override

from alfcore import nest
from alfcore.algorithms.base.declared import group_option
from alfcore.algorithms.base.neural import Neural
from alfcore.algorithms.base.off_policy import OffPolicy
from alfcore.algorithms.toolkit.critic import Critic
from alfcore.algorithms.toolkit.exploration import EpsilonGreedy
from alfcore.algorithms.toolkit.option_groups import (
    ActionOptimizerOptions,
    CriticOptions,
    TargetOptimizerOptions,
)
from alfcore.nest import Nest
from alfcore.networks.values.action_values import is_table, q_table
from alfcore.options import Count, Fraction, Positive
from alfcore.search import CEM, RandomSearch
from alfcore.specs import ActionMasks
from alfcore.steps import AlgStep, TimeStep
from alfcore.updates import LinearSchedule, Scheduled

_OPTIMIZERS = {"cem": CEM(), "random": RandomSearch()}


class QLearning(CriticOptions, OffPolicy):
    """The base of algorithms that take their critic's best action, and explore epsilon-greedily.

    A subclass defines `train_step`. It takes continuous actions if it has `ActionOptimizerOptions`,
    and a distributional critic if it has `ValueHeadOptions`.
    """

    max_grad_norm: Positive | None = 10.0
    batch_size: Count = 128
    updates_per_step: Positive | None = 0.25
    epsilon: Scheduled = Scheduled(LinearSchedule(1.0, 0.02, until=0.15), Fraction)
    """The probability of a random legal action."""
    dueling: bool = True
    """Learn the value of the observation apart from the advantages of discrete actions."""

    @override
    def build(self) -> None:
        super().build()
        name = type(self).__name__
        optimizer = group_option(self, ActionOptimizerOptions, "action_optimizer")
        if optimizer is None:
            self.require_actions("discrete actions", lambda leaf: leaf.is_discrete, "SAC or QTOpt")
        self.require_bounded_actions()
        if self.critic_only:
            raise ValueError(f"{name} acts by its critic, so no leaf can be critic_only. Use SAC.")
        if group_option(self, Neural, "backbone") and group_option(
            self, CriticOptions, "critic_backbone"
        ):
            raise ValueError(
                f"{name} has only a critic. Give backbone or critic_backbone, not both."
            )
        self.critic = self.build_critic(dueling=self.dueling)
        self.masks = ActionMasks(self.observation_spec, self.action_spec)
        self.epsilon_greedy = EpsilonGreedy(self.observation_spec, self.action_spec)
        self.state_spec = self.critic.encoder.state_spec
        self._optimizer, self._target_optimizer = (
            _OPTIMIZERS[given] if isinstance(given, str) else given
            for given in (optimizer, group_option(self, TargetOptimizerOptions, "target_optimizer"))
        )

    @override
    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        critic = self.critic
        first = time_step.is_first() if nest.flatten(self.state_spec) else None
        features, state = critic.encoder(self.percept(time_step), state, first)
        if self._is_plain(critic) and features.ndim == 2:  # which needs none of `best`'s outputs
            return AlgStep(q_table(critic.values, features).argmax(1), state)
        action, _ = self.best(critic, features, time_step.observation)
        return AlgStep(action, state)

    @override
    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        greedy, state, _ = self.predict_step(time_step, state)
        return AlgStep(self.epsilon_greedy(greedy, time_step, self.epsilon), state)

    def best_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        """The largest Q of a step, `[B]`."""
        features, _ = self.critic.encoder(self.percept(time_step), state, time_step.is_first())
        _, outputs = self.best(self.critic, features, time_step.observation)
        return self.unscaled(self.critic.values.mean(outputs))

    def best(self, critic: Critic, features: Tensor, observation: Nest) -> tuple[Nest, Tensor]:
        """`Critic.best` for a critic or its target, under the masks of the observation."""
        return critic.best(features, self.masks(observation), self._optimizer)

    def best_for_target(
        self, critic: Critic, features: Tensor, observation: Nest
    ) -> tuple[Nest, Tensor]:
        """As `best`, but by the `target_optimizer` if there is one."""
        if self._target_optimizer is None:
            return self.best(critic, features, observation)
        return critic.best(features, self.masks(observation), self._target_optimizer)

    def _is_plain(self, critic: Critic) -> bool:
        """Whether the best action is the highest entry of a table, and no subclass has a say."""
        is_usual = type(self).best is QLearning.best and type(critic) is Critic
        return is_usual and not self.masks and is_table(critic.values)
