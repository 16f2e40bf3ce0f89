"""Ways to explore around a greedy action."""

import math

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


class ActionNoise:
    """Gaussian noise on continuous actions, in units of half their range, clipped to their bounds.

    Args:
        action_spec: A nest of continuous actions with finite bounds.
        correlation: Between successive steps. Above 0 the noise is an Ornstein-Uhlenbeck process,
            whose state has the specs `state_spec`.
    """

    def __init__(self, action_spec: Nest, correlation: float = 0.0) -> None:
        self._action_spec, self._correlation = action_spec, correlation
        self.state_spec: Nest = ()
        if correlation:
            self.state_spec = nest.map_structure(lambda spec: TensorSpec(spec.shape), action_spec)

    def __call__(
        self, action: Nest, time_step: TimeStep, scale: Tensor | float, state: Nest = ()
    ) -> tuple[Nest, Nest]:
        """The `[B]` actions with noise whose standard deviation is `scale`, and the next state."""
        noise = nest.map_structure(torch.randn_like, action)
        if kept := self._correlation:
            renewed = math.sqrt(1 - kept**2)
            moved = nest.map_structure(lambda old, new: kept * old + renewed * new, state, noise)
            state = noise = nest.where(time_step.is_first(), noise, moved)
        return self.add(action, noise, scale), state

    def add(self, action: Nest, noise: Nest, scale: Tensor | float) -> Nest:
        """The action plus `scale` times the given noise, clipped to its bounds."""

        def add_to_leaf(spec: BoundedTensorSpec, leaf: Tensor, unit: Tensor) -> Tensor:
            _, radius = spec.center_and_radius()
            return spec.clip(leaf + scale * as_operand(radius, leaf) * unit)

        return nest.map_structure(add_to_leaf, self._action_spec, action, noise)
