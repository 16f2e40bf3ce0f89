"""Games that are written in plain Python, or come from OpenSpiel, as functional environments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.environments.functional import FunctionalEnvironment, Transition
from alfcore.extras import require
from alfcore.nest import Nest
from alfcore.options import Count
from alfcore.options.checking import check_option
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.specs.masks import PLANNER_STATE
from alfcore.steps import eager

_NO_MOVE = -1
_REMEMBERED = 4096
_PROBED_MOVES = 8


class Game(Protocol):
    """The protocol of a deterministic game in plain Python, whose class `make_env` accepts.

    A new instance is in the starting position, and `play` changes it in place.

    Attributes:
        num_actions: The number of actions, which count from 0.
        max_moves: The game ends after this many moves.
        players: 1, or 2 for a turn-based zero-sum game.
    """

    num_actions: int
    max_moves: int
    players: int

    def player(self) -> int:
        """Return who is to move, 0 or 1; a single-player game need not define this."""

    def observation(self) -> Nest:
        """Return a nest of arrays or numbers that shows the position to the player to move."""

    def legal_actions(self) -> Sequence[int]:
        """Return the legal actions, of which there are none once the game is over."""

    def play(self, action: int) -> float:
        """Make a move, and return the mover's reward."""


class _Position(NamedTuple):
    observation: Nest
    action_mask: Any
    player: Any
    reward: Any


class GameEnvironment(FunctionalEnvironment):
    """A functional environment that runs the `Game` built by `make()`, without compilation.

    The state is the moves so far, `[B, max_moves]` padded with -1, from which a position is
    replayed. An observation holds the game's "observation", the "action_mask", and the state as
    "planner_state", which networks ignore.
    """

    def __init__(self, make: Callable[[], Game]) -> None:
        super().__init__()
        if not callable(make):
            raise TypeError(
                f"Pass what builds the game, such as {type(make).__name__}, not a game."
            )
        game, self._make = make(), make
        for name in ("num_actions", "max_moves", "players", "observation", "legal_actions", "play"):
            if not hasattr(game, name):
                raise TypeError(f"{type(game).__name__} is no Game: it has no {name}.")
        self.players = check_option("players", game.players, Literal[1, 2])
        self._count: int = check_option("num_actions", game.num_actions, Count)
        self.max_episode_steps: int = check_option("max_moves", game.max_moves, Count)
        self._require_no_chance()
        self.action_spec = BoundedTensorSpec((), torch.int64, 0, self._count - 1)
        seen = nest.array_to_tensor(self._position(()).observation)
        self.observation_spec = {
            "observation": nest.map_structure(TensorSpec.from_tensor, seen),
            "action_mask": TensorSpec(self._count, torch.bool),
            PLANNER_STATE: BoundedTensorSpec(
                game.max_moves, torch.int32, _NO_MOVE, self._count - 1
            ),
        }

    def reset(self, batch_size: int) -> Tensor:
        shape = batch_size, self.max_episode_steps
        return torch.full(shape, _NO_MOVE, dtype=torch.int32, device=self.device)

    @eager
    def step(self, state: Tensor, action: Tensor) -> Transition:
        slots = torch.arange(self.max_episode_steps, device=state.device)
        is_next = slots == (state != _NO_MOVE).sum(1, keepdim=True)
        is_live = self._positions(state).action_mask.any(1, keepdim=True)
        state = torch.where(is_next & is_live, action[:, None].int(), state)
        after, has_moved = self._positions(state), (is_next & is_live).any(1)
        return Transition(state, after.reward * has_moved, ~after.action_mask.any(1) | ~has_moved)

    def player(self, state: Tensor) -> Tensor:
        return self._positions(state).player  # type: ignore[no-any-return]

    def observe(self, state: Tensor) -> Nest:
        observation, mask, *_ = self._positions(state)
        return {"observation": observation, "action_mask": mask, PLANNER_STATE: state}

    def state_from(self, observation: Nest) -> Nest:
        return observation[PLANNER_STATE]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_position"}

    @functools.cached_property
    def _position(self) -> Callable[[tuple[int, ...]], _Position]:
        return functools.lru_cache(_REMEMBERED)(self._play)

    def _require_no_chance(self) -> None:
        moves: tuple[int, ...] = ()
        while len(moves) < _PROBED_MOVES:
            first, *others = (nest.flatten(self._play(moves)) for _ in range(3))
            if not all(all(map(np.array_equal, first, other)) for other in others):
                raise ValueError(
                    f"The moves {list(moves)} lead to different positions, but a Game must have no "
                    "chance. Write it as a Gymnasium or a functional environment."
                )
            if not (mask := self._position(moves).action_mask).any():
                return
            moves += (int(mask.argmax()),)

    def _positions(self, state: Tensor) -> _Position:
        each = [self._position(tuple(row[row != _NO_MOVE].tolist())) for row in state.cpu().numpy()]
        batch = nest.fast_map_structure(lambda *rows: torch.from_numpy(np.stack(rows)), *each)
        return nest.to_device(batch, state.device)  # type: ignore[no-any-return]

    def _play(self, moves: tuple[int, ...]) -> _Position:
        game, reward = self._make(), 0.0
        for count, move in enumerate(moves, 1):
            if count == len(moves) and move not in game.legal_actions():
                raise ValueError(f"Move {move} is not legal after the moves {list(moves[:-1])}.")
            reward = game.play(move)
        mask, legal = np.zeros(self._count, bool), list(game.legal_actions())
        if not all(0 <= action < self._count for action in legal):
            raise ValueError(f"legal_actions gave {legal}, but num_actions is {self._count}.")
        mask[legal] = len(moves) < self.max_episode_steps
        player = game.player() if self.players == 2 and legal else 0
        if player not in (0, 1) or reward is None:
            raise ValueError(
                f"player must give 0 or 1, and play a reward, but they gave {player} and {reward}."
            )
        # A bare list is an array, and only dicts and tuples nest.
        seen = game.observation()
        seen = np.array(seen) if isinstance(seen, list) else seen
        seen = nest.map_structure(lambda leaf: np.array(leaf, np.float32), seen)
        return _Position(seen, mask, np.int64(player), np.float32(reward))


