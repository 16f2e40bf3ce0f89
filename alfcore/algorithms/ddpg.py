"""Deterministic policy gradients: DDPG (Lillicrap et al. 2016) and TD3 (Fujimoto et al. 2018)."""

import math
from typing import Any

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms.q_actor import Features, QActor, State, TrainState
from alfcore.distributions import get_mode
from alfcore.nest import Nest
from alfcore.networks import Target
from alfcore.options import Count, Fraction, NonNegative
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.specs.tensor_spec import as_operand
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import Phase, Scheduled


class DDPG(QActor):
    """Deep deterministic policy gradient: an actor that follows the slope of its critic."""

    critics: Count = 1
    noise: Scheduled = Scheduled(0.1)
    """The deviation of the noise on actions, in units of half their range."""
    noise_correlation: Fraction = 0.0
    """Between the noise of successive steps. Above 0 it is an Ornstein-Uhlenbeck process."""
    target_noise: NonNegative = 0.0
    """The deviation of the noise on the next action, which is cut off at 2.5 times that."""
    actor_delay: Count = 1
    """Updates of the critic for each of the actor and the targets."""

    def build(self) -> None:
        super().build()
        self.require_actions("continuous actions", lambda leaf: leaf.is_continuous, "SAC or PPO")
        self.build_actor_and_critic("deterministic")
        self.target_actor = Target(self.actor, self.target_rate, self.target_every)
        if self.noise_correlation:
            noise = nest.map_structure(lambda spec: TensorSpec(spec.shape), self.action_spec)
            self.state_spec = self.state_spec._replace(noise=noise)

    def rollout_step(self, time_step: TimeStep, state: State) -> AlgStep:
        action, state, _ = self.predict_step(time_step, state)
        noise = nest.map_structure(torch.randn_like, action)
        if kept := self.noise_correlation:
            moved = nest.map_structure(
                lambda old, new: kept * old + math.sqrt(1 - kept**2) * new, state.noise, noise
            )
            state = state._replace(noise=(noise := nest.where(time_step.is_first(), noise, moved)))
        return AlgStep(self._perturbed(action, noise, self.noise), state)

    def train_step(self, experience: Experience, state: TrainState) -> AlgStep:
        """The critic's loss. The output holds its features."""
        batch = self.transitions(experience)
        actor, target = self.target_actor.network, self.target.network
        later, next_actor = batch.next_features(actor.encoder, state.next_actor)
        action = get_mode(actor(later, batch.next_observation))
        if self.target_noise:
            noise = nest.map_structure(lambda leaf: torch.randn_like(leaf).clamp(-2.5, 2.5), action)
            action = self._perturbed(action, noise, self.target_noise)
        later, next_critic = batch.next_features(target.encoder, state.next_critic)
        judged, critic_state = batch.features(self.critic.encoder, state.critic)
        info = self.critic_loss(batch, judged, target.values.of(later, action).amin(0))
        state = TrainState(state.actor, critic_state, next_actor, next_critic)
        return AlgStep(Features((), judged), state, info)

    def actor_step(self, experience: Experience, state: TrainState) -> AlgStep:
        batch = self.transitions(experience)
        seen, actor_state = batch.features(self.actor.encoder, state.actor)
        with torch.no_grad():
            judged, critic_state = batch.features(self.critic.encoder, state.critic)
        value = self.critic.values.of(judged, get_mode(self.actor(seen, batch.observation)))[0]
        state = state._replace(actor=actor_state, critic=critic_state)
        return AlgStep(Features(seen, judged), state, LossInfo({"actor": -value}))

    def phases(self) -> list[Phase]:
        others: list[Any] = [self.critic, *self.parameters_apart_from(self.actor)]
        source = self.replay()
        slower = self.replay(
            updates_per_step=source.updates_per_step / self.actor_delay, priorities=None
        )
        return [
            self.phase(
                name="critic",
                source=source,
                updates=[self.update_for(others)],
                after_update=None,
            ),
            self.phase(
                name="actor",
                step=self.actor_step,
                source=slower,
                updates=[self.update_for([self.actor])],
            ),
        ]

    def _perturbed(self, action: Nest, noise: Nest, scale: Tensor | float) -> Nest:
        def add(spec: BoundedTensorSpec, leaf: Tensor, unit: Tensor) -> Tensor:
            return spec.clip(leaf + scale * as_operand(spec.center_and_radius()[1], leaf) * unit)

        return nest.map_structure(add, self.action_spec, action, noise)


class TD3(DDPG):
    """Twin delayed DDPG: two critics, noise on the next action, and a slower actor."""

    critics: Count = 2
    target_noise: NonNegative = 0.2
    actor_delay: Count = 2
