"""mpe2's simple_spread as a functional environment, with the same specs, rules and rewards.

mpe2's own makes 1,000 to 3,000 steps a second, which would be most of a run's time. A test holds
the two equal, step by step.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

import alfcore
from alfcore.environments import FunctionalEnvironment, Transition

ORIGINAL = "mpe2.simple_spread_v4:parallel_env"
AGENTS, DIAMETER, TIME_STEP, DAMPING = 3, 0.3, 0.1, 0.25
CONTACT_FORCE, CONTACT_MARGIN = 100.0, 1e-3
PUSHES = 5 * torch.tensor([[0.0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
OTHERS = torch.tensor([[1, 2], [0, 2], [0, 1]])


class Scene(NamedTuple):
    """Each field is `[B, 3, 2]`."""

    places: Tensor
    velocities: Tensor
    landmarks: Tensor


def to_others(places):
    """The way from each agent to the other two, `[B, 3, 2, 2]`."""
    return places[:, OTHERS] - places[:, :, None]


class Spread(FunctionalEnvironment):
    """Three agents must cover three landmarks, without touching each other."""

    max_episode_steps = 25

    def __init__(self):
        super().__init__()
        with alfcore.make_env(ORIGINAL) as env:
            self.observation_spec, self.action_spec = env.observation_spec(), env.action_spec()
            self.reward_spec = env.reward_spec()

    def reset(self, batch_size):
        places, landmarks = 2 * torch.rand(2, batch_size, AGENTS, 2) - 1
        return Scene(places, torch.zeros_like(places), landmarks)

    def step(self, state, action):
        ways = to_others(state.places)
        distances = ways.norm(dim=-1, keepdim=True)
        overlap = softplus(DIAMETER - distances, 1 / CONTACT_MARGIN)
        force = PUSHES[action["agent"]] - CONTACT_FORCE * (overlap * ways / distances).sum(2)
        places = state.places + TIME_STEP * state.velocities
        velocities = (1 - DAMPING) * state.velocities + TIME_STEP * force

        gaps = (state.landmarks[:, :, None] - places[:, None]).norm(dim=-1).amin(-1)
        collisions = (to_others(places).norm(dim=-1) < DIAMETER).sum(-1)
        reward = -(gaps.sum(-1, keepdim=True) + collisions) / 2
        never = torch.zeros(len(places), dtype=torch.bool)
        return Transition(Scene(places, velocities, state.landmarks), reward, never)

    def observe(self, state):
        places, velocities, landmarks = state
        ways = [(landmarks[:, None] - places[:, :, None]).flatten(2), to_others(places).flatten(2)]
        silence = places.new_zeros(len(places), AGENTS, 4)
        seen = torch.cat([velocities, places, *ways, silence], -1)
        alive = torch.ones(len(places), AGENTS, dtype=torch.bool)
        own = {"observation": seen, "alive": alive, "truncated": ~alive}
        return {"agents": {"agent": own}, "state": seen.flatten(1)}
