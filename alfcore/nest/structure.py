"""Flattening, packing and mapping, with errors that name the path."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import tree

Nest: TypeAlias = Any
"""Dicts, lists, tuples and named tuples at any depth. Anything else, `None` too, is a leaf."""

Packer: TypeAlias = Callable[[Iterator[Any]], Nest]

MAX_DEPTH = 32
"""The deepest that a nest of specs may be, which keeps recursive code within Python's limit."""


def is_nested(value: Any) -> bool:
    """Return whether `value` is a container, such as a dict, list or tuple, and not a leaf."""
    return bool(tree.is_nested(value))


def flatten(nest: Nest) -> list[Any]:
    """Return the leaves of a nest as a list.

    A nest is any arrangement of dicts, lists, tuples and named tuples. Anything else, `None`
    included, is a leaf. Dicts are read in sorted key order, and sequences in their own order.

    Examples:
        >>> from alfcore import nest
        >>> nest.flatten({"b": (2, 3), "a": 1, "empty": ()})
        [1, 2, 3]
    """
    return tree.flatten(nest)  # type: ignore[no-any-return]


def flatten_with_path(nest: Nest) -> list[tuple[str, Any]]:
    """Return `(path, leaf)` for each leaf, with paths such as `"a.0.x"` (`""` for a bare leaf)."""
    # dm-tree finds paths slowly, so the two forms that every update has are spared that.
    if not tree.is_nested(nest):
        return [("", nest)]
    if type(nest) is dict and not any(map(tree.is_nested, nest.values())):
        return [(str(key), nest[key]) for key in sorted(nest)]
    return [(".".join(map(str, path)), leaf) for path, leaf in tree.flatten_with_path(nest)]


def pack_sequence_as(nest: Nest, flat: Iterable[Any]) -> Nest:
    """Return the structure of `nest` filled with the leaves `flat`: the inverse of `flatten`."""
    flat = list(flat)
    if len(flat) != (expected := len(flatten(nest))):
        raise ValueError(f"The nest has {expected} leaves, but got {len(flat)} values to pack.")
    return packer(nest)(iter(flat))


def packer(nest: Nest, leaf_packer: Callable[[Any], Packer] = lambda _: next) -> Packer:
    """A function that rebuilds the structure of `nest` from an iterator over leaves.

    Hot loops make it once. `leaf_packer(leaf)` may rebuild a leaf from any number of values.
    """
    kind = type(nest)
    if not tree.is_nested(nest):
        return leaf_packer(nest)
    if kind is tuple and not nest:
        return lambda _: ()
    if kind is dict:
        parts = [(key, packer(nest[key], leaf_packer)) for key in sorted(nest)]
        in_given_order = dict.fromkeys(nest)
        return lambda leaves: in_given_order | {key: part(leaves) for key, part in parts}
    if kind in (list, tuple) or is_namedtuple(nest):
        build = kind._make if is_namedtuple(nest) else kind
        items = [packer(item, leaf_packer) for item in nest]
        if items.count(next) == (count := len(items)):
            return lambda leaves: build(islice(leaves, count))
        return lambda leaves: build([item(leaves) for item in items])
    template = tree.map_structure(lambda _: None, nest)
    items = [leaf_packer(leaf) for leaf in flatten(nest)]
    return lambda leaves: tree.unflatten_as(template, [item(leaves) for item in items])


def assert_same_structure(first: Nest, second: Nest) -> None:
    """Raise a `ValueError` that names the first path at which two nests differ."""
    try:
        tree.assert_same_structure(first, second)
    except (TypeError, ValueError) as error:
        raise ValueError(_difference(first, second, "", shallow=False) or str(error)) from None


def map_structure(func: Callable[..., Any], *nests: Nest) -> Nest:
    """Apply a function to the corresponding leaves of nests, and return a nest of the results.

    Args:
        func: Called with one leaf from each nest.
        *nests: Dicts, lists, tuples or named tuples at any depth, or bare leaves.

    Raises:
        ValueError: If the nests differ in structure. The message names the path.

    Examples:
        >>> from alfcore import nest
        >>> nest.map_structure(lambda x, y: x + y, {"a": 1, "b": [2]}, {"a": 10, "b": [20]})
        {'a': 11, 'b': [22]}
    """
    if not any(map(tree.is_nested, nests)):
        return func(*nests)
    if len(nests) == 1 and is_namedtuple(nests[0]):  # faster than flattening and packing it
        return type(nests[0])._make([map_structure(func, item) for item in nests[0]])
    for other in nests[1:]:
        assert_same_structure(nests[0], other)
    return fast_map_structure(func, *nests)


