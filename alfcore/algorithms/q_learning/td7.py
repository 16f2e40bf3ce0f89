"""TD7 (Fujimoto et al. 2023): TD3 on learned embeddings of observations and actions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from typing_extensions import override

from alfcore import nest
from alfcore.algorithms.base.q_actor import QTrainState
from alfcore.algorithms.q_learning.ddpg import TD3
from alfcore.algorithms.toolkit.critic import Actor, Critic
from alfcore.algorithms.toolkit.transitions import Transitions
from alfcore.nest import Nest
from alfcore.networks import (
    ActionHeads,
    ActionValues,
    Activation,
    EncodingNetwork,
    Heads,
    NamedValueHead,
    ScalarValue,
    Target,
    build_backbone,
    mlp,
)
from alfcore.options import Count, NonNegative, Rate
from alfcore.steps import AlgStep, Experience
from alfcore.updates import Scheduled

_NO_LIMIT = 1e8


class Embedding(nn.Module):
    """A code for an observation's features, and one for them and an action."""

    def __init__(self, input_size: int, action_size: int, size: int) -> None:
        super().__init__()
        self.of_state, self.of_pair = (
            mlp(inputs, [size, size], "elu", gain=None).append(nn.Linear(size, size))
            for inputs in (input_size, size + action_size)
        )

    def forward(self, features: Tensor) -> Tensor:
        return _by_mean_size(self.of_state(features))

    def with_action(self, code: Tensor, action: list[Tensor]) -> Any:
        """The code of the pair, which is trained to predict that of the next observation."""
        return self.of_pair(torch.cat([code, *action], -1))


class BesideCodes(nn.Module):
    """A backbone that reads `[codes, raw inputs]`, after a normalised linear map of the latter."""

    def __init__(self, input_size: int, codes: int, size: int, **backbone: Any) -> None:
        super().__init__()
        self.sizes = codes * size, input_size - codes * size
        self.linear = nn.Linear(self.sizes[1], size)
        self.layers = build_backbone((codes + 1) * size, **backbone, gain=None)

    def forward(self, inputs: Tensor) -> Any:
        codes, raw = inputs.split_with_sizes(self.sizes, -1)
        return self.layers(torch.cat([codes, _by_mean_size(self.linear(raw))], -1))


class EmbeddedActor(Actor):
    embedding: Embedding

    @override
    def forward(self, features: Any, observation: Nest) -> Any:
        return super().forward(torch.cat([self.embedding(features), features], -1), observation)


class EmbeddedValues(ActionValues):
    embedding: Embedding

    @override
    def forward(self, features: Any, action: Nest = None) -> Any:
        code = self.embedding(features)
        pair = self.embedding.with_action(code, self.continuous_inputs(action))
        return super().forward(torch.cat([code, pair, features], -1), action)


class RangedCritic(Critic):
    """A critic that notes the range of its targets. Its target network holds an older range."""

    def __init__(self, encoder: EncodingNetwork, values: ActionValues) -> None:
        super().__init__(encoder, values)
        self.lowest, self.highest = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

    @override
    def bellman_target(
        self, batch: Transitions, next_outputs: Tensor, bonus: Tensor | None = None
    ) -> Tensor:
        target = super().bellman_target(batch, next_outputs, bonus)
        if self.training:
            self.lowest.clamp_(max=target.min())
            self.highest.clamp_(min=target.max())
        return target


