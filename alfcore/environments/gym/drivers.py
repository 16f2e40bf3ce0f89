"""What steps Gymnasium environments: it reads actions from an `Exchange` and writes steps to it."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import gymnasium

from alfcore.environments.functional import FunctionalEnvironment
from alfcore.environments.gym.exchange import Exchange
from alfcore.environments.gym.snapshots import EpisodeReplay, is_replayable, restore, snapshot
from alfcore.environments.traits import MASK_METHOD, Traits
from alfcore.seeding import global_states, set_global_states
from alfcore.specs import ACTION_MASK
from alfcore.steps import StepType

Method: TypeAlias = str | Callable[..., Any]
"""The name of an environment's method, or a function that takes the environment first."""

_SIGNATURES = {
    "reset": "Define reset(self, *, seed=None, options=None), and return (observation, info).",
    "step": "Let step return (observation, reward, terminated, truncated, info).",
}
# By the package of an environment's base class.
_OTHER_APIS = {
    "gym": "It is of the old gym package. Convert it with shimmy's GymV21CompatibilityV0, or "
    "GymV26CompatibilityV0 from gym 0.26 on.",
    "pettingzoo": "It is a PettingZoo environment. Give it to make_env.",
}


class Driver(Protocol):
    exchange: Exchange
    traits: Traits

    def reset(self, seed: int | None) -> None:
        """Reset every row. Row i is seeded with `seed + i`."""

    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def render(self, count: int) -> Sequence[Any]:
        """An image of each of the first `count` rows."""

    def call(self, count: int, method: Method, args: Any, kwargs: Any) -> Sequence[Any]:
        """What a method returns in each of the first `count` rows."""

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Set an attribute in every row. `values` has one for each row of the whole batch."""

    def simulators(self) -> Sequence[Any]:
        """The environments that are in this process, unwrapped."""

    def close(self) -> None: ...


def require_gym_env(env: Any) -> gymnasium.Env[Any, Any]:
    if isinstance(env, FunctionalEnvironment):
        raise TypeError(f"{type(env).__name__} is batched in torch, and takes no workers.")
    if not isinstance(env, gymnasium.Env):
        packages = {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
        hints = [hint for package, hint in _OTHER_APIS.items() if package in packages]
        if not hints and hasattr(env, "step"):
            hints = ["Derive its class from gymnasium.Env."]
        raise TypeError(" ".join([f"Expected a gymnasium.Env, but got {env!r:.100}.", *hints]))
    for name in ("observation_space", "action_space"):
        if not hasattr(env, name):
            raise TypeError(f"{type(env.unwrapped).__name__} has no {name}. Set it in __init__.")
    return env


def require_separate_objects(envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
    if not envs or len({id(env.unwrapped) for env in envs}) < len(envs):
        raise ValueError(
            "A batch needs one or more environments, each a separate object. Let the factory "
            "build a new one at each call."
        )


def close_all(envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
    """Close each, also after one has failed to."""
    with contextlib.ExitStack() as stack:
        for env in reversed(envs):
            stack.callback(env.close)


class EnvList:
    """Environments that are stepped one after another, as the rows from `first_row` on."""

    def __init__(
        self, envs: Sequence[gymnasium.Env[Any, Any]], exchange: Exchange, first_row: int = 0
    ) -> None:
        replays = exchange.options.replay_on_resume
        self.envs = [EpisodeReplay(env) if replays or is_replayable(env) else env for env in envs]
        self.exchange, self.traits = exchange, Traits.of(envs[0])
        self._asks_for_masks = exchange.options.mask_from_info and self.traits.has_mask_method
        self.active_row, self._rows = first_row, range(first_row, first_row + len(envs))

    def reset(self, seed: int | None) -> None:
        for row, env in zip(self._rows, self.envs, strict=True):
            self._reset_row(row, env, None if seed is None else seed + row)

    def step(self) -> None:
        exchange = self.exchange
        step_types, auto_reset = exchange.step_type.tolist(), exchange.options.auto_reset
        actions = exchange.read_actions(slice(self._rows.start, self._rows.stop))
        for row, env, action in zip(self._rows, self.envs, actions, strict=True):
            if step_types[row] == StepType.LAST and auto_reset:
                self._reset_row(row, env, None)
                continue
            self.active_row = row
            try:
                result: Any = env.step(action)
            except Exception as error:
                self._explain(error, env, "step")
                raise
            if not isinstance(result, (tuple, list)) or len(result) != 5:
                raise TypeError(_wrong_result(row, "step", result, 5))
            if self._asks_for_masks:
                result = self._with_mask(env, result)
            observation, reward, terminated, truncated, info = result  # faster than a star
            exchange.write_step(row, observation, reward, terminated, truncated, info)

    def state_dict(self) -> dict[str, Any]:
        """By row. Environments may also draw from the global generators of their process."""
        rows = {row: snapshot(env) for row, env in zip(self._rows, self.envs, strict=True)}
        return {"rows": rows, "generators": {self._rows.start: global_states()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for row, env in zip(self._rows, self.envs, strict=True):
            self.active_row = row
            restore(env, state["rows"][row])
        if generators := state["generators"].get(self._rows.start):
            set_global_states(generators)

    def render(self, count: int) -> Sequence[Any]:
        return [env.render() for env in self.envs[:count]]

    def call(self, count: int, method: Method, args: Any, kwargs: Any) -> Sequence[Any]:
        results = []
        for row, env in zip(range(self._rows.start, count), self.envs, strict=False):
            self.active_row = row
            if isinstance(method, str):
                results.append(env.get_wrapper_attr(method)(*args, **kwargs))
            else:
                results.append(method(env, *args, **kwargs))
        return results

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for row, env in zip(self._rows, self.envs, strict=True):
            self.active_row = row
            env.set_wrapper_attr(name, values[row])

    def simulators(self) -> Sequence[Any]:
        return [env.unwrapped for env in self.envs]

    def close(self) -> None:
        close_all(self.envs)

    def _reset_row(self, row: int, env: gymnasium.Env[Any, Any], seed: int | None) -> None:
        self.active_row = row
        try:
            result: Any = env.reset(seed=seed)
        except Exception as error:
            self._explain(error, env, "reset")
            raise
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(_wrong_result(row, "reset", result, 2))
        if self._asks_for_masks:
            result = self._with_mask(env, result)
        self.exchange.write_reset(row, *result)

    def _with_mask(self, env: gymnasium.Env[Any, Any], result: Sequence[Any]) -> Sequence[Any]:
        """The result of a reset or a step, with the mask of the method if its info has none."""
        info = result[-1] if isinstance(result[-1], Mapping) else {}
        terminated = len(result) == 5 and self.exchange.flags(self.active_row, *result[2:4])[0]
        if terminated or info.get(ACTION_MASK) is not None:
            return result
        return *result[:-1], {**info, ACTION_MASK: env.get_wrapper_attr(MASK_METHOD)()}

    def _explain(self, error: Exception, env: gymnasium.Env[Any, Any], method: str) -> None:
        name = type(env.unwrapped).__name__
        error.add_note(f"Raised by {method} of environment {self.active_row} ({name}).")
        # An outdated signature often trips a wrapper, or the call itself, before we see a result.
        if re.search(r"\(expected 5, got 4\)|reset\(\) got an unexpected keyword", str(error)):
            error.args = (f"{error}. {_SIGNATURES[method]}",)


def _wrong_result(row: int, method: str, result: Any, expected: int) -> str:
    count = len(result) if isinstance(result, tuple | list) else 1
    problem = f"{method} of environment {row} returned {count} values, not {expected}."
    return f"{problem} {_SIGNATURES[method]}"
