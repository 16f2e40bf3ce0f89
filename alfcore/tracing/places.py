"""Places that hold Python values: how to see that one has changed, and how to undo that."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from alfcore.unstable import version_of

_MISSING = object()


class Place(NamedTuple):
    label: str
    read: Callable[[], Any]
    undo: Callable[[], Any]
    is_summary: bool = True
    """Whether `read` makes a new value to compare, or gives the very object that is held."""
    container: Any = None
    """A dict, list, deque or set such that the place has not changed while that has not."""

    def differs_from(self, before: Any) -> bool:
        now = self.read()
        by_value = self.is_summary or isinstance(before, int | float | str)
        return now is not before and not (by_value and type(now) is type(before) and now == before)


def entry(label: str, table: dict[Any, Any], key: Any) -> Place:
    read = partial(table.get, key, _MISSING)
    return Place(label, read, partial(table.__setitem__, key, read()), False, table)


def attribute(label: str, owner: Any, name: str) -> Place:
    read = partial(getattr, owner, name, _MISSING)
    return Place(label, read, partial(setattr, owner, name, read()), is_summary=False)


def presence(label: str, table: dict[str, Any], names: set[str]) -> Place:
    """Which of `names` the table has."""
    read = partial(names.intersection, table)
    before = read()
    return Place(
        label, read, lambda: [table.pop(name) for name in read() - before], container=table
    )


def items(label: str, container: Any) -> Place:
    """The items of a list, deque or set, or the keys of a dict."""
    kept = container.copy()  # which also keeps the items alive, and so their ids unique

    def undo() -> None:
        container.clear()
        (container.update if hasattr(container, "update") else container.extend)(kept)

    return Place(label, lambda: list(map(id, container)), undo, container=container)


def array(label: str, values: np.ndarray) -> Place:
    return Place(label, values.tobytes, partial(np.copyto, values, values.copy()))


def tensor(label: str, values: Tensor) -> Place:
    return Place(label, partial(version_of, values), partial(values.copy_, values.clone()))


def generator(label: str, get_state: Callable[[], Any], set_state: Callable[[Any], Any]) -> Place:
    return Place(label, lambda: pickle.dumps(get_state()), partial(set_state, get_state()))
