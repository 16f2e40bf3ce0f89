"""Sets and graphs of varying size, as arrays of a fixed size with a mask."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import children, join_path
from alfcore.specs.tensor_spec import BoundedTensorSpec, TensorSpec, UnsupportedSpecError


class PaddedSet(NamedTuple):
    """A set of up to N items, as a part of an observation or of its spec.

    Networks ignore the order of the items, and whatever lies in the padding.

    Attributes:
        items: A nest of `[..., N, *shape]`.
        mask: `[..., N]`, true for an item and false for padding.

    Examples:
        >>> from alfcore.specs import PaddedSet, TensorSpec
        >>> PaddedSet.spec(TensorSpec(3), limit=8).items.shape
        (8, 3)
    """

    items: Nest
    mask: Any

    @classmethod
    def spec(cls, item_spec: Nest, limit: int) -> "PaddedSet":
        """Return the spec of a set of up to `limit` items, each a nest of `item_spec`."""
        return cls(_repeated(item_spec, limit), TensorSpec(limit, torch.bool))


class PaddedGraph(NamedTuple):
    """A directed graph of up to N nodes and E edges, as a part of an observation or of its spec.

    Networks ignore the order of the nodes and of the edges, and whatever lies in the padding.

    Attributes:
        nodes: A nest of `[..., N, *shape]`.
        edges: A nest of `[..., E, *shape]`, or `()` if edges have no features.
        edge_links: `[..., E, 2]`, the positions of each edge's source and target.
        node_mask: `[..., N]`, true for a node and false for padding.
        edge_mask: `[..., E]`, the same for the edges.
    """

    nodes: Nest
    edges: Nest
    edge_links: Any
    node_mask: Any
    edge_mask: Any

    @classmethod
    def spec(cls, node_spec: Nest, edge_spec: Nest, nodes: int, edges: int) -> "PaddedGraph":
        """Return the spec of a graph with these limits. `edge_spec` may be `()`."""
        return cls(
            _repeated(node_spec, nodes),
            _repeated(edge_spec, edges),
            BoundedTensorSpec((edges, 2), torch.int64, 0, nodes - 1),
            TensorSpec(nodes, torch.bool),
            TensorSpec(edges, torch.bool),
        )


Padded: TypeAlias = PaddedSet | PaddedGraph
_MASK_OF = {"items": "mask", "nodes": "node_mask", "edges": "edge_mask", "edge_links": "edge_mask"}


def _repeated(spec: Nest, limit: int) -> Nest:
    if limit < 1:
        raise ValueError(f"A set or a graph needs a limit of at least 1, but got {limit}.")
    return nest.map_structure(lambda leaf: leaf.replace(shape=(limit, *leaf.shape)), spec)


def item_spec(spec: Nest) -> Nest:
    """The specs of one item, from those of all N."""

    def first(leaf: TensorSpec) -> TensorSpec:
        if not isinstance(leaf, BoundedTensorSpec):
            return TensorSpec(leaf.shape[1:], leaf.dtype)
        low, high = (np.broadcast_to(b, leaf.shape) for b in (leaf.minimum, leaf.maximum))
        return BoundedTensorSpec(leaf.shape[1:], leaf.dtype, low.min(0), high.max(0))

    return nest.map_structure(first, spec)


def items_of(padded: Padded) -> PaddedSet:
    """A set as it is, or the nodes of a graph."""
    return padded if isinstance(padded, PaddedSet) else PaddedSet(padded.nodes, padded.node_mask)


def padded_parts(spec: Nest, path: str = "") -> dict[str, Padded]:
    """The sets and graphs in a nest, by path."""
    if isinstance(spec, Padded):
        return {path: spec}
    parts = (padded_parts(child, join_path(path, key)) for key, child in children(spec).items())
    return {path: padded for part in parts for path, padded in part.items()}


def require_unpadded(observation_spec: Nest, who: str) -> None:
    """Refuse sets and graphs for what predicts an observation, and so needs an order in it."""
    for path in padded_parts(observation_spec, "observation"):
        raise UnsupportedSpecError(
            f"{who} predicts each value of an observation in its place, but {path} is a set or a "
            "graph, whose items have no fixed places. Use SAC, PPO or DQN on the raw observation."
        )


class Padding:
    """Where the padding lies in the flattened nests of a spec. It is false if there is none."""

    def __init__(self, spec: Nest) -> None:
        self.masks: dict[int, int] = {}
        """For the position of each leaf that is padded, the position of its mask."""
        self.structure: set[int] = set()
        """The positions of the masks and of the edges' links, which are not features."""
        self._specs = nest.flatten(spec)
        if not (parts := padded_parts(spec)):
            return
        positions = nest.pack_sequence_as(spec, range(len(self._specs)))
        for path, part in parts.items():
            _require_well_formed(part, path)
            own = nest.get_field(positions, path)._asdict()
            for field in own.keys() & _MASK_OF:
                self.masks |= dict.fromkeys(nest.flatten(own[field]), own[_MASK_OF[field]])
            self.structure |= {own[field] for field in own.keys() - {"items", "nodes", "edges"}}

    def __bool__(self) -> bool:
        return bool(self.masks)

    def unpadded_specs(self) -> list[TensorSpec]:
        """The spec of each leaf; for a leaf that is padded, that of one item."""
        return [item_spec(spec) if i in self.masks else spec for i, spec in enumerate(self._specs)]

    def clear(self, leaves: list[Tensor]) -> list[Tensor]:
        """The leaves with the allowed value nearest to zero in all their padding."""
        cleared = list(leaves)
        for position, mask_position in self.masks.items():
            leaf, mask = leaves[position], leaves[mask_position]
            mask = mask[(..., *[None] * (leaf.ndim - mask.ndim))]
            if leaf.dtype == torch.bool:  # onnxruntime cannot select among booleans
                cleared[position] = leaf & mask
            else:
                blank = self._specs[position].clip(leaf.new_zeros(()))
                cleared[position] = torch.where(mask, leaf, blank)
        return cleared


