"""The spaces of several agents, stacked into those of one Gymnasium environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from alfcore import nest
from alfcore.environments.agents.arrays import AgentArrays
from alfcore.nest import Nest
from alfcore.specs import ACTION_MASK, Agents, BoundedTensorSpec, TensorSpec
from alfcore.specs.agents import AGENTS, STATE, team_of
from alfcore.specs.spaces import (
    cast_to_space,
    gym_space_from_tensor_spec,
    leaf_spaces,
    observation_spec_of,
    tensor_spec_from_gym_space,
)


class StackedSpaces:
    """Sorts agents into kinds by their spaces, and converts the values that pass.

    Args:
        observation_spaces: By the name of the agent.
        action_spaces: The same.
        state_space: That of the global state, if there is one.
        has_info_masks: Whether the agents' infos hold action masks.
    """

    def __init__(
        self,
        observation_spaces: Mapping[str, Space[Any]],
        action_spaces: Mapping[str, Space[Any]],
        state_space: Space[Any] | None,
        has_info_masks: bool,
    ) -> None:
        kinds: list[tuple[tuple[Nest, Nest, Nest], list[str]]] = []
        for name, space in observation_spaces.items():
            specs = _specs_of_one(name, space, action_spaces[name], has_info_masks)
            if names := next((names for known, names in kinds if known == specs), None):
                names.append(name)
            else:
                kinds.append((specs, [name]))

        observation: dict[str, Any] = {}
        action: dict[str, Any] = {}
        for (specs, names), key in zip(kinds, _keys([names for _, names in kinds]), strict=True):
            own_observation, own_action, masks = specs
            seen, done = Agents.specs(names, own_observation, own_action, masks=masks, kind=key)
            seen[AGENTS][key]["truncated"] = BoundedTensorSpec(len(names), torch.bool)
            for entry, by_kind in seen.items():
                observation.setdefault(entry, {}).update(by_kind)
            action |= done

        agents = Agents(observation, action)
        self.names, self.arrays = agents.names, AgentArrays(agents)
        entries = {
            key: gym_space_from_tensor_spec(x, as_boxes=True) for key, x in observation.items()
        }
        self.observation = spaces.Dict(
            entries | ({} if state_space is None else {STATE: state_space})
        )
        self.action = gym_space_from_tensor_spec(action)
        self.reward = spaces.Box(-np.inf, np.inf, (len(self.names),))
        self._action_spaces = {name: leaf_spaces(space) for name, space in action_spaces.items()}

    def action_of(self, name: str, action: Nest) -> Nest:
        """One agent's part of the action, as a value of its own space."""
        own, space = self.arrays.action_of(name, action), self._action_spaces[name]
        if isinstance(space, Space):
            return cast_to_space(own, space)
        return nest.map_structure(cast_to_space, own, space)

    def rewards(self, by_agent: Mapping[str, Any]) -> Any:
        """The vector of all agents' rewards, with 0 for those that have none."""
        try:
            each = [np.asarray(by_agent.get(name, 0.0), float).item() for name in self.names]
        except (TypeError, ValueError):
            raise ValueError(
                f"Each reward must be one number, but got {by_agent!r:.200}."
            ) from None
        return np.array(each, np.float32)


def _specs_of_one(
    name: str, observation_space: Space[Any], action_space: Space[Any], has_info_masks: bool
) -> tuple[Nest, Nest, Nest]:
    """Of its observation, its action and its masks, which are `[*shape, num_choices]` each."""
    leaves = nest.flatten(leaf_spaces(observation_space))
    if any(isinstance(leaf, spaces.Sequence | spaces.Graph) for leaf in leaves):
        raise TypeError(
            f"Agent {name!r} observes a Sequence or a Graph, which several agents cannot. Pad it "
            "to a Box in the environment."
        )
    observation = observation_spec_of(observation_space)
    action = tensor_spec_from_gym_space(action_space)
    has_mask = isinstance(observation, Mapping) and ACTION_MASK in observation
    if has_mask:
        del observation[ACTION_MASK]
    masks = nest.map_structure(_mask_spec, action) if has_mask or has_info_masks else ()
    return observation, action, masks


def _mask_spec(action: BoundedTensorSpec) -> Nest:
    return TensorSpec((*action.shape, action.num_choices), torch.bool) if action.is_discrete else ()


def _keys(kinds: list[list[str]]) -> list[str]:
    """A kind is called after its team, if it has one to itself, and else after its first agent."""
    teams = [{team_of(name) for name in names} for names in kinds]
    if len(kinds) == 1:
        return [min(teams[0]) if len(teams[0]) == 1 else "agent"]
    is_own = [len(own) == 1 and sum(own <= other for other in teams) == 1 for own in teams]
    return [
        min(own) if alone else names[0]
        for names, own, alone in zip(kinds, teams, is_own, strict=True)
    ]
