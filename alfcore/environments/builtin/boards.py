"""Tic-tac-toe and Connect Four, with the observations and action numbers of PettingZoo's."""

import abc
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alfcore.environments.functional import FunctionalEnvironment, Transition
from alfcore.specs import BoundedTensorSpec

_CELL_PIXELS = 48
_COLORS = np.array([[245, 245, 245], [200, 50, 50], [235, 190, 40], [40, 70, 150]], np.uint8)


class _InARow(FunctionalEnvironment):
    """The first to get `run` stones in a line wins 1. An illegal move loses.

    The state is `[B, height, width, 2]`: the stones of the player to move, and the other's.
    """

    players = 2
    lines: Tensor

    def __init__(self, height: int, width: int, run: int, moves: int, render_mode: str) -> None:
        super().__init__()
        if render_mode != "rgb_array":
            raise ValueError(f"{type(self).__name__} has no window. Play it into a video.")
        self.shape, self.run = (height, width), run
        self.action_spec = BoundedTensorSpec((), torch.int64, 0, moves - 1)
        self.observation_spec = {
            "observation": BoundedTensorSpec((height, width, 2), torch.int8, 0, 1),
            "action_mask": BoundedTensorSpec(moves, torch.int8, 0, 1),
        }
        self.register_buffer("lines", _lines(height, width, run), persistent=False)

    @abc.abstractmethod
    def landing(self, empty: Tensor) -> Tensor:
        """The cell that each move would fill, `[B, moves]`, or a negative number."""

    def reset(self, batch_size: int) -> Tensor:
        return torch.zeros((batch_size, *self.shape, 2), dtype=torch.int8, device=self.device)

    def step(self, state: Tensor, action: Tensor) -> Transition:
        cell = self.landing(state.sum(-1) == 0).gather(1, action[:, None])
        own, other = state.flatten(1, 2).unbind(-1)
        own = own + (torch.arange(own.shape[1], device=own.device) == cell)
        wins, is_illegal = (own.float() @ self.lines).amax(1) == self.run, cell[:, 0] < 0
        ends = wins | is_illegal | ((own + other).amin(1) > 0)
        board = torch.stack([other, own], -1).view(state.shape)
        return Transition(board, wins.float() - is_illegal.float(), ends)

    def player(self, state: Tensor) -> Tensor:
        return state.sum((1, 2, 3)) % 2

    def observe(self, state: Tensor) -> dict[str, Tensor]:
        legal = self.landing(state.sum(-1) == 0) >= 0
        return {"observation": state, "action_mask": legal.to(torch.int8)}

    def state_from(self, observation: dict[str, Tensor]) -> Tensor:
        return observation["observation"]

    def render(self, state: Tensor) -> Any:
        stones = state.numpy(force=True) @ ([2, 1] if self.player(state[None]) else [1, 2])
        offsets = np.linspace(-1, 1, _CELL_PIXELS)
        is_disc = np.tile(np.hypot(offsets, offsets[:, None]) < 0.85, self.shape)
        cells = stones.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
        return _COLORS[np.where(is_disc, cells, -1)]


class TicTacToe(_InARow):
    """Tic-tac-toe for two players, in which action `3 i + j` marks the cell `[i, j]`.

    The observation holds an "action_mask" and the "observation", `[3, 3, 2]`: the marks of the
    player to move, and the opponent's. A winning move earns 1, and an illegal move loses with -1.
    """

    def __init__(self, render_mode: str = "rgb_array") -> None:
        super().__init__(3, 3, 3, 9, render_mode)

    def landing(self, empty: Tensor) -> Tensor:
        return torch.where(empty.flatten(1), torch.arange(9, device=empty.device), -1)


class ConnectFour(_InARow):
    """Connect Four for two players, in which an action drops a stone into one of 7 columns.

    The observation holds an "action_mask" and the "observation", `[6, 7, 2]`, with row 5 at the
    bottom: the stones of the player to move, and the opponent's. A winning move earns 1, and an
    illegal move loses with -1.
    """

    def __init__(self, render_mode: str = "rgb_array") -> None:
        super().__init__(6, 7, 4, 7, render_mode)

    def landing(self, empty: Tensor) -> Tensor:
        return 7 * (empty.sum(1) - 1) + torch.arange(7, device=empty.device)


def _lines(height: int, width: int, run: int) -> Tensor:
    """`[cells, lines]`, 1 where a cell is part of a line."""
    lines, along = [], np.arange(run)
    for row, column, (down, right) in itertools.product(
        range(height), range(width), [(0, 1), (1, 0), (1, 1), (1, -1)]
    ):
        rows, columns = row + down * along, column + right * along
        if rows[-1] < height and 0 <= columns[-1] < width:
            lines.append(np.isin(np.arange(height * width), rows * width + columns))
    return torch.tensor(np.stack(lines, 1), dtype=torch.float32)
