"""What a `Policy` of several agents takes and gives: PettingZoo's dicts, or tuples by agent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from alfcore import nest
from alfcore.environments.agents.arrays import AgentArrays, mask_in
from alfcore.environments.agents.tuples import tuple_names
from alfcore.nest import Nest
from alfcore.specs import Agents
from alfcore.specs.agents import AGENTS


class ByAgent:
    """Converts one environment's values. Those that are stacked already pass through."""

    def __init__(self, agents: Agents, skip: Sequence[str]) -> None:
        self._names, self._arrays = agents.names, AgentArrays(agents, skip)
        numbered = tuple_names(len(agents.names))  # which their kinds may have put in another order
        self._in_tuple = numbered if set(numbered) == set(agents.names) else agents.names

    def observation(self, observations: Any, infos: Any) -> Nest:
        """The agents that have an observation are alive."""
        if self._is_stacked(observations):
            return observations
        named = self._named(observations)
        infos = self._named(infos) if isinstance(infos, Mapping) else {}
        for name, observation in named.items():
            mask = mask_in(observation, infos.get(name))
            if mask is not None and not any(map(np.any, nest.flatten(mask))):
                raise ValueError(
                    f"Agent {name!r} has no legal action. Pass only the agents in env.agents."
                )
        return self._arrays.stack(named, infos, alive=named)

    def action(self, action: Nest, observations: Any) -> Any:
        """That of each agent in `observations`, in a container like theirs."""
        if self._is_stacked(observations):
            return action
        each = [self._arrays.action_of(name, action) for name in self._named(observations)]
        is_dict = isinstance(observations, Mapping)
        return dict(zip(observations, each, strict=True)) if is_dict else tuple(each)

    def actions(self, batch: Nest, observations: Any) -> Any:
        """As `action`, for a list of environments' observations or a nest of `[B, ...]` arrays."""
        if isinstance(observations, list):
            return [self.action(nest.index(batch, row), x) for row, x in enumerate(observations)]
        if self._is_stacked(observations):
            return batch
        return self.action(nest.map_structure(lambda x: x.swapaxes(0, 1), batch), observations)

    def reward(self, rewards: Any) -> Any:
        """With each dict as the vector of all agents' rewards."""
        if isinstance(rewards, Mapping):
            named = self._named(rewards)
            return [named.get(name, 0.0) for name in self._names]
        return list(map(self.reward, rewards)) if isinstance(rewards, list) else rewards

    def _is_stacked(self, observations: Any) -> bool:
        is_dict = isinstance(observations, Mapping)
        return is_dict and AGENTS in observations and AGENTS not in self._names

    def _named(self, values: Any) -> dict[str, Any]:
        if isinstance(values, Mapping):
            return {str(agent): value for agent, value in values.items()}
        is_whole = isinstance(values, tuple | list) and len(values) == len(self._names)
        if not is_whole or (isinstance(values[0], Mapping) and values[0].keys() & set(self._names)):
            raise ValueError(
                f"Expected the observations of {self._names}, as a dict by agent or as a tuple, "
                f"but got {values!r:.100}."
            )
        return dict(zip(self._in_tuple, values, strict=True))
