"""Hindsight experience replay (Andrychowicz et al. 2017), with its "future" goals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from alfcore import nest
from alfcore.data.dataset_sampler import DatasetSampler
from alfcore.data.sampler import Draw, Sampler
from alfcore.data.stores import Array
from alfcore.options import Count, Fraction, check_option, resolve_options
from alfcore.steps import Experience, StepType


@dataclass(frozen=True)
class Hindsight:
    """Replaces the goal of a window's episode with one that was achieved later in it.

    Both functions take numpy batches `(achieved, desired, info)` and give one value a row, as in
    Gymnasium-Robotics. `info` is an empty dict.
    """

    compute_reward: Callable[..., Any]
    compute_terminated: Callable[..., Any] | None = None
    """Needed if reaching the goal ends the episode."""
    achieved: str = "achieved_goal"
    """The path of that leaf in the observation."""
    desired: str = "desired_goal"
    share: Fraction = 0.8
    """Of the windows that get a new goal."""
    horizon: Count = 100
    """Goals come from at most this many steps later."""

    def __post_init__(self) -> None:
        check_option("compute_reward", self.compute_reward, Callable[..., Any])
        resolve_options(Hindsight, {k: v for k, v in vars(self).items() if k != "compute_reward"})

    def relabel(
        self,
        batch: Experience,
        sampler: Sampler | DatasetSampler,
        draw: Draw,
        random: np.random.Generator,
    ) -> Experience:
        """`batch`, which `sampler` has read for `draw`, with new goals and rewards."""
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
