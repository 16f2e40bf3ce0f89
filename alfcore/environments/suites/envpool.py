"""EnvPool's tasks, which step in C++ threads, under ids such as "envpool/Pong-v5"."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from alfcore.extras import require
from alfcore.options.checking import suggest

NO_COPIES = (
    "EnvPool steps all copies in its own threads, so it takes no workers, wrappers, action_repeat, "
    "reset_options or list. Its env_kwargs, such as num_threads and frame_skip, do such things."
)
_PREFIX = "envpool/"
_OURS = ("num_envs", "batch_size", "seed", "env_seed")
_BOOKKEEPING = ("env_id", "players", "elapsed_step")


def names_task(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(_PREFIX)


def atari_kwargs(name: str) -> dict[str, Any]:
    """What the atari preset changes in a task. EnvPool's defaults give the rest of the protocol."""
    if not hasattr(_spec(name.removeprefix(_PREFIX)).config, "repeat_action_probability"):
        raise ValueError(f"The atari preset needs an Atari game, but got {name!r}.")
    return {"repeat_action_probability": 0.25, "reward_clip": True, "use_fire_reset": False}


def factory(name: str, num_envs: int) -> Callable[..., VectorEnv]:
    """What builds the pool with this id from its arguments."""

    def build(**kwargs: Any) -> VectorEnv:
        return EnvPool(name.removeprefix(_PREFIX), num_envs, kwargs)

    build.__name__ = name  # for errors
    return build


class EnvPool(VectorEnv[Any, Any, Any]):
    """A pool as a `VectorEnv` that can be seeded, and that reports the scores of Atari games.

    A pool takes its seed only when it is built, so each reset builds a new one.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(self, task: str, num_envs: int, kwargs: dict[str, Any]) -> None:
        self._envpool, self._pool = require("envpool", "envpool"), None
        if taken := [name for name in _OURS if name in kwargs]:
            raise ValueError(f"make_env sets EnvPool's {taken[0]}. Leave it out of env_kwargs.")
        self.num_envs, self.render_mode = num_envs, kwargs.get("render_mode")
        if self.render_mode == "human":
            raise ValueError("An EnvPool task is shown in no window. Write a video of it.")
        self._task, self._kwargs = task, kwargs | {"num_envs": num_envs}
        spec = _spec(task, **self._kwargs)
        if spec.config.max_num_players > 1:
            raise ValueError(f"EnvPool's {task} is for several players, which is not supported.")
        with _quietly():
            self.single_observation_space = _mended(spec.gymnasium_observation_space)
            self.single_action_space = spec.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        limit = 2**31 - self.num_envs  # row i gets seed + i, as an int32
        first = int(self.np_random.integers(limit)) if seed is None else seed % limit
        self.close_extras()
        with _quietly():
            pool = self._pool = self._envpool.make_gymnasium(self._task, seed=first, **self._kwargs)
            observation, info = pool.reset()
        self._scores = np.zeros(self.num_envs)
        return observation, _own_entries(info)

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, info = self._started().step(actions)
        info = _own_entries(info)
        # Atari tasks give the game's reward and end here, whatever clips or cuts the episodes.
        if "reward" in info and "terminated" in info:
            self._scores += info["reward"]
            if (is_over := info["terminated"].astype(bool) | truncated).any():
                info |= {"episode": {"r": self._scores.copy()}, "_episode": is_over}
                self._scores[is_over] = 0
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        return self._started().render(np.arange(self.num_envs)) if self.render_mode else None

    def close_extras(self, **_: Any) -> None:
        self._pool = None  # its threads end when it is freed

    def _started(self) -> Any:
        if self._pool is None:
            raise RuntimeError("The environment must be reset first.")
        return self._pool


def _spec(task: str, /, **kwargs: Any) -> Any:
    envpool = require("envpool", "envpool")
    if task not in (tasks := envpool.list_all_envs()):
        raise ValueError(f"EnvPool has no task {task!r}. {suggest(task, tasks):.200}")
    return envpool.make_spec(task, **kwargs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """EnvPool gives float64 bounds to its float32 spaces, which no user can change."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered by casting")
        yield


def _own_entries(info: dict[str, Any]) -> dict[str, Any]:
    """Each entry is taken apart by row, which costs as much as a cheap step."""
    return {key: value for key, value in info.items() if key not in _BOOKKEEPING}


def _mended(space: Space[Any]) -> Space[Any]:
    """EnvPool bounds a float that has no bounds by the smallest positive and the largest number."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _mended(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        limits = np.finfo(space.low.dtype)
        if (space.low == limits.tiny).all() and (space.high == limits.max).all():
            return spaces.Box(-np.inf, np.inf, space.shape, space.low.dtype.type)
    return space
