"""Agents that share weights, as extra columns of the batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.specs import ACTION_MASK, Agents, BoundedTensorSpec, TensorSpec, map_params
from alfcore.specs.agents import AGENTS, STATE, reshaped, without_agent_axis
from alfcore.specs.values import clipped_zeros
from alfcore.steps import StepType, TimeStep

AGENT_INDEX = "agent_index"


class GlobalState:
    """Reads the global state from observations of several agents.

    It is the environment's own, or else which agents are alive and all that they see.

    Args:
        agents: Those of the environment.

    Attributes:
        spec: The specs of what a call returns.
        key: Its place in the observation of a learner that sets `reads_global_state`.
    """

    key = "global_state"

    def __init__(self, agents: Agents) -> None:
        self._kinds: Any = None
        if STATE in agents.observation_spec:
            self.spec = agents.observation_spec[STATE]
            return
        self._kinds = {
            kind: own["observation"] for kind, own in agents.observation_spec[AGENTS].items()
        }
        self.spec = {
            kind: {
                "observation": nest.map_structure(lambda leaf: reshaped(leaf, (leaf.numel,)), spec),
                "alive": TensorSpec(len(agents.kinds[kind]), torch.bool),
            }
            for kind, spec in self._kinds.items()
        }

    def __call__(self, observation: Nest) -> Nest:
        """The state in a batch or a sequence of observations."""
        if self._kinds is None:
            return observation[STATE]
        return {
            kind: self._seen_by(own, self._kinds[kind]) for kind, own in observation[AGENTS].items()
        }

    @staticmethod
    def _seen_by(own: Mapping[str, Any], spec: Nest) -> Nest:
        goes_on = _goes_on(own)
        seen = nest.where(
            goes_on, own["observation"], clipped_zeros(spec, goes_on.shape[:-1], goes_on.device)
        )
        flat = nest.map_structure(lambda leaf: leaf.flatten(goes_on.ndim - 1), seen)
        return {"observation": flat, "alive": goes_on}


class AgentGroup:
    """Some agents of one kind, for which a single-agent algorithm acts and learns.

    It folds their axis into the batch: agent i of environment b becomes column `b * size + i`.
    There each has episodes of its own, from the step on which it appears to the one on which it
    leaves, and is on LAST while it is absent.

    Args:
        agents: Those of the environment.
        names: The agents of the group.
        with_state: Add the "global_state" to what each agent sees.

    Attributes:
        observation_spec: What one agent sees. Where there are several of its kind, that includes
            its "agent_index" among them.
        action_spec: What one agent does.
    """

    def __init__(self, agents: Agents, names: Sequence[str], with_state: bool = False) -> None:
        kinds = [kind for kind, own in agents.kinds.items() if set(own) & set(names)]
        if len(kinds) != 1:
            raise ValueError(
                f"The agents of a group share weights and need equal specs, but {list(names)} are "
                f"of the kinds {kinds}."
            )
        [self.kind] = kinds
        of_kind = agents.kinds[self.kind]
        self.names = [name for name in of_kind if name in names]
        self.size = len(self.names)
        self._among_kind = [of_kind.index(name) for name in self.names]
        self._among_all = [agents.names.index(name) for name in self.names]
        self._has_index = len(of_kind) > 1
        is_all_seen = len(agents.names) == 1 and STATE not in agents.observation_spec
        self._state = GlobalState(agents) if with_state and not is_all_seen else None

        spec = agents.observation_spec
        own, shared = without_agent_axis(self._own(spec)), self._shared(spec)
        if self._has_index:
            shared[AGENT_INDEX] = BoundedTensorSpec((), torch.int64, 0, len(of_kind) - 1)
        if self._state:
            shared[GlobalState.key] = self._state.spec
        self.observation_spec = _joined(own, shared)
        self.action_spec = without_agent_axis(agents.action_spec[self.kind])

    def time_step(self, step: TimeStep, was_alive: Tensor) -> TimeStep:
        """The agents' own steps, from `[*T, B]` steps of the environment.

        Args:
            step: Its reward is one number for all, or a vector with that of each agent.
            was_alive: The "alive" flags of the kind, one step earlier.
        """
        axis = step.step_type.ndim - 1
        own = step.observation[AGENTS][self.kind]
        alive, goes_on, was_alive = self.of_kind((own["alive"], _goes_on(own), was_alive), axis)
        whole: TimeStep = self.repeat(
            step._replace(observation=(), prev_action=(), reward=()), axis
        )
        is_first = whole.is_first() | (alive & ~was_alive)
        step_type = torch.where(is_first, StepType.FIRST, whole.step_type)
        has_ended = whole.is_last() | ~(alive | is_first)
        is_shared = step.reward.ndim == step.step_type.ndim
        reward = self.repeat(step.reward, axis) if is_shared else self.of_all(step.reward, axis)
        no_action = clipped_zeros(self.action_spec, is_first.shape, is_first.device)
        prev_action = self.of_kind(step.prev_action[self.kind], axis)
        return whole._replace(
            step_type=torch.where(has_ended, StepType.LAST, step_type),
            reward=torch.where(was_alive & ~is_first, reward, 0.0),
            discount=whole.discount * goes_on,
            observation=self._observation(step.observation, is_first),
            prev_action=nest.where(is_first, no_action, prev_action),
        )

    def of_kind(self, values: Nest, axis: int) -> Nest:
        """The group's columns of `[*T, B, N, ...]` values of its kind. `axis` is that of B."""
        return map_params(lambda leaf: _take(leaf, self._among_kind, axis), values)

    def of_all(self, values: Tensor, axis: int) -> Tensor:
        """The same for values with an entry for each agent of every kind, such as rewards."""
        return _take(values, self._among_all, axis)

    def repeat(self, values: Nest, axis: int) -> Nest:
        """`[*T, B, ...]` values of the environments, once for each agent."""

        def for_each(leaf: Tensor) -> Tensor:
            shape = (*leaf.shape[: axis + 1], self.size, *leaf.shape[axis + 1 :])
            return leaf.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)

        return map_params(for_each, values)

    def fold(self, values: Nest, axis: int) -> Nest:
        """From `[*T, B, size, ...]` to `[*T, B * size, ...]`."""
        return map_params(lambda leaf: leaf.flatten(axis, axis + 1), values)

    def unfold(self, values: Nest, axis: int) -> Nest:
        """The inverse of `fold`."""

        def split(leaf: Tensor) -> Tensor:
            return torch.unflatten(leaf, axis, (leaf.shape[axis] // self.size, self.size))

        return map_params(split, values)

    def _observation(self, observation: Nest, like: Tensor) -> Nest:
        axis, shared = like.ndim - 1, self._shared(observation)
        if self._state:
            shared[GlobalState.key] = self._state(observation)
        shared = self.repeat(shared, axis)
        if self._has_index:
            alive = observation[AGENTS][self.kind]["alive"]
            indices = torch.arange(alive.shape[-1], device=like.device).expand(alive.shape)
            shared[AGENT_INDEX] = self.of_kind(indices, axis)
        return _joined(self.of_kind(self._own(observation), axis), shared)

    def _own(self, observation: Nest) -> dict[str, Nest]:
        """The parts of an observation, or of its spec, that have the axis of the kind."""
        masks = observation.get(ACTION_MASK, {}).get(self.kind, ())
        return {"observation": observation[AGENTS][self.kind]["observation"], ACTION_MASK: masks}

    @staticmethod
    def _shared(observation: Nest) -> dict[str, Nest]:
        return {k: x for k, x in observation.items() if k not in (AGENTS, STATE, ACTION_MASK)}


def _goes_on(own: Mapping[str, Any]) -> Any:
    """Whether an agent's observation has a value: it is alive, or has only been cut off."""
    return own["alive"] | own["truncated"] if "truncated" in own else own["alive"]


def _joined(own: dict[str, Nest], added: dict[str, Nest]) -> Nest:
    """An observation that has no keys goes under "observation", if anything is added to it."""
    seen = own["observation"]
    if nest.flatten(own[ACTION_MASK]):
        added = added | {ACTION_MASK: own[ACTION_MASK]}
    if not added:
        return seen
    entries = seen if isinstance(seen, Mapping) else {"observation": seen}
    for key in entries.keys() & added.keys():
        raise ValueError(f"An agent's observation has an entry {key!r}, which is reserved.")
    return {**entries, **added}


def _take(values: Tensor, positions: list[int], axis: int) -> Tensor:
    first, count = positions[0], len(positions)
    if positions != list(range(first, first + count)):
        values = torch.stack([values.select(axis + 1, each) for each in positions], axis + 1)
    elif count < values.shape[axis + 1]:
        values = values.narrow(axis + 1, first, count)
    return values.flatten(axis, axis + 1)
