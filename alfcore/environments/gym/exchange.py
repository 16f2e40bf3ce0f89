"""The arrays through which a batch of Gymnasium environments takes actions and gives steps."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from alfcore import nest
from alfcore.environments.leaves import ObservationReader, leaves_of, read_flag
from alfcore.environments.traits import (
    LIFT_MASK,
    GymOptions,
    Spaces,
    could_be_masked,
    warn_of_unused_mask,
)
from alfcore.nest import Nest
from alfcore.nest.structure import join_path, packer
from alfcore.specs.masks import ACTION_MASK
from alfcore.specs.spaces import (
    leaf_spaces,
)
from alfcore.specs.tensor_spec import numpy_dtype
from alfcore.steps import StepType

_BOOLS = {bool, np.bool_}


class Exchange:
    """One array for each field of a step, `[B, ...]`, all cut from one block of memory.

    This is where values are copied, cast and paired by key, whichever process steps the
    environments. `allocate(size)` gives the block, as zeroed bytes.
    """

    def __init__(
        self,
        env_spaces: Spaces,
        options: GymOptions,
        batch_size: int,
        allocate: Callable[[int], NDArray[np.uint8]] = lambda size: np.zeros(size, np.uint8),
    ) -> None:
        self.options, self.spec = options, env_spaces.spec(options)
        self.reader = ObservationReader(self.spec.observation, self.spec.prev_action)
        self.action_spaces = nest.flatten(leaf_spaces(env_spaces.action))
        self.is_box = _boxes(env_spaces.observation, self.spec.observation)
        """For each leaf of the observation, whether its space is a Box."""
        self.pack_action = packer(self.spec.prev_action)
        [self.reward_leaf] = leaves_of(self.spec.reward, "reward")
        self.info_leaves = leaves_of(self.spec.env_info, "info")
        self._unseen = {leaf.keys[0] for leaf in self.info_leaves}
        self._seeks_mask = could_be_masked(self.spec)

        def like(specs: Nest) -> list[tuple[Any, Any]]:
            return [(leaf.shape, numpy_dtype(leaf.dtype)) for leaf in nest.flatten(specs)]

        scalars, self.observation, self.info, self.action = _cut(
            [
                [*like(self.spec[:3]), ((), np.int64), ((), np.int8), ((), np.float64)],
                like(self.spec.observation),
                like(self.spec.env_info),
                [(space.shape, space.dtype) for space in self.action_spaces],
            ],
            batch_size,
            allocate,
        )
        self.step_type, self.reward, self.discount, self.episode_step = scalars[:4]
        self.success, self.score = scalars[4:]
        # A memoryview sets one number in a fraction of the time that numpy takes.
        self._numbers: list[Any] = [array.data for array in scalars[:4]]
        self._needs_array = [
            not space.shape and not isinstance(space, spaces.Discrete)
            for space in self.action_spaces
        ]

    def read_actions(self, rows: slice) -> list[Nest]:
        """An action for each of `rows`, in its space's dtypes. Each is a copy, free to keep."""
        columns = [
            list(map(np.array, array[rows]) if needs_array else array[rows].copy())
            for array, needs_array in zip(self.action, self._needs_array, strict=True)
        ]
        if self.pack_action is next:  # the action is one bare leaf
            return columns[0]
        return [self.pack_action(iter(leaves)) for leaves in zip(*columns, strict=True)]

    def write_reset(self, row: int, observation: Nest, info: Any) -> None:
        step_types, _, discounts, episode_steps = self._numbers
        step_types[row], discounts[row], episode_steps[row] = StepType.FIRST, 1.0, 0
        self.reward[row] = 0
        for array in self.info:
            array[row] = 0
        if self._seeks_mask:
            self._seeks_mask = False
            if isinstance(info, Mapping) and info.get(ACTION_MASK) is not None:
                warn_of_unused_mask(f"The info's {ACTION_MASK} is not used", LIFT_MASK)
        try:
            self.reader.write(self.observation, row, observation, info)
        except ValueError as error:
            raise self.error(row, str(error)) from None

    def write_step(
        self, row: int, observation: Nest, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        step_types, rewards, discounts, episode_steps = self._numbers
        episode_steps[row] += 1
        if type(terminated) not in _BOOLS or type(truncated) not in _BOOLS:
            terminated, truncated = self.flags(row, terminated, truncated)
        ended = terminated or truncated
        step_types[row] = StepType.LAST if ended else StepType.MID
        discounts[row] = 0.0 if terminated else self.options.discount
        try:
            if terminated:
                self._write_terminal(row, observation, info)
            else:
                self.reader.write(self.observation, row, observation, info, ended)
            if isinstance(reward, (float, int)) and rewards.ndim == 1:
                rewards[row] = reward
            else:
                self._write_reward(row, reward)
            if ended or self.info:
                self._write_info(row, info if isinstance(info, Mapping) else {}, ended)
        except ValueError as error:
            raise self.error(row, str(error)) from None

    def flags(self, row: int, terminated: Any, truncated: Any) -> tuple[bool, bool]:
        try:
            return read_flag("terminated", terminated), read_flag("truncated", truncated)
        except ValueError as error:
            raise self.error(row, str(error)) from None

    def error(self, row: int, problem: str) -> ValueError:
        return ValueError(
            f"Environment {row}, step {self.episode_step[row]} of its episode: {problem}"
        )

    def _write_terminal(self, row: int, observation: Nest, info: Any) -> None:
        """Nothing bootstraps from this observation, so the one before may stand in for it."""
        with contextlib.suppress(ValueError):
            self.reader.write(self.observation, row, observation, info, ended=True)

    def _write_reward(self, row: int, reward: Any) -> None:
        if self.reward.ndim == 1 and np.ndim(reward):
            if np.size(reward) != 1:
                raise ValueError(
                    f"reward has shape {np.shape(reward)}. For a vector reward, give the "
                    "environment a reward_space."
                )
            reward = np.reshape(reward, ())
        self.reward_leaf.write(self.reward, row, reward)

    def _write_info(self, row: int, info: Mapping[str, Any], ended: bool) -> None:
        for leaf, array in zip(self.info_leaves, self.info, strict=True):
            if (value := _look_up(info, leaf.keys[0])) is not None:
                self._unseen.discard(leaf.keys[0])
            leaf.write(array, row, leaf.spec.numpy_zeros() if value is None else value)
        if ended and self._unseen:
            message = f"A whole episode had no info {sorted(self._unseen)}, which count as 0."
            warnings.warn(f"{message} Its last info has {list(info)}.", stacklevel=1)
            self._unseen.clear()
        if ended:
            success = _number(info.get("is_success"))
            self.success[row] = -1 if math.isnan(success) else success > 0
            # RecordEpisodeStatistics and Stable-Baselines3's Monitor put the score here.
            episode = info.get("episode")
            self.score[row] = _number(episode.get("r") if isinstance(episode, Mapping) else None)


def _boxes(space: Space[Any], spec: Nest) -> list[bool]:
    leaves = nest.flatten_with_path(leaf_spaces(space, of_items=True))
    boxes = {path for path, leaf in leaves if isinstance(leaf, spaces.Box)}
    if isinstance(spec, Mapping) and not isinstance(space, spaces.Dict):  # a mask has joined it
        boxes = {join_path("observation", path) for path in boxes}
    return [path in boxes for path, _ in nest.flatten_with_path(spec)]


def _number(value: Any) -> float:
    """The number that an info holds, or NaN."""
    if value is None:
        return math.nan
    array = np.ravel(nest.flatten(value)[:1])
    return float(array[0]) if array.size == 1 and array.dtype.kind in "biuf" else math.nan


def _look_up(info: Any, path: str) -> Any:
    """The entry at a key or a dotted path, or `None`."""
    if not isinstance(info, Mapping):
        return None
    key, _, rest = path.partition(".")
    return info.get(path) if path in info or not rest else _look_up(info.get(key), rest)


def _cut(
    groups: list[list[tuple[Any, Any]]], batch_size: int, allocate: Callable[[int], Any]
) -> list[list[NDArray[Any]]]:
    """For each (shape, dtype), an array `[B, *shape]` that starts on a cache line of the block."""
    starts, size = [], 0
    for shape, dtype in (item for group in groups for item in group):
        starts.append(size)
        size += -(-batch_size * math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64
    block, start = allocate(size), iter(starts)
    return [
        [np.ndarray((batch_size, *shape), dtype, block, next(start)) for shape, dtype in group]
        for group in groups
    ]
