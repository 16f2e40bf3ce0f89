"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and mixed actions."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.algorithms.q_actor import Features, QActor, State, TrainState
from alfcore.distributions import Categorical, sample_action_distribution
from alfcore.nest import Nest
from alfcore.networks import frozen
from alfcore.options import Fraction, Positive
from alfcore.steps import AlgStep, Experience, TimeStep


class SAC(QActor):
    """Soft actor-critic: it learns the policy with the most reward plus entropy."""

    temperature: Positive = 0.2
    """The weight of the entropy at the start. Continuous and discrete leaves have one each."""
    learn_temperature: bool = True
    """Adjust those weights so that the entropies meet their targets."""
    continuous_entropy: float = -1.0
    """The target for each continuous element, as if its bounds were -1 and 1."""
    discrete_entropy: Fraction = 0.3
    """The target for discrete elements, as a share of the most that the masks allow."""

    def build(self) -> None:
        super().build()
        self.build_actor_and_critic("squashed")
        start = torch.full((2,), math.log(self.temperature))
        self.log_temperature = nn.Parameter(start, self.learn_temperature)
        floats = [spec for spec in nest.flatten(self.action_spec) if spec.is_continuous]
        radii = [np.broadcast_to(spec.center_and_radius()[1], spec.shape) for spec in floats]
        self._log_volume = sum(float(np.log(radius + (radius == 0)).sum()) for radius in radii)
        self._continuous_target = self.continuous_entropy * sum(spec.numel for spec in floats)

    def rollout_step(self, time_step: TimeStep, state: State) -> AlgStep:
        policy, state = self.action_distribution(time_step, state)
        return AlgStep(sample_action_distribution(policy), state)

    def train_step(self, experience: Experience, state: TrainState) -> AlgStep:
        batch, actor, critic = self.transitions(experience), self.actor, self.critic
        target, temperature = self.target.network, self.log_temperature.detach().exp()
        with torch.no_grad():
            later, next_actor = batch.next_features(actor.encoder, state.next_actor)
            action, entropy, _ = self.draw(actor(later, batch.next_observation))
            later, next_critic = batch.next_features(target.encoder, state.next_critic)
            next_value = target.values.of(later, action).amin(0) + (temperature * entropy).sum(-1)
        judged, critic_state = batch.features(critic.encoder, state.critic)
        info = self.critic_loss(batch, judged, next_value)

        seen, actor_state = batch.features(actor.encoder, state.actor)
        action, entropy, wanted = self.draw(actor(seen, batch.observation))
        with frozen(critic.values):
            value = critic.values.of(judged.detach(), action).amin(0)
        info = info.with_losses(
            actor=-value - (temperature * entropy).sum(-1),
            temperature=(self.log_temperature * (entropy - wanted).detach()).sum(-1),
        )
        metrics = {
            "entropy": entropy.sum(-1),
            "temperature": temperature[int(not self._continuous_target)],
        }
        state = TrainState(actor_state, critic_state, next_actor, next_critic)
        return AlgStep(
            Features(seen, judged), state, info._replace(metrics={**info.metrics, **metrics})
        )

    def draw(self, policy: Nest) -> tuple[list[Tensor | Categorical], Tensor, Tensor]:
        """The action's leaves, its entropy and that one's target, each `[..., 2]` by kind of leaf.

        Continuous leaves are drawn. Discrete ones stay distributions, to be averaged over exactly.
        """
        leaves: list[Tensor | Categorical] = []
        first = nest.flatten(policy)[0]
        continuous = discrete = most = self.log_temperature.new_zeros(first.batch_shape)
        for leaf in nest.flatten(policy):
            if isinstance(leaf, Categorical):
                discrete, most = discrete + leaf.entropy(), most + leaf.max_entropy()
                leaves.append(leaf)
            else:
                leaves.append(drawn := leaf.rsample())
                continuous = continuous - leaf.log_prob(drawn)
        wanted = [torch.full_like(most, self._continuous_target), self.discrete_entropy * most]
        entropy = [continuous - self._log_volume, discrete]
        return leaves, torch.stack(entropy, -1), torch.stack(wanted, -1)
