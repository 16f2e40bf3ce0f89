"""Deep Q-networks (Mnih et al. 2015): double, dueling, n-step, prioritised and recurrent."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms.off_policy import OffPolicy, Rate
from alfcore.distributions import Categorical, get_mode
from alfcore.distributions.uniform import RandomActions
from alfcore.nest import Nest
from alfcore.networks.action_values import Values
from alfcore.networks.network import mode
from alfcore.options import Count, Fraction, Positive
from alfcore.specs import ActionMasks
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import LinearSchedule, Scheduled


class State(NamedTuple):
    online: Any
    target: Any


class DQN(OffPolicy):
    """Deep Q-learning, with one branch of values for each element of a discrete action."""

    max_grad_norm: Positive | None = 10.0
    batch_size: Count = 128
    updates_per_step: Positive | None = 0.25
    """Updates for each transition that is collected."""
    n_step: Count = 3
    target_rate: Rate = 0.02
    epsilon: Scheduled = Scheduled(LinearSchedule(1.0, 0.02, until=0.15), Fraction)
    """The chance of a random legal action."""
    huber_delta: Positive | None = None
    """Errors beyond this count linearly, and not by their square."""
    double_q: bool = True
    """Choose the next action with the trained network, and value it with the target."""
    dueling: bool = True
    """Learn the value of the observation apart from the advantages of the actions."""

    def build(self) -> None:
        super().build()
        self.require_actions("discrete actions", lambda leaf: leaf.is_discrete, "SAC or PPO")
        if self.critic_only:
            raise ValueError("DQN acts by its critic, so no leaf can be critic_only. Use SAC.")
        self.critic, self.target = self.build_critic(dueling=self.dueling)
        self.masks = ActionMasks(self.observation_spec, self.action_spec)
        self.random_actions = RandomActions(self.observation_spec, self.action_spec)
        self.state_spec = self.critic.encoder.state_spec
        self.train_state_spec = State(self.state_spec, self.state_spec)

    def initial_train_state(self, stored: Nest, batch_size: int) -> State:
        return State(stored, stored)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        features, state = self.critic.encoder(self.percept(time_step), state, time_step.is_first())
        return AlgStep(self.greedy(self.critic.values(features), time_step.observation), state)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        greedy, state, _ = self.predict_step(time_step, state)
        explores = torch.rand_like(time_step.discount) < self.epsilon
        random = self.random_actions(time_step.observation, len(explores))
        return AlgStep(nest.where(explores, random, greedy), state)

    def value(self, time_step: TimeStep, state: Nest) -> Tensor:
        features, _ = self.critic.encoder(self.percept(time_step), state, time_step.is_first())
        return self.critic.values.of(features, self.predict_step(time_step, state).output)[0]

    def train_step(self, experience: Experience, state: State) -> AlgStep:
        batch, critic, target = self.transitions(experience), self.critic, self.target.network
        with torch.no_grad(), mode(critic, training=False):
            later, target_state = batch.next_features(target.encoder, state.target)
            choosing = values = target.values(later)
            if self.double_q:
                choosing = critic.values(batch.next_features(critic.encoder, state.online)[0])
            best = self.greedy(choosing, batch.next_observation)
            wanted = batch.target(values.expected(critic.values.chances(best))[0])
        features, online_state = batch.features(critic.encoder, state.online)
        [value] = critic.values.of(features, batch.action)
        error = (value - wanted).abs()
        squared = error.clamp_max(self.huber_delta) if self.huber_delta else error
        info = LossInfo({"value": squared * (error - squared / 2)}, {"value": value}, error)
        return AlgStep(features, State(online_state, target_state), info)

    def greedy(self, values: Values, observation: Nest) -> Nest:
        """The best legal action."""
        leaves = zip(
            values.branches, self.critic.values.discrete, self.masks(observation), strict=True
        )
        best = (get_mode(Categorical(branch[0], spec, mask)) for branch, spec, mask in leaves)
        return nest.pack_sequence_as(self.action_spec, best)

    def after_update(self) -> None:
        self.target.follow()
