"""Reading and replacing parts of a nest by dotted path. Nothing is changed in place."""

from collections.abc import Callable, Mapping
from typing import Any

from alfcore.nest.structure import (
    Nest,
    children,
    flatten_with_path,
    is_namedtuple,
    is_nested,
    join_path,
    with_children,
)


def get_field(nest: Nest, field: str | None) -> Nest:
    """Return the part of `nest` at a dotted path such as `"a.0.x"`, or all of it for `None`."""
    for key in keys_along(nest, field):
        nest = children(nest)[key]
    return nest


def set_field(nest: Nest, field: str | None, value: Nest) -> Nest:
    """Return a copy of `nest` that holds `value` at the dotted path `field`, which must exist."""
    return transform_nest(nest, field, lambda _: value)


def transform_nest(nest: Nest, field: str | None, func: Callable[[Nest], Nest]) -> Nest:
    """Return a copy of `nest` with `func` applied to the part at the dotted path `field`."""

    def transform(node: Nest, keys: list[Any]) -> Nest:
        if not keys:
            return func(node)
        items = children(node)
        return with_children(node, items | {keys[0]: transform(items[keys[0]], keys[1:])})

    return transform(nest, keys_along(nest, field))


def prune_nest_like(nest: Nest, slim: Nest, value_to_match: Any = None) -> Nest:
    """Return a copy of `nest` with only the parts that the nest `slim` also has.

    Dict keys that `slim` lacks are dropped. Where `slim` holds `value_to_match`, so does the
    result: `prune_nest_like([1, 3], [None, 1])` is `[None, 3]`.
    """

    def prune(node: Nest, pattern: Nest, path: str) -> Nest:
        if type(pattern) is type(value_to_match) and pattern == value_to_match:
            return value_to_match
        if not is_nested(pattern):
            return node
        items, wanted = children(node), children(pattern)
        is_keyed = isinstance(node, Mapping) or is_namedtuple(node)
        if not is_nested(node) or not (is_keyed or len(items) == len(wanted)):
            raise ValueError(f"Cannot prune {path or 'the nest'!r} like {pattern!r}: got {node!r}.")
        kept = dict.fromkeys(items, value_to_match) if is_namedtuple(node) else {}
        for key, part in wanted.items():
            if key not in items:
                raise ValueError(f"Cannot keep {join_path(path, key)!r}: the nest lacks it.")
            kept[key] = prune(items[key], part, join_path(path, key))
        return with_children(node, kept)

    return prune(nest, slim, "")


def is_under(path: str, prefix: str) -> bool:
    """Whether `path` is `prefix` or lies below it."""
    return not prefix or path == prefix or path.startswith(f"{prefix}.")


def keys_along(nest: Nest, field: str | None) -> list[Any]:
    """The keys, field names and positions that lead to a path."""

    # Keys may contain dots themselves, so the path is matched against them and not split.
    def search(node: Nest, rest: str) -> list[Any] | None:
        for key, child in children(node).items():
            if rest == str(key):
                return [key]
            if rest.startswith(f"{key}.") and (keys := search(child, rest[len(f"{key}.") :])):
                return [key, *keys]
        return None

    keys = [] if field in (None, "") else search(nest, str(field))
    if keys is None:
        paths = [path for path, _ in flatten_with_path(nest)]
        raise ValueError(f"There is no path {field!r} in the nest. Its leaves are at {paths}.")
    return keys
