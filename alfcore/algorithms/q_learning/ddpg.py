"""Deterministic policy gradients: DDPG (Lillicrap et al. 2016) and TD3 (Fujimoto et al. 2018)."""

from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import override

from alfcore import nest
from alfcore.algorithms.base.q_actor import Features, QActingState, QActorCritic, QTrainState
from alfcore.algorithms.toolkit.exploration import ActionNoise
from alfcore.algorithms.toolkit.option_groups import ActorOptions
from alfcore.algorithms.toolkit.transitions import Transitions
from alfcore.distributions import get_mode
from alfcore.nest import Nest
from alfcore.networks import mode
from alfcore.options import Count, Fraction, NonNegative
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import Phase, Scheduled

_TARGET_NOISE_LIMIT = 2.5  # in standard deviations: the paper's 0.5 for a deviation of 0.2


class DDPG(ActorOptions, QActorCritic):
    """Deep deterministic policy gradient: an actor that follows the slope of its critic.

    It is off-policy, and takes continuous actions with finite bounds.
    """

    search_space: ClassVar = {"noise": [0.05, 0.1, 0.3]}

    critics: Count = 1
    noise: Scheduled = Scheduled(0.1)
    """The standard deviation of the exploration noise, in units of half the action's range."""
    noise_correlation: Fraction = 0.0
    """The correlation of successive steps' noise. Above 0 it is an Ornstein-Uhlenbeck process."""
    target_noise: NonNegative = 0.0
    """The standard deviation of the noise on a target's action, which is cut at 2.5 times that."""
    interleave: bool = False
    """Follow the paper's schedule: the actor is updated right after the critic, on the same batch.
    Otherwise each round makes all the critic's updates first, and then the actor's."""

    @override
    def build(self) -> None:
        super().build()
        self.require_actions("continuous actions", lambda leaf: leaf.is_continuous, "SAC or PPO")
        self.build_actor_and_critic("deterministic")
        self.target_actor = self.build_target(self.actor)
        self.action_noise = ActionNoise(self.action_spec, self.noise_correlation, self.noise_hold)
        self.state_spec = self.state_spec._replace(noise=self.action_noise.state_spec)

    @override
    def rollout_step(self, time_step: TimeStep, state: QActingState) -> AlgStep:
        action, state, _ = self.predict_step(time_step, state)
        action, noise = self.action_noise(action, time_step, self.noise, state.noise)
        return AlgStep(action, state._replace(noise=noise))

    @override
    def train_step(self, experience: Experience, state: QTrainState) -> AlgStep:
        """The critic's loss. The output holds the critic's features."""
        batch, critic = self.transitions(experience), self.critic
        target_actor, target_encoder = self.target_actor.network, self.target.network.encoder
        with torch.no_grad(), mode(target_actor, training=False):
            next_features, next_actor = batch.next_features(target_actor.encoder, state.next_actor)
            next_action = get_mode(target_actor(next_features, batch.next_observation))
        if self.target_noise:
            limit = _TARGET_NOISE_LIMIT
            noise = nest.map_structure(
                lambda a: torch.randn_like(a).clamp(-limit, limit), next_action
            )
            next_action = self.action_noise.add(next_action, noise, self.target_noise)
        next_features, next_critic = batch.next_features(target_encoder, state.next_critic)
        features, critic_state = batch.features(critic.encoder, state.critic)
        outputs, next_outputs = self.q_outputs(features, batch.action, next_features, next_action)
        bonus = self.next_bonus(experience, batch, next_action)
        info = critic.loss(outputs, critic.bellman_target(batch, next_outputs, bonus))
        state = QTrainState(state.actor, critic_state, next_actor, next_critic)
        return AlgStep(Features((), features), state, info)

    def actor_step(self, experience: Experience, state: QTrainState) -> AlgStep:
        """The actor's loss. The output holds the actor's and the critic's features."""
        batch = self.transitions(experience)
        actor_features, actor_state = batch.features(self.actor.encoder, state.actor)
        with torch.no_grad():
            features, critic_state = batch.features(self.critic.encoder, state.critic)
        action = get_mode(self.actor(actor_features, batch.observation))
        info = self.loss_of_action(experience, batch, action, self.critic.score(features, action))
        state = state._replace(actor=actor_state, critic=critic_state)
        return AlgStep(Features(actor_features, features), state, info)

    def next_bonus(self, experience: Experience, batch: Transitions, action: Nest) -> Tensor | None:
        """What the target adds to the value of the next `action`, `[W, B]`: by default nothing."""
        return None

    def loss_of_action(
        self, experience: Experience, batch: Transitions, action: Nest, q: Tensor
    ) -> LossInfo:
        """From the actor's action and each critic's Q for it, `[critics, W, B]`."""
        return LossInfo({"actor": -q[0]})

    @override
    def phases(self) -> list[Phase]:
        source = self.replay()
        critic = self.update_for([self.critic, *self.parameters_apart_from(self.actor)])
        if self.interleave:
            actor = self.update_for(
                [self.actor],
                step=self.actor_step,
                every=self.actor_delay,
                after_update=self.after_update,
            )
            return [self.phase(source=source, updates=[critic, actor], after_update=None)]
        rate = source.updates_per_step / self.actor_delay
        slower, actor = (
            self.replay(updates_per_step=rate, priorities=None),
            self.update_for([self.actor]),
        )
        return [
            self.phase(name="critic", source=source, updates=[critic], after_update=None),
            self.phase(name="actor", step=self.actor_step, source=slower, updates=[actor]),
        ]


class TD3(DDPG):
    """Twin delayed DDPG: two critics, noise on the target's action, and a delayed actor.

    It is off-policy, and takes continuous actions with finite bounds.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("Pendulum-v1", seed=0)
        >>> specs = env.observation_spec(), env.action_spec()
        >>> agent = TD3(*specs, interleave=True, warmup_steps=108)
        >>> alfcore.train(agent, env, steps=128, progress=False).learner.updates  # 20 + 10
        30
    """

    critics: Count = 2
    target_noise: NonNegative = 0.2
    actor_delay: Count = 2
