"""The arrays through which a batch of Gymnasium environments takes actions and gives steps."""

import difflib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from alfcore import nest
from alfcore.environments.leaves import ObservationReader, add_mask_spec, leaves_of
from alfcore.nest import Nest
from alfcore.nest.structure import packer
from alfcore.options import Fraction
from alfcore.specs import TensorSpec
from alfcore.specs.masks import ACTION_MASK
from alfcore.specs.spaces import leaf_spaces, observation_spec_of, tensor_spec_from_gym_space
from alfcore.specs.tensor_spec import numpy_dtype
from alfcore.steps import StepType, TimeStep, time_step_spec


@dataclass(frozen=True)
class GymOptions:
    """How what a Gymnasium environment returns becomes a `TimeStep`."""

    discount: Fraction = 1.0
    """The discount of each step that does not terminate. It multiplies an algorithm's gamma."""
    auto_reset: bool = True
    """Start a new episode after LAST. Otherwise the ended environment is stepped on."""
    info_keys: Sequence[str] | Mapping[str, Sequence[int]] = ()
    """Numeric info entries to keep in env_info and report. A mapping gives their shapes."""
    mask_from_info: bool = False
    """Lift info["action_mask"] into the observation."""
    drop: Sequence[str] = ()
    """Paths of observation leaves to leave out."""
    replay_on_resume: bool = False
    """Resume an episode by playing its actions again. For simulators without a state_dict."""


class Spaces(NamedTuple):
    """The spaces of one environment."""

    observation: Space[Any]
    action: Space[Any]
    reward: Space[Any] | None

    @classmethod
    def of(cls, env: Any) -> Self:
        has_reward_space = env.has_wrapper_attr("reward_space")
        reward = env.get_wrapper_attr("reward_space") if has_reward_space else None
        return cls(env.observation_space, env.action_space, reward)

    def spec(self, options: GymOptions) -> TimeStep:
        action = tensor_spec_from_gym_space(self.action)
        observation = observation_spec_of(self.observation, options.drop)
        if options.mask_from_info:
            observation = add_mask_spec(observation, action)
        keys = options.info_keys
        shapes = keys if isinstance(keys, Mapping) else dict.fromkeys(keys, ())
        info = {key: TensorSpec(shape) for key, shape in shapes.items()} or ()
        reward = TensorSpec(() if self.reward is None else self.reward.shape or ())
        return time_step_spec(observation, action, reward, info)


def common_spaces(each: Sequence[Spaces], options: GymOptions) -> Spaces:
    """The spaces that the environments of a batch must share."""
    expected = each[0].spec(options)
    for row, others in enumerate(each[1:], 1):
        if others.spec(options) != expected:
            raise ValueError(f"Environment {row} has {others}, but environment 0 has {each[0]}.")
    keys = expected.observation if isinstance(expected.observation, Mapping) else {}
    for key in difflib.get_close_matches(ACTION_MASK, list(map(str, keys)), n=1, cutoff=0.9):
        if key != ACTION_MASK:
            message = f"The observation's {key!r} masks no action. For that, name it {ACTION_MASK}."
            warnings.warn(message, stacklevel=1)
    return each[0]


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
        self.pack_action = packer(self.spec.prev_action)
        [self.reward_leaf] = leaves_of(self.spec.reward, "reward")
        self.info_leaves = leaves_of(self.spec.env_info, "info")
        self._unseen = {leaf.keys[0] for leaf in self.info_leaves}

        def like(specs: Nest) -> list[tuple[Any, Any]]:
            return [(leaf.shape, numpy_dtype(leaf.dtype)) for leaf in nest.flatten(specs)]

        scalars, self.observation, self.info, self.action = _cut(
            [
                [*like(self.spec[:3]), ((), np.int64), ((), np.int8)],
                like(self.spec.observation),
                like(self.spec.env_info),
                [(space.shape, space.dtype) for space in self.action_spaces],
            ],
            batch_size,
            allocate,
        )
        self.step_type, self.reward, self.discount, self.episode_step, self.success = scalars
        # A memoryview sets one number in a fraction of the time that numpy takes.
        self._numbers: list[Any] = [array.data for array in scalars]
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
        step_types, _, discounts, episode_steps, _ = self._numbers
        step_types[row], discounts[row], episode_steps[row] = StepType.FIRST, 1.0, 0
        self.reward[row] = 0
        for array in self.info:
            array[row] = 0
        try:
            self.reader.write(self.observation, row, observation, info)
        except ValueError as error:
            raise self.error(row, str(error)) from None

    def write_step(
        self, row: int, observation: Nest, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        ended = bool(terminated or truncated)
        step_types, rewards, discounts, episode_steps, _ = self._numbers
        step_types[row] = StepType.LAST if ended else StepType.MID
        discounts[row] = 0.0 if terminated else self.options.discount
        episode_steps[row] += 1
        try:
            self.reader.write(self.observation, row, observation, info, ended)
            if isinstance(reward, (float, int)) and rewards.ndim == 1:
                rewards[row] = reward
            else:
                self._write_reward(row, reward)
            if ended or self.info:
                self._write_info(row, info if isinstance(info, Mapping) else {}, ended)
        except ValueError as error:
            raise self.error(row, str(error)) from None

    def error(self, row: int, problem: str) -> ValueError:
        return ValueError(
            f"Environment {row}, step {self.episode_step[row]} of its episode: {problem}"
        )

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
        if "is_success" not in info:
            self.success[row] = -1
            return
        success = np.ravel(nest.flatten(info["is_success"])[:1])
        is_flag = success.size == 1 and success.dtype.kind in "biuf"
        self.success[row] = success[0] > 0 if is_flag else -1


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
