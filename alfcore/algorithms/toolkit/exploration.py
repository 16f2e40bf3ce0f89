"""Ways to explore around a greedy action."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.distributions import RandomActions
from alfcore.nest import Nest
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.specs.tensor_spec import as_operand
from alfcore.steps import TimeStep


class EpsilonGreedy:
    """Epsilon-greedy exploration: now and then, a uniformly random legal action.

    Args:
        observation_spec: It holds the action masks, if there are any.
        action_spec: Any nest of actions.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        self._random_actions = RandomActions(observation_spec, action_spec)

    def __call__(self, greedy: Nest, time_step: TimeStep, epsilon: Tensor | float) -> Nest:
        """The `[B]` greedy actions, each replaced by a random one with probability `epsilon`."""
        explores = torch.rand_like(time_step.discount) < epsilon
        random = self._random_actions(time_step.observation, explores.shape[0])
        return nest.where(explores, random, greedy)


class HeldNoise(NamedTuple):
    """Standard normal noise for each leaf, and for how many more steps it is kept, `[B]`."""

    noise: Nest
    steps_left: Any


class ActionNoise:
    """Gaussian noise on continuous actions, in units of half their range, clipped to their bounds.

    Args:
        action_spec: A nest of continuous actions with finite bounds.
        correlation: Between successive steps. Above 0 the noise is an Ornstein-Uhlenbeck process.
        hold: The same noise is kept for up to this many steps: for k, with a chance that falls as
            1 / k^2.

    Attributes:
        state_spec: The specs of the state that correlated or held noise needs.
    """

    def __init__(self, action_spec: Nest, correlation: float = 0.0, hold: int = 1) -> None:
        if correlation and hold > 1:
            raise ValueError("noise_correlation and noise_hold are both set. Choose one.")
        self._action_spec, self._correlation = action_spec, correlation
        noise_spec = nest.map_structure(lambda spec: TensorSpec(spec.shape), action_spec)
        self.state_spec: Nest = noise_spec if correlation else ()
        if hold > 1:
            self.state_spec = HeldNoise(noise_spec, TensorSpec((), torch.int64))
        sums = np.cumsum(np.arange(1, hold + 1) ** -2.0)
        self._chance_of_at_most = (sums[:-1] / sums[-1]).astype(np.float32)

    def __call__(
        self, action: Nest, time_step: TimeStep, scale: Tensor | float, state: Nest = ()
    ) -> tuple[Nest, Nest]:
        """The `[B]` actions with noise whose standard deviation is `scale`, and the next state."""
        noise, state = self.draw(action, time_step, state)
        return self.add(action, noise, scale), state

    def draw(self, like: Nest, time_step: TimeStep, state: Nest = ()) -> tuple[Nest, Nest]:
        """The next standard normal noise, shaped like the `[B]` actions `like`, and the state."""
        noise = nest.map_structure(torch.randn_like, like)
        if isinstance(state, HeldNoise):
            draw = torch.rand_like(time_step.discount)[:, None]
            new = HeldNoise(noise, (draw > as_operand(self._chance_of_at_most, draw)).sum(-1))
            is_held = (state.steps_left > 0) & ~time_step.is_first()
            state = nest.where(is_held, state._replace(steps_left=state.steps_left - 1), new)
            noise = state.noise
        elif kept := self._correlation:
            renewed = math.sqrt(1 - kept**2)
            moved = nest.map_structure(lambda old, new: kept * old + renewed * new, state, noise)
            state = noise = nest.where(time_step.is_first(), noise, moved)
        return noise, state

    def add(self, action: Nest, noise: Nest, scale: Tensor | float) -> Nest:
        """The action plus `scale` times the given noise, clipped to its bounds."""

        def add_to_leaf(spec: BoundedTensorSpec, leaf: Tensor, unit: Tensor) -> Tensor:
            _, radius = spec.center_and_radius()
            return spec.clip(leaf + scale * as_operand(radius, leaf) * unit)

        return nest.map_structure(add_to_leaf, self._action_spec, action, noise)
