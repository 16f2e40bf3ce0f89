"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and mixed actions."""

from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import override

from alfcore.algorithms.base.q_actor import Features, QActorCritic, QTrainState
from alfcore.algorithms.toolkit.temperature import Temperature
from alfcore.networks import mode
from alfcore.options import Fraction, Positive
from alfcore.steps import AlgStep, Experience


class SAC(QActorCritic):
    """Soft actor-critic: it learns the policy with the most reward plus entropy.

    It is off-policy, and takes continuous, discrete and mixed actions with finite bounds.

    Example:
        >>> import alfcore
        >>> from alfcore.networks import MLP
        >>> env = alfcore.make_env("Pendulum-v1", seed=0)
        >>> specs = env.observation_spec(), env.action_spec()
        >>> agent = SAC(*specs, critic_backbone=MLP(norm="layer"), warmup_steps=100)
        >>> alfcore.train(agent, env, steps=128, progress=False).learner.updates
        28
    """

    renamed_weights: ClassVar = {"log_temperature": "learned_temperature.log_value"}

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

    @property
    def log_temperature(self) -> Tensor:
        """The logarithms of the temperatures, `[2]`: for continuous and for discrete leaves."""
        return self.learned_temperature.log_value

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

        # The actor maximises the lowest Q plus the entropy bonus.
        actor_features, actor_state = batch.features(actor.encoder, state.actor)
        action, entropy = temperature.sample(actor(actor_features, batch.observation))
        actor_loss = -critic.score(features, action).amin(0) - temperature.bonus(entropy)
        info = info.with_losses(actor=actor_loss, temperature=temperature.loss(entropy))

        state = QTrainState(actor_state, critic_state, next_actor, next_critic)
        info = info.with_metrics(**temperature.metrics(entropy))
        return AlgStep(Features(actor_features, features), state, info)
