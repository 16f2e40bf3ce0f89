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
from alfcore.networks.backbones import Backbone, build_backbone
from alfcore.networks.heads import ActionHeads, Heads, Projection, require_choices
from alfcore.networks.inputs.encoding import EncodingNetwork, LeafEncoders, observation_of
from alfcore.networks.layers import Activation
from alfcore.networks.network import Network
from alfcore.networks.pointers import Keyed, PointerHead, without_keys
from alfcore.networks.values.scales import PopArt
from alfcore.specs import (
    ActionMasks,
    Pointers,
    PointerSpec,
    TensorSpec,
    extract_spec,
    zeros_from_spec,
)


class _Headed(Network):
    def __init__(self, input_spec: Nest, *layers: Any, **options: Any) -> None:
        encoder = EncodingNetwork(input_spec, *layers, **options)
        super().__init__(input_spec, state_spec=encoder.state_spec)
        self.encoder, self.feature_size = encoder, encoder.output_size


class ActorDistributionNetwork(_Headed):
    """A policy: it gives a nest of distributions that mirrors the action spec, under the masks.

    Args:
        input_spec: The spec of the observation, or of a `Percept`.
        action_spec: Any nest of actions.
        heads: The family of the continuous leaves' distributions, or heads by action path.
        options: Those of `EncodingNetwork`, such as `backbone` and `memory`.

    Examples:
        >>> import torch
        >>> from alfcore.specs import BoundedTensorSpec, TensorSpec
        >>> three_choices = BoundedTensorSpec((), torch.int64, 0, 2)
        >>> actor = ActorDistributionNetwork(TensorSpec(4), three_choices)
        >>> policy, state = actor(torch.zeros(5, 4))
        >>> policy.probs.shape
        torch.Size([5, 3])
    """

    def __init__(
        self, input_spec: Nest, action_spec: Nest, *, heads: Heads = "normal", **options: Any
    ) -> None:
        super().__init__(input_spec, pointers=action_spec, **options)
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
    """A deterministic policy: it gives a nest of continuous actions inside their bounds.

    The arguments are those of `ActorDistributionNetwork`, without `heads`.
    """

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
    """A value function, V(s).

    Args:
        input_spec: The spec of the observation, or of a `Percept`.
        value_shape: The shape of one value, for a vector reward.
        normalize_outputs: Make the `head` a `PopArt`, whose layer learns standardised values.
            Outputs stay in the targets' units. Call `head.update(targets)` between updates.
        options: Those of `EncodingNetwork`.
    """

    def __init__(
        self,
        input_spec: Nest,
        *,
        value_shape: Sequence[int] = (),
        normalize_outputs: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(input_spec, **options)
        self.output_spec = TensorSpec(value_shape)
        if normalize_outputs and self.output_spec.numel > 1:
            raise ValueError(
                f"normalize_outputs needs one value, but value_shape is {value_shape}."
            )
        layer = Projection(self.feature_size, self.output_spec.shape, gain=1.0)
        self.head: Any = PopArt(layer) if normalize_outputs else layer

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        features, state = self.encoder(inputs, state, first)
        return self.head(features), state


class QNetwork(_Headed):
    """Gives, for each discrete action leaf, a value for each choice: `[*shape, num_choices]`.

    Choices that are masked, or that an element does not have, get -1e9, so no maximum picks them.
    `options` are those of `EncodingNetwork`.
    """

    def __init__(self, input_spec: Nest, action_spec: Nest, **options: Any) -> None:
        super().__init__(input_spec, pointers=action_spec, **options)
        self.masks = ActionMasks(observation_of(input_spec), action_spec)
        self.action_specs = [
            require_choices(spec, f"{join_path('action', path)} of a QNetwork")
            for path, spec in nest.flatten_with_path(action_spec)
        ]
        shapes = [(*spec.shape, spec.num_choices) for spec in self.action_specs]
        self.heads = nn.ModuleList(
            PointerHead(self.feature_size, spec)
            if isinstance(spec, PointerSpec)
            else Projection(self.feature_size, shape, 1.0)
            for spec, shape in zip(self.action_specs, shapes, strict=True)
        )
        self.output_spec = nest.pack_sequence_as(action_spec, map(TensorSpec, shapes))

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        features, state = self.encoder(inputs, state, first)
        leaves = zip(self.heads, self.action_specs, self.masks(observation_of(inputs)), strict=True)
        keys = iter(features.keys if isinstance(features, Keyed) else ())
        features = without_keys(features)
        values = [
            head(features, mask, next(keys)).logits
            if isinstance(spec, PointerSpec)
            else Categorical(head(features), spec, mask).logits
            for head, spec, mask in leaves
        ]
        return nest.pack_sequence_as(self.output_spec, values), state


class CriticNetwork(_Headed):
    """Gives the value of the pair `(observation, action)`.

    The action joins after the memory, so the state does not depend on the action being valued. A
    pointer joins as the item that it points at.

    Args:
        input_spec: The spec of the observation, or of a `Percept`.
        action_spec: Any nest of actions.
        hidden_sizes: The widths of the layers after the action has joined.
        observation_sizes: The widths of the layers before that.
        activation: What follows each layer.
        backbone: Builds the layers after the action has joined, in place of the plain ones.
        options: Those of `EncodingNetwork`.
    """

    def __init__(
        self,
        input_spec: Nest,
        action_spec: Nest,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        observation_sizes: Sequence[int] = (),
        activation: Activation = "relu",
        backbone: Backbone | None = None,
        **options: Any,
    ) -> None:
        super().__init__(input_spec, observation_sizes, activation, **options)
        self.input_spec, self.output_spec = (input_spec, action_spec), TensorSpec(())
        self.pointers = Pointers(observation_of(input_spec), action_spec)
        self.action = LeafEncoders(self.pointers.chosen_spec)
        input_size = self.feature_size + self.action.output_spec.numel
        self.layers = build_backbone(input_size, hidden_sizes, activation, backbone)
        self.head = Projection(self.layers.output_size, (), gain=1.0)

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        observation, action = inputs
        action = self.pointers.chosen(observation_of(observation), action)
        features, state = self.encoder(observation, state, first)
        return self.head(self.layers(torch.cat([features, self.action(action)[0]], -1))), state
