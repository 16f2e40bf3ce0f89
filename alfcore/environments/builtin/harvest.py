"""A small game of several agents, as a functional environment."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore.environments.functional import FunctionalEnvironment, Transition
from alfcore.nest import Nest
from alfcore.options import Count
from alfcore.options.checking import check_option
from alfcore.specs import Agents, BoundedTensorSpec, TensorSpec

_SIDE, _PIXELS = 7, 32
_GROUND, _FRUIT = (30, 30, 30), (80, 200, 80)
_TEAMS = {"red": (220, 70, 70), "blue": (70, 120, 230)}


class Field(NamedTuple):
    places: Tensor
    """The agents' cells, `[B, N, 2]`."""
    alive: Tensor
    """`[B, N]`."""
    fruit: Tensor
    """Its cell, `[B, 2]`."""


class Harvest(FunctionalEnvironment):
    """Agents on a grid of 7 x 7 run for one fruit, which grows elsewhere once it is picked.

    Those that reach it together share a reward of 1. One that walks off the grid is dead for the
    rest of the episode, which lasts 32 steps. An agent can stay or make one of four moves. It sees
    its own cell, the way to the fruit, and the way to the centre of the living agents.

    Args:
        agents: How many each team has.
        teams: With 2, "red" plays against "blue".
        render_mode: Only "rgb_array".
    """

    max_episode_steps = 32
    _moves: Tensor

    def __init__(self, agents: int = 2, teams: int = 1, render_mode: str = "rgb_array") -> None:
        super().__init__()
        if render_mode != "rgb_array":
            raise ValueError("Harvest has no window. Play it into a video.")
        self._team_size: int = check_option("agents", agents, Count)
        called = list(_TEAMS) if check_option("teams", teams, Literal[1, 2]) == 2 else ["agent"]
        names = [f"{team}_{number}" for team in called for number in range(self._team_size)]
        move = BoundedTensorSpec((), torch.int64, 0, 4)
        specs = Agents.specs(names, TensorSpec(6), move, state=TensorSpec(4))
        self.observation_spec, self.action_spec = specs
        self.reward_spec = TensorSpec(len(names))
        moves = torch.tensor([[0.0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
        self.register_buffer("_moves", moves, persistent=False)

    def reset(self, batch_size: int) -> Field:
        places = self._random_cells(batch_size, self.reward_spec.numel)
        return Field(places, places[..., 0] >= 0, self._random_cells(batch_size))

    def step(self, state: Field, action: Nest) -> Transition:
        places = state.places + self._moves[action["agent"]] * state.alive[..., None]
        alive = state.alive & ((places >= 0) & (places < _SIDE)).all(-1)
        picks = alive & (places == state.fruit[:, None]).all(-1)
        pickers = picks.sum(-1, keepdim=True)
        fruit = torch.where(pickers > 0, self._random_cells(len(places)), state.fruit)
        return Transition(Field(places, alive, fruit), picks / pickers.clamp_min(1), ~alive.any(-1))

    def observe(self, state: Field) -> Nest:
        places, alive, fruit = state
        living = alive[..., None]
        centre = (places * living).sum(1) / living.sum(1).clamp_min(1)
        own = torch.cat([places, fruit[:, None] - places, centre[:, None] - places], -1) / _SIDE
        return {
            "agents": {"agent": {"observation": own * living, "alive": alive}},
            "state": torch.cat([fruit, centre], -1) / _SIDE,
        }

    def render(self, state: Field) -> Any:
        image, colours = np.full((_SIDE, _SIDE, 3), _GROUND, np.uint8), list(_TEAMS.values())
        image[tuple(state.fruit.long().tolist())] = _FRUIT
        for number, place in enumerate(state.places.long().tolist()):
            if state.alive[number]:
                image[tuple(place)] = colours[number // self._team_size]
        return image.repeat(_PIXELS, 0).repeat(_PIXELS, 1)

    def _random_cells(self, *shape: int) -> Tensor:
        return (_SIDE * torch.rand(*shape, 2, device=self.device)).floor()
