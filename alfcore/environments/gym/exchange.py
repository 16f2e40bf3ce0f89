"""The arrays through which a batch of Gymnasium environments takes actions and gives steps."""

import contextlib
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
from alfcore.environments.leaves import ObservationReader, add_mask_spec, leaves_of, read_flag
from alfcore.nest import Nest
from alfcore.nest.structure import join_path, packer
from alfcore.options import Fraction
from alfcore.specs import TensorSpec
from alfcore.specs.agents import kinds_in
from alfcore.specs.masks import ACTION_MASK, has_action_mask
from alfcore.specs.padded import items_of, padded_parts
from alfcore.specs.spaces import (
    Limits,
    leaf_spaces,
    observation_spec_of,
    tensor_spec_from_gym_space,
    with_pointers,
)
from alfcore.specs.tensor_spec import numpy_dtype
from alfcore.steps import StepType, TimeStep, time_step_spec

MASK_METHOD = "action_masks"
"""The method through which sb3-contrib's environments give their mask."""
_LIFT_MASK = "pass mask_from_info=True"
_BOOLS = {bool, np.bool_}


@dataclass(frozen=True)
class GymOptions:
    """The options of `make_env` that say how a Gymnasium environment's output is converted.

    Args:
        discount: The discount of each step that does not terminate, on top of an algorithm's gamma.
        auto_reset: Start a new episode after a LAST step, as training and evaluation need.
        info_keys: Numeric info entries to keep in `env_info`, or a mapping from those to their
            shapes or `TensorSpec`s.
        mask_from_info: Copy `info["action_mask"]`, or else `action_masks()`, into the observation.
        drop: Dotted paths of observation leaves to leave out.
        replay_on_resume: Resume an episode by replaying its actions, in place of a `state_dict`.
        pad_to: The most items of a Sequence and nodes of a Graph, or a mapping from their paths to
            those. A graph takes 8 edges a node, unless "PATH.edges" has a limit of its own.
        points_to: The path of the Sequence or Graph in which the Discrete action chooses an item,
            or a mapping from the paths of several actions to those. A bare one is "observation".
    """

    discount: Fraction = 1.0
    """The discount of each step that does not terminate. It multiplies an algorithm's gamma."""
    auto_reset: bool = True
    """Start a new episode after LAST. Otherwise the ended environment is stepped on."""
    info_keys: Sequence[str] | Mapping[str, Sequence[int] | TensorSpec] = ()
    """Numeric info entries to keep in env_info and report. A mapping gives their shapes."""
    mask_from_info: bool = False
    """Copy info["action_mask"], or else the result of action_masks(), into the observation."""
    drop: Sequence[str] = ()
    """Paths of observation leaves to leave out."""
    replay_on_resume: bool = False
    """Resume an episode by playing its actions again. For simulators without a state_dict."""
    pad_to: Limits = None
    """The most items of a Sequence observation, and nodes of a Graph. A mapping goes by path."""
    points_to: str | Mapping[str, str] | None = None
    """The path of the Sequence or Graph in which the Discrete action chooses an item or a node."""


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
        observation = observation_spec_of(self.observation, options.drop, options.pad_to)
        if options.points_to is not None:
            action = with_pointers(action, observation, options.points_to)
        if options.mask_from_info and not kinds_in(observation):  # whose masks are lifted already
            observation = add_mask_spec(observation, action)
        keys = options.info_keys
        shapes = keys if isinstance(keys, Mapping) else dict.fromkeys(keys, ())
        info = {k: x if isinstance(x, TensorSpec) else TensorSpec(x) for k, x in shapes.items()}
        reward = TensorSpec(() if self.reward is None else self.reward.shape or ())
        return time_step_spec(observation, action, reward, info or ())


class Traits(NamedTuple):
    """What a batch must know of one environment, which may be in another process."""

    spaces: Spaces
    has_mask_method: bool
    render_mode: str | None
    render_fps: float | None
    is_normalized: bool = False
    time_limit: int | None = None
    may_terminate: bool = True

    @classmethod
    def of(cls, env: Any) -> Self:
        fps = env.metadata.get("render_fps")
        has_mask_method = env.has_wrapper_attr(MASK_METHOD)
        of_layers = is_normalized(env), _time_limit(env), _may_terminate(env)
        return cls(Spaces.of(env), has_mask_method, env.render_mode, fps, *of_layers)


def _time_limit(env: Any) -> int | None:
    """That of the outermost `TimeLimit` wrapper."""
    name = "_max_episode_steps"  # the environment's spec has it only if an id was given
    limit = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return limit if isinstance(limit, int) else None


def _may_terminate(env: Any) -> bool:
    """Only DeepMind Control tells: a task that cannot terminate inherits `get_termination`."""
    task = getattr(getattr(env.unwrapped, "_env", None), "task", None)  # where shimmy keeps it
    method = getattr(task, "get_termination", None)
    return getattr(method, "__qualname__", "") != "Task.get_termination"


def is_normalized(env: Any) -> bool:
    """Whether a wrapper keeps running statistics of observations, as Gymnasium's two do."""
    layer = getattr(env, "__dict__", {})
    return "obs_rms" in layer or ("env" in layer and is_normalized(layer["env"]))


def common_traits(each: Sequence[Traits], options: GymOptions, can_call: bool = True) -> Traits:
    """The traits of a batch, whose spaces must agree. `can_call` is whether we reach methods."""
    first, expected = each[0], each[0].spaces.spec(options)
    for row, other in enumerate(each[1:], 1):
        if other.spaces.spec(options) != expected:
            raise ValueError(
                f"Environment {row} has {other.spaces}, but environment 0 has {first.spaces}."
            )
    keys = expected.observation if isinstance(expected.observation, Mapping) else {}
    for key in difflib.get_close_matches(ACTION_MASK, list(map(str, keys)), n=1, cutoff=0.9):
        if key != ACTION_MASK:
            _warn_of_unused_mask(
                f"The observation's {key!r} masks no action", f"name it {ACTION_MASK}"
            )
    if first.has_mask_method and _could_be_masked(expected):
        remedy = _LIFT_MASK if can_call else f"put it in the info as {ACTION_MASK} and {_LIFT_MASK}"
        _warn_of_unused_mask(f"The environment's {MASK_METHOD} method is not used", remedy)
    if options.points_to is None:
        _warn_of_likely_pointer(expected)
    return first


def _could_be_masked(spec: TimeStep) -> bool:
    has_choices = any(leaf.is_discrete for leaf in nest.flatten(spec.prev_action))
    return has_choices and not has_action_mask(spec.observation)


def _warn_of_likely_pointer(spec: TimeStep) -> None:
    """Networks ignore the order of items, so a plain action could not learn to choose one."""
    actions = nest.flatten(spec.prev_action)
    sizes = {leaf.num_choices for leaf in actions if leaf.is_discrete and not leaf.shape}
    for path, padded in padded_parts(spec.observation).items():
        if (limit := items_of(padded).mask.numel) in sizes:
            name = path or "observation"
            warnings.warn(
                f"An action has {limit} choices, and {name!r} is padded to as many. If it chooses "
                f"among those, pass points_to={name!r}. If not, pass points_to={{}}.",
                stacklevel=1,
            )


def _warn_of_unused_mask(problem: str, remedy: str) -> None:
    warnings.warn(f"{problem}. For that, {remedy}.", stacklevel=1)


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
        self._seeks_mask = _could_be_masked(self.spec)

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
                _warn_of_unused_mask(f"The info's {ACTION_MASK} is not used", _LIFT_MASK)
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
