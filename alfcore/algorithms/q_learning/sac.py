"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and mixed actions."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import override

from alfcore import nest
from alfcore.algorithms.base.q_actor import Features, QActingState, QActorCritic, QTrainState
from alfcore.algorithms.toolkit.exploration import ActionNoise
from alfcore.algorithms.toolkit.option_groups import ActorOptions
from alfcore.algorithms.toolkit.temperature import Temperature
from alfcore.distributions import SquashedNormal
from alfcore.networks import mode
from alfcore.options import Fraction, Positive
from alfcore.steps import AlgStep, Experience, TimeStep
from alfcore.updates import Phase, Update


class SAC(ActorOptions, QActorCritic):
    """Soft actor-critic: it learns the policy with the most reward plus entropy.

    It is off-policy, and takes continuous, discrete and mixed actions with finite bounds.

    Examples:
        >>> import alfcore
        >>> from alfcore.networks import MLP
        >>> env = alfcore.make_env("Pendulum-v1", seed=0)
        >>> specs = env.observation_spec(), env.action_spec()
        >>> agent = SAC(*specs, critic_backbone=MLP(norm="layer"), warmup_steps=100)
        >>> alfcore.train(agent, env, steps=128, progress=False).learner.updates
        28
    """

    renamed_weights: ClassVar = {"log_temperature": "learned_temperature.log_value"}

    search_space: ClassVar = {"continuous_entropy": [-2.0, -1.0, -0.5]}

    temperature: Positive = 0.2
    """The weight of the entropy at the start. Continuous and discrete leaves have one each."""
    learn_temperature: bool = True
    """Adjust the temperatures so that the entropies meet their targets."""
    continuous_entropy: float = -1.0
    """The target entropy of each continuous element, as if its bounds were -1 and 1."""
    discrete_entropy: Fraction = 0.3
    """The target entropy of discrete elements, as a share of the most that the masks allow."""

    @override
    def build(self) -> None:
        super().build()
        self.require_bounded_actions()
        targets = self.continuous_entropy, self.discrete_entropy
        self.learned_temperature = Temperature(
            self.action_spec, self.temperature, self.learn_temperature, *targets
        )
        self.build_actor_and_critic("squashed")
        floats = [spec for spec in nest.flatten(self.action_spec) if spec.is_continuous]
        self._noise = ActionNoise(floats, hold=self.noise_hold) if self.noise_hold > 1 else None
        if self._noise:
            self.state_spec = self.state_spec._replace(noise=self._noise.state_spec)

    @property
    def log_temperature(self) -> Tensor:
        """The logarithms of the temperatures, `[2]`: for continuous and for discrete leaves."""
        return self.learned_temperature.log_value

    @override
    def rollout_step(self, time_step: TimeStep, state: QActingState) -> AlgStep:
        if self._noise is None:
            return super().rollout_step(time_step, state)
        policy, state = self.action_distribution(time_step, state)
        means = [leaf.loc for leaf in nest.flatten(policy) if isinstance(leaf, SquashedNormal)]
        noises, held = self._noise.draw(means, time_step, state.noise)
        each = iter(noises)
        action = nest.map_structure(
            lambda x: x.with_noise(next(each)) if isinstance(x, SquashedNormal) else x.sample(),
            policy,
        )
        return AlgStep(action, state._replace(noise=held))

    @override
    def train_step(self, experience: Experience, state: QTrainState) -> AlgStep:
        batch = self.transitions(experience)
        actor, critic, temperature = self.actor, self.critic, self.learned_temperature

        # The critic fits the reward plus the soft value of the next observation.
        with torch.no_grad(), mode(actor, training=False):
            next_features, next_actor = batch.next_features(actor.encoder, state.next_actor)
            next_policy = actor(next_features, batch.next_observation)
            next_action, next_entropy = temperature.sample(next_policy)
        target_encoder = self.target.network.encoder
        next_features, next_critic = batch.next_features(target_encoder, state.next_critic)
        features, critic_state = batch.features(critic.encoder, state.critic)
        outputs, next_outputs = self.q_outputs(features, batch.action, next_features, next_action)
        target = critic.bellman_target(batch, next_outputs, temperature.bonus(next_entropy))
        info = critic.loss(outputs, target)

        # The actor maximises Q plus the entropy bonus.
        actor_features, actor_state = batch.features(actor.encoder, state.actor)
        action, entropy = temperature.sample(actor(actor_features, batch.observation))
        value = self.combine_critics(critic.score(features, action))
        actor_loss = -value - temperature.bonus(entropy)
        info = info.with_losses(actor=actor_loss, temperature=temperature.loss(entropy))

        state = QTrainState(actor_state, critic_state, next_actor, next_critic)
        info = info.with_metrics(**temperature.metrics(entropy))
        return AlgStep(Features(actor_features, features), state, info)

    def combine_critics(self, q: Tensor) -> Tensor:
        """What the actor maximises, given each critic's Q, `[critics, W, B]`: the lowest."""
        return q.amin(0)

    @override
    def phases(self) -> list[Phase]:
        return [self.phase(source=self.replay(), updates=self.updates_for(list(self.parameters())))]

    def updates_for(self, parameters: Sequence[nn.Parameter]) -> list[Update]:
        """The update of these parameters. With `actor_delay`, the critic has one of its own."""
        if self.actor_delay == 1:
            return [self.update_for(parameters)]
        of_critic = set(self.critic.parameters())
        others = [parameter for parameter in parameters if parameter not in of_critic]
        return [
            self.update_for([self.critic], without=["actor", "temperature"]),
            self.update_for(others, without=["critic"], every=self.actor_delay),
        ]
