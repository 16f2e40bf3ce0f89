"""Tiny environments whose optimal values are known. Each can fail for one reason only.

Every probe offers two choices, 0 and 1. With `continuous=True` the action is a number from -1 to 1,
which sets the chance of choice 1.
"""

import abc
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.nest import Nest
from alfcore.specs import BoundedTensorSpec, TensorSpec

_CHOICE = BoundedTensorSpec((), torch.int64, 0, 1)
_LEANING = BoundedTensorSpec(1, torch.float32, -1, 1)


class Moment(NamedTuple):
    cue: Tensor
    """0 or 1, drawn for each episode."""
    time: Tensor


class Probe(FunctionalEnvironment):
    """The base of tiny diagnostic environments whose optimal values and actions are known.

    The observation is a random binary cue, as -1 or 1, and the time. The action is a choice, 0 or
    1. With `continuous` it is a number from -1 to 1, which sets the probability of choice 1.
    """

    observation_spec: Nest = TensorSpec(2)

    def __init__(self, continuous: bool = False) -> None:
        super().__init__()
        self.action_spec = _LEANING if continuous else _CHOICE

    @abc.abstractmethod
    def optimal_value(self, state: Moment, gamma: float) -> Tensor:
        """Return the optimal discounted return, `[B]`, from states that start an episode."""

    def regret(self, state: Moment, action: Nest, gamma: float) -> Tensor:
        """Return how wrong each action is, `[B]`, from 0 for the best to 1 for the worst."""
        return torch.zeros_like(state.cue)

    def reset(self, batch_size: int) -> Moment:
        cue = (torch.rand(batch_size, device=self.device) < 0.5).float()
        return Moment(cue, torch.zeros_like(cue))

    def observe(self, state: Moment) -> Nest:
        return torch.stack([2 * state.cue - 1, state.time], -1)

    def state_from(self, observation: Nest) -> Moment:
        return Moment((observation[..., 0] + 1) / 2, observation[..., 1])


def chance_of_one(action: Tensor) -> Tensor:
    """The probability of choice 1."""
    return (action[..., 0] + 1) / 2 if action.is_floating_point() else action.float()


def _ending(state: Moment, reward: Tensor) -> Transition:
    return Transition(state._replace(time=state.time + 1), reward, state.time >= 0)


class ValueProbe(Probe):
    """Tests value learning: one step, whose reward is the observed cue whatever the action."""

    def step(self, state: Moment, action: Nest) -> Transition:
        return _ending(state, state.cue)

    def optimal_value(self, state: Moment, gamma: float) -> Tensor:
        return state.cue


class PolicyProbe(Probe):
    """Tests policy learning: one step, with reward 1 for the choice that the observed cue shows."""

    def step(self, state: Moment, action: Nest) -> Transition:
        return _ending(state, 1 - self.regret(state, action, 1))

    def optimal_value(self, state: Moment, gamma: float) -> Tensor:
        return torch.ones_like(state.cue)

    def regret(self, state: Moment, action: Nest, gamma: float) -> Tensor:
        return (chance_of_one(action) - state.cue).abs()


class MixedActionProbe(PolicyProbe):
    """Tests mixed actions: a discrete choice should match the cue, and a number oppose it."""

    def __init__(self) -> None:
        super().__init__()
        self.action_spec = {"choice": _CHOICE, "number": _LEANING}

    def regret(self, state: Moment, action: Nest, gamma: float) -> Tensor:
        wrong = action["choice"] - state.cue, chance_of_one(action["number"]) - (1 - state.cue)
        return torch.stack(wrong).abs().mean(0)


class MaskProbe(PolicyProbe):
    """Tests action masks: a `PolicyProbe` with a third choice, worth 10, that is always masked."""

    def __init__(self) -> None:
        super().__init__()
        self.action_spec = BoundedTensorSpec((), torch.int64, 0, 2)
        self.observation_spec = {"seen": TensorSpec(2), "action_mask": TensorSpec(3, torch.bool)}

    def step(self, state: Moment, action: Nest) -> Transition:
        return _ending(state, torch.where(action == 2, 10.0, 1 - self.regret(state, action, 1)))

    def observe(self, state: Moment) -> Any:
        mask = (torch.arange(3, device=self.device) < 2).expand(len(state.cue), 3)
        return {"seen": super().observe(state), "action_mask": mask}

    def state_from(self, observation: Nest) -> Moment:
        return super().state_from(observation["seen"])

    def regret(self, state: Moment, action: Nest, gamma: float) -> Tensor:
        return state.cue.ne(action).float()


class DiscountProbe(Probe):
    """Tests discounting: choice 0 earns 0.3 at once, and choice 1 earns 1 a step later."""

    def step(self, state: Moment, action: Nest) -> Transition:
        is_last, waits = state.time > 0, torch.rand_like(state.cue) < chance_of_one(action)
        reward = torch.where(is_last, 1.0, 0.3 * ~waits)
        return Transition(state._replace(time=state.time + 1), reward, is_last | ~waits)

    def optimal_value(self, state: Moment, gamma: float) -> Tensor:
        return torch.where(state.time > 0, 1.0, max(gamma, 0.3))

    def regret(self, state: Moment, action: Nest, gamma: float) -> Tensor:
        return (chance_of_one(action) - float(gamma > 0.3)).abs() * (state.time == 0)


class TruncationProbe(DiscountProbe):
    """Tests bootstrapping at time limits: a `DiscountProbe` that is truncated after one step.

    Half the episodes start on the last step, so only bootstrapping shows that waiting is worth it.
    """

    max_episode_steps = 1

    def reset(self, batch_size: int) -> Moment:
        return Moment(super().reset(batch_size).cue, time=super().reset(batch_size).cue)


class MemoryProbe(Probe):
    """Tests memory: the cue shows on the first step only, and must be chosen `gap` steps later."""

    def __init__(self, continuous: bool = False, gap: int = 3) -> None:
        super().__init__(continuous)
        self.gap = gap

    def step(self, state: Moment, action: Nest) -> Transition:
        is_last = state.time == self.gap
        reward = is_last * (1 - self.regret(state, action, 1))
        return Transition(state._replace(time=state.time + 1), reward, is_last)

    def observe(self, state: Moment) -> Nest:
        return torch.stack([(2 * state.cue - 1) * (state.time == 0), state.time / self.gap], -1)

    def state_from(self, observation: Nest) -> Moment:
        raise NotImplementedError("The observation of a MemoryProbe does not show its state.")

    def optimal_value(self, state: Moment, gamma: float) -> Tensor:
        return torch.full_like(state.cue, gamma**self.gap)

    def regret(self, state: Moment, action: Nest, gamma: float) -> Tensor:
        return (chance_of_one(action) - state.cue).abs() * (state.time == self.gap)
