"""A trained algorithm as a function from one observation to one action."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.environments.gym.wrappers import STEP_INDEX, with_step_index
from alfcore.environments.leaves import ObservationReader, leaves_of
from alfcore.nest import Nest
from alfcore.networks.network import mode
from alfcore.options import Count, check_option
from alfcore.seeding import RandomState, drawing_from
from alfcore.specs import clip_to_spec
from alfcore.specs.padded import Padding
from alfcore.specs.spaces import gym_space_from_tensor_spec, leaf_spaces
from alfcore.specs.values import clipped_zeros
from alfcore.steps import StepType, restart
from alfcore.steps.experience import is_eager
from alfcore.training.resources import move


class Policy:
    """An algorithm as a function from one Gymnasium observation to one Gymnasium action.

    It holds the algorithm's recurrent state, so call `reset` before each episode. Observations may
    lack the leaves that are `critic_only`, and the `step_index`. Sequences and graphs need no
    padding.

    Args:
        algorithm: The algorithm, which acts with `predict_step`.
        explore: Act with `rollout_step`, as in training.
        seed: Seeds the policy's sampling. With `None`, it draws from torch's global generator.
        action_space: Cast actions to this space's dtypes. By default floats are float32.
        device: Move the algorithm to this device first.
        action_repeat: Give each action for this many calls, as `make_env`'s option of that name
            holds it. Call the policy at every step of the plain environment.

    Example:
        >>> import alfcore, gymnasium
        >>> from alfcore.algorithms import PPO
        >>> env, gym_env = alfcore.make_env("CartPole-v1"), gymnasium.make("CartPole-v1")
        >>> policy = alfcore.Policy(PPO(env.observation_spec(), env.action_spec()))
        >>> observation, _ = gym_env.reset(seed=0)
        >>> policy(observation) in gym_env.action_space
        True
    """

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        explore: bool = False,
        seed: int | None = 0,
        action_space: gymnasium.Space[Any] | None = None,
        device: str | torch.device | None = None,
        action_repeat: int = 1,
    ) -> None:
        self.action_repeat: int = check_option("action_repeat", action_repeat, Count)
        check_option("algorithm", algorithm, Algorithm)
        self.algorithm, self._device = algorithm, move(algorithm, device)
        self._act = algorithm.rollout_step if explore else algorithm.predict_step
        self._reader = ObservationReader(
            algorithm.observation_spec, algorithm.action_spec, algorithm.critic_only
        )
        self._actions = leaves_of(algorithm.action_spec, "action")
        own_space = gym_space_from_tensor_spec(algorithm.action_spec)
        self._spaces = leaf_spaces(own_space if action_space is None else action_space)
        self._seeds = None if seed is None else np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        """Clear the recurrent state and the previous action, to start a new episode."""
        self._state = self.algorithm.initial_state(1)
        self._prev_action: Nest = None
        self._decisions = 0
        self._rewards: list[torch.Tensor] = []

    @torch.no_grad()
    def __call__(self, observation: Nest, info: Any = None, *, reward: Any = 0.0) -> Nest:
        """Return the action for one unbatched observation, as numpy values.

        Pass the environment's `info` if it holds the action mask, and the `reward` of the previous
        action if the algorithm reads rewards while it acts.
        """
        action_spec = self.algorithm.action_spec
        time_step = restart(self._read(observation, info), action_spec, batched=True)
        if self._prev_action is not None:
            self._rewards.append(_read_reward(reward))
            if len(self._rewards) < self.action_repeat:
                return self._gym_action()
            total, self._rewards = torch.stack(self._rewards).sum(0), []
            step_type = torch.full_like(time_step.step_type, StepType.MID)
            time_step = time_step._replace(
                step_type=step_type, reward=total, prev_action=self._prev_action
            )
        with self._own_noise(), mode(self.algorithm, training=False):
            action, self._state, _ = self._act(time_step.to(self._device), self._state)
        self._prev_action = clip_to_spec(action, action_spec)
        self._decisions += 1
        return self._gym_action()

    def _gym_action(self) -> Nest:
        action_spec = self.algorithm.action_spec
        arrays = nest.flatten(nest.tensor_to_array(self._prev_action))
        for leaf, array in zip(self._actions, arrays, strict=True):
            if faults := leaf.faults(array):
                raise FloatingPointError(f"The policy's {faults[0]}")
        return nest.pack_sequence_as(action_spec, map(_to_gym, arrays, nest.flatten(self._spaces)))

    @contextlib.contextmanager
    def _own_noise(self) -> Iterator[None]:
        if self._seeds is None:
            yield
            return
        seed = int(self._seeds.integers(2**63))
        with drawing_from(noise := RandomState(self._device, seed)):
            yield
        # A pure step that has drawn nothing never will, so other threads need not be disturbed.
        if not is_eager(self._act) and noise.equals(RandomState(self._device, seed)):
            self._seeds = None

    def _read(self, observation: Nest, info: Any) -> Nest:
        if _has_step_index(self.algorithm.observation_spec) and not _has_step_index(observation):
            observation = with_step_index(observation, self._decisions)
        arrays = [clipped_zeros(leaf.spec, 1).numpy() for leaf in self._reader.leaves]
        try:
            self._reader.write(arrays, 0, observation, info)
        except ValueError as error:
            raise ValueError(f"{error}{_hint(observation)}") from None
        batch = nest.pack_sequence_as(
            self.algorithm.observation_spec, map(torch.from_numpy, arrays)
        )
        if self._reader.faults(arrays, StepType.MID):
            # Specs do not tell a Box from categories. A single integer is mostly a Discrete.
            specs = Padding(self.algorithm.observation_spec).unpadded_specs()
            self._reader.clip(arrays, [bool(spec.shape) for spec in specs])
            if faults := self._reader.faults(arrays, StepType.MID):
                raise ValueError(faults[0])
        return batch


def _has_step_index(observation: Nest) -> bool:
    return isinstance(observation, Mapping) and STEP_INDEX in observation


def _read_reward(reward: Any) -> torch.Tensor:
    array = np.asarray(reward)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(f"reward must be finite numbers, but is {reward!r:.60}.")
    return torch.from_numpy(array.astype(np.float32).squeeze()[None])


def _hint(observation: Any) -> str:
    """For the whole result of `reset` or `step`, given in the observation's place."""
    if not (
        isinstance(observation, tuple) and observation and isinstance(observation[-1], Mapping)
    ):
        return ""
    return {
        2: " This looks like the result of reset. Write: observation, info = env.reset()",
        5: " This looks like the result of step. Pass only its first item.",
    }.get(len(observation), "")


def _to_gym(batch: np.ndarray, space: Any) -> Any:
    array = np.array(batch[0], space.dtype)
    if array.dtype.kind == "f":
        return np.asarray(np.clip(array, space.low, space.high))  # the cast may round outwards
    return array[()]  # Discrete takes a scalar, which environments may use as a key
