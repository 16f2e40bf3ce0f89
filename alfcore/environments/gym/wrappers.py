"""The wrappers behind `make_env`'s `action_repeat`, `reset_options` and `step_index`."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

STEP_INDEX = "step_index"


def outer_wrappers(
    action_repeat: int, reset_options: Mapping[str, Any] | None, step_index: bool = False
) -> list[Callable[..., Any]]:
    """They go outside the user's, so a policy that holds its actions sees what training saw."""
    wrappers: list[Callable[..., Any]] = []
    if reset_options is not None:
        wrappers.append(partial(ResetOptions, options=reset_options))
    if action_repeat > 1:
        wrappers.append(partial(ActionRepeat, count=action_repeat))
    if step_index:
        wrappers.append(StepIndex)
    return wrappers


class ActionRepeat(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Holds each action for `count` steps, or until the episode ends, and adds up the rewards.

    With several agents it also stops when one comes or goes, so that the step shows that.
    Gymnasium has `RepeatAction`, but not in all the versions that we support.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], count: int) -> None:
        super().__init__(env)
        self._repeats, self._has_agents = count, env.has_wrapper_attr("living_agents")

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        agents = self._living_agents()
        for _ in range(self._repeats):
            # An environment may write to its action.
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action))
            total = total + (reward if isinstance(reward, float | int) else np.asarray(reward))
            if terminated or truncated or self._living_agents() != agents:
                break
        return observation, total, terminated, truncated, info

    def _living_agents(self) -> list[str]:
        return sorted(self.env.get_wrapper_attr("living_agents")) if self._has_agents else []


class ResetOptions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives its `reset_options` to every reset, those between episodes included."""

    def __init__(self, env: gymnasium.Env[Any, Any], options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self.reset_options = dict(options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # A new dict each time, as environments pop what they have read.
        return self.env.reset(seed=seed, options={**self.reset_options, **(options or {})})


class StepIndex(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds the number of steps since the reset to the observation.

    Gymnasium's `TimeAwareObservation` needs a time limit, and an id to find that by.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        space = env.observation_space
        if isinstance(space, spaces.Dict) and STEP_INDEX in space.spaces:
            raise ValueError(f"step_index is set, but the observation has {STEP_INDEX!r} already.")
        self.observation_space = spaces.Dict(_beside(space, spaces.Box(0, np.inf, ())))
        self._index = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._index = 0
        return with_step_index(observation, self._index), info

    def step(self, action: Any) -> Any:
        observation, *results = self.env.step(action)
        self._index += 1
        return with_step_index(observation, self._index), *results


def with_step_index(observation: Any, index: int) -> dict[str, Any]:
    return _beside(observation, np.array(index, np.float32))


def _beside(observation: Any, index: Any) -> dict[str, Any]:
    """For a value or its space. One that has no keys goes under "observation"."""
    entries = observation if isinstance(observation, Mapping) else {"observation": observation}
    return {**entries, STEP_INDEX: index}
