"""Actions that choose one of the items of a set, or one of the nodes of a graph."""

from typing import Any

import torch
from numpy.typing import DTypeLike
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.specs.padded import PaddedSet, item_spec, items_of, padded_parts
from alfcore.specs.tensor_spec import BoundedTensorSpec


class PointerSpec(BoundedTensorSpec):
    """The spec of an action that is the position of an item in a set, or of a node in a graph.

    Policies and critics score each item by its own features, and never choose padding.

    Args:
        target: The path of the `PaddedSet` or `PaddedGraph` in the observation, or "observation"
            if it is the whole observation.
        limit: The most items or nodes that the target holds.
        dtype: An integer dtype.
    """

    def __init__(
        self, target: str, limit: int, dtype: torch.dtype | DTypeLike = torch.int64
    ) -> None:
        super().__init__((), dtype, 0, limit - 1)
        if not isinstance(target, str) or self.is_continuous:
            raise ValueError(f"A pointer needs a path and integers, but got {target!r}, {dtype}.")
        self._target = target

    @property
    def target(self) -> str:
        """The path of the set or the graph in the observation."""
        return self._target

    def _arguments(self) -> dict[str, Any]:
        return {"target": self._target, "limit": self.num_choices, "dtype": self.dtype}


class Pointers:
    """Finds what the `PointerSpec` leaves of `action_spec` point at in `observation_spec`.

    It is false if the action has no such leaf.

    Attributes:
        targets: For each leaf of the action, the path of its set or graph, or `None`.
        chosen_spec: The spec of what `chosen` returns.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        self._action_spec = action_spec
        self.targets = [
            _resolve(observation_spec, spec, join_path("action", path))
            if isinstance(spec, PointerSpec)
            else None
            for path, spec in nest.flatten_with_path(action_spec)
        ]
        pairs = zip(self.sets(observation_spec), nest.flatten(action_spec), strict=True)
        self.chosen_spec = nest.pack_sequence_as(
            action_spec, [spec if own is None else item_spec(own.items) for own, spec in pairs]
        )

    def __bool__(self) -> bool:
        return any(target is not None for target in self.targets)

    def sets(self, observation: Nest) -> list[PaddedSet | None]:
        """Return the items or nodes that each leaf of the action chooses among, or `None`."""
        return [
            None if target is None else items_of(nest.get_field(observation, target))
            for target in self.targets
        ]

    def chosen(self, observation: Nest, action: Nest) -> Nest:
        """Return the action with each pointer replaced by the item or node that it points at."""

        def pick(own: PaddedSet, position: Tensor) -> Nest:
            def take(leaf: Tensor) -> Tensor:
                index = position.long()[(..., *[None] * (leaf.ndim - position.ndim))]
                return leaf.take_along_dim(index, position.ndim).squeeze(position.ndim)

            # The ignored action of a final step may point at padding.
            items = nest.map_structure(take, own.items)
            return nest.where(take(own.mask), items, nest.map_structure(torch.zeros_like, items))

        if not self:
            return action
        pairs = zip(self.sets(observation), nest.flatten(action), strict=True)
        leaves = [leaf if own is None else pick(own, leaf) for own, leaf in pairs]
        return nest.pack_sequence_as(self._action_spec, leaves)


def _resolve(observation_spec: Nest, spec: PointerSpec, name: str) -> str:
    """An observation that is no dict moves under the key "observation" when entries join it."""
    parts = padded_parts(observation_spec)
    candidates = [spec.target, join_path("observation", spec.target)]
    candidates += [""] * (spec.target == "observation")
    target = next((path for path in candidates if path in parts), None)
    if target is None:
        known = [path or "observation" for path in parts]
        raise ValueError(
            f"{name} points to {spec.target!r}, but the observation's sets and graphs are {known}."
        )
    if (limit := items_of(parts[target]).mask.numel) != spec.num_choices:
        raise ValueError(
            f"{name} has {spec.num_choices} choices, but {spec.target!r} is padded to {limit}. "
            "They must be equal."
        )
    return target
