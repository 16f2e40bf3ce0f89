"""The state of one Gymnasium environment and its wrappers, as plain data."""

import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from alfcore import nest
from alfcore.environments.base import NotResumableError, handling_state
from alfcore.specs.spaces import leaf_spaces
from alfcore.storage import Stateful
from alfcore.storage.plain import is_plain_array, to_json

Env = gymnasium.Env[Any, Any]

# The environments of these modules keep all their state in plain attributes and MuJoCo's data.
_KNOWN = tuple(f"gymnasium.envs.{family}." for family in ("classic_control", "toy_text", "mujoco"))
# These keep state in MuJoCo's model too, but an episode follows from `np_random` and its actions.
_REPLAYABLE = ("shimmy.dm_control_compatibility", "gymnasium_robotics.envs.")
_NOT_STATE = {
    "env",
    "spec",
    "metadata",
    "render_mode",
    "_metadata",
    "_action_space",
    "_observation_space",
    "_cached_spec",
    "_saved_kwargs",
    "_max_episode_steps",
}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# Some tasks read these before a step, when they still stand as the last step left them.
_MUJOCO_POSITIONS = ("xpos", "xipos", "xquat", "xmat", "geom_xpos", "site_xpos", "subtree_com")


def is_replayable(env: Env) -> bool:
    """Whether this is of a suite whose episodes are resumed by `EpisodeReplay`, unasked."""
    is_listed = type(env.unwrapped).__module__.startswith(_REPLAYABLE)
    return is_listed or getattr(env.unwrapped, "resumes_by_replay", False)


def snapshot(env: Env, *, partial: bool = False) -> list[dict[str, Any]]:
    """The state of each layer, outermost first. With `partial`, as much of it as is known."""
    if isinstance(env, EpisodeReplay):
        return [{"class": type(env).__name__, "own": env.state_dict()}]
    return copy.deepcopy([_layer_state(layer, partial) for layer in _layers(env)])


def restore(env: Env, states: list[dict[str, Any]]) -> None:
    """Put an environment that has been reset into the state of a snapshot."""
    layers = [env] if isinstance(env, EpisodeReplay) else list(_layers(env))
    ours, saved = [type(layer).__name__ for layer in layers], [state["class"] for state in states]
    if ours != saved:
        raise NotResumableError(f"the environment is {ours}, but {saved} was saved")
    for layer, state in zip(layers, states, strict=True):
        if state.get("arguments", now := _arguments(layer)) != now:
            raise NotResumableError(f"its arguments were {state['arguments']}, and are {now}")
    for layer, state in zip(layers, copy.deepcopy(states), strict=True):
        for path, space in _spaces(layer).items():
            if path in state.get("spaces", ()):
                _set_random_state(space.np_random, state["spaces"][path])
        if "own" in state:
            layer.load_state_dict(state["own"])  # type: ignore[attr-defined]
        if "random" in state:
            _set_random_state(layer.np_random, state["random"])
        if "mujoco" in state:
            _set_mujoco_state(layer, state["mujoco"])
        if "ale" in state:
            layer.restore_state(sys.modules["ale_py"].ALEState(state["ale"]))  # type: ignore[attr-defined]
        set_attributes(layer, state.get("attributes", {}))


def _layers(env: Env) -> Iterator[Env]:
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def _layer_state(layer: Any, partial: bool) -> dict[str, Any]:
    kind, is_wrapper = type(layer), isinstance(layer, gymnasium.Wrapper)
    state: dict[str, Any] = {"class": kind.__name__}
    drawing = {path: s._np_random for path, s in _spaces(layer).items() if s._np_random is not None}
    state["spaces"] = {path: _random_state(generator) for path, generator in drawing.items()}
    if not is_wrapper:
        state |= {"random": _random_state(layer.np_random), "arguments": _arguments(layer)}
    if issubclass(kind, Stateful):
        try:
            return state | {"own": layer.state_dict()}
        except AttributeError:  # what it saves may not exist before its first reset
            if not partial:
                raise
    is_known = kind.__module__.startswith((*_KNOWN, "gymnasium.wrappers."))
    attributes, others = plain_attributes(layer) if is_known or is_wrapper else ({}, [])
    if not (is_known or partial or (is_wrapper and not others)):
        raise NotResumableError(
            f"{kind.__name__} has no state_dict and load_state_dict. Give it those, or use "
            "replay_on_resume=True"
        )
    if kind.__module__.startswith("gymnasium.envs.mujoco."):
        state["mujoco"] = _mujoco_state(layer)
    if kind.__module__ == "ale_py.env":
        # It lacks the action that may stick, so it is whole only where an episode starts.
        state["ale"] = layer.clone_state(include_rng=True).serialize()
    return state | {"attributes": attributes}


def _random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state


def _set_random_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.bit_generator.state = state


def _arguments(layer: Env) -> str:
    """The arguments from `gymnasium.make`, as text. A restore must not undo a change to them."""
    given = layer.spec.kwargs if layer.spec and layer is layer.unwrapped else {}
    return str({k: v for k, v in sorted(given.items()) if k != "render_mode" and _is_plain(v)})


