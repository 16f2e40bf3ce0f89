"""Implicit Q-learning (Kostrikov et al. 2022)."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch

from alfcore.algorithms.q_actor import Features, QActor, State, TrainState
from alfcore.distributions import compute_log_probability, sample_action_distribution
from alfcore.networks.heads import Heads
from alfcore.options import Count, Fraction, NonNegative, Positive
from alfcore.specs import clip_to_spec
from alfcore.steps import AlgStep, Experience, TimeStep


class IQL(QActor):
    """Implicit Q-learning: it imitates the better recorded actions, and never values others."""

    learns_from: ClassVar = "data"

    hidden_sizes: Sequence[Count] = (128, 128)
    heads: Heads = "normal"
    """The distribution of continuous actions. From Python, also heads by action path."""
    expectile: Fraction = 0.8
    """Of the Q-values, for a state's value: 0.5 is their mean, and near 1 their best."""
    advantage_weight: NonNegative = 3.0
    """An action is imitated with the weight exp(advantage_weight x advantage)."""
    max_weight: Positive = 100.0
    """The limit of that weight."""

    def build(self) -> None:
        super().build()
        self.require_density(self.heads)
        self.build_actor_and_critic(self.heads)
        self.state_value = self.scalar_network(self.critic.encoder.output_spec.numel)

    def rollout_step(self, time_step: TimeStep, state: State) -> AlgStep:
        policy, state = self.action_distribution(time_step, state)
        return AlgStep(clip_to_spec(sample_action_distribution(policy), self.action_spec), state)

    def train_step(self, experience: Experience, state: TrainState) -> AlgStep:
        batch, target = self.transitions(experience), self.target.network
        with torch.no_grad():
            now, _ = batch.features(target.encoder, state.next_critic)
            later, next_critic = batch.next_features(target.encoder, state.next_critic)
            taken, next_value = target.values.of(now, batch.action).amin(0), self.state_value(later)
        judged, critic_state = batch.features(self.critic.encoder, state.critic)
        advantage = taken - self.state_value(now)
        side = torch.where(advantage > 0, self.expectile, 1 - self.expectile)

        seen, actor_state = batch.features(self.actor.encoder, state.actor)
        log_prob = compute_log_probability(self.actor(seen, batch.observation), batch.action)
        log_weight = (self.advantage_weight * advantage).clamp_max(math.log(self.max_weight))
        info = self.critic_loss(batch, judged, next_value).with_losses(
            value=side * advantage.square(), actor=-log_weight.detach().exp() * log_prob
        )
        state = TrainState(actor_state, critic_state, state.next_actor, next_critic)
        return AlgStep(Features(seen, judged), state, info)
