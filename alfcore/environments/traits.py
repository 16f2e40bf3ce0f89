"""What is known of a Gymnasium environment before it steps, and the options of reading it."""

import difflib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gymnasium import Space

from alfcore import nest
from alfcore.environments.leaves import add_mask_spec
from alfcore.options import Fraction
from alfcore.specs import TensorSpec
from alfcore.specs.agents import kinds_in
from alfcore.specs.masks import ACTION_MASK, has_action_mask
from alfcore.specs.padded import items_of, padded_parts
from alfcore.specs.spaces import (
    Limits,
    observation_spec_of,
    tensor_spec_from_gym_space,
    with_pointers,
)
from alfcore.steps import TimeStep, time_step_spec

MASK_METHOD = "action_masks"
"""The method through which sb3-contrib's environments give their mask."""
LIFT_MASK = "pass mask_from_info=True"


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
            warn_of_unused_mask(
                f"The observation's {key!r} masks no action", f"name it {ACTION_MASK}"
            )
    if first.has_mask_method and could_be_masked(expected):
        remedy = LIFT_MASK if can_call else f"put it in the info as {ACTION_MASK} and {LIFT_MASK}"
        warn_of_unused_mask(f"The environment's {MASK_METHOD} method is not used", remedy)
    if options.points_to is None:
        _warn_of_likely_pointer(expected)
    return first


def could_be_masked(spec: TimeStep) -> bool:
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


def warn_of_unused_mask(problem: str, remedy: str) -> None:
    warnings.warn(f"{problem}. For that, {remedy}.", stacklevel=1)
