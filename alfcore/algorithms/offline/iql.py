"""Implicit Q-learning (Kostrikov et al. 2022)."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch

from alfcore.algorithms.base.q_actor import Features, QActingState, QActorCritic, QTrainState
from alfcore.distributions import compute_log_probability
from alfcore.networks import Heads, mode, without_keys
from alfcore.options import Count, Fraction, NonNegative, Positive
from alfcore.specs import clip_to_spec
from alfcore.steps import AlgStep, Experience, TimeStep


class IQL(QActorCritic):
    """Implicit Q-learning: it imitates the better recorded actions, and never values others.

    It learns from a dataset with rewards, and takes any actions with finite bounds.
    """

    learns_from: ClassVar = "data"

    search_space: ClassVar = {"expectile": [0.7, 0.8, 0.9], "advantage_weight": [1.0, 3.0, 10.0]}

    hidden_sizes: Sequence[Count] = (128, 128)
    heads: Heads = "normal"
    """The distribution of continuous actions. From Python, also heads by action path."""
    expectile: Fraction = 0.8
    """The expectile of the Q-values that V learns: 0.5 is their mean, and near 1 their best."""
    advantage_weight: NonNegative = 3.0
    """An action is imitated with the weight exp(advantage_weight x advantage)."""
    max_weight: Positive = 100.0
    """The largest weight with which an action is imitated."""

    def build(self) -> None:
        super().build()
        self.require_density(self.heads)
        self.build_actor_and_critic(self.heads)
        self.state_value = self.scalar_network(self.critic.encoder.output_size, critic=True)

    def rollout_step(self, time_step: TimeStep, state: QActingState) -> AlgStep:
        step = super().rollout_step(time_step, state)
        return step._replace(output=clip_to_spec(step.output, self.action_spec))

    def train_step(self, experience: Experience, state: QTrainState) -> AlgStep:
        batch, critic, target = self.transitions(experience), self.critic, self.target.network
        with torch.no_grad(), mode(target, training=False), mode(self.state_value, training=False):
            target_features, _ = batch.features(target.encoder, state.next_critic)
            next_features, next_critic = batch.next_features(target.encoder, state.next_critic)
            q = target.values.of(target_features, batch.action).amin(0)
            returns = batch.target(self.state_value(without_keys(next_features)))

        # Q fits the reward plus the next V, and V fits an upper expectile of Q.
        features, critic_state = batch.features(critic.encoder, state.critic)
        advantage = q - self.state_value(without_keys(target_features))
        asymmetry = torch.where(advantage > 0, self.expectile, 1 - self.expectile)

        # The actor imitates each action with a weight that grows with its advantage.
        actor_features, actor_state = batch.features(self.actor.encoder, state.actor)
        policy = self.actor(actor_features, batch.observation)
        log_prob = compute_log_probability(policy, batch.action)
        log_weight = (self.advantage_weight * advantage).clamp_max(math.log(self.max_weight))

        outputs = critic.values.outputs(features, batch.action)
        info = critic.loss(outputs, critic.head.target_for(returns)).with_losses(
            value=asymmetry * advantage.square(), actor=-log_weight.detach().exp() * log_prob
        )
        state = QTrainState(actor_state, critic_state, state.next_actor, next_critic)
        return AlgStep(Features(actor_features, features), state, info)
