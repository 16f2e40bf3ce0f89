"""What steps Gymnasium environments: it reads actions from an `Exchange` and writes steps to it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import TransformObservation

from alfcore import nest
from alfcore.environments.base import NotResumableError
from alfcore.environments.exchange import Exchange, GymOptions, Spaces
from alfcore.environments.functional import FunctionalEnvironment
from alfcore.environments.snapshots import EpisodeReplay, restore, snapshot
from alfcore.nest import Nest
from alfcore.seeding import global_states, set_global_states
from alfcore.steps import StepType

_OLD_API = (
    "This is the API of the old gym package, from before version 0.26. "
    "Convert the environment with shimmy's GymV21CompatibilityV0."
)
_HIDDEN = "a VectorEnv hides the state of its environments"


class Driver(Protocol):
    exchange: Exchange

    def reset(self, seed: int | None) -> None:
        """Reset every row. Row i is seeded with `seed + i`."""

    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def render(self) -> Any: ...

    def close(self) -> None: ...


def require_gym_env(env: Any) -> gymnasium.Env[Any, Any]:
    if isinstance(env, FunctionalEnvironment):
        raise TypeError(f"{type(env).__name__} is batched in torch, and takes no workers.")
    if not isinstance(env, gymnasium.Env):
        is_old = any(kind.__module__.startswith("gym.") for kind in type(env).__mro__)
        raise TypeError(f"Expected a gymnasium.Env, but got {env!r}. {_OLD_API * is_old}".strip())
    return env


class EnvList:
    """Environments that are stepped one after another, as the rows from `first_row` on."""

    def __init__(
        self, envs: Sequence[gymnasium.Env[Any, Any]], exchange: Exchange, first_row: int = 0
    ) -> None:
        self.envs = list(map(EpisodeReplay, envs)) if exchange.options.replay_on_resume else envs
        self.exchange = exchange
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
                self._explain(error, "step")
                raise
            if not isinstance(result, (tuple, list)) or len(result) != 5:
                raise TypeError(_wrong_result(row, "step", result, 5))
            exchange.write_step(row, *result)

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

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _reset_row(self, row: int, env: gymnasium.Env[Any, Any], seed: int | None) -> None:
        self.active_row = row
        try:
            result: Any = env.reset(seed=seed)
        except Exception as error:
            self._explain(error, "reset")
            raise
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(_wrong_result(row, "reset", result, 2))
        self.exchange.write_reset(row, *result)

    def _explain(self, error: Exception, method: str) -> None:
        error.add_note(f"Raised by {method} of environment {self.active_row}.")
        # The old API often trips a wrapper, or the call itself, before a result gets here.
        if "(expected 5, got 4)" in str(error) or "keyword argument 'seed'" in str(error):
            error.args = (f"{error}. {_OLD_API}",)


def _wrong_result(row: int, method: str, result: Any, expected: int) -> str:
    count = len(result) if isinstance(result, tuple | list) else 1
    hint = _OLD_API if count == expected - 1 else ""
    return f"{method} of environment {row} returned {count} values, not {expected}. {hint}".strip()


class VectorDriver:
    """A Gymnasium `VectorEnv` in any autoreset mode.

    NEXT_STEP is our own convention. In the other two modes a row cannot sit out a step, so one
    that has ended spends it on an episode that is thrown away, and is then reset.
    """

    def __init__(self, env: VectorEnv, options: GymOptions) -> None:
        if not options.auto_reset or options.replay_on_resume:
            option = "replay_on_resume" if options.replay_on_resume else "auto_reset=False"
            raise ValueError(f"{option} needs separate environments, not a VectorEnv.")
        reward_space = getattr(env.unwrapped, "reward_space", None)
        spaces = Spaces(env.single_observation_space, env.single_action_space, reward_space)
        self.env, self.exchange = env, Exchange(spaces, options, env.num_envs)
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            # It keeps the final observation uncopied, where a reset could overwrite it.
            env.unwrapped.envs = [
                TransformObservation(one, copy.deepcopy, None) for one in env.unwrapped.envs
            ]
        self._spare = Exchange(spaces, options, env.num_envs)
        """The first steps of the episodes that are thrown away."""
        self._observations: Nest = ()

    def reset(self, seed: int | None) -> None:
        self._observations, infos = self.env.reset(seed=seed)
        for row, (observation, info) in enumerate(self._rows(infos)):
            self.exchange.write_reset(row, observation, info)

    def step(self) -> None:
        exchange = self.exchange
        restarting = exchange.step_type == StepType.LAST
        throws_away = self._mode is not AutoresetMode.NEXT_STEP and restarting.any()
        if throws_away:
            self._choose_throwaway_actions(restarting)
        action = exchange.pack_action(array.copy() for array in exchange.action)
        self._observations, *outcome, infos = self.env.step(action)
        rows = self._rows(infos)
        for row in np.flatnonzero(~restarting).tolist():
            reward, terminated, truncated = (field[row] for field in outcome)
            observation, info = rows[row]
            if self._mode is AutoresetMode.SAME_STEP and (terminated or truncated):
                self._spare.write_reset(row, observation, info)
                observation, info = info["final_obs"], info.get("final_info")
            exchange.write_step(row, observation, reward, terminated, truncated, info)
        self._write_resets(
            exchange, restarting, self._reset_only(restarting) if throws_away else rows
        )
        ended = exchange.step_type == StepType.LAST
        if self._mode is AutoresetMode.DISABLED and ended.any():
            self._write_resets(self._spare, ended, self._reset_only(ended))

    def state_dict(self) -> dict[str, Any]:
        raise NotResumableError(_HIDDEN)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise NotResumableError(_HIDDEN)

    def render(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.env.close()

    def _choose_throwaway_actions(self, rows: np.ndarray) -> None:
        """Give each of `rows` the first action that its new episode allows."""
        spec = self.exchange.spec
        arrays = nest.pack_sequence_as(spec.observation, self._spare.observation)
        masks = self.exchange.reader.legal(nest.array_to_tensor(arrays))
        leaves = zip(self.exchange.action, masks, nest.flatten(spec.prev_action), strict=True)
        for action, mask, leaf in leaves:
            if mask is not None:
                action[rows] = (mask.argmax(-1) + leaf.minimum)[rows]

    def _reset_only(self, rows: np.ndarray) -> list[tuple[Nest, Any]]:
        before = [leaf[~rows] for leaf in _arrays(self._observations)]
        self._observations, infos = self.env.reset(options={"reset_mask": rows.copy()})
        after = [leaf[~rows] for leaf in _arrays(self._observations)]
        if any(old.tobytes() != new.tobytes() for old, new in zip(before, after, strict=True)):
            raise ValueError(
                f"{self.env} ignores reset_mask, which autoreset mode {self._mode.name} needs. "
                "Build it in mode NEXT_STEP."
            )
        return self._rows(infos)

    def _rows(self, infos: Any) -> list[tuple[Nest, Any]]:
        """The latest observation and the info of each environment."""
        each = iterate(self.env.observation_space, self._observations)
        return [(observation, _info_row(infos, row)) for row, observation in enumerate(each)]

    @staticmethod
    def _write_resets(exchange: Exchange, chosen: np.ndarray, rows: list[tuple[Nest, Any]]) -> None:
        for row in np.flatnonzero(chosen).tolist():
            exchange.write_reset(row, *rows[row])


def _arrays(observations: Nest) -> list[np.ndarray]:
    return [leaf for leaf in nest.flatten(observations) if isinstance(leaf, np.ndarray)]


def _info_row(infos: Any, row: int) -> Any:
    """One environment's part of a vector info, where `_key` marks the rows that have `key`."""
    if not isinstance(infos, Mapping):
        try:
            return infos[row]
        except (LookupError, TypeError):
            return None
    return {
        key: _info_row(value, row)
        for key, value in infos.items()
        if f"_{key}" not in infos or infos[f"_{key}"][row]
    }