def fast_map_structure(func: Callable[..., Any], *nests: Nest) -> Nest:
    """Apply `func` to corresponding leaves as `map_structure` does, but check no structure."""
    results = [func(*leaves) for leaves in zip(*map(tree.flatten, nests), strict=True)]
    return packer(nests[0])(iter(results))


def map_structure_with_path(func: Callable[..., Any], *nests: Nest) -> Nest:
    """Return a nest of `func(path, *leaves)`, where `path` is each position's dotted path."""
    paths = (path for path, _ in flatten_with_path(nests[0]))
    return map_structure(lambda *leaves: func(next(paths), *leaves), *nests)


def flatten_up_to(shallow: Nest, nest: Nest) -> list[Any]:
    """Return a list of the parts of `nest` that stand where `shallow` has its leaves."""
    if difference := _difference(shallow, nest, "", shallow=True):
        raise ValueError(difference)
    return tree.flatten_up_to(shallow, nest)  # type: ignore[no-any-return]


def map_structure_up_to(shallow: Nest, func: Callable[..., Any], *nests: Nest) -> Nest:
    """Return a nest like `shallow`, holding `func` of the parts of `nests` at its leaves."""
    parts = [flatten_up_to(shallow, nest) for nest in nests]
    return pack_sequence_as(shallow, [func(*group) for group in zip(*parts, strict=True)])


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def children(node: Nest) -> dict[Any, Nest]:
    """A container's items by key, field name or position. A leaf has none."""
    if isinstance(node, Mapping):
        return dict(node)
    if is_namedtuple(node):
        return dict(zip(node._fields, node, strict=True))
    return dict(enumerate(node)) if is_nested(node) and isinstance(node, Sequence) else {}


def with_children(node: Nest, items: Mapping[Any, Nest]) -> Nest:
    """A container of the same type as `node`, holding `items`."""
    if isinstance(node, Mapping):
        factory = [node.default_factory] if hasattr(node, "default_factory") else []
        return type(node)(*factory, items)  # type: ignore[call-arg]
    return type(node)(**items) if is_namedtuple(node) else type(node)(items.values())


def require_depth(
    nest: Nest,
    name: str,
    limit: int = MAX_DEPTH,
    parts: Callable[[Any], Iterable[Any]] = lambda node: children(node).values(),
) -> None:
    """Refuse more than `limit` containers inside each other, without recursing."""
    waiting = [(nest, 0)]
    while waiting:
        node, depth = waiting.pop()
        if depth > limit:
            raise ValueError(f"{name} is nested more than {limit} levels deep, or holds itself.")
        waiting += [(part, depth + 1) for part in parts(node)]


def join_path(*parts: Any) -> str:
    """The dotted path through `parts`, of which empty ones are left out."""
    return ".".join(text for part in parts if (text := str(part)))


def _difference(first: Nest, second: Nest, path: str, shallow: bool) -> str | None:
    if shallow and not is_nested(first):
        return None
    firsts, seconds = children(first), children(second)
    if _kind(first) != _kind(second) or firsts.keys() != seconds.keys():
        where = f"at {path!r}" if path else "at the top level"
        return f"Nests differ {where}: expected {_describe(first)}, but got {_describe(second)}."
    for key, child in firsts.items():
        if found := _difference(child, seconds[key], join_path(path, key), shallow):
            return found
    return None


def _kind(node: Nest) -> str:
    if not is_nested(node):
        return "leaf"
    return "dict" if isinstance(node, Mapping) else type(node).__name__


def _describe(node: Nest) -> str:
    if not is_nested(node):
        return f"a leaf ({type(node).__name__})"
    if isinstance(node, Mapping) or is_namedtuple(node):
        return f"a {_kind(node)} of {list(children(node))}"
    return f"a {_kind(node)} of length {len(children(node))}"
