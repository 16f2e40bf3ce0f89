"""An environment of noise, for testing code against any specs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alfcore import nest
from alfcore.environments.base import AlfEnvironment
from alfcore.nest import Nest
from alfcore.options import Count, Fraction
from alfcore.options.checking import check_option
from alfcore.specs import ActionMasks, TensorSpec, clip_to_spec, sample_from_spec, validate
from alfcore.specs.masks import ACTION_MASK, choices_per_element, has_action_mask
from alfcore.steps import StepType, TimeStep, restart
from alfcore.steps.time_step import SCALAR_REWARD


class RandomAlfEnvironment(AlfEnvironment):
    """An environment of random steps that obey the given specs, for testing.

    Args:
        observation_spec: Any nest of specs. An `action_mask` in it always allows some action.
        action_spec: Any nest of specs. Discrete actions outside it are refused.
        reward_spec: Rewards are drawn from it, unless there is a `reward_fn`.
        batch_size: The number of rows.
        seed: Seeds the environment's own generator.
        end_probability: The chance that a step terminates its episode.
        min_episode_steps: No episode terminates in fewer steps.
        max_episode_steps: An episode is truncated after this many steps.
        reward_fn: Gives the rewards `[B, ...]` from an observation and the action taken on it.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        reward_spec: TensorSpec = SCALAR_REWARD,
        *,
        batch_size: int = 1,
        seed: int | None = None,
        end_probability: float = 0.1,
        min_episode_steps: int = 1,
        max_episode_steps: int | None = None,
        reward_fn: Callable[[Nest, Nest], Tensor] | None = None,
    ) -> None:
        super().__init__(
            observation_spec, action_spec, reward_spec, batch_size=batch_size, seed=seed
        )
        self._end_probability = check_option("end_probability", end_probability, Fraction)
        self._min_episode_steps = check_option("min_episode_steps", min_episode_steps, Count)
        self._max_episode_steps = (
            check_option("max_episode_steps", max_episode_steps, Count | None) or torch.inf
        )
        if self._min_episode_steps > self._max_episode_steps:
            raise ValueError(
                f"min_episode_steps {min_episode_steps} exceeds the maximum, {max_episode_steps}."
            )
        self._reward_fn = reward_fn
        self._masks = ActionMasks(observation_spec, action_spec)
        self._generator = torch.Generator()
        self._generator.seed()
        self._durations = torch.zeros(batch_size, dtype=torch.int64)

    def state_dict(self) -> list[Tensor]:
        return [self._generator.get_state(), self._durations.clone()]

    def load_state_dict(self, state: list[Tensor]) -> None:
        self._generator.set_state(state[0])
        self._durations = state[1].clone()

    def _reset(self, seed: int | None) -> TimeStep:
        if seed is not None:
            self._generator.manual_seed(seed % 2**64)
        self._durations.zero_()
        return self._first_step()

    def _step(self, action: Nest) -> TimeStep:
        before, first = self.current_time_step(), self._first_step()
        restarting = before.is_last()
        action = self._checked(
            nest.where(restarting, first.prev_action, nest.to_device(action, "cpu"))
        )
        self._durations = torch.where(restarting, 0, self._durations + 1)
        terminated = torch.rand(self.batch_size, generator=self._generator) < self._end_probability
        terminated &= self._durations >= self._min_episode_steps
        ended = terminated | (self._durations >= self._max_episode_steps)
        stepped = first._replace(
            step_type=torch.where(ended, StepType.LAST, StepType.MID).int(),
            reward=self._reward(before.observation, action),
            discount=(~terminated).float(),
            prev_action=action,
        )
        return nest.where(restarting, first, stepped)  # type: ignore[no-any-return]

    def _first_step(self) -> TimeStep:
        observation = self._sample(self.observation_spec())
        if has_action_mask(observation):
            playable = torch.ones(self.batch_size, dtype=torch.bool)
            each = zip(self._masks(observation), nest.flatten(self.action_spec()), strict=True)
            for mask, spec in each:
                if mask is not None:
                    sizes = torch.tensor(choices_per_element(spec))
                    legal = mask & (torch.arange(mask.shape[-1]) < sizes[..., None])
                    playable &= legal.any(-1).reshape(self.batch_size, -1).all(-1)
            masks = observation[ACTION_MASK]
            everything = nest.map_structure(torch.ones_like, masks)
            observation[ACTION_MASK] = nest.where(playable, masks, everything)
        return restart(observation, self.action_spec(), self.reward_spec(), batched=True)

    def _checked(self, action: Nest) -> Nest:
        def clip(spec: TensorSpec, leaf: Tensor) -> Any:
            return clip_to_spec(leaf, spec) if spec.is_continuous else leaf

        action = nest.map_structure(clip, self.action_spec(), nest.detach(action))
        validate(action, self.action_spec(), self.batch_size, name="action")
        return action

    def _reward(self, observation: Nest, action: Nest) -> Any:
        if self._reward_fn is None:
            return self._sample(self.reward_spec())
        reward = torch.as_tensor(self._reward_fn(observation, action), dtype=torch.float32)
        validate(reward, self.reward_spec(), self.batch_size, name="The result of reward_fn")
        return reward

    def _sample(self, spec: Nest) -> Nest:
        return sample_from_spec(spec, self.batch_size, self._generator)
