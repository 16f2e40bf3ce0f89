"""The base of the off-policy algorithms in which an actor learns from a critic's Q-values."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from alfcore import nest
from alfcore.algorithms.base.off_policy import OffPolicy
from alfcore.algorithms.toolkit.critic import Actor
from alfcore.algorithms.toolkit.option_groups import CriticOptions, RewardOptions, ValueHeadOptions
from alfcore.distributions import get_mode, sample_action_distribution
from alfcore.nest import Nest
from alfcore.networks import ActionHeads, Heads, build_backbone, mode, train_mode_for
from alfcore.networks.network import has_batch_norm
from alfcore.options import Count
from alfcore.specs import clip_to_spec
from alfcore.steps import AlgStep, TimeStep


class QActingState(NamedTuple):
    """What a `QActorCritic` carries from step to step: its networks' memories, and any noise."""

    actor: Nest = ()
    critic: Nest = ()
    noise: Nest = ()


class QTrainState(NamedTuple):
    """The memories of a `QActorCritic` in training. The last two are for the next observations."""

    actor: Nest
    critic: Nest
    next_actor: Nest
    next_critic: Nest


class Features(NamedTuple):
    """The `output` of a `QActorCritic`'s `train_step`: its encoders' features, `[W, B, size]`."""

    actor: Any
    critic: Any


class QActorCritic(CriticOptions, ValueHeadOptions, RewardOptions, OffPolicy):
    """The base of algorithms with an actor, an ensemble of Q-networks and a target for those.

    A subclass calls `build_actor_and_critic` in `build`, and defines `train_step`. It explores by
    drawing from its policy, and is evaluated by the policy's mode.
    """

    critics: Count = 2
    """How many Q-networks there are. Targets take the lowest of their values."""

    def build_actor_and_critic(self, heads: Heads) -> None:
        """Create `actor`, with this family of distributions, and `critic` and its `target`."""
        self.require_bounded_actions()
        self.actor = self.build_actor(heads)
        self.critic = self.build_critic(members=self.critics)
        self.target = self.build_target(self.critic)
        self._joins_batches = has_batch_norm(self.critic.values)
        memories = self.actor.encoder.state_spec, self.critic.encoder.state_spec
        self.state_spec = QActingState(*memories)
        self.train_state_spec = QTrainState(*memories, *memories)

    def build_actor(self, heads: Heads) -> Actor:
        """An actor with the algorithm's backbone, and this family of distributions."""
        encoder = self.build_encoder(ignore=self.critic_only)
        layers = build_backbone(encoder.output_size, **self.backbone_options(), gain=None)
        specs = self.observation_spec, self.action_spec
        return Actor(encoder, layers, ActionHeads(layers.output_size, *specs, heads))

    @override
    def initial_train_state(self, stored: QActingState, batch_size: int) -> QTrainState:
        return QTrainState(stored.actor, stored.critic, stored.actor, stored.critic)

    def action_distribution(
        self, time_step: TimeStep, state: QActingState
    ) -> tuple[Nest, QActingState]:
        """The policy for a step or a sequence, and the next state."""
        percept, first = self.percept(time_step), time_step.is_first()
        features, memory = self.actor.encoder(percept, state.actor, first)
        if self.memory:  # acting has no use for the critic's memory, but training starts from it
            state = state._replace(critic=self.critic.encoder(percept, state.critic, first)[1])
        return self.actor(features, percept.observation), state._replace(actor=memory)

    @override
    def rollout_step(self, time_step: TimeStep, state: QActingState) -> AlgStep:
        policy, state = self.action_distribution(time_step, state)
        return AlgStep(sample_action_distribution(policy), state)

    @override
    def predict_step(self, time_step: TimeStep, state: QActingState) -> AlgStep:
        policy, state = self.action_distribution(time_step, state)
        return AlgStep(clip_to_spec(get_mode(policy), self.action_spec), state)

    def value(self, time_step: TimeStep, state: QActingState) -> Tensor:
        """The critics' mean Q for the policy's likeliest action, `[B]`."""
        percept, first = self.percept(time_step), time_step.is_first()
        features, _ = self.critic.encoder(percept, state.critic, first)
        action = self.predict_step(time_step, state).output
        return self.unscaled(self.critic.values.of(features, action).mean(0))

    def q_outputs(
        self, features: Tensor, action: Nest, next_features: Tensor, next_action: Nest
    ) -> tuple[Tensor, Tensor]:
        """The critic's outputs for the actions taken, and the target's for the next actions.

        Both are `[critics, W, B, *shape]`, with the `shape` of the value head.
        """
        if self._joins_batches:
            return self._joined_outputs(features, action, next_features, next_action)
        target = self.target.network.values
        with torch.no_grad(), mode(target, training=False):
            next_outputs = target.outputs(next_features, next_action)
        return self.critic.values.outputs(features, action), next_outputs

    def _joined_outputs(
        self, features: Tensor, action: Nest, next_features: Tensor, next_action: Nest
    ) -> tuple[Tensor, Tensor]:
        """With BatchNorm, both halves pass together, and so have the same statistics (CrossQ)."""
        values, target = self.critic.values, self.target.network.values
        drawn = [x if isinstance(x, Tensor) else x.sample() for x in nest.flatten(next_action)]
        both = nest.concatenate([(features, nest.flatten(action)), (next_features, drawn)])
        outputs, next_outputs = values.outputs(*both).chunk(2, dim=1)
        if target is not values:
            batch_statistics = train_mode_for(nn.BatchNorm1d, target)
            with torch.no_grad(), batch_statistics if values.training else nullcontext():
                _, next_outputs = target.outputs(*both).chunk(2, dim=1)
        return outputs, next_outputs.detach()