def build_any(make: Callable[[], Any]) -> Any:
    """Call `make`, and return its result, or a `GameEnvironment` if the result is a `Game`."""
    made = make()
    is_game = hasattr(made, "legal_actions") and not hasattr(made, "step")
    return GameEnvironment(make) if is_game else made


class OpenSpiel(GameEnvironment):
    """An OpenSpiel game as an environment, by a `name` such as "breakthrough(rows=6,columns=6)".

    The game must be turn-based and deterministic, with perfect information, and zero-sum if it has
    two players. Its "observation" holds OpenSpiel's tensor as "board", and the "player" to move.

    Args:
        name: The game, with its parameters.
        max_moves: End the game after this many moves. Every stored step takes four bytes for each,
            and the default, OpenSpiel's own bound, is 17,695 for chess.
    """

    def __init__(self, name: str = "tic_tac_toe", max_moves: int | None = None) -> None:
        max_moves = check_option("max_moves", max_moves, Count | None)
        pyspiel = require("pyspiel", "games")
        if name.partition("(")[0] not in pyspiel.registered_names():
            raise ValueError(f"OpenSpiel has no game {name!r}.")
        game, kinds = pyspiel.load_game(name), pyspiel.GameType
        kind = game.get_type()
        for lack, holds in {
            "turns": kind.dynamics == kinds.Dynamics.SEQUENTIAL,
            "no chance": kind.chance_mode == kinds.ChanceMode.DETERMINISTIC,
            "nothing hidden": kind.information == kinds.Information.PERFECT_INFORMATION,
            "a zero sum": game.num_players() == 1 or kind.utility == kinds.Utility.ZERO_SUM,
            "an observation tensor": kind.provides_observation_tensor,
        }.items():
            if not holds:
                raise ValueError(f"alfcore plays games with {lack}, and {name!r} is not one.")
        super().__init__(functools.partial(_SpielGame, game, max_moves or game.max_game_length()))


class _SpielGame:
    def __init__(self, game: Any, max_moves: int) -> None:
        self.num_actions, self.max_moves = game.num_distinct_actions(), max_moves
        self.players, self._shape = game.num_players(), game.observation_tensor_shape()
        self._state = game.new_initial_state()

    def player(self) -> int:
        return max(int(self._state.current_player()), 0)

    def observation(self) -> Nest:
        board = np.reshape(self._state.observation_tensor(self.player()), self._shape)
        return {"board": board, "player": self.player()}

    def legal_actions(self) -> Sequence[int]:
        return self._state.legal_actions()  # type: ignore[no-any-return]

    def play(self, action: int) -> float:
        mover = self.player()
        before = self._state.player_return(mover)
        self._state.apply_action(action)
        return float(self._state.player_return(mover) - before)
