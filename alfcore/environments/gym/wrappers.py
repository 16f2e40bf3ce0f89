"""The wrappers behind `make_env`'s `action_repeat` and `reset_options`."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np


def outer_wrappers(
    action_repeat: int, reset_options: Mapping[str, Any] | None
) -> list[Callable[..., Any]]:
    """They go outside the user's, so a policy that holds its actions sees what training saw."""
    wrappers: list[Callable[..., Any]] = []
    if reset_options is not None:
        wrappers.append(partial(ResetOptions, options=reset_options))
    if action_repeat > 1:
        wrappers.append(partial(ActionRepeat, count=action_repeat))
    return wrappers


class ActionRepeat(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Holds each action for `count` steps, or until the episode ends, and adds up the rewards.

    Gymnasium has `RepeatAction`, but not in all the versions that we support.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], count: int) -> None:
        super().__init__(env)
        self._repeats = count

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        for _ in range(self._repeats):
            # An environment may write to its action.
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action))
            total = total + (reward if isinstance(reward, float | int) else np.asarray(reward))
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class ResetOptions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives its `reset_options` to every reset, those between episodes included."""

    def __init__(self, env: gymnasium.Env[Any, Any], options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self.reset_options = dict(options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # A new dict each time, as environments pop what they have read.
        return self.env.reset(seed=seed, options={**self.reset_options, **(options or {})})
