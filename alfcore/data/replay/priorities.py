"""Prioritised replay (Schaul et al. 2016): the chance of each slot, from its priority."""

from typing import Any, Literal

import numpy as np

from alfcore.data.replay.stores import Array
from alfcore.options import Count, NonNegative
from alfcore.options.checking import checked

# So that an error of exactly 0 does not bar a slot for good.
_LEAST = 1e-6
# Ranks are taken afresh once this share of the slots has changed.
_STALE_SHARE = 1 / 8


class Priorities:
    """The sampling probabilities of prioritised replay (Schaul et al. 2016), in a sum tree.

    Args:
        slots: The number of items. All start empty, and methods take arrays of their indices.
        kind: "proportional" samples in proportion to priority^alpha, and "rank" to rank^-alpha.
            Ranks come from a sort that is refreshed once an eighth of the items have changed.
        alpha: How strongly priorities count. With 0, sampling is uniform.
    """

    @checked
    def __init__(
        self,
        slots: Count,
        kind: Literal["proportional", "rank"] = "proportional",
        alpha: NonNegative = 0.6,
    ) -> None:
        from alfcore.data.replay import sum_tree  # numba takes a while to import

        self._assign, self._find = sum_tree.assign, sum_tree.find
        self._by_rank, self._alpha = kind == "rank", alpha
        self._tree = np.zeros(2 << (slots - 1).bit_length())
        self._masses = self._tree[len(self._tree) // 2 :][:slots]
        self._values = np.zeros(slots, np.float32)
        """0 for a slot that is empty."""
        self._sorted = np.zeros(0, np.float32)
        self._highest, self._changes = 1.0, 0

    @property
    def is_empty(self) -> bool:
        """Whether no slot can be drawn."""
        return not self._tree[1]

    def add(self, slots: Array) -> None:
        """Mark slots as filled, and give them the highest priority so far."""
        self.update(slots, np.full(len(slots), self._highest))

    def remove(self, slots: Array) -> None:
        """Mark slots as empty, so that they are never drawn."""
        self._values[slots] = 0
        self._assign(self._tree, slots, np.zeros(len(slots)))

    def update(self, slots: Array, priorities: Array) -> None:
        """Set the priorities of slots, which must be finite and not negative."""
        if not np.isfinite(priorities).all() or (priorities < 0).any():
            raise ValueError(f"Priorities must be finite and not negative, but got {priorities}.")
        self._values[slots] = np.maximum(priorities, _LEAST)
        self._highest = float(self._values[slots].max(initial=self._highest))
        self._changes += len(slots)
        if self._by_rank and self._changes >= _STALE_SHARE * len(self._sorted):
            slots = np.flatnonzero(self._values)
            self._sorted, self._changes = np.sort(self._values[slots]), 0
        values: Array = self._values[slots]
        if self._by_rank:
            values = 1 / (1 + len(self._sorted) - self._sorted.searchsorted(values, "right"))
        self._assign(self._tree, slots, values.astype(float) ** self._alpha)

    def probabilities(self, slots: Array) -> Array:
        """Return the probability of drawing each of `slots`."""
        return self._masses[slots] / self._tree[1]  # type: ignore[no-any-return]

    def draw(self, count: int, random: np.random.Generator) -> Array:
        """Return `count` slots, drawn one from each of `count` strata of equal probability."""
        points = (np.arange(count) + random.random(count)) * (self._tree[1] / count)
        return self._find(self._tree, points)

    def weights(self, slots: Array, beta: float) -> Array:
        """Return the importance weights (N P)^-beta of `slots`, scaled so that the largest is 1."""
        masses = self._masses[slots]
        return (masses.min() / masses) ** beta  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        """Return the priorities as arrays and numbers, for a checkpoint."""
        used = np.flatnonzero(self._values).max(initial=-1) + 1  # the empty end is left out
        filled = {"masses": self._masses[:used], "values": self._values[:used]}
        return filled | {"sorted": self._sorted, "highest": self._highest, "changes": self._changes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        empty = (0, len(self._values) - len(state["values"]))
        self._values, self._sorted = np.pad(state["values"], empty), state["sorted"]
        self._highest, self._changes = state["highest"], state["changes"]
        self._assign(self._tree, np.arange(len(self._masses)), np.pad(state["masses"], empty))
