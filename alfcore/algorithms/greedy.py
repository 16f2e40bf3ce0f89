"""Acting by a critic alone: what the Q-learners without an actor share."""

from typing import Literal

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms.off_policy import Critic, OffPolicy
from alfcore.distributions import Categorical, RandomActions, get_mode
from alfcore.nest import Nest
from alfcore.options import Count, Fraction, Positive
from alfcore.search import CEM, ActionOptimizer, RandomSearch
from alfcore.specs import ActionMasks
from alfcore.steps import AlgStep, TimeStep
from alfcore.updates import LinearSchedule, Scheduled

_OPTIMIZERS = {"cem": CEM(), "random": RandomSearch()}


class Greedy(OffPolicy):
    max_grad_norm: Positive | None = 10.0
    batch_size: Count = 128
    updates_per_step: Positive | None = 0.25
    """Updates for each transition that is collected."""
    epsilon: Scheduled = Scheduled(LinearSchedule(1.0, 0.02, until=0.15), Fraction)
    """The chance of a random legal action."""
    dueling: bool = True
    """Learn the value of the observation apart from the advantages of discrete actions."""
    action_optimizer: Literal["cem", "random"] | ActionOptimizer = "cem"
    """Finds the best continuous action. From Python, also a search.CEM or search.RandomSearch."""

    def build(self) -> None:
        super().build()
        self.require_bounded_actions()
        if self.critic_only:
            name = type(self).__name__
            raise ValueError(f"{name} acts by its critic, so no leaf can be critic_only. Use SAC.")
        self.critic = self.build_critic(dueling=self.dueling)
        self.masks = ActionMasks(self.observation_spec, self.action_spec)
        self.random_actions = RandomActions(self.observation_spec, self.action_spec)
        self.state_spec = self.critic.encoder.state_spec
        chosen = self.action_optimizer
        self._optimize = _OPTIMIZERS[chosen] if isinstance(chosen, str) else chosen

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        features, state = self.critic.encoder(self.percept(time_step), state, time_step.is_first())
        return AlgStep(self.best(self.critic, features, time_step.observation)[0], state)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        greedy, state, _ = self.predict_step(time_step, state)
        explores = torch.rand_like(time_step.discount) < self.epsilon
        random = self.random_actions(time_step.observation, len(explores))
        return AlgStep(nest.where(explores, random, greedy), state)

    def best_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        """The largest Q of a step, `[B]`."""
        features, _ = self.critic.encoder(self.percept(time_step), state, time_step.is_first())
        return self.best(self.critic, features, time_step.observation)[1]

    @torch.no_grad()
    def best(self, critic: Critic, features: Tensor, observation: Nest) -> tuple[Nest, Tensor]:
        """The best legal action and its Q. Discrete leaves are exact, given the continuous ones."""
        specs, masks = critic.values.specs, self.masks(observation)

        def completed(floats: list[Tensor]) -> tuple[Nest, Tensor]:
            given = iter(floats)
            leaves = [next(given) if spec.is_continuous else None for spec in specs]
            values = critic.values(features, leaves)
            branches = iter(values.branches)
            for place, (spec, mask) in enumerate(zip(specs, masks, strict=True)):
                if spec.is_discrete:
                    [branch] = next(branches)
                    legal = None if mask is None else mask.expand_as(branch)
                    leaves[place] = get_mode(Categorical(branch, spec, legal))
            [value] = values.expected(critic.values.chances(leaves))
            return nest.pack_sequence_as(self.action_spec, leaves), value

        if not (floats := [spec for spec in specs if spec.is_continuous]):
            return completed([])
        batch = features.shape[:-1], features.device
        return completed(self._optimize(lambda tried: completed(tried)[1], floats, *batch)[0])
