"""The one reader of an observation's `action_mask` entry."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.fields import is_under
from alfcore.nest.structure import join_path
from alfcore.specs.pointers import Pointers
from alfcore.specs.tensor_spec import BoundedTensorSpec, TensorSpec

ACTION_MASK = "action_mask"
PLANNER_STATE = "planner_state"
"""The top-level entry of an observation that only `state_from` reads."""


def is_for_networks(path: str) -> bool:
    """Whether networks read this leaf of an observation by default."""
    return not (is_under(path, ACTION_MASK) or is_under(path, PLANNER_STATE))


def has_action_mask(observation_spec: Nest) -> bool:
    is_dict = isinstance(observation_spec, Mapping)
    return is_dict and bool(nest.flatten(observation_spec.get(ACTION_MASK, ())))


def choices_per_element(spec: BoundedTensorSpec) -> np.ndarray:
    """How many values each element of a discrete spec can take: a scalar, or `[*shape]`."""
    return np.asarray(spec.maximum.astype(np.int64) - spec.minimum.astype(np.int64) + 1)


class _Source(NamedTuple):
    """Where the mask of one action leaf is."""

    leaves: list[int]
    gather: np.ndarray | None
    """For masks given end to end: the position of each choice, `[*shape, num_choices]`."""


class ActionMasks:
    """Reads the legal-action masks from observations, for the given observation and action specs.

    The top-level entry `action_mask` is true (or non-zero) where an action is allowed. It is one
    mask if the action has one discrete leaf, or a nest with masks at the paths of the discrete
    leaves that have one. The mask of a leaf is any of:

    - `[*shape, num_choices]`, where position 0 stands for the leaf's minimum;
    - one vector that holds each element's choices end to end;
    - a tuple of one vector for each element.

    The mask of a `PointerSpec` leaf also forbids the padding of its set or graph.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        self._actions = nest.flatten_with_path(action_spec)
        self._sources: list[_Source | None] = [None] * len(self._actions)
        self._pointers = Pointers(observation_spec, action_spec) or None
        if not has_action_mask(observation_spec):
            return
        masks = nest.flatten_with_path(observation_spec[ACTION_MASK])
        discrete = [
            index
            for index, (_, spec) in enumerate(self._actions)
            if isinstance(spec, BoundedTensorSpec) and spec.is_discrete
        ]
        owned: dict[int, list[int]] = {}
        for position, (path, _) in enumerate(masks):
            owners = [index for index in discrete if is_under(path, self._actions[index][0])]
            owners = owners or (discrete if not path else [])
            if len(owners) != 1:
                paths = [join_path("action", self._actions[index][0]) for index in discrete]
                raise ValueError(
                    f"observation.{join_path(ACTION_MASK, path)} must belong to one discrete leaf "
                    f"of the action, but those are {paths}. Nest the masks like the action."
                )
            owned.setdefault(owners[0], []).append(position)
        for index, positions in owned.items():
            self._sources[index] = self._source(index, positions, masks)

    def __bool__(self) -> bool:
        return any(self._sources) or self._pointers is not None

    def __call__(self, observation: Nest) -> list[Tensor | None]:
        """Return a list with the mask of each action leaf, or `None` for a leaf without one.

        A mask is boolean, `[..., *shape, num_choices]`. Where an element has fewer choices than
        `num_choices`, the surplus entries repeat the entry of its last choice.
        """
        masks = self._given(observation)
        for index, own in enumerate(self._pointers.sets(observation) if self._pointers else ()):
            if own is not None:
                masks[index] = own.mask if masks[index] is None else own.mask & masks[index]
        return masks

    def _given(self, observation: Nest) -> list[Tensor | None]:
        if not any(self._sources):
            return [None] * len(self._sources)
        leaves = nest.flatten(observation[ACTION_MASK])

        def read(source: _Source) -> Tensor:
            if source.gather is None:
                return leaves[source.leaves[0]].bool()  # type: ignore[no-any-return]
            joined = torch.cat([leaves[position].bool() for position in source.leaves], -1)
            return joined[..., torch.tensor(source.gather, device=joined.device)]

        return [read(source) if source else None for source in self._sources]

    def _source(
        self, index: int, positions: list[int], masks: list[tuple[str, TensorSpec]]
    ) -> _Source:
        path, spec = self._actions[index]
        sizes = np.broadcast_to(choices_per_element(spec), spec.shape)
        shapes = [masks[position][1].shape for position in positions]
        padded = (*spec.shape, spec.num_choices)
        if shapes == [padded]:
            return _Source(positions, None)
        if shapes in ([(sizes.sum(),)], [(size,) for size in sizes.flat]):
            starts = (sizes.cumsum() - sizes.ravel()).reshape(*spec.shape, 1)
            choices = np.minimum(np.arange(spec.num_choices), sizes[..., None] - 1)
            return _Source(positions, starts + choices)
        mask = join_path("observation", ACTION_MASK, masks[positions[0]][0])
        expected = " or ".join(map(str, dict.fromkeys([padded, (int(sizes.sum()),)])))
        raise ValueError(
            f"{mask} has shape {shapes[0]}, but {join_path('action', path)} needs {expected}."
        )
