"""Several agents: an axis inside the leaves of the observation and the action, and a mask."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.options.checking import suggest
from alfcore.specs.masks import ACTION_MASK
from alfcore.specs.tensor_spec import BoundedTensorSpec, TensorSpec

AGENTS, STATE = "agents", "state"


class AliveSpec(BoundedTensorSpec):
    """The spec of the `[N]` flags that say which of some named agents act on this step.

    An observation is one of several agents if it has such a spec at "agents.KIND.alive".

    Args:
        names: The agents, in the order of their axis.
    """

    def __init__(self, names: Sequence[str]) -> None:
        are_texts = not isinstance(names, str) and all(isinstance(name, str) for name in names)
        if not (names and are_texts and len(set(names)) == len(names)):
            raise ValueError(f"Agents need a list of different names, but got {names!r}.")
        super().__init__(len(names), torch.bool)
        self._names = tuple(names)

    @property
    def names(self) -> tuple[str, ...]:
        """The agents, in the order of their axis."""
        return self._names

    def _arguments(self) -> dict[str, Any]:
        return {"names": self._names}


class Agents:
    """Finds the agents in the specs of an environment. It is false if there is just the usual one.

    Agents of one *kind* have equal specs, and share the first axis, N, of their leaves::

        observation = {
            "agents": {kind: {"observation": [N, ...], "alive": [N], "truncated": [N]}},
            "action_mask": {kind: [N, ..., choices]},
            "state": ...,
        }
        action = {kind: [N, ...]}

    "truncated", "action_mask" and the global "state" are optional. Every agent sees any further
    entry of the observation. The reward is one number for all, or a vector in the order of `names`.

    Args:
        observation_spec: As above.
        action_spec: As above.

    Attributes:
        kinds: The names of each kind's agents, by its key.
        names: Those of all agents, kind after kind.
        teams: The agents by what stands before the number in their names, such as "red" in "red_0".

    Examples:
        >>> from alfcore.specs import Agents, BoundedTensorSpec, TensorSpec
        >>> specs = Agents.specs(["red_0", "red_1", "blue_0"], TensorSpec(4), BoundedTensorSpec(2))
        >>> specs[1]["agent"].shape
        (3, 2)
        >>> Agents(*specs).teams
        {'red': ['red_0', 'red_1'], 'blue': ['blue_0']}
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        self.observation_spec, self.action_spec = observation_spec, action_spec
        self.kinds = kinds_in(observation_spec)
        self.names = [name for names in self.kinds.values() for name in names]
        self.teams: dict[str, list[str]] = {}
        for name in self.names:
            self.teams.setdefault(team_of(name), []).append(name)
        if self.kinds:
            self._require_agent_axis()

    def __bool__(self) -> bool:
        return bool(self.kinds)

    @staticmethod
    def specs(
        names: Sequence[str],
        observation: Nest,
        action: Nest,
        *,
        masks: Nest = (),
        state: Nest = (),
        kind: str = "agent",
    ) -> tuple[Nest, Nest]:
        """The specs of an environment's observation and action, from those of one of its agents.

        Args:
            names: The agents, which are all of one kind.
            observation: What one of them sees.
            action: What one of them does.
            masks: Its action masks, nested like the action, each `[*shape, num_choices]`.
            state: The global state, if there is one.
            kind: The key under which their leaves stand.
        """
        own = {"observation": with_agent_axis(observation, len(names)), "alive": AliveSpec(names)}
        optional = {ACTION_MASK: {kind: with_agent_axis(masks, len(names))}, STATE: state}
        whole = {AGENTS: {kind: own}} | {key: x for key, x in optional.items() if nest.flatten(x)}
        return whole, {kind: with_agent_axis(action, len(names))}

    @property
    def sides(self) -> dict[str, list[str]]:
        """Who could play against whom: the teams, or else each agent alone."""
        return self.teams if len(self.teams) > 1 else {name: [name] for name in self.names}

    def members(self, name: str) -> list[str]:
        """The agents that the name of an agent, a team or a kind stands for."""
        known: dict[str, Sequence[str]] = {**self.kinds, **self.teams}
        known |= {each: [each] for each in self.names}
        if name not in known:
            raise ValueError(f"There is no team or agent {name!r}. {suggest(name, known)}")
        return list(known[name])

    def _require_agent_axis(self) -> None:
        if not isinstance(self.action_spec, Mapping) or set(self.action_spec) != set(self.kinds):
            raise ValueError(
                f"The action must be a dict with an entry for each kind of agent, "
                f"{list(self.kinds)}, but is {self.action_spec}."
            )
        for kind, names in self.kinds.items():
            own = {
                f"observation.{AGENTS}": self.observation_spec[AGENTS],
                "action": self.action_spec,
            }
            for root, by_kind in own.items():
                for path, leaf in nest.flatten_with_path(by_kind[kind]):
                    if leaf.shape[:1] != (len(names),):
                        raise ValueError(
                            f"{join_path(root, kind, path)} has shape {leaf.shape}, which must "
                            f"start with the number of its agents, {len(names)}."
                        )


def kinds_in(observation_spec: Any) -> dict[str, tuple[str, ...]]:
    """The names of the agents by their kind, in the order of a nest's leaves."""
    kinds = observation_spec.get(AGENTS) if isinstance(observation_spec, Mapping) else None
    if not isinstance(kinds, Mapping):
        return {}
    flags = {key: own.get("alive") for key, own in kinds.items() if isinstance(own, Mapping)}
    return dict(sorted((key, x.names) for key, x in flags.items() if isinstance(x, AliveSpec)))


def team_of(name: str) -> str:
    return re.sub(r"[\W_]*\d+$", "", name) or "agent"


def with_agent_axis(spec: Nest, count: int) -> Nest:
    """The specs of `count` agents, from those of one."""
    return nest.map_structure(lambda leaf: reshaped(leaf, (count, *leaf.shape)), spec)


def without_agent_axis(spec: Nest) -> Nest:
    """The specs of one agent, from those of all of its kind."""

    def first(leaf: TensorSpec) -> TensorSpec:
        if not isinstance(leaf, BoundedTensorSpec):
            return TensorSpec(leaf.shape[1:], leaf.dtype)
        bounds = (np.broadcast_to(bound, leaf.shape)[0] for bound in (leaf.minimum, leaf.maximum))
        return BoundedTensorSpec(leaf.shape[1:], leaf.dtype, *bounds)

    return nest.map_structure(first, spec)


def reshaped(leaf: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """A spec of this shape, over which the bounds of `leaf` repeat."""
    if not isinstance(leaf, BoundedTensorSpec):
        return TensorSpec(shape, leaf.dtype)
    bounds = (np.broadcast_to(bound, leaf.shape) for bound in (leaf.minimum, leaf.maximum))
    return BoundedTensorSpec(shape, leaf.dtype, *(np.resize(bound, shape) for bound in bounds))
