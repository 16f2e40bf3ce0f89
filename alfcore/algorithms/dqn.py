"""Deep Q-networks (Mnih et al. 2015), and QT-Opt (Kalashnikov et al. 2018)."""

from typing import Any, ClassVar, NamedTuple

import torch

from alfcore.algorithms.greedy import Greedy
from alfcore.algorithms.off_policy import Rate
from alfcore.nest import Nest
from alfcore.networks import Target
from alfcore.networks.network import mode
from alfcore.options import Count, Positive
from alfcore.steps import AlgStep, Experience, LossInfo


class State(NamedTuple):
    online: Any
    target: Any


class DQN(Greedy):
    """Deep Q-learning, with one branch of values for each element of a discrete action."""

    omitted_options: ClassVar = {"action_optimizer"}

    n_step: Count = 3
    target_rate: Rate = 0.02
    huber_delta: Positive | None = None
    """Errors beyond this count linearly, and not by their square."""
    double_q: bool = True
    """Choose the next action with the trained network, and value it with the target."""

    def build(self) -> None:
        if "action_optimizer" not in self.options:
            self.require_actions("discrete actions", lambda leaf: leaf.is_discrete, "SAC or QTOpt")
        super().build()
        self.target = Target(self.critic, self.target_rate, self.target_every)
        self.train_state_spec = State(self.state_spec, self.state_spec)

    def initial_train_state(self, stored: Nest, batch_size: int) -> State:
        return State(stored, stored)

    value = Greedy.best_value

    def train_step(self, experience: Experience, state: State) -> AlgStep:
        batch, critic, target = self.transitions(experience), self.critic, self.target.network
        with torch.no_grad(), mode(critic, training=False):
            later, target_state = batch.next_features(target.encoder, state.target)
            if self.double_q:
                seen, _ = batch.next_features(critic.encoder, state.online)
                best, _ = self.best(critic, seen, batch.next_observation)
                [next_value] = target.values.of(later, best)
            else:
                _, next_value = self.best(target, later, batch.next_observation)
        features, online_state = batch.features(critic.encoder, state.online)
        [value] = critic.values.of(features, batch.action)
        error = (value - batch.target(next_value)).abs()
        squared = error.clamp_max(self.huber_delta) if self.huber_delta else error
        info = LossInfo({"value": squared * (error - squared / 2)}, {"value": value}, error)
        return AlgStep(features, State(online_state, target_state), info)


class QTOpt(DQN):
    """Double Q-learning in which an optimiser finds the best continuous action."""

    omitted_options: ClassVar = set()

    n_step: Count = 1
    updates_per_step: Positive | None = 0.5
