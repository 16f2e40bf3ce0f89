"""Python's plain data as strict JSON. What JSON lacks is written as `{"$tag": content}`."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from alfcore.nest.structure import join_path


def to_json(value: Any, other: Callable[[Any, str], Any], path: str = "") -> Any:
    """`value` as what `json.dumps` takes. `other(part, path)` encodes the parts that are not plain.

    Types are matched exactly, as a subclass would come back as something else.
    """

    def each(items: Any) -> list[Any]:
        return [to_json(item, other, join_path(path, index)) for index, item in enumerate(items)]

    kind = type(value)
    if kind in (type(None), bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if kind is list:
        return each(value)
    if kind in (tuple, set):
        return {f"${kind.__name__}": each(value)}
    if kind is collections.deque:
        return {"$deque": [each(value), value.maxlen]}
    if kind is bytes:
        return {"$bytes": value.hex()}
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return {"$number": each([value.item(), value.dtype.str])}
    if kind in (dict, collections.OrderedDict):
        items = {key: to_json(item, other, join_path(path, key)) for key, item in value.items()}
        if all(type(key) is str and not key.startswith("$") for key in items):
            return items
        return {"$dict": [each(items), list(items.values())]}
    return other(value, path)


def from_json(document: Any, other: Callable[[str, Any], Any]) -> Any:
    """The inverse of `to_json`. `other(tag, content)` decodes any tag that is not built in."""
    if isinstance(document, list):
        return [from_json(item, other) for item in document]
    if not isinstance(document, dict):
        return document
    items = {key: from_json(item, other) for key, item in document.items()}
    if len(items) != 1 or not (tag := next(iter(items))).startswith("$"):
        return items
    return _READERS[tag](items[tag]) if tag in _READERS else other(tag, items[tag])


def is_plain_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufSU"


def array_from(data: Any, dtype: str, shape: list[int]) -> np.ndarray:
    """The array whose `tobytes()` is `data`."""
    return np.frombuffer(data, dtype).reshape(shape).copy()


_READERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$tuple": tuple,
    "$set": set,
    "$deque": lambda content: collections.deque(*content),
    "$bytes": bytes.fromhex,
    "$number": lambda content: np.array(*content)[()],
    "$dict": lambda content: dict(zip(*content, strict=True)),
}
