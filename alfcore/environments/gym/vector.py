"""The driver of a Gymnasium `VectorEnv`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import TransformObservation

from alfcore import nest
from alfcore.environments.base import NotResumableError, no_copies
from alfcore.environments.gym.drivers import Method
from alfcore.environments.gym.exchange import Exchange
from alfcore.environments.traits import MASK_METHOD, GymOptions, Spaces, Traits, common_traits
from alfcore.nest import Nest
from alfcore.steps import StepType

_HIDDEN = "a VectorEnv hides the state of its environments"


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
        has_mask_method = any(
            hasattr(one, MASK_METHOD) for one in (env, env.unwrapped, *self.simulators())
        )
        traits = Traits(spaces, has_mask_method, env.render_mode, env.metadata.get("render_fps"))
        self.traits = common_traits([traits], options, can_call=False)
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
        self._reset_keys: set[str] = set()

    def reset(self, seed: int | None) -> None:
        self._observations, infos = self.env.reset(seed=seed)
        for row, (observation, info) in enumerate(self._rows(infos)):
            self._reset_keys.update(info or ())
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
            if self._mode is AutoresetMode.SAME_STEP and any(
                exchange.flags(row, terminated, truncated)
            ):
                self._spare.write_reset(row, observation, info)
                observation, info = self._final(info or {})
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

    def render(self, count: int) -> Sequence[Any]:
        frames = self.env.render()
        return [None] * count if frames is None else frames[:count]

    def call(self, count: int, method: Method, args: Any, kwargs: Any) -> Sequence[Any]:
        return list(self._with_copies().call(method, *args, **kwargs))[:count]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._with_copies().set_attr(name, list(values))

    def simulators(self) -> Sequence[Any]:
        inner = self.env.unwrapped
        return (
            [one.unwrapped for one in inner.envs] if isinstance(inner, SyncVectorEnv) else [inner]
        )

    def close(self) -> None:
        self.env.close()

    def _with_copies(self) -> Any:
        """Gymnasium's vector wrappers do not pass `call` and `set_attr` on."""
        inner = self.env.unwrapped
        if not (hasattr(inner, "call") and hasattr(inner, "set_attr")):
            raise no_copies(inner)
        return inner

    def _final(self, info: Mapping[str, Any]) -> tuple[Nest, Any]:
        """The last observation and info of a row that has been reset in the same step."""
        if "final_obs" not in info:
            raise ValueError(
                f"{type(self.env.unwrapped).__name__} ended an episode in mode SAME_STEP, but its "
                'info lacks "final_obs", the observation from before the reset. Give that, or '
                "build it in autoreset mode NEXT_STEP."
            )
        # Beside the next episode's entries stand those that vector wrappers add about this one.
        added = {key: value for key, value in info.items() if key not in self._reset_keys}
        return info["final_obs"], added | dict(info.get("final_info") or {})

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
