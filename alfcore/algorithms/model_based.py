"""What the algorithms that learn a model of their environment share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms.replaying import Replaying
from alfcore.algorithms.searching import Rules, as_rules
from alfcore.distributions import sample_action_distribution
from alfcore.models import WorldModel
from alfcore.models.world_model import KINDS, Belief, Kind
from alfcore.nest import Nest
from alfcore.options import Count, Whole
from alfcore.seeding import derive_seed
from alfcore.specs import clip_to_spec
from alfcore.steps import Experience, StepType, TimeStep
from alfcore.updates import Fit

_MOST_FITTED = 100_000


class ModelBased(Replaying):
    """A subclass calls `build_model`, and then has the functional environment `world`."""

    skipped_checks: ClassVar = {"termination"}  # a model predicts the final observation too

    model: Kind | Rules = "ensemble"
    """The kind of model to learn; or true rules, such as alfcore/Pendulum."""
    model_options: Mapping[str, Any] | None = None
    """Those of the WorldModel, such as members=7, or from Python a known reward."""
    fit_every: Count = 250
    """Steps between fits of the model."""
    warmup_steps: Whole = 250

    def build_model(self, **options: Any) -> None:
        self.world: Any
        if isinstance(self.model, str) and not self.model.startswith("alfcore/"):
            if self.memory and self.model != "gp":
                options |= {"memory": self.memory, "memory_size": self.memory_size}
            options |= {"seed": derive_seed(self.seed, 0), **(self.model_options or {})}
            self.world = WorldModel(self.observation_spec, self.action_spec, self.model, **options)  # type: ignore[arg-type]
        elif self.model_options:
            raise ValueError(f"model_options go with a model that is one of {list(KINDS)}.")
        else:
            self.world = as_rules(self, self.model)
        if self.world.players == 2:
            raise ValueError(f"{type(self).__name__} cannot plan for an opponent. Use AlphaZero.")
        self.members: int = getattr(self.world, "members", 1)

    def fits(self) -> list[Fit]:
        world = self.world
        if not isinstance(world, WorldModel) or world.is_frozen:
            return []
        source = dataclasses.replace(self.replay(), window=world.window, batch_size=_MOST_FITTED)
        return [Fit(self._fit_model, [world], source, self.fit_every)]

    def believe(self, steps: TimeStep, memory: Nest = ()) -> Nest:
        """The model's state at a step, `[B]`, or at the last of a sequence."""
        is_sequence = steps.step_type.ndim == 2
        if not isinstance(self.world, WorldModel):
            return self.world.state_from(nest.index(steps.observation, -1 if is_sequence else ...))
        state = self.world.perceive(steps.observation, steps.prev_action, memory, steps.is_first())
        if not is_sequence:
            return state
        return Belief(nest.index(state.observation, -1), state.features[-1], state.memory)

    def imagine(
        self,
        real: Experience,
        branch: int,
        policy: Callable[[TimeStep, Nest], tuple[Nest, Nest]],
        state: Nest,
    ) -> Experience:
        """`real`, but from row `branch` on with the policy acting in the model.

        `policy` maps a step or a sequence to distributions, and `state` goes into its first row.
        """
        steps, actions = nest.unstack(real.time_step)[: branch + 1], nest.unstack(real.action)
        if branch and nest.flatten(state):
            _, state = policy(nest.index(real.time_step, slice(branch)), state)
        world = self.believe(nest.index(real.time_step, slice(branch + 1)))
        for row in range(branch, len(actions) - 1):
            step = steps[-1]
            distributions, state = policy(step, state)
            actions[row] = sample_action_distribution(distributions)
            done = clip_to_spec(actions[row], self.action_spec)
            world, reward, terminated = self.world.step(world, done)
            after = step._replace(
                step_type=torch.where(terminated, StepType.LAST, StepType.MID).int(),
                reward=self._like(step.reward, reward.float()),
                discount=(~terminated).float(),
                observation=self.world.observe(world),
                prev_action=done,
            )
            steps.append(nest.where(step.is_last(), step, after))
        imagined = nest.stack(steps)
        valid = real.valid & ~imagined.is_last()
        return real._replace(time_step=imagined, action=nest.stack(actions), valid=valid)

    def _fit_model(self, windows: Experience) -> Mapping[str, float]:
        if not self.world.reward_spec.shape:
            windows = windows._replace(time_step=self.with_scalar_reward(windows.time_step))
        return self.world.fit(windows)  # type: ignore[no-any-return]

    def _like(self, real: Tensor, reward: Tensor) -> Tensor:
        """A learned reward is weighted already. This has the real form, and weighs as much."""
        if not isinstance(self.world, WorldModel) or self.world.reward_spec.shape:
            return reward
        weights = real.new_tensor(self.reward_weights or [1.0] * real[0].numel())
        return (reward[:, None] * weights / weights.square().sum()).view_as(real)
