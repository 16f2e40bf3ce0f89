"""Diversity is all you need (Eysenbach et al. 2019)."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from alfcore.algorithms.composed.parts import RewardPart
from alfcore.distributions import Categorical
from alfcore.networks import EncodingNetwork, Projection
from alfcore.options import Count, NonNegative
from alfcore.specs import BoundedTensorSpec
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep


class DIAYN(RewardPart):
    """Skill discovery: it draws a skill for each episode, and rewards steps that reveal it."""

    omitted_options: ClassVar = {"memory", "memory_size", "sequence_length", "gamma"}

    skills: Count = 8
    """How many skills there are."""
    ignore: Sequence[str] = ()
    """Paths of the observation in which skills need not differ."""
    task_weight: NonNegative = 0.0
    """The weight of the environment's reward, which is added."""

    def build(self) -> None:
        super().build()
        self.output_spec = self.state_spec = BoundedTensorSpec((), torch.int64, 0, self.skills - 1)
        self.encoder = EncodingNetwork(
            self.percept_spec, ignore=self.ignore, **self.encoder_options()
        )
        self.logits = Projection(self.encoder.output_spec.numel, (self.skills,))
        self._fixed: Tensor = nn.Buffer(torch.tensor(-1), persistent=False)

    def choose(self, skill: int | None) -> None:
        """Use this skill in evaluation and in a `Policy`. With `None`, each episode draws one."""
        if skill not in (None, *range(self.skills)):
            raise ValueError(f"skill must be None or from 0 to {self.skills - 1}, not {skill!r}.")
        self._fixed.fill_(-1 if skill is None else skill)

    def guess(self, time_step: TimeStep) -> Categorical:
        """Which skill has led to the observation."""
        return Categorical(self.logits(self.encoder(self.percept(time_step))[0]))

    def rollout_step(self, time_step: TimeStep, state: Tensor) -> AlgStep:
        drawn = (torch.rand_like(time_step.discount) * self.skills).long()
        skill = torch.where(time_step.is_first(), drawn.clamp_max(self.skills - 1), state)
        return AlgStep(skill, skill, skill)

    def predict_step(self, time_step: TimeStep, state: Tensor) -> AlgStep:
        skill = self.rollout_step(time_step, state).output
        return AlgStep(torch.where(self._fixed < 0, skill, self._fixed), skill)

    def reward(self, experience: Experience) -> Tensor:
        steps = self.with_scalar_reward(experience.time_step)
        gain = self.guess(steps).log_prob(experience.rollout_info) + math.log(self.skills)
        return gain + self.task_weight * steps.reward  # type: ignore[no-any-return]

    def train_step(self, experience: Experience, state: Tensor) -> AlgStep:
        # Each transition is classified by where it leads, as that is what its reward is for.
        guess, skill = self.guess(experience.time_step), experience.rollout_info
        loss, is_right = -guess.log_prob(skill), guess.mode == skill
        info = LossInfo({"skill": loss.roll(-1, 0)}, {"accuracy": is_right.roll(-1, 0)})
        return AlgStep(skill, skill[-1], info)
