"""Our environments behind Gymnasium's interfaces."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from alfcore import nest
from alfcore.environments.base import AlfEnvironment
from alfcore.environments.leaves import leaves_of
from alfcore.nest import Nest
from alfcore.options.checking import check_option
from alfcore.specs.spaces import gym_space_from_tensor_spec, leaf_spaces
from alfcore.specs.tensor_spec import numpy_dtype
from alfcore.steps import StepType, TimeStep


def to_gymnasium(env: AlfEnvironment) -> Any:
    """Wrap an `AlfEnvironment` in Gymnasium's interface, with numpy values in and out.

    A batch of one becomes a `gymnasium.Env`, and a larger one a `VectorEnv` in mode NEXT_STEP.
    """
    is_single = check_option("env", env, AlfEnvironment).batch_size == 1
    return _Single(env) if is_single else _Vector(env)


class _Outlet:
    """What both interfaces share. Its values are numpy's, `[B, ...]`."""

    def __init__(self, env: AlfEnvironment) -> None:
        self.source, self.render_mode = env, env.render_mode
        modes = [env.render_mode] if env.render_mode else []
        self.metadata: dict[str, Any] = {"render_modes": modes, "render_fps": env._render_fps}
        self.observation_space = gym_space_from_tensor_spec(env.observation_spec())
        self.action_space = gym_space_from_tensor_spec(env.action_spec())
        if env.reward_spec().shape:
            self.reward_space = gym_space_from_tensor_spec(env.reward_spec())
        self._like = leaf_spaces(self.observation_space)
        self._actions = leaves_of(env.action_spec(), "action")

    def _reset(self, seed: int | None, options: Any) -> tuple[Any, ...]:
        if options:
            raise ValueError(f"This environment resets as a whole and takes no options: {options}.")
        if seed is not None:
            self.source.seed(seed)
        return self._convert(self.source.reset())

    def _step(self, action: Nest) -> tuple[Any, ...]:
        size = self.source.batch_size
        leaves = (
            np.array(leaf.find(action), numpy_dtype(leaf.spec.dtype)).reshape(size, *leaf.shape)
            for leaf in self._actions
        )
        batch = nest.pack_sequence_as(self.source.action_spec(), leaves)
        return self._convert(self.source.step(nest.array_to_tensor(batch)))

    def _convert(self, time_step: TimeStep) -> tuple[Any, ...]:
        step = nest.map_structure(np.array, nest.tensor_to_array(time_step))
        ended, stopped = step.step_type == StepType.LAST, step.discount == 0
        observation = nest.pack_sequence_as(self._like, nest.flatten(step.observation))
        info = dict(nest.flatten_with_path(step.env_info))
        return observation, step.reward, ended & stopped, ended & ~stopped, info


class _Single(_Outlet, gymnasium.Env[Any, Any]):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, *_, info = nest.index(self._reset(seed, options), 0)
        return self._fit(observation), info

    def step(self, action: Nest) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = nest.index(self._step(action), 0)
        if (terminated or truncated) and (success := self.source.is_success(0)) is not None:
            info["is_success"] = success
        reward = reward if reward.ndim else float(reward)
        return self._fit(observation), reward, bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return self.source.render()

    def close(self) -> None:
        self.source.close()

    def _fit(self, observation: Nest) -> Nest:
        def fit(space: Any, leaf: Any) -> Any:  # a Box wants an array even for one number
            return np.asarray(leaf) if isinstance(space, gymnasium.spaces.Box) else leaf

        return nest.map_structure(fit, self._like, observation)


class _Vector(_Outlet, VectorEnv[Any, Any, Any]):
    def __init__(self, env: AlfEnvironment) -> None:
        super().__init__(env)
        self.num_envs, self.metadata["autoreset_mode"] = env.batch_size, AutoresetMode.NEXT_STEP
        self.single_observation_space = self.observation_space
        self.single_action_space = self.action_space
        self.observation_space = batch_space(self.observation_space, self.num_envs)
        self.action_space = batch_space(self.action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, *_, info = self._reset(seed, options)
        return observation, self._marked(info)

    def step(self, actions: Nest) -> Any:
        *outcome, info = self._step(actions)
        return *outcome, self._marked(info)

    def render(self) -> Any:
        return tuple(self.source._render_rows())

    def close_extras(self, **_: Any) -> None:
        self.source.close()

    def _marked(self, info: dict[str, Any]) -> dict[str, Any]:
        return info | {f"_{key}": np.ones(self.num_envs, bool) for key in info}
