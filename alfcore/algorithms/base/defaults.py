"""The defaults of earlier releases, with which their saved runs are built again."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from alfcore.options import options_of

FIRST_EDITION, LATEST_EDITION = 1, 2
"""An edition is a set of defaults. A new one starts when a later option changes what runs do."""

edition = ContextVar("edition", default=LATEST_EDITION)


@contextmanager
def building_with(saved_edition: int) -> Iterator[None]:
    """Algorithms that are built inside the block, their parts too, get that edition's defaults."""
    token = edition.set(saved_edition)
    try:
        yield
    finally:
        edition.reset(token)


def defaults_in(wanted_edition: int, kind: Any) -> dict[str, Any]:
    """The options of an algorithm's class whose default in that edition is not the present one."""
    earlier: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        earlier |= vars(base).get("earlier_defaults", {}).get(wanted_edition, {})
    return {name: value for name, value in earlier.items() if name in options_of(kind)}
