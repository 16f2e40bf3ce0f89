"""Gymnasium environments as an `AlfEnvironment`."""

import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from alfcore import nest
from alfcore.environments.base import AlfEnvironment
from alfcore.environments.drivers import Driver, EnvList, VectorDriver, require_gym_env
from alfcore.environments.exchange import Exchange, GymOptions, Spaces, common_spaces
from alfcore.environments.leaves import Leaf, leaves_of
from alfcore.nest import Nest
from alfcore.nest.structure import packer
from alfcore.options import resolve_options
from alfcore.specs.values import clipped_zeros
from alfcore.steps import StepType, TimeStep

# What an exchange holds that the next step reads.
_CARRIED = ("step_type", "episode_step")


class DrivenEnvironment(AlfEnvironment):
    """The tensor side of an `Exchange`: it checks what goes in and out, and copies it."""

    def __init__(self, driver: Driver, seed: int | None) -> None:
        self._driver, self._exchange = driver, driver.exchange
        spec, batch_size = driver.exchange.spec, len(driver.exchange.step_type)
        specs = spec.observation, spec.prev_action, spec.reward, spec.env_info
        super().__init__(*specs, batch_size=batch_size, seed=seed)
        self._action_leaves = leaves_of(spec.prev_action, "action")
        self._zero_action = nest.flatten(
            nest.tensor_to_array(clipped_zeros(spec.prev_action, batch_size))
        )
        self._pack_observation, self._pack_info = packer(spec.observation), packer(spec.env_info)
        self._env_id = torch.arange(batch_size, dtype=torch.int32)
        self._is_closed, self.auto_reset = False, driver.exchange.options.auto_reset

    def is_success(self, row: int) -> bool | None:
        flag = self._exchange.success[row]
        return None if flag < 0 else bool(flag)

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self._exchange, name).copy() for name in _CARRIED}
        return self._driver.state_dict() | arrays

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._driver.load_state_dict(state)
        for name in _CARRIED:
            getattr(self._exchange, name)[...] = state[name]

    def render(self) -> Any:
        return self._driver.render()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed, self._time_step = True, None
            self._driver.close()

    def _reset(self, seed: int | None) -> TimeStep:
        if self._is_closed:
            raise RuntimeError("The environment is closed.")
        self._driver.reset(seed)
        return self._read([zeros.copy() for zeros in self._zero_action])

    def _step(self, action: Nest) -> TimeStep:
        exchange = self._exchange
        step_types = exchange.step_type.tolist() if self.auto_reset else []
        ignored = [row for row, step_type in enumerate(step_types) if step_type == StepType.LAST]
        applied = []
        for leaf, zeros, space, target in zip(
            self._action_leaves,
            self._zero_action,
            exchange.action_spaces,
            exchange.action,
            strict=True,
        ):
            batch = self._as_batch(leaf, action)
            for row in ignored:
                batch[row] = zeros[row]
            if faults := leaf.faults(batch):
                raise exchange.error(*min(faults.items()))
            batch = batch.astype(zeros.dtype, copy=False)
            if leaf.is_float:
                _clip(batch, leaf.spec.minimum, leaf.spec.maximum)
            target[...] = batch
            if leaf.is_float and target.dtype != batch.dtype:
                _clip(target, space.low, space.high)  # the cast may have rounded outwards
            applied.append(batch)
        self._driver.step()
        return self._read(applied)

    def _as_batch(self, leaf: Leaf, action: Nest) -> NDArray[Any]:
        value = leaf.find(action)
        if isinstance(value, torch.Tensor):
            value = value.numpy(force=value.requires_grad or not value.is_cpu)
        batch = np.array(value)
        if batch.shape != (expected := (self.batch_size, *leaf.shape)):
            raise ValueError(f"{leaf.name} has shape {batch.shape}, but expected {expected}.")
        if batch.dtype.kind not in ("biuf" if leaf.is_float else "biu"):
            raise ValueError(f"{leaf.name} has dtype {batch.dtype}, but its spec is {leaf.spec}.")
        return batch

    def _read(self, prev_action: list[NDArray[Any]]) -> TimeStep:
        exchange = self._exchange
        observation = self._pack_observation(map(_copy, exchange.observation))
        faults = exchange.reader.faults(exchange.observation, observation, exchange.step_type)
        if faults := faults or exchange.reward_leaf.faults(exchange.reward):
            raise exchange.error(*min(faults.items()))
        return TimeStep(
            _copy(exchange.step_type),
            _copy(exchange.reward),
            _copy(exchange.discount),
            observation,
            exchange.pack_action(map(torch.from_numpy, prev_action)),
            self._env_id,
            self._pack_info(map(_copy, exchange.info)) if exchange.info else (),
        )


def _copy(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array.copy())


def _clip(array: NDArray[Any], low: NDArray[Any], high: NDArray[Any]) -> None:
    np.minimum(np.maximum(array, low, out=array), high, out=array)  # np.clip is much slower


class AlfGymWrapper(DrivenEnvironment):
    """One Gymnasium environment, a list of them, or a `VectorEnv`, stepped in this process.

    Environment i is seeded with `seed + i`. For `options`, see `GymOptions`.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any] | Sequence[gymnasium.Env[Any, Any]] | VectorEnv,
        seed: int | None = None,
        **options: Annotated[Any, GymOptions],
    ) -> None:
        settings = GymOptions(**resolve_options(GymOptions, options))
        if type(env) is SyncVectorEnv:  # its environments are at hand, and faster on their own
            env = env.envs
        if isinstance(env, VectorEnv):
            super().__init__(VectorDriver(env, settings), seed)
            return
        envs = [require_gym_env(one) for one in (env if isinstance(env, Sequence) else [env])]
        if not envs or len({id(one.unwrapped) for one in envs}) < len(envs):
            raise ValueError("A batch needs one or more environments, each a separate object.")
        spaces = common_spaces([Spaces.of(one) for one in envs], settings)
        exchange = Exchange(spaces, settings, len(envs))
        if envs[0].has_wrapper_attr("action_masks") and not exchange.reader.has_mask:
            warnings.warn(
                "The environment's action_masks method is not used. Put the mask in the "
                "observation as action_mask, or in the info with mask_from_info=True.",
                stacklevel=2,
            )
        super().__init__(EnvList(envs, exchange), seed)
