"""From a nest of inputs to one vector of features."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.nest import Nest, NestConcat
from alfcore.nest.fields import is_under, keys_along
from alfcore.nest.structure import join_path
from alfcore.networks.backbones import Backbone, build_backbone
from alfcore.networks.inputs.encoders import default_encoder, flatten_leaf, is_bytes
from alfcore.networks.inputs.sets import padded_encoder
from alfcore.networks.layers import Activation
from alfcore.networks.memory.memories import Memory, make_core
from alfcore.networks.network import Network, NetworkLike, as_network
from alfcore.networks.pointers import KEY_SIZE, Keyed
from alfcore.specs import Pointers, PointerSpec, TensorSpec
from alfcore.specs.masks import is_for_networks
from alfcore.specs.padded import Padded, Padding, padded_parts
from alfcore.specs.tensor_spec import UnsupportedSpecError
from alfcore.specs.values import outer_shape, require_tensor_specs

Encoders: TypeAlias = Mapping[str, NetworkLike] | NetworkLike | None
"""Encoders by the path of the leaf or sub-nest that they read, or one for the whole input."""


class Percept(NamedTuple):
    """A network's input: an observation, and the previous action, which only a memory reads."""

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
    not read unless it has an encoder or stands alone. A set or a graph is encoded as a whole, with
    its padding cleared. The arguments are those of `EncodingNetwork`.
    """

    def __init__(
        self,
        input_spec: Nest,
        encoders: Encoders = None,
        combiner: nn.Module | None = None,
        ignore: Sequence[str] = (),
        pointers: Nest = (),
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
        self._padding = Padding(input_spec) or None
        roots, sizes = _roots(input_spec, list(encoders), ignore), []
        pointed = Pointers(input_spec, pointers)
        self._targets = [_place(path, roots) for path in pointed.targets if path is not None]
        """For each pointer, the number of the encoder that gives its keys."""
        for number, root in enumerate(roots):
            spec = nest.get_field(input_spec, root)
            seen = nest.map_structure(lambda s: TensorSpec(s.shape) if is_bytes(s) else s, spec)
            if isinstance(spec, Padded):
                read = seen if root in encoders else spec  # the defaults go by dtype too
                encoder = padded_encoder(read, encoders.get(root), number in self._targets)
            elif root in encoders:
                encoder = as_network(encoders[root], seen)
            else:
                encoder = default_encoder(spec)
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
        self.output_size = self.output_spec.numel
        if pointed:
            limits = [own.mask.numel for own in pointed.sets(input_spec) if own]
            self.output_spec = Keyed(
                self.output_spec, tuple(TensorSpec((limit, KEY_SIZE)) for limit in limits)
            )

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        if isinstance(inputs, Tensor) and inputs.shape[-1:] == self._plain_shape:
            return inputs.float(), ()
        outer_shape(inputs, self.input_spec, "input")
        leaves, keys = nest.flatten(inputs), {}
        features: list[Tensor] = []
        if self._padding is not None:
            leaves = self._padding.clear(leaves)
        for position in self._bytes:
            leaves[position] = leaves[position] / 255
        for (spec, positions, ndim), encoder in zip(self._routes, self.encoders, strict=True):
            part = leaves[positions[0]]
            if not isinstance(spec, TensorSpec):
                part = nest.pack_sequence_as(spec, [leaves[i] for i in positions])
            encoded = encoder(part)[0]
            if self._targets and isinstance(encoded, Keyed):
                encoded, [keys[len(features)]] = encoded
            features.append(flatten_leaf(encoded, ndim).float())
        combined = self.combiner(features)
        return Keyed(combined, tuple(map(keys.get, self._targets))) if keys else combined, ()


def _place(target: str, roots: list[str]) -> int:
    if target not in roots:
        raise ValueError(
            f"An action points into {target or 'the observation'!r}, so the network must read "
            "that, with an encoder of its own. It can be neither hidden nor part of a larger input."
        )
    return roots.index(target)


def _roots(spec: Nest, custom: list[str], ignore: Sequence[str]) -> list[str]:
    """The paths that get an encoder each, in the order of the leaves."""
    for path in (*custom, *ignore):
        keys_along(spec, path)
    roots: dict[str, None] = {}
    wholes = padded_parts(spec)
    for path, leaf in nest.flatten_with_path(spec):
        owners = [root for root in custom if is_under(path, root)]
        if len(owners) > 1:
            raise ValueError(f"The leaf {path!r} has several encoders: those of {owners}.")
        whole = next((root for root in wholes if is_under(path, root)), path)
        root = owners[0] if owners else whole
        if not is_under(whole, root):
            raise ValueError(f"{root!r} is part of a set or a graph. Give {whole!r} the encoder.")
        hidden = [prefix for prefix in ignore if is_under(path, prefix)]
        if hidden and not any(is_under(root, prefix) for prefix in hidden):
            raise ValueError(
                f"The encoder of {root or 'the whole input'!r} would read {hidden[0]!r}, which is "
                "hidden from this network. Give encoders by path."
            )
        if not hidden:
            _refuse_pointer(leaf, path)
            roots[root] = None
    if not roots:
        raise ValueError(f"The network has nothing to read in {spec}, apart from {list(ignore)}.")
    return [root for root in roots if root in custom or is_for_networks(root)] or [*roots]


def _refuse_pointer(spec: TensorSpec, path: str) -> None:
    if isinstance(spec, PointerSpec):
        raise UnsupportedSpecError(
            f"This method encodes an action apart from its observation, but "
            f"{join_path('action', path)} is a position in {spec.target!r}, which means nothing "
            "alone. Use SAC, PPO or DQN."
        )


class EncodingNetwork(Network):
    """Maps a nest to features: an encoder for each leaf, then the backbone, then the memory.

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
        shortcut: With memory, the output also holds the encoded leaves, which bypass the memory.
        backbone: Builds the layers, in place of the plain ones.
        pointers: The spec of the action that the features are for. If it has `PointerSpec` leaves,
            the output is `Keyed`. Either way, `output_size` is the width of the features.

    Examples:
        >>> from alfcore.specs import TensorSpec, sample_from_spec
        >>> spec = {"arm": TensorSpec(7), "goal": TensorSpec(3)}
        >>> network = EncodingNetwork(spec, [32], memory="gru", memory_size=16)
        >>> features, state = network(sample_from_spec(spec, (5, 2)))  # 5 steps of 2 episodes
        >>> features.shape, state.shape
        (torch.Size([5, 2, 16]), torch.Size([2, 16]))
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
        backbone: Backbone | None = None,
        pointers: Nest = (),
    ) -> None:
        super().__init__(input_spec)
        self.leaves = LeafEncoders(observation_of(input_spec), encoders, combiner, ignore, pointers)
        self.layers = build_backbone(self.leaves.output_size, hidden_sizes, activation, backbone)
        size = self.layers.output_size
        self.output_spec = TensorSpec(size)
        self.shortcut = shortcut
        self.prev_action: Network | None = None
        self.core: Network | None = None
        if memory is not None:
            if isinstance(input_spec, Percept):
                self.prev_action = _prev_action_encoder(input_spec.prev_action)
                size += self.prev_action.output_spec.numel if self.prev_action else 0
            self.core = make_core(memory, TensorSpec(size), memory_size)
            self.output_spec, self.state_spec = self.core.output_spec, self.core.state_spec
            if shortcut:
                self.output_spec = TensorSpec(self.output_spec.numel + self.leaves.output_size)
        self._is_keyed = isinstance(self.leaves.output_spec, Keyed)
        if self._is_keyed:
            self.output_spec = self.leaves.output_spec._replace(features=self.output_spec)

    @property
    def output_size(self) -> int:
        """The width of the features."""
        spec = self.output_spec.features if self._is_keyed else self.output_spec
        return spec.numel  # type: ignore[no-any-return]

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        encoded, _ = self.leaves(observation_of(inputs))
        if self._is_keyed:
            features, state = self._after_leaves(encoded.features, inputs, state, first)
            return encoded._replace(features=features), state
        return self._after_leaves(encoded, inputs, state, first)

    def _after_leaves(
        self, encoded: Tensor, inputs: Nest, state: Nest, first: Tensor | None
    ) -> tuple[Tensor, Nest]:
        features = self.layers(encoded)
        if self.core is None:
            return features, ()
        if self.prev_action is not None:
            features = torch.cat([features, self.prev_action(inputs.prev_action)[0]], -1)
        features, state = self.core(features, state, first)
        return torch.cat([features, encoded], -1) if self.shortcut else features, state


def _prev_action_encoder(spec: Nest) -> Network | None:
    """A pointer is left out: it was a position in the previous observation, which is gone."""
    leaves = nest.flatten_with_path(spec)
    pointers = [path for path, leaf in leaves if isinstance(leaf, PointerSpec)]
    return (
        None if pointers and len(pointers) == len(leaves) else LeafEncoders(spec, ignore=pointers)
    )
