"""Probes of several agents, each of which has a cue and a choice of its own."""

from typing import NamedTuple

import torch
from torch import Tensor

from alfcore.environments import Transition
from alfcore.nest import Nest
from alfcore.specs import Agents, TensorSpec
from alfcore.testing.probes import Probe, chance_of_one

_NAMES = ["agent_0", "agent_1"]


class Moments(NamedTuple):
    """Each field is `[B, 2]`, for the two agents."""

    cue: Tensor
    time: Tensor
    alive: Tensor


class _TwoAgents(Probe):
    def __init__(self, continuous: bool = False) -> None:
        super().__init__(continuous)
        specs = Agents.specs(_NAMES, self.observation_spec, self.action_spec)
        self.observation_spec, self.action_spec = specs

    def reset(self, batch_size: int) -> Moments:  # type: ignore[override]
        cue = (torch.rand(batch_size, len(_NAMES), device=self.device) < 0.5).float()
        return Moments(cue, torch.zeros_like(cue), cue >= 0)

    def observe(self, state: Moments) -> Nest:  # type: ignore[override]
        seen = torch.stack([2 * state.cue - 1, state.time], -1)
        return {"agents": {"agent": {"observation": seen, "alive": state.alive}}}


class CreditProbe(_TwoAgents):
    """Tests credit assignment: one reward for both agents, the share that chose as their cue shows.

    Neither sees the other's cue, so each must find its own part in that reward.
    """

    def step(self, state: Moments, action: Nest) -> Transition:
        reward = 1 - self._errors(state, action).mean(-1)
        return Transition(state._replace(time=state.time + 1), reward, state.alive.all(-1))

    def optimal_value(self, state: Moments, gamma: float) -> Tensor:  # type: ignore[override]
        return torch.ones_like(state.cue[:, 0])

    def regret(self, state: Moments, action: Nest, gamma: float) -> Tensor:  # type: ignore[override]
        return self._errors(state, action).amax(-1)

    def _errors(self, state: Moments, action: Nest) -> Tensor:
        return (chance_of_one(action["agent"]) - state.cue).abs()


class DeathProbe(_TwoAgents):
    """Tests agents that die: choice 0 earns 0.3 and kills the agent, and choice 1 earns 1 later.

    A dead agent sees what a living one would. To a learner that bootstraps from that, while the
    other agent plays on, dying seems to be worth 1.3.
    """

    reward_spec = TensorSpec(len(_NAMES))

    def step(self, state: Moments, action: Nest) -> Transition:
        is_last = state.time > 0
        waits = torch.rand_like(state.cue) < chance_of_one(action["agent"])
        reward = state.alive * torch.where(is_last, 1.0, 0.3 * ~waits)
        alive = state.alive & waits & ~is_last
        return Transition(Moments(state.cue, state.time + 1, alive), reward, ~alive.any(-1))

    def optimal_value(self, state: Moments, gamma: float) -> Tensor:  # type: ignore[override]
        return torch.full_like(state.cue, max(gamma, 0.3)).sum(-1)

    def regret(self, state: Moments, action: Nest, gamma: float) -> Tensor:  # type: ignore[override]
        errors = (chance_of_one(action["agent"]) - float(gamma > 0.3)).abs()
        return (errors * (state.time == 0)).amax(-1)