def _require_well_formed(padded: Padded, path: str) -> None:
    fields = padded._asdict()
    if not nest.flatten(items_of(padded).items):
        raise ValueError(f"The items or nodes of {path or 'the spec'!r} need at least one leaf.")
    for field in fields.keys() & _MASK_OF:
        name, mask = join_path(path, field), fields[_MASK_OF[field]]
        if padded_parts(fields[field]):
            raise ValueError(f"{name} holds a set or a graph, but those cannot be nested.")
        is_mask = isinstance(mask, TensorSpec) and mask.dtype == torch.bool and mask.ndim == 1
        if not is_mask or any(leaf.shape[:1] != mask.shape for leaf in nest.flatten(fields[field])):
            raise ValueError(
                f"{name} needs a boolean mask as long as its first dimension, but has {mask}. "
                f"Build the spec with {type(padded).__name__}.spec."
            )


def with_random_sizes(value: Nest, spec: Nest, generator: torch.Generator | None) -> Nest:
    """Independent random leaves as sets and graphs: not empty, and with edges between nodes."""

    def prefix(like: Tensor, least: int) -> Tensor:
        limit = like.shape[-1]
        size = torch.randint(least, limit + 1, (*like.shape[:-1], 1), generator=generator)
        return torch.arange(limit) < size

    def resized(part: Padded) -> Padded:
        if isinstance(part, PaddedSet):
            return part._replace(mask=prefix(part.mask, 1))
        nodes, edges = prefix(part.node_mask, 1), prefix(part.edge_mask, 0)
        links = part.edge_links % nodes.sum(-1)[..., None, None]
        return part._replace(edge_links=links, node_mask=nodes, edge_mask=edges)

    if not (padding := Padding(spec)):
        return value
    for path in padded_parts(spec):
        value = nest.transform_nest(value, path, resized)
    return nest.pack_sequence_as(spec, padding.clear(nest.flatten(value)))
