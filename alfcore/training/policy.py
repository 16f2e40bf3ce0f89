"""A trained algorithm as a function from one observation to one action."""

import contextlib
from typing import Any

import gymnasium
import numpy as np
import torch

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.environments.leaves import ObservationReader, leaves_of
from alfcore.nest import Nest
from alfcore.networks.network import mode
from alfcore.options import check_option
from alfcore.seeding import seeded
from alfcore.specs import clip_to_spec
from alfcore.specs.spaces import gym_space_from_tensor_spec, leaf_spaces
from alfcore.specs.values import clipped_zeros
from alfcore.steps import StepType, restart
from alfcore.training.resources import move


class Policy:
    """Plays a plain Gymnasium environment: its own values go in and come out.

    It holds the algorithm's memory, so call `reset` before each episode. Observations may lack
    the leaves that are `critic_only`.

    Args:
        algorithm: Acts with `predict_step`.
        explore: Act with `rollout_step`, as in training.
        seed: Seeds the policy's noise. With None that comes from torch's global generator.
        action_space: Cast actions to this space's dtypes. By default floats are float32.
        device: Move the algorithm there first.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        explore: bool = False,
        seed: int | None = 0,
        action_space: gymnasium.Space[Any] | None = None,
        device: str | torch.device | None = None,
    ) -> None:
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
        """Forget the episode so far."""
        self._state = self.algorithm.initial_state(1)
        self._prev_action: Nest = None

    @torch.no_grad()
    def __call__(self, observation: Nest, info: Any = None) -> Nest:
        """The action, as numpy values. Pass `info` if the action mask is there."""
        action_spec = self.algorithm.action_spec
        time_step = restart(self._read(observation, info), action_spec, batched=True)
        if self._prev_action is not None:
            step_type = torch.full_like(time_step.step_type, StepType.MID)
            time_step = time_step._replace(step_type=step_type, prev_action=self._prev_action)
        noise: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._seeds is not None:
            noise = seeded(int(self._seeds.integers(2**63)), self._device)
        with noise, mode(self.algorithm, training=False):
            action, self._state, _ = self._act(time_step.to(self._device), self._state)
        self._prev_action = clip_to_spec(action, action_spec)
        arrays = nest.flatten(nest.tensor_to_array(self._prev_action))
        for leaf, array in zip(self._actions, arrays, strict=True):
            if faults := leaf.faults(array):
                raise FloatingPointError(f"The policy's {faults[0]}")
        return nest.pack_sequence_as(action_spec, map(_to_gym, arrays, nest.flatten(self._spaces)))

    def _read(self, observation: Nest, info: Any) -> Nest:
        arrays = [clipped_zeros(leaf.spec, 1).numpy() for leaf in self._reader.leaves]
        self._reader.write(arrays, 0, observation, info)
        batch = nest.pack_sequence_as(
            self.algorithm.observation_spec, map(torch.from_numpy, arrays)
        )
        if faults := self._reader.faults(arrays, batch, StepType.MID):
            raise ValueError(faults[0])
        return batch


def _to_gym(batch: np.ndarray, space: Any) -> Any:
    array = np.array(batch[0], space.dtype)
    if array.dtype.kind == "f":
        return np.asarray(np.clip(array, space.low, space.high))  # the cast may round outwards
    return array[()]  # Discrete takes a scalar, which environments may use as a key
