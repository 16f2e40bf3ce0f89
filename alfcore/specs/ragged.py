"""The values of Gymnasium's Sequence and Graph spaces, padded to their specs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.fields import keys_along
from alfcore.nest.structure import children, join_path, with_children
from alfcore.specs.padded import Padded, PaddedGraph, PaddedSet, padded_parts
from alfcore.specs.tensor_spec import BoundedTensorSpec, TensorSpec, numpy_dtype
from alfcore.specs.text import encode_text


def pad_to_spec(value: Nest, spec: Nest, *, name: str = "observation") -> Nest:
    """Return one observation with its sequences and graphs padded, as numpy arrays.

    Args:
        value: The observation. A sequence is a tuple of items or a nest of stacked items, and a
            graph is a `GraphInstance`. All other parts are returned as they are.
        spec: The observation's specs, with a `PaddedSet` or a `PaddedGraph` for each of those.
        name: What an error calls the observation.

    Raises:
        ValueError: If a sequence or a graph is malformed, or larger than its spec.

    Examples:
        >>> from alfcore.specs import PaddedSet, TensorSpec, pad_to_spec
        >>> items, mask = pad_to_spec((0.5, 2.0), PaddedSet.spec(TensorSpec(()), limit=3))
        >>> items.tolist(), mask.tolist()
        ([0.5, 2.0, 0.0], [True, True, False])
    """
    if isinstance(spec, Padded):
        if type(value) is type(spec):
            return value
        if isinstance(spec, PaddedSet):
            return PaddedSet(*_pad(value, spec.items, spec.mask.numel, name, "items"))
        return _pad_graph(value, spec, name)
    if not padded_parts(spec):
        return value
    parts = {
        key: pad_to_spec(_find(value, [key], name), part, name=join_path(name, key))
        for key, part in children(spec).items()
        if nest.flatten(part)
    }
    return with_children(spec, children(spec) | parts)


def _pad_graph(graph: Any, spec: PaddedGraph, name: str) -> PaddedGraph:
    if not all(hasattr(graph, field) for field in ("nodes", "edges", "edge_links")):
        raise ValueError(f"{name} must be a GraphInstance, but is {graph!r:.60}.")
    nodes, node_mask = _pad(graph.nodes, spec.nodes, spec.node_mask.numel, name, "nodes")
    limit, size = spec.edge_mask.numel, node_mask.sum()
    given = () if graph.edge_links is None else graph.edge_links
    links, edge_mask = _pad(given, spec.edge_links, limit, name, "edges")
    if (strays := links[edge_mask][(links[edge_mask] < 0) | (links[edge_mask] >= size)]).size:
        raise ValueError(f"{name} has an edge at node {strays[0]}, but only {size} nodes.")
    edges: Nest = spec.edges
    if nest.flatten(edges):
        edges, mask = _pad(() if graph.edges is None else graph.edges, edges, limit, name, "edges")
        if mask.sum() != edge_mask.sum():
            raise ValueError(f"{name} has {mask.sum()} edges, but {edge_mask.sum()} edge_links.")
    return PaddedGraph(nodes, edges, links, node_mask, edge_mask)


def _pad(value: Any, spec: Nest, limit: int, name: str, noun: str) -> tuple[Nest, NDArray[Any]]:
    """A nest of `[limit, ...]`, and its mask."""
    leaves = nest.flatten_with_path(spec)
    columns = _columns(value, [keys_along(spec, path) for path, _ in leaves], name)
    if len(sizes := set(map(len, columns))) > 1:
        raise ValueError(f"The leaves of {name} differ in their number of {noun}: {sorted(sizes)}.")
    if (size := sizes.pop()) > limit:
        which = ', with an entry for "edges" after the graph\'s path' * (noun == "edges")
        raise ValueError(
            f"{name} has {size} {noun}, but the limit is {limit}. Raise pad_to{which}."
        )
    arrays = [
        _pad_leaf(column, leaf, f"the {noun} of {name}" + f" at {path!r}" * bool(path))
        for column, (path, leaf) in zip(columns, leaves, strict=True)
    ]
    return nest.pack_sequence_as(spec, arrays), np.arange(limit) < size


def _columns(value: Any, leaves: list[list[Any]], name: str) -> list[Any]:
    """For the keys of each leaf of an item, its values in all the items."""
    if isinstance(value, Mapping) or _is_stacked(value, leaves[0]):
        columns = [_find(value, keys, name) for keys in leaves]
    elif isinstance(value, tuple | list):
        columns = [[_find(item, keys, f"An item of {name}") for item in value] for keys in leaves]
    else:
        columns = [value]
    if not all(isinstance(c, tuple | list) or np.ndim(c) for c in columns):
        raise ValueError(f"{name} must be a sequence of items, but is {value!r:.60}.")
    return columns


def _is_stacked(value: Any, keys: list[Any]) -> bool:
    """In a tuple of items, the keys of an item's first leaf stop one level short of an array."""
    for key in keys:
        value = children(value).get(key)
    return hasattr(value, "shape")


def _find(value: Any, keys: list[Any], name: str) -> Any:
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        raise ValueError(f"{name} lacks {join_path(*keys)!r}.") from None
    return value


def _pad_leaf(column: Any, spec: TensorSpec, name: str) -> NDArray[Any]:
    padded = spec.numpy_zeros()
    if isinstance(spec, BoundedTensorSpec):
        padded = padded.clip(spec.minimum, spec.maximum)
    if not len(column):
        return padded
    try:
        given = np.asarray(list(map(encode_text, column)) if isinstance(column[0], str) else column)
        with np.errstate(all="ignore"):
            cast = given.astype(numpy_dtype(spec.dtype))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"Each of {name} must be numbers of shape {spec.shape[1:]}.") from None
    if [n for n in given.shape[1:] if n != 1] != [n for n in spec.shape[1:] if n != 1]:
        raise ValueError(f"Each of {name} has shape {given.shape[1:]}, not {spec.shape[1:]}.")
    if spec.is_discrete and (cast != given).any():
        raise ValueError(
            f"One of {name} holds {given[cast != given][0]}, which is no {cast.dtype}."
        )
    padded[: len(cast)] = cast.reshape(len(cast), *spec.shape[1:])
    return padded