class TD7(TD3):
    """TD3 whose networks also read embeddings, which learn to predict the next observation's.

    It is off-policy, and takes continuous actions with finite bounds.
    """

    hidden_sizes: Sequence[Count] = (128, 128)
    activation: Activation = "elu"
    value_head: NamedValueHead | None = ScalarValue(huber_delta=1.0)
    interleave: bool = True
    target_rate: Rate | None = 1.0
    target_every: Count = 125
    priorities: Literal["proportional", "rank"] | None = "proportional"
    priority_alpha: NonNegative = 0.4
    priority_beta: Scheduled = Scheduled(0.0)
    embedding_size: Count = 128
    """The width of the embeddings, and of the layers that compute them."""

    @override
    def build(self) -> None:
        super().build()
        critic, actor = self.critic.encoder, self.actor.encoder
        # Where encoders are trained or leaves are hidden, the actor has features of its own.
        is_shared = not self.critic_only and not list(actor.parameters())
        action_size = sum(spec.numel for spec in nest.flatten(self.action_spec))
        self.embeddings: Any = nn.ModuleList(
            Embedding(encoder.output_size, action_size, self.embedding_size)
            for encoder in ([critic] if is_shared else [critic, actor])
        )
        # The networks read a fixed copy, and their targets hold the copy before that.
        fixed = [Target(each, self.target_rate or 1, self.target_every) for each in self.embeddings]
        self.critic.values.embedding, self.actor.embedding = fixed[0].network, fixed[-1].network
        self.target, self.target_actor = map(self.build_target, (self.critic, self.actor))
        self.target.network.lowest.fill_(-_NO_LIMIT)  # until there are earlier targets to go by
        self.target.network.highest.fill_(_NO_LIMIT)
        self.fixed_embeddings = nn.ModuleList(fixed)  # last, as targets move in this order

    @override
    def build_actor(self, heads: Heads) -> Actor:
        encoder, size = self.build_encoder(ignore=self.critic_only), self.embedding_size
        backbone = partial(BesideCodes, codes=1, size=size, **self.backbone_options())
        layers = build_backbone(size + encoder.output_size, backbone=backbone)
        specs = self.observation_spec, self.action_spec
        return EmbeddedActor(encoder, layers, ActionHeads(layers.output_size, *specs, heads))

    @override
    def build_critic(self, **options: Any) -> Critic:
        encoder, size = self.build_encoder(), self.embedding_size
        backbone = partial(BesideCodes, codes=2, size=size, **self.backbone_options(critic=True))
        options = self.q_options() | options | {"backbone": backbone}
        values = EmbeddedValues(2 * size + encoder.output_size, self.action_spec, **options)
        return RangedCritic(encoder, values)

    @override
    def q_outputs(
        self, features: Tensor, action: Nest, next_features: Tensor, next_action: Nest
    ) -> tuple[Tensor, Tensor]:
        """The next values are clipped to the range of the earlier targets."""
        outputs, next_outputs = super().q_outputs(features, action, next_features, next_action)
        if self.critic.head.is_linear:  # a histogram has a range of its own
            target = self.target.network
            next_outputs = next_outputs.clamp(target.lowest, target.highest)
        return outputs, next_outputs

    @override
    def train_step(self, experience: Experience, state: QTrainState) -> AlgStep:
        """The losses of the critic and of the embeddings."""
        step, batch = super().train_step(experience, state), self.transitions(experience)
        action = self.critic.values.continuous_inputs(batch.action)
        encoders = self.target.network.encoder, self.target_actor.network.encoder
        memories = state.next_critic, state.next_actor
        errors = []
        for embedding, encoder, memory in zip(self.embeddings, encoders, memories, strict=False):
            with torch.no_grad():
                features, _ = batch.features(encoder, memory)
                next_code = embedding(batch.next_features(encoder, memory)[0])
            predicted = embedding.with_action(embedding(features), action)
            errors.append((predicted - next_code).square().mean(-1))
        # The observation after a termination is never valued, and may mean nothing.
        info = step.info.with_losses(embedding=sum(errors) * (batch.discount != 0))
        # Small errors are all replayed alike, as the Huber loss already weighs them by their size.
        return step._replace(info=info._replace(priority=info.priority.clamp_min(1)))


def _by_mean_size(features: Tensor) -> Tensor:
    return features / features.abs().mean(-1, keepdim=True).clamp_min(1e-8)
