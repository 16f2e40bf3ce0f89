"""Hindsight experience replay (Andrychowicz et al. 2017), with its "future" goals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from alfcore import nest
from alfcore.data.datasets.dataset_sampler import DatasetSampler
from alfcore.data.replay.sampler import Draw, Sampler
from alfcore.data.replay.stores import Array
from alfcore.options import Count, Fraction
from alfcore.options.checking import resolve_options
from alfcore.steps import Experience, StepType


@dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay, which relabels goals with ones achieved later in the episode.

    Both functions take numpy batches `(achieved, desired, info)` and return one value for each row,
    as in Gymnasium-Robotics. `info` is an empty dict.

    Args:
        compute_reward: Gives the reward under a new goal. By default training takes it from the
            environment, and `compute_terminated` too if the environment has that.
        compute_terminated: Says whether a goal is reached. Needed if that ends the episode.
        achieved: The path of the achieved goal in the observation.
        desired: The path of the desired goal in the observation.
        share: The fraction of sampled windows that get a new goal.
        horizon: New goals come from at most this many steps later.
    """

    compute_reward: Callable[..., Any] | None = None
    compute_terminated: Callable[..., Any] | None = None
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"
    share: Fraction = 0.8
    horizon: Count = 100

    def __post_init__(self) -> None:
        resolve_options(Hindsight, vars(self))

    def with_functions(self, functions: Mapping[str, Callable[..., Any]]) -> Self:
        """A copy that takes the functions that it lacks from `functions`, by name."""
        missing: dict[str, Any] = {n: f for n, f in functions.items() if not getattr(self, n)}
        return replace(self, **missing)

    def relabel(
        self,
        batch: Experience,
        sampler: Sampler | DatasetSampler,
        draw: Draw,
        random: np.random.Generator,
    ) -> Experience:
        """`batch`, which `sampler` has read for `draw`, with new goals and rewards."""
        if self.compute_reward is None:
            raise ValueError("Outside training, Hindsight needs a compute_reward.")
        steps = nest.tensor_to_array(batch.time_step)
        achieved, desired = (
            nest.get_field(steps.observation, p) for p in (self.achieved, self.desired)
        )
        episode = (steps.step_type == StepType.FIRST).cumsum(0)
        changed = (episode == episode[sampler.burn_in]) & (
            random.random(len(draw.starts)) < self.share
        )
        later = sampler.observed_later(self.achieved, draw, self.horizon, random)
        goals = np.broadcast_to(later, desired.shape)
        desired = desired.copy()
        desired[changed] = goals[changed]
        scored = changed & (steps.step_type != StepType.FIRST)
        reward, discount, step_type = (
            x.copy() for x in (steps.reward, steps.discount, steps.step_type)
        )
        pair = achieved[scored], desired[scored]
        reward[scored] = _each(self.compute_reward, "compute_reward", *pair)
        if self.compute_terminated:
            reached = np.zeros_like(scored)
            reached[scored] = _each(self.compute_terminated, "compute_terminated", *pair)
            was_reached = np.zeros_like(scored)
            old = nest.get_field(steps.observation, self.desired)[scored]
            was_reached[scored] = _each(self.compute_terminated, "compute_terminated", pair[0], old)
            # An episode that the old goal ended is now only cut short; one that the new goal ends
            # has no steps after that.
            discount[was_reached & (discount == 0)], discount[reached] = 1, 0
            step_type[changed & (reached.cumsum(0) > 0)] = StepType.LAST
        observation = nest.set_field(steps.observation, self.desired, desired)
        steps = steps._replace(
            step_type=step_type, reward=reward, discount=discount, observation=observation
        )
        valid = batch.valid & torch.from_numpy(step_type != StepType.LAST)
        return batch._replace(time_step=nest.map_structure(torch.from_numpy, steps), valid=valid)


def _each(function: Callable[..., Any], name: str, achieved: Array, desired: Array) -> Array:
    values = np.asarray(function(achieved, desired, {}))
    if values.size != len(achieved):
        raise ValueError(
            f"{name} must give one value for each of {len(achieved)} goals, not {values.shape}."
        )
    return values.ravel()
