"""Policies and value functions: an `EncodingNetwork`, and heads on its features.

Each takes the options of `EncodingNetwork`, and a `Percept` or a bare observation as its input.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.distributions import Categorical, get_mode
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.networks.encoding import EncodingNetwork, LeafEncoders, observation_of
from alfcore.networks.heads import ActionHeads, Heads, Projection, require_choices
from alfcore.networks.layers import Activation, mlp
from alfcore.networks.network import Network
from alfcore.specs import ActionMasks, TensorSpec, extract_spec, zeros_from_spec


class _Headed(Network):
    def __init__(self, input_spec: Nest, *layers: Any, **options: Any) -> None:
        encoder = EncodingNetwork(input_spec, *layers, **options)
        super().__init__(input_spec, state_spec=encoder.state_spec)
        self.encoder, self.feature_size = encoder, encoder.output_spec.numel


class ActorDistributionNetwork(_Headed):
    """Gives a nest of distributions that mirrors the action spec and honours the masks."""

    def __init__(
        self, input_spec: Nest, action_spec: Nest, *, heads: Heads = "normal", **options: Any
    ) -> None:
        super().__init__(input_spec, **options)
        observation_spec = observation_of(input_spec)
        self.heads = ActionHeads(self.feature_size, observation_spec, action_spec, heads)
        example = zeros_from_spec((self.encoder.output_spec, observation_spec), 1)
        self.output_spec = extract_spec(self.heads(*example))

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        features, state = self.encoder(inputs, state, first)
        return self.heads(features, observation_of(inputs)), state


class ActorNetwork(ActorDistributionNetwork):
    """Gives one continuous action inside the bounds."""

    def __init__(self, input_spec: Nest, action_spec: Nest, **options: Any) -> None:
        for path, spec in nest.flatten_with_path(action_spec):
            if spec.is_discrete:
                raise ValueError(
                    f"{join_path('action', path)} is discrete, but an ActorNetwork gives only "
                    "floats. Use ActorDistributionNetwork."
                )
        super().__init__(input_spec, action_spec, heads="deterministic", **options)
        self.output_spec = action_spec

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        distributions, state = super().forward(inputs, state, first)
        return get_mode(distributions), state


class ValueNetwork(_Headed):
    """Gives the value of an observation: one number, or `value_shape` for a vector reward."""

    def __init__(
        self, input_spec: Nest, *, value_shape: Sequence[int] = (), **options: Any
    ) -> None:
        super().__init__(input_spec, **options)
        self.output_spec = TensorSpec(value_shape)
        self.head = Projection(self.feature_size, self.output_spec.shape, gain=1.0)

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        features, state = self.encoder(inputs, state, first)
        return self.head(features), state


class QNetwork(_Headed):
    """Gives, for each discrete action leaf, a value for each choice: `[*shape, num_choices]`.

    Choices that are masked, or that an element does not have, get -1e9, so no maximum picks them.
    """

    def __init__(self, input_spec: Nest, action_spec: Nest, **options: Any) -> None:
        super().__init__(input_spec, **options)
        self.masks = ActionMasks(observation_of(input_spec), action_spec)
        self.action_specs = [
            require_choices(spec, f"{join_path('action', path)} of a QNetwork")
            for path, spec in nest.flatten_with_path(action_spec)
        ]
        shapes = [(*spec.shape, spec.num_choices) for spec in self.action_specs]
        self.heads = nn.ModuleList(Projection(self.feature_size, shape, 1.0) for shape in shapes)
        self.output_spec = nest.pack_sequence_as(action_spec, map(TensorSpec, shapes))

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        features, state = self.encoder(inputs, state, first)
        leaves = zip(self.heads, self.action_specs, self.masks(observation_of(inputs)), strict=True)
        values = [Categorical(head(features), spec, mask).logits for head, spec, mask in leaves]
        return nest.pack_sequence_as(self.output_spec, values), state


class CriticNetwork(_Headed):
    """Gives the value of the pair `(observation, action)`.

    The action joins after the memory, so the state does not depend on the action being valued.
    `hidden_sizes` are the layers after it joins, and `observation_sizes` those before.
    """

    def __init__(
        self,
        input_spec: Nest,
        action_spec: Nest,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        observation_sizes: Sequence[int] = (),
        activation: Activation = "relu",
        **options: Any,
    ) -> None:
        super().__init__(input_spec, observation_sizes, activation, **options)
        self.input_spec, self.output_spec = (input_spec, action_spec), TensorSpec(())
        self.action = LeafEncoders(action_spec)
        sizes = [self.feature_size + self.action.output_spec.numel, *hidden_sizes]
        self.layers = mlp(sizes[0], hidden_sizes, activation)
        self.head = Projection(sizes[-1], (), gain=1.0)

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        observation, action = inputs
        features, state = self.encoder(observation, state, first)
        return self.head(self.layers(torch.cat([features, self.action(action)[0]], -1))), state
