"""Goal environments, as Gymnasium-Robotics defines them: what hindsight needs from one."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from alfcore import nest
from alfcore.environments.base import AlfEnvironment
from alfcore.environments.gym.gym_wrapper import DrivenEnvironment, action_repeat_of
from alfcore.environments.gym.vector import VectorDriver
from alfcore.nest.fields import is_under

_REMEDY = "From Python, give Hindsight a compute_reward of your own."


def goal_functions(
    env: AlfEnvironment | None, achieved: str, desired: str
) -> dict[str, Callable[..., Any]]:
    """By name, the first copy's `compute_reward`, and its `compute_terminated` if it has one.

    They run in that copy, so they follow what a curriculum changes there.
    """
    if not isinstance(env, DrivenEnvironment) or isinstance(env._driver, VectorDriver):
        given = "there is none" if env is None else "this one steps all its rows as one"
        raise ValueError(
            f"Hindsight takes compute_reward from a copy of the environment, but {given}. {_REMEDY}"
        )
    paths = [path for path, _ in nest.flatten_with_path(env.observation_spec())]
    for goal in (achieved, desired):
        if not any(is_under(path, goal) for path in paths):
            raise ValueError(
                f"Hindsight needs {goal!r} in the observation, whose leaves are {paths}. Its "
                "options achieved and desired take other names."
            )
    if action_repeat_of(env) > 1:
        raise ValueError(
            "With action_repeat a reward is the sum over several steps, but the environment's "
            f"compute_reward gives that of one. {_REMEDY}"
        )
    names = [
        name
        for name in ("compute_reward", "compute_terminated")
        if env._call_first("has_wrapper_attr", name)
    ]
    if "compute_reward" not in names:
        raise ValueError(
            "Hindsight needs the environment's compute_reward(achieved, desired, info), but it has "
            f"no such method. {_REMEDY}"
        )
    return {name: partial(env._call_first, _for_each_goal, name) for name in names}


def is_goal_env(env: AlfEnvironment | None) -> bool:
    """Whether hindsight finds all that it needs under Gymnasium-Robotics' names."""
    try:
        goal_functions(env, "achieved_goal", "desired_goal")
    except ValueError:
        return False
    return True


def _for_each_goal(
    env: gymnasium.Env[Any, Any], name: str, achieved: Any, desired: Any, info: Any
) -> Any:
    """One value for each row, also from a method that takes only one goal at a time.

    Gymnasium-Robotics' `compute_terminated` is such a method: it gives one flag for a whole batch.
    """
    method = env.get_wrapper_attr(name)
    with contextlib.suppress(Exception):  # a real fault is raised again below
        if np.size(values := method(achieved, desired, info)) == len(achieved):
            return values
    try:
        return [method(*pair, info) for pair in zip(achieved, desired, strict=True)]
    except Exception as error:
        error.add_note(f"Raised by {name}, which hindsight calls with an empty info.")
        raise
