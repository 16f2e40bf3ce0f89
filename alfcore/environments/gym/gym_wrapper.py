"""Gymnasium environments as an `AlfEnvironment`."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from alfcore import nest
from alfcore.environments.base import AlfEnvironment
from alfcore.environments.gym.attributes import Attributes
from alfcore.environments.gym.drivers import (
    Driver,
    EnvList,
    Method,
    require_gym_env,
    require_separate_objects,
)
from alfcore.environments.gym.exchange import Exchange
from alfcore.environments.gym.vector import VectorDriver
from alfcore.environments.leaves import Leaf, leaves_of
from alfcore.environments.traits import GymOptions, Traits, common_traits, is_normalized
from alfcore.nest import Nest
from alfcore.nest.structure import packer
from alfcore.options.checking import resolve_options
from alfcore.specs.tensor_spec import numpy_dtype
from alfcore.specs.values import clipped_zeros
from alfcore.steps import StepType, TimeStep

Arrays = list[NDArray[Any]]

# What an exchange holds that the next step reads.
_CARRIED = ("step_type", "episode_step")


class DrivenEnvironment(AlfEnvironment):
    """The tensor side of an `Exchange`: it checks what goes in and out, and copies it."""

    _needs_copies = False
    _action_repeat = 1

    def __init__(self, driver: Driver, seed: int | None) -> None:
        self._driver, self._exchange = driver, driver.exchange
        spec, batch_size = driver.exchange.spec, len(driver.exchange.step_type)
        specs = spec.observation, spec.prev_action, spec.reward, spec.env_info
        super().__init__(*specs, batch_size=batch_size, seed=seed)
        self._attributes = Attributes(driver, batch_size)
        self._action_leaves = leaves_of(spec.prev_action, "action")
        self._zero_action = nest.flatten(
            nest.tensor_to_array(clipped_zeros(spec.prev_action, batch_size))
        )
        each = self._action_leaves, self._zero_action, self._exchange.action_spaces
        self._action_plan = list(zip(*each, self._exchange.action, strict=True))
        self._pack_observation, self._pack_info = packer(spec.observation), packer(spec.env_info)
        self._env_id = torch.arange(batch_size, dtype=torch.int32)
        self._is_closed, self.auto_reset = False, driver.exchange.options.auto_reset
        self.render_mode, self.time_limit = driver.traits.render_mode, driver.traits.time_limit
        self.may_terminate = driver.traits.may_terminate
        self._is_normalized = driver.traits.is_normalized
        self._render_fps = driver.traits.render_fps or self._render_fps

    def is_success(self, row: int) -> bool | None:
        flag = self._exchange.success[row]
        return None if flag < 0 else bool(flag)

    def unwrapped_return(self, row: int) -> float | None:
        score = float(self._exchange.score[row])
        return score if math.isfinite(score) else None

    def continue_from(self, time_step: TimeStep) -> None:
        super().continue_from(time_step)
        leaves = nest.flatten(nest.tensor_to_array(time_step.observation))
        for array, leaf in zip(self._exchange.observation, leaves, strict=True):
            array[...] = leaf  # it may have to stand in for a terminal observation

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self._exchange, name).copy() for name in _CARRIED}
        return self._attributes.with_state() | arrays

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._attributes.load_with_state(state)
        for name in _CARRIED:
            getattr(self._exchange, name)[...] = state[name]

    def render(self) -> Any:
        return self._driver.render(1)[0]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        self._require_own_episodes("call")
        self._called |= {name}
        return self._attributes.call(name, args, kwargs)

    def get_attr(self, name: str) -> list[Any]:
        self._require_own_episodes("get_attr")
        return self._attributes.get(name)

    def set_attr(self, name: str, values: Any) -> None:
        self._attributes.set(name, values)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed, self._time_step = True, None
            self._driver.close()

    def _assigned_attributes(self) -> dict[str, list[Any]]:
        return dict(self._attributes.assigned)

    def _require_own_episodes(self, method: str) -> None:
        if self._stands_in:
            raise RuntimeError(
                f"The run's episodes take place in its actors, which {method} cannot reach. "
                "set_attr does reach them, and info_keys bring their values back."
            )

    def _call_first(self, method: Method, *args: Any) -> Any:
        """As `call`, for a method that gives the same in every copy."""
        return self._driver.call(1, method, args, {})[0]

    def _render_rows(self) -> Sequence[Any]:
        return self._driver.render(self.batch_size)

    def _stepped_objects(self) -> Sequence[Any]:
        return [self, *self._driver.simulators()]

    def _reset(self, seed: int | None) -> TimeStep:
        if self._is_closed:
            raise RuntimeError("The environment is closed.")
        self._driver.reset(seed)
        self._check(list)  # no step is terminal
        return self._read([zeros.copy() for zeros in self._zero_action])

    def _step(self, action: Nest) -> TimeStep:
        applied = [self._as_batch(leaf, leaf.find(action)) for leaf in self._action_leaves]
        self._advance(applied, self._observation_before)
        pairs = zip(applied, self._zero_action, strict=True)
        return self._read([batch.astype(zeros.dtype, copy=False) for batch, zeros in pairs])

    def _advance(self, actions: Arrays, before: Callable[[], Arrays]) -> None:
        """Step the exchange. `actions` are changed into those that were applied.

        `before` gives the leaves of the present observation, and is seldom called.
        """
        exchange = self._exchange
        step_types = exchange.step_type.tolist()
        has_ended = self.auto_reset and StepType.LAST in step_types
        for batch, (leaf, zeros, space, target) in zip(actions, self._action_plan, strict=True):
            if has_ended:
                ignored = exchange.step_type == StepType.LAST
                batch[ignored] = zeros[ignored]
            if faults := leaf.faults(batch):
                raise exchange.error(*min(faults.items()))
            if leaf.is_float:
                _clip(batch, leaf.spec.minimum, leaf.spec.maximum)
            target[...] = batch
            if leaf.is_float and target.dtype != batch.dtype:
                _clip(target, space.low, space.high)  # the cast may have rounded outwards
        self._driver.step()
        self._check(before)

    def _observation_before(self) -> Arrays:
        return nest.flatten(nest.tensor_to_array(self.current_time_step().observation))

    def _as_batch(self, leaf: Leaf, value: Any) -> NDArray[Any]:
        if isinstance(value, torch.Tensor):
            value = value.numpy(force=value.requires_grad or not value.is_cpu)
        batch = np.array(value)
        if batch.shape != (expected := (self.batch_size, *leaf.shape)):
            raise ValueError(f"{leaf.name} has shape {batch.shape}, but expected {expected}.")
        if batch.dtype.kind not in ("biuf" if leaf.is_float else "biu"):
            raise ValueError(f"{leaf.name} has dtype {batch.dtype}, but its spec is {leaf.spec}.")
        # An integer is cast once it is known to be in range.
        return batch.astype(numpy_dtype(leaf.spec.dtype), copy=False) if leaf.is_float else batch

    def _check(self, before: Callable[[], Arrays]) -> None:
        """Refuse the step in the exchange if it has a fault that cannot be repaired."""
        exchange = self._exchange
        if faults := exchange.reader.faults(exchange.observation, exchange.step_type):
            self._repair(before())
            faults = exchange.reader.faults(exchange.observation, exchange.step_type)
        if faults := faults or exchange.reward_leaf.faults(exchange.reward):
            raise exchange.error(*min(faults.items()))

    def _read(self, prev_action: Arrays) -> TimeStep:
        exchange = self._exchange
        return TimeStep(
            _copy(exchange.step_type),
            _copy(exchange.reward),
            _copy(exchange.discount),
            self._pack_observation(map(_copy, exchange.observation)),
            exchange.pack_action(map(torch.from_numpy, prev_action)),
            self._env_id,
            self._pack_info(map(_copy, exchange.info)) if exchange.info else (),
        )

    def _repair(self, before: Arrays) -> None:
        """Let a terminal observation that is unusable repeat the last, and clip integer Boxes."""
        exchange = self._exchange
        is_terminal = (exchange.step_type == StepType.LAST) & (exchange.discount == 0)
        leaves = zip(exchange.reader.leaves, exchange.observation, before, strict=False)
        for leaf, array, last in leaves:
            rows = [row for row in leaf.faults(array) if is_terminal[row]]
            array[rows] = last[rows]
        exchange.reader.clip(exchange.observation, exchange.is_box)


def action_repeat_of(env: AlfEnvironment | None) -> int:
    """The `action_repeat` that `make_env` has built `env` with."""
    return env._action_repeat if isinstance(env, DrivenEnvironment) else 1


def _copy(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array.copy())


def _clip(array: NDArray[Any], low: NDArray[Any], high: NDArray[Any]) -> None:
    np.minimum(np.maximum(array, low, out=array), high, out=array)  # np.clip is much slower


class AlfGymWrapper(DrivenEnvironment):
    """Gymnasium environments as an `AlfEnvironment`, stepped in this process.

    Args:
        env: One Gymnasium environment, a list of them, or a `VectorEnv`.
        seed: Environment i is seeded with `seed + i`.
        options: The fields of `GymOptions`.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any] | Sequence[gymnasium.Env[Any, Any]] | VectorEnv,
        seed: int | None = None,
        **options: Annotated[Any, GymOptions],
    ) -> None:
        settings = GymOptions(**resolve_options(GymOptions, options))
        self._given = env  # a VectorEnv of Gymnasium 1.1 closes its environments when it is freed
        if type(env) is SyncVectorEnv:  # its environments are at hand, and faster on their own
            env = env.envs
        if isinstance(env, VectorEnv):
            super().__init__(VectorDriver(env, settings), seed)
            self._is_normalized = is_normalized(env)
            return
        envs = [require_gym_env(one) for one in (env if isinstance(env, Sequence) else [env])]
        require_separate_objects(envs)
        spaces = common_traits([Traits.of(one) for one in envs], settings).spaces
        super().__init__(EnvList(envs, Exchange(spaces, settings, len(envs))), seed)
