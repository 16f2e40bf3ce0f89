"""The methods and attributes of a batch's copies, as a curriculum reads and changes them."""

import contextlib
import copy
import warnings
from typing import Any

from alfcore.environments.base import BrokenStateError, NotResumableError, handling_state
from alfcore.environments.gym.drivers import Driver
from alfcore.storage import files

# Called behind the batch's back, these would leave it with steps that are no longer true.
_DRIVEN = ("reset", "step", "close")


class Attributes:
    """Reaches the copies through their driver, and saves the attributes that have been set."""

    def __init__(self, driver: Driver, batch_size: int) -> None:
        self._driver, self._size = driver, batch_size
        self._found: set[str] = set()
        self.assigned: dict[str, list[Any]] = {}
        """By name, the values that were set last."""

    def call(self, name: str, args: Any, kwargs: Any) -> list[Any]:
        if name in _DRIVEN:
            raise ValueError(f"call cannot run {name!r}. Use the batch's own {name}.")
        self._require(name)
        return list(self._driver.call(self._size, name, args, kwargs))

    def get(self, name: str) -> list[Any]:
        self._require(name)
        return list(self._driver.call(self._size, "get_wrapper_attr", [name], {}))

    def set(self, name: str, values: Any) -> None:
        if not isinstance(values, list | tuple):
            values = [values] * self._size
        if len(values) != self._size:
            raise ValueError(
                f"A list for {name!r} holds one value for each of the {self._size} rows, but has "
                f"{len(values)}. To give all rows the same list, write [value] * {self._size}."
            )
        self._require(name)
        self._driver.set_attr(name, values)
        self.assigned[name] = list(values)

    def with_state(self) -> dict[str, Any]:
        """The driver's state and the attributes. These are kept even if the episodes cannot be."""
        if not self.assigned:
            return self._driver.state_dict()
        kept = {}
        for name in self.assigned:
            with contextlib.suppress(BrokenStateError), handling_state("saving"):
                files.dumps(values := self.get(name))
                kept[name] = copy.deepcopy(values)
        try:
            if lost := [name for name in self.assigned if name not in kept]:
                raise BrokenStateError(f"no file can hold what set_attr gave to {', '.join(lost)}")
            with handling_state("saving"):
                files.dumps(state := self._driver.state_dict())
        except NotResumableError as error:
            if isinstance(error, BrokenStateError):
                warnings.warn(f"A resumed run will start new episodes, as {error}.", stacklevel=1)
            state = {"obstacle": str(error)}
        return state | {"attributes": kept}

    def load_with_state(self, state: dict[str, Any]) -> None:
        self._set_all(state)
        if "obstacle" in state:
            raise NotResumableError(state["obstacle"])
        try:
            self._driver.load_state_dict(state)
        except Exception:
            self._set_all(state)  # a replay has stopped part of the way, with their older values
            raise

    def _set_all(self, state: dict[str, Any]) -> None:
        for name, values in copy.deepcopy(state.get("attributes", {})).items():
            self.set(name, values)

    def _require(self, name: str) -> None:
        """Gymnasium would add a misspelt attribute in silence, or lose an `AsyncVectorEnv`."""
        if name not in self._found:
            found = list(self._driver.call(self._size, "has_wrapper_attr", [name], {}))
            if not all(found):
                row = found.index(False)
                raise AttributeError(f"Environment {row} and its wrappers have no {name!r}.")
            self._found.add(name)
