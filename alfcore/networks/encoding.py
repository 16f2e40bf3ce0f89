"""From a nest of inputs to one vector of features."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.nest import Nest, NestConcat
from alfcore.nest.fields import is_under, keys_along
from alfcore.networks.encoders import default_encoder, flatten_leaf, is_bytes
from alfcore.networks.layers import Activation, mlp
from alfcore.networks.memories import Memory, make_core
from alfcore.networks.network import Network, NetworkLike, as_network
from alfcore.specs import TensorSpec
from alfcore.specs.masks import is_for_networks
from alfcore.specs.values import outer_shape, require_tensor_specs

Encoders: TypeAlias = Mapping[str, NetworkLike] | NetworkLike | None
"""Encoders by the path of the leaf or sub-nest that they read, or one for the whole input."""


class Percept(NamedTuple):
    """An observation with the action that led to it, which a network with memory also reads."""

    observation: Nest
    prev_action: Nest


def observation_of(inputs: Nest) -> Nest:
    return inputs.observation if isinstance(inputs, Percept) else inputs


class _Route(NamedTuple):
    """Which leaves an encoder reads, and the rank of what it gives."""

    spec: Nest
    positions: list[int]
    output_ndim: int


class LeafEncoders(Network):
    """Encodes the leaves of a nest one by one, and combines the results into a vector.

    Bytes reach their encoder as floats from 0 to 1. A top-level `action_mask` or `planner_state` is
    not read unless it has an encoder or stands alone.
    """

    def __init__(
        self,
        input_spec: Nest,
        encoders: Encoders = None,
        combiner: nn.Module | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        super().__init__(input_spec)
        require_tensor_specs(input_spec, "input_spec")
        if not isinstance(encoders, Mapping):
            encoders = {} if encoders is None else {"": encoders}
        self.encoders, self.combiner = nn.ModuleList(), combiner or NestConcat()
        self._routes: list[_Route] = []
        paths = [path for path, _ in nest.flatten_with_path(input_spec)]
        self._bytes = [i for i, spec in enumerate(nest.flatten(input_spec)) if is_bytes(spec)]
        # The commonest input, one vector of floats, needs no work, and acting feels every call.
        is_plain = isinstance(input_spec, TensorSpec) and input_spec.is_continuous
        self._plain_shape = (
            input_spec.shape
            if is_plain and input_spec.ndim == 1 and not (encoders or combiner)
            else None
        )
        sizes = []
        for root in _roots(input_spec, list(encoders), ignore):
            spec = nest.get_field(input_spec, root)
            seen = nest.map_structure(lambda s: TensorSpec(s.shape) if is_bytes(s) else s, spec)
            encoder = (
                as_network(encoders[root], seen) if root in encoders else default_encoder(spec)
            )
            if not isinstance(encoder.output_spec, TensorSpec) or nest.flatten(encoder.state_spec):
                raise ValueError(
                    f"The encoder of {root or 'the input'!r} must give one tensor and keep no "
                    "state. Use memory= for recurrence."
                )
            positions = [i for i, path in enumerate(paths) if is_under(path, root)]
            self._routes.append(_Route(spec, positions, encoder.output_spec.ndim))
            self.encoders.append(encoder)
            sizes.append(encoder.output_spec.numel)
        self.output_spec = TensorSpec.from_tensor(
            self.combiner([torch.zeros(2, n) for n in sizes]), 1
        )

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        if isinstance(inputs, Tensor) and inputs.shape[-1:] == self._plain_shape:
            return inputs.float(), ()
        outer_shape(inputs, self.input_spec, "input")
        leaves, features = nest.flatten(inputs), []
        for position in self._bytes:
            leaves[position] = leaves[position] / 255
        for (spec, positions, ndim), encoder in zip(self._routes, self.encoders, strict=True):
            part = leaves[positions[0]]
            if not isinstance(spec, TensorSpec):
                part = nest.pack_sequence_as(spec, [leaves[i] for i in positions])
            features.append(flatten_leaf(encoder(part)[0], ndim).float())
        return self.combiner(features), ()


def _roots(spec: Nest, custom: list[str], ignore: Sequence[str]) -> list[str]:
    """The paths that get an encoder each, in the order of the leaves."""
    for path in (*custom, *ignore):
        keys_along(spec, path)
    roots: dict[str, None] = {}
    for path, _ in nest.flatten_with_path(spec):
        owners = [root for root in custom if is_under(path, root)]
        if len(owners) > 1:
            raise ValueError(f"The leaf {path!r} has several encoders: those of {owners}.")
        root = owners[0] if owners else path
        hidden = [prefix for prefix in ignore if is_under(path, prefix)]
        if hidden and not any(is_under(root, prefix) for prefix in hidden):
            raise ValueError(
                f"The encoder of {root or 'the whole input'!r} would read {hidden[0]!r}, which is "
                "hidden from this network. Give encoders by path."
            )
        if not hidden:
            roots[root] = None
    if not roots:
        raise ValueError(f"The network has nothing to read in {spec}, apart from {list(ignore)}.")
    return [root for root in roots if root in custom or is_for_networks(root)] or [*roots]


class EncodingNetwork(Network):
    """Encodes each leaf, combines the results, and applies layers and then the memory.

    Args:
        input_spec: Any nest of specs. With a `Percept`, paths refer to its observation, and the
            memory also reads the previous action.
        hidden_sizes: The widths of the layers.
        activation: What follows each layer.
        encoders: Replacements for the default encoders, which follow from the specs.
        combiner: A module that makes one vector of the list of encodings. By default they are
            concatenated.
        ignore: Paths that the network must not read.
        memory: The name of a core, or a function that builds one from the spec of its input.
        memory_size: The width of a core given by name.
        shortcut: With memory, the output also holds the encoded leaves, which have gone round it.
    """

    def __init__(
        self,
        input_spec: Nest,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: Activation = "tanh",
        *,
        encoders: Encoders = None,
        combiner: nn.Module | None = None,
        ignore: Sequence[str] = (),
        memory: Memory = None,
        memory_size: int = 64,
        shortcut: bool = False,
    ) -> None:
        super().__init__(input_spec)
        self.leaves = LeafEncoders(observation_of(input_spec), encoders, combiner, ignore)
        self.layers = mlp(self.leaves.output_spec.numel, hidden_sizes, activation)
        size = hidden_sizes[-1] if hidden_sizes else self.leaves.output_spec.numel
        self.output_spec = TensorSpec(size)
        self.shortcut = shortcut
        self.prev_action: Network | None = None
        self.core: Network | None = None
        if memory is not None:
            if isinstance(input_spec, Percept):
                self.prev_action = LeafEncoders(input_spec.prev_action)
                size += self.prev_action.output_spec.numel
            self.core = make_core(memory, TensorSpec(size), memory_size)
            self.output_spec, self.state_spec = self.core.output_spec, self.core.state_spec
            if shortcut:
                self.output_spec = TensorSpec(
                    self.output_spec.numel + self.leaves.output_spec.numel
                )

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        features = encoded = self.leaves(observation_of(inputs))[0]
        if features.ndim > 2 and len(self.layers):  # once here, and not in each layer
            features = self.layers(features.flatten(0, -2)).unflatten(0, features.shape[:-1])
        else:
            features = self.layers(features)
        if self.core is None:
            return features, ()
        if self.prev_action is not None:
            features = torch.cat([features, self.prev_action(inputs.prev_action)[0]], -1)
        features, state = self.core(features, state, first)
        return torch.cat([features, encoded], -1) if self.shortcut else features, state
