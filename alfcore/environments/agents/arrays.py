"""Between values by agent, as PettingZoo has them, and arrays with an axis of agents."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alfcore import nest
from alfcore.environments.leaves import Leaf, leaves_of
from alfcore.nest import Nest
from alfcore.nest.fields import is_under
from alfcore.nest.structure import join_path, packer
from alfcore.specs import ACTION_MASK, Agents
from alfcore.specs.agents import AGENTS, without_agent_axis
from alfcore.specs.masks import choices_per_element
from alfcore.specs.values import clipped_zeros


class AgentArrays:
    """Stacks one environment's observations, and splits its actions.

    Leaves under the paths of `skip` need not be there, and stay blank.
    """

    def __init__(self, agents: Agents, skip: Sequence[str] = ()) -> None:
        self._kinds = {kind: _Kind(agents, kind, skip) for kind in agents.kinds}
        self._places = {
            name: (kind, position)
            for kind, names in agents.kinds.items()
            for position, name in enumerate(names)
        }

    def stack(
        self,
        observations: Mapping[str, Nest],
        infos: Mapping[str, Any],
        alive: Collection[str],
        truncated: Collection[str] = (),
    ) -> dict[str, Any]:
        """The observation without its global state. An agent that is absent gets zeros."""
        for name in observations.keys() - self._places.keys():
            raise ValueError(f"There is no agent {name!r}. The agents are {list(self._places)}.")
        stacked: dict[str, Any] = {AGENTS: {}}
        for key, kind in self._kinds.items():
            stacked[AGENTS][key], masks = kind.stack(observations, infos, alive, truncated)
            if kind.is_masked:
                stacked.setdefault(ACTION_MASK, {})[key] = masks
        return stacked

    def action_of(self, name: str, action: Mapping[str, Nest]) -> Nest:
        """One agent's part of the action."""
        kind, position = self._places[name]
        own = action[kind]
        return own[position] if isinstance(own, np.ndarray) else nest.index(own, position)


class _Kind:
    """Stacks the observations of agents with equal specs."""

    def __init__(self, agents: Agents, kind: str, skip: Sequence[str]) -> None:
        spec, root = agents.observation_spec[AGENTS][kind]["observation"], f"{AGENTS}.{kind}"
        self._names, self._pack = agents.kinds[kind], packer(spec)
        self._blanks = nest.flatten(nest.tensor_to_array(clipped_zeros(spec)))
        paths = [join_path(root, "observation", path) for path, _ in nest.flatten_with_path(spec)]
        leaves = enumerate(leaves_of(without_agent_axis(spec), "observation"))
        self._read = [(i, x) for i, x in leaves if not any(is_under(paths[i], s) for s in skip)]

        action = without_agent_axis(agents.action_spec[kind])
        masks = agents.observation_spec.get(ACTION_MASK, {}).get(kind, ())
        self.is_masked, self._pack_masks = bool(nest.flatten(masks)), packer(masks)
        choices = [leaf for leaf in leaves_of(action, ACTION_MASK) if not leaf.is_float]
        self._can_be_masked = bool(choices)
        self._choices = choices if self.is_masked else []

    def stack(
        self,
        observations: Mapping[str, Nest],
        infos: Mapping[str, Any],
        alive: Collection[str],
        truncated: Collection[str],
    ) -> tuple[dict[str, Any], Nest]:
        arrays, count = [blank.copy() for blank in self._blanks], len(self._names)
        masks = [np.ones((count, *x.shape, x.spec.num_choices), bool) for x in self._choices]
        for row, name in enumerate(self._names):
            if name in alive:
                try:
                    self._write(arrays, masks, row, observations[name], infos.get(name))
                except ValueError as error:
                    raise ValueError(f"Agent {name!r}: {error}") from None
            elif name in observations:
                self._write_final(arrays, masks, row, observations[name], infos.get(name))
        own = {
            "observation": self._pack(iter(arrays)),
            "alive": np.array([name in alive for name in self._names]),
            "truncated": np.array([name in truncated for name in self._names]),
        }
        return own, self._pack_masks(iter(masks))

    def _write(
        self, arrays: list[Any], masks: list[Any], row: int, observation: Nest, info: Any
    ) -> None:
        for position, leaf in self._read:
            leaf.write(arrays[position], row, leaf.find(observation))
        given = mask_in(observation, info)
        if given is not None and self._can_be_masked and not self.is_masked:
            raise ValueError(
                "it has an action_mask now, but had none at the first reset. Give make_env "
                "mask_from_info=True."
            )
        for leaf, mask in zip(self._choices, masks, strict=True) if given is not None else ():
            if (own := _part_for(leaf, given, is_alone=len(masks) == 1)) is not None:
                mask[row] = _padded_mask(leaf, own)

    def _write_final(
        self, arrays: list[Any], masks: list[Any], row: int, observation: Nest, info: Any
    ) -> None:
        """An agent that has left acts no more, so whatever is unusable here may stay blank."""
        with contextlib.suppress(ValueError):
            self._write(arrays, masks, row, observation, info)
        for position, leaf in self._read:
            if leaf.faults(arrays[position][row : row + 1]):
                arrays[position][row] = self._blanks[position][row]
        for mask in masks:
            mask[row] |= ~mask[row].any(-1, keepdims=True)


def mask_in(observation: Nest, info: Any) -> Nest:
    """An agent's action mask, wherever it stands, or None."""
    for holder in (observation, info):
        if isinstance(holder, Mapping) and holder.get(ACTION_MASK) is not None:
            return holder[ACTION_MASK]
    return None


def _part_for(action: Leaf, given: Nest, is_alone: bool) -> Nest:
    """Masks are nested like the action. That of its only discrete leaf may also stand bare."""
    if is_alone and isinstance(given, np.ndarray):
        return given
    try:
        return action.find(given)
    except ValueError:
        if isinstance(given, Mapping):  # which need not mask every leaf
            return None
        raise


def _padded_mask(action: Leaf, given: Nest) -> NDArray[Any]:
    """`[*shape, num_choices]`, from that or from the choices of all elements end to end."""
    flat = np.concatenate([np.ravel(part) for part in nest.flatten(given)])
    shape = (*action.shape, action.spec.num_choices)
    if flat.size == action.spec.numel * shape[-1]:
        return flat.reshape(shape)
    sizes = np.broadcast_to(choices_per_element(action.spec), action.shape)
    if flat.size != sizes.sum():
        raise ValueError(f"{action.name} has {flat.size} entries, for {sizes.sum()} choices.")
    padded = np.zeros(shape, bool)
    padded[np.arange(shape[-1]) < sizes[..., None]] = flat
    return padded