def _spaces(layer: Env) -> dict[str, Any]:
    """The leaf spaces by path. Each has its own generator, which is part of the state."""
    spaces = {"observation": layer.observation_space, "action": layer.action_space}
    return dict(nest.flatten_with_path({name: leaf_spaces(s) for name, s in spaces.items()}))


def plain_attributes(layer: Any) -> tuple[dict[str, Any], list[str]]:
    """The attributes that are plain data, and the names of others that may hold state."""
    plain, others = {}, []
    for name, value in vars(layer).items():
        # A table of transitions is large, and constant unless FrozenLake drew a random map.
        is_table = name == "P" and type(layer).__name__ in ("TaxiEnv", "CliffWalkingEnv")
        if name in _NOT_STATE or is_table or isinstance(value, gymnasium.Space):
            continue
        if isinstance(value, _GENERATORS):
            value = _random_state(value)
        elif isinstance(value, RunningMeanStd):
            value = vars(value)
        if _is_plain(value):
            plain[name] = value
        elif not hasattr(value, "__qualname__"):  # functions and classes are code, not state
            others.append(name)
    return plain, others


def generator_states(layer: Any) -> dict[str, Any]:
    """Those of the attributes that are random generators, as `set_attributes` takes them."""
    return {name: _random_state(x) for name, x in vars(layer).items() if isinstance(x, _GENERATORS)}


def set_attributes(layer: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        current = vars(layer).get(name)
        if isinstance(current, _GENERATORS):
            _set_random_state(current, value)
        elif isinstance(current, RunningMeanStd):
            vars(current).update(value)
        else:
            vars(layer)[name] = value


def _is_plain(value: Any) -> bool:
    parts: list[Any] = []
    to_json(value, lambda part, _: parts.append(part))
    return all(map(is_plain_array, parts))


def _mujoco_state(env: Any) -> dict[str, Any]:
    mujoco = sys.modules["mujoco"]
    everything = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.empty(mujoco.mj_stateSize(env.model, everything))
    mujoco.mj_getState(env.model, env.data, state, everything)
    return {"state": state} | {name: getattr(env.data, name) for name in _MUJOCO_POSITIONS}


def _set_mujoco_state(env: Any, saved: dict[str, Any]) -> None:
    mujoco = sys.modules["mujoco"]
    mujoco.mj_setState(env.model, env.data, saved["state"], mujoco.mjtState.mjSTATE_INTEGRATION)
    for name in _MUJOCO_POSITIONS:
        getattr(env.data, name)[...] = saved[name]


class EpisodeReplay(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Returns to a moment of an episode by playing the episode's actions again."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._actions: list[Any] = []
        self._changes: list[tuple[int, str, Any, Any]] = []
        """Attributes set in this episode: after how many steps, the name, the old and new value."""

    def set_wrapper_attr(self, name: str, value: Any, **options: Any) -> bool:
        if self.has_wrapper_attr(name):
            values = self.get_wrapper_attr(name), value
            values = copy.deepcopy(values) if _is_plain(values) else values
            self._changes.append((len(self._actions), name, *values))
        return super().set_wrapper_attr(name, value, **options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._start: dict[str, Any] | NotResumableError
        try:
            with handling_state("saving"):
                self._start = {"state": snapshot(self.env, partial=True), "seed": seed}
        except NotResumableError as error:  # it matters only if a checkpoint falls in this episode
            self._start = error
        self._actions, self._changes = [], []
        return self._noting(self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        self._actions.append(copy.deepcopy(action))
        return self._noting(self.env.step(action))

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._start, NotResumableError):
            raise self._start
        # One array a leaf, as a file holds few large tensors better than many small ones.
        columns = zip(*map(nest.flatten, self._actions), strict=True)
        return self._start | {
            "like": self._actions[:1],
            "actions": [np.stack(column) for column in columns],
            "observation": self._observed(),
            "changes": list(self._changes),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changes = state.get("changes", [])
        for _, name, old, _ in reversed(changes):
            self.env.set_wrapper_attr(name, old)
        restore(self.env, state["state"])
        self.reset(seed=state["seed"])
        ended = False
        for leaves in zip(*state["actions"], strict=True):
            if ended:
                raise NotResumableError("the replayed episode ended too soon")
            self._repeat_changes(changes)
            ended = any(self.step(nest.pack_sequence_as(state["like"][0], leaves))[2:4])
        self._repeat_changes(changes)
        if not all(map(np.array_equal, self._observed(), state["observation"])):
            raise NotResumableError("replaying the episode did not lead to the saved observation")

    def _repeat_changes(self, changes: list[tuple[int, str, Any, Any]]) -> None:
        for time, name, _, new in changes:
            if time == len(self._actions):
                self.set_wrapper_attr(name, new)

    def _noting(self, result: Any) -> Any:
        self._observation = result[0]
        return result

    def _observed(self) -> list[np.ndarray]:
        return list(filter(is_plain_array, map(np.array, nest.flatten(self._observation))))
