"""Telling a tensor simulator from other environments, and finding what its extras hold."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest

_BATCH_ATTRIBUTES = ("num_envs", "single_observation_space", "single_action_space")
_FINAL_KEYS = ("final_obs", "final_observation")
"""Isaac Lab's name, and ManiSkill's."""
_SUCCESS_KEYS = ("is_success", "success")


def attribute(simulator: Any, name: str) -> Any:
    """An attribute of a simulator or of its outermost wrapper that has it; else `None`."""
    if isinstance(simulator, gymnasium.Env) and simulator.has_wrapper_attr(name):
        return simulator.get_wrapper_attr(name)
    return getattr(simulator, name, None)


def is_batch(env: Any) -> bool:
    """Whether `env` is an object with many rows, and no class or id."""
    has_all = all(attribute(env, name) is not None for name in _BATCH_ATTRIBUTES)
    return has_all and not isinstance(env, type)


def takes_size(source: Any) -> bool:
    """Whether `source` is the class of a simulator, to which `num_envs` can be passed."""
    is_class = isinstance(source, type) and getattr(source, "is_vector_env", False)
    return is_class and "num_envs" in inspect.signature(source).parameters


def is_simulator(env: Any) -> bool:
    """Whether `env` is a batch that speaks tensors, and resets its rows inside `step`."""
    if not is_batch(env):
        return False
    metadata = attribute(env, "metadata") or {}
    # Gymnasium 1.1's vector environments write their own mode into the default of all.
    mode = None if metadata is gymnasium.Env.metadata else metadata.get("autoreset_mode")
    restarts = mode in (AutoresetMode.SAME_STEP, AutoresetMode.SAME_STEP.value) or (
        mode is None and any(attribute(env, flag) for flag in ("is_vector_env", "auto_reset"))
    )
    if isinstance(env, VectorEnv):
        # Only its output tells such a one from the many that speak numpy.
        is_own = not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        return restarts and is_own and isinstance(nest.flatten(env.reset()[0])[0], Tensor)
    if not restarts and attribute(env, "num_envs") > 1:
        raise ValueError(
            f"{env!r:.80} is a batch, but does not say that it resets finished rows inside step. "
            "If it does, set is_vector_env = True on it. Wrap ManiSkill's in ManiSkillVectorEnv."
        )
    return restarts


def final_observation(extras: Mapping[str, Any]) -> Nest | None:
    """The observations of all rows from before any was reset, if the simulator gives them."""
    return next((extras[key] for key in _FINAL_KEYS if extras.get(key) is not None), None)


def successes(extras: Mapping[str, Any], batch_size: int) -> Tensor | tuple[()]:
    """Whether each row that has just ended succeeded, or `()` if the simulator does not say."""
    info = extras.get("final_info", extras)
    for key in _SUCCESS_KEYS:
        if isinstance(flags := info.get(key), Tensor) and flags.numel() == batch_size:
            return flags.flatten().to(torch.bool, copy=True)
    return ()


def logged_numbers(extras: Mapping[str, Any]) -> Iterator[tuple[str, Tensor | float]]:
    """The entries of `extras["log"]`, each as one number."""
    for name, value in extras.get("log", {}).items():
        if isinstance(value, Tensor) and value.numel():
            yield name, value.float().mean() if value.ndim else value
        elif isinstance(value, int | float):
            yield name, value
