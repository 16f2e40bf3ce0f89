"""Strength at board games, judged by OpenSpiel: python -m benchmarks.games [ROW ...]"""

import functools
import time
from collections.abc import Callable, Iterator

import numpy as np
import pyspiel
import torch
import tyro

import alfcore
from alfcore.algorithms import MCTS, Algorithm, AlphaZero
from alfcore.steps import restart
from benchmarks.rows import require_known

SEEDS = range(5)
TIC_TAC_TOE, CONNECT_FOUR = pyspiel.load_game("tic_tac_toe"), pyspiel.load_game("connect_four")
Bot = Callable[[pyspiel.State], int]


def moves(agent: Algorithm, states: list[pyspiel.State]) -> list[int]:
    """The agent's move in each of OpenSpiel's positions."""
    boards, masks = [], []
    for state in states:
        if state.get_game().get_type().short_name == "tic_tac_toe":
            stones = np.reshape(state.observation_tensor(0), (3, 3, 3))[[2, 1]]
        else:
            stones = np.reshape(state.observation_tensor(0), (3, 6, 7))[:2, ::-1]
        boards.append(np.moveaxis(stones[:: -1 if state.current_player() else 1], 0, -1))
        masks.append(state.legal_actions_mask())
    seen = {"observation": boards, "action_mask": masks}
    seen = {key: torch.from_numpy(np.array(rows, np.int8)) for key, rows in seen.items()}
    with torch.no_grad():
        return agent.predict_step(
            restart(seen, agent.action_spec, batched=True), ()
        ).output.tolist()


@functools.cache
def solved() -> dict[str, tuple[pyspiel.State, dict[int, float]]]:
    """Each live position of tic-tac-toe, with the minimax value of each move for its player."""
    known: dict[str, tuple[pyspiel.State, dict[int, float]]] = {}

    def worth(state: pyspiel.State, player: int) -> float:
        if state.is_terminal():
            return state.player_return(player)
        if str(state) not in known:
            each = {a: worth(state.child(a), state.current_player()) for a in state.legal_actions()}
            known[str(state)] = state, each
        return -max(known[str(state)][1].values())

    worth(TIC_TAC_TOE.new_initial_state(), 1)
    return known


def optimal_share(agent: Algorithm, every: int = 1) -> float:
    states, values = zip(*list(solved().values())[::every], strict=True)
    chosen = [m for i in range(0, len(states), 512) for m in moves(agent, states[i : i + 512])]
    return float(np.mean([v[m] == max(v.values()) for v, m in zip(values, chosen, strict=True)]))


def lost_lines(agent: Algorithm) -> int:
    """The games that it loses, from either seat, over all that an opponent could ever play."""
    start = TIC_TAC_TOE.new_initial_state()
    states, lost = [start, *map(start.child, start.legal_actions())], 0
    while states:
        after = [state.child(m) for state, m in zip(states, moves(agent, states), strict=True)]
        replies = [state.child(a) for state in after for a in state.legal_actions()]
        lost += sum(any(state.returns()) for state in replies)
        states = [state for state in replies if not state.is_terminal()]
    return lost


def outcomes(agent: Algorithm, game: pyspiel.Game, bots: list[Bot]) -> np.ndarray:
    """The agent's return in one game against each bot. Seats alternate."""
    states = [game.new_initial_state() for _ in bots]
    while live := [i for i, state in enumerate(states) if not state.is_terminal()]:
        ours = [states[i] for i in live if states[i].current_player() == i % 2]
        for i in live:
            if states[i].current_player() != i % 2:
                states[i].apply_action(bots[i](states[i]))
        for state, move in zip(ours, moves(agent, ours) if ours else [], strict=True):
            state.apply_action(move)
    return np.array([state.player_return(i % 2) for i, state in enumerate(states)])


def rollout_bots(count: int, simulations: int = 100) -> list[Bot]:
    def bot(seed: int) -> Bot:
        judge = pyspiel.RandomRolloutEvaluator(1, seed)
        return pyspiel.MCTSBot(CONNECT_FOUR, judge, 2.0, simulations, 100, True, seed, False).step

    return [bot(seed) for seed in range(count)]


def trained(name: str, steps: int, num_envs: int, seed: int) -> AlphaZero:
    env = alfcore.make_env(name, num_envs, seed)
    agent = AlphaZero(env.observation_spec(), env.action_spec(), model=name, seed=seed)
    alfcore.train(agent, env, steps, seed=seed, progress=False)
    return agent


def mcts_minimax() -> Iterator[str]:
    env = alfcore.make_env("alfcore/TicTacToe")
    specs = env.observation_spec(), env.action_spec()
    torch.manual_seed(0)
    share = optimal_share(MCTS(*specs, model="alfcore/TicTacToe", simulations=2000))
    yield f"an optimal move in {share:.2%} of {len(solved()):,} positions"


def alphazero_tic_tac_toe() -> Iterator[str]:
    for seed in SEEDS:
        agent = trained("alfcore/TicTacToe", 100_000, 8, seed)
        yield f"seed {seed} loses {lost_lines(agent)} of all possible games"


def alphazero_connect_four() -> Iterator[str]:
    results = outcomes(
        trained("alfcore/ConnectFour", 1_200_000, 256, 0), CONNECT_FOUR, rollout_bots(400)
    )
    yield f"wins {np.mean(results > 0):.1%} and draws {np.mean(results == 0):.1%} of 400 games"


ROWS = {
    row.__name__.replace("_", "-"): row
    for row in (mcts_minimax, alphazero_tic_tac_toe, alphazero_connect_four)
}


def main(rows: tuple[str, ...] = tuple(ROWS), /) -> None:
    """Train and play.

    Args:
        rows: Which rows to run.
    """
    require_known(rows, ROWS)
    for name in rows:
        start = time.perf_counter()
        for line in ROWS[name]():
            print(f"{name}: {line} (after {time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
