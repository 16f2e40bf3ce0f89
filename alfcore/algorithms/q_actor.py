"""An actor that climbs a critic's Q-values: what SAC, DDPG and TD3 share."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from alfcore.algorithms.off_policy import OffPolicy, Transitions
from alfcore.distributions import get_mode
from alfcore.nest import Nest
from alfcore.networks import ActionHeads, EncodingNetwork, Target
from alfcore.networks.heads import Heads
from alfcore.networks.layers import mlp
from alfcore.options import Count
from alfcore.specs import TensorSpec, clip_to_spec
from alfcore.steps import AlgStep, LossInfo, TimeStep


class State(NamedTuple):
    actor: Nest = ()
    critic: Nest = ()
    noise: Nest = ()


class TrainState(NamedTuple):
    actor: Nest
    critic: Nest
    next_actor: Nest
    next_critic: Nest


class Features(NamedTuple):
    """The `output` of a `train_step`, for auxiliary losses. Both are `[W, B, size]`."""

    actor: Any
    critic: Any


class Actor(nn.Module):
    """An encoder of observations, and the layers and heads that make a policy of its features."""

    def __init__(self, encoder: EncodingNetwork, layers: nn.Module, heads: ActionHeads) -> None:
        super().__init__()
        self.encoder, self.layers, self.heads = encoder, layers, heads

    def forward(self, features: Tensor, observation: Nest) -> Any:
        hidden = self.layers(features.flatten(0, -2)).unflatten(0, features.shape[:-1])
        return self.heads(hidden, observation)


class QActor(OffPolicy):
    critics: Count = 2
    """Targets take the lowest value of this many heads."""

    def build_actor_and_critic(self, heads: Heads) -> None:
        self.require_bounded_actions()
        encoder = self.build_encoder(ignore=self.critic_only)
        sizes = [encoder.output_spec.numel, *self.hidden_sizes]
        specs: tuple[Nest, TensorSpec] = self.observation_spec, self.action_spec
        layers = mlp(sizes[0], sizes[1:], self.activation, gain=None)
        self.actor = Actor(encoder, layers, ActionHeads(sizes[-1], *specs, heads))
        self.critic = self.build_critic(members=self.critics)
        self.target = Target(self.critic, self.target_rate, self.target_every)
        memories = encoder.state_spec, self.critic.encoder.state_spec
        self.state_spec, self.train_state_spec = State(*memories), TrainState(*memories, *memories)

    def initial_train_state(self, stored: State, batch_size: int) -> TrainState:
        return TrainState(stored.actor, stored.critic, stored.actor, stored.critic)

    def action_distribution(self, time_step: TimeStep, state: State) -> tuple[Nest, State]:
        """The distributions of the action. The critic's memory keeps up, so as to be stored."""
        percept, first = self.percept(time_step), time_step.is_first()
        features, memory = self.actor.encoder(percept, state.actor, first)
        if self.memory:
            state = state._replace(critic=self.critic.encoder(percept, state.critic, first)[1])
        return self.actor(features, percept.observation), state._replace(actor=memory)

    def predict_step(self, time_step: TimeStep, state: State) -> AlgStep:
        policy, state = self.action_distribution(time_step, state)
        return AlgStep(clip_to_spec(get_mode(policy), self.action_spec), state)

    def value(self, time_step: TimeStep, state: State) -> Tensor:
        features, _ = self.critic.encoder(
            self.percept(time_step), state.critic, time_step.is_first()
        )
        return self.critic.values.of(features, self.predict_step(time_step, state).output).mean(0)

    def critic_loss(self, batch: Transitions, features: Tensor, next_value: Tensor) -> LossInfo:
        values = self.critic.values.of(features, batch.action)
        errors = values - batch.target(next_value)
        losses = {"critic": errors.square().sum(0) / 2}
        return LossInfo(losses, {"value": values.mean(0)}, priority=errors.abs().mean(0))
