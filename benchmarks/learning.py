"""Learning results with default options: python -m benchmarks.learning [ROW ...]

Each row trains with seeds 0, 1 and 2, and plays 100 episodes on seeds that training never saw.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import tyro
from gymnasium.wrappers import TransformObservation
from rich.console import Console
from rich.table import Table

import alfcore
from alfcore.algorithms import A2C, PPO, Algorithm
from examples.cue_task import CueTask

SEEDS, ENVS, EPISODES = (0, 1, 2), 8, 100


def cartpole_without_velocities() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    low, high = env.observation_space.low[::2], env.observation_space.high[::2]
    return TransformObservation(env, lambda full: full[::2], gymnasium.spaces.Box(low, high))


class Row(NamedTuple):
    algorithm: Callable[..., Algorithm]
    env: Any
    steps: int
    target: float | None = None


ROWS = {
    "ppo-cartpole": Row(PPO, "CartPole-v1", 100_000, 495),
    "ppo-acrobot": Row(PPO, "Acrobot-v1", 300_000, -90),
    "ppo-pendulum": Row(PPO, "Pendulum-v1", 300_000, -190),
    "ppo-lstm-cartpole-no-velocity": Row(
        partial(PPO, memory="lstm"), cartpole_without_velocities, 200_000, 475
    ),
    "ppo-gru-cartpole-no-velocity": Row(
        partial(PPO, memory="gru"), cartpole_without_velocities, 200_000
    ),
    "ppo-cartpole-no-velocity": Row(PPO, cartpole_without_velocities, 200_000),
    "ppo-lstm-cue": Row(partial(PPO, memory="lstm"), CueTask, 50_000),
    "ppo-cue": Row(PPO, CueTask, 50_000),
    "a2c-cartpole": Row(A2C, "CartPole-v1", 200_000),
}


def mean_return(row: Row, seed: int) -> float:
    # Environment i gets seed + i, so the runs' seeds are kept apart.
    with alfcore.make_env(row.env, ENVS, seed=100 * seed) as env:
        agent = row.algorithm(env.observation_spec(), env.action_spec(), seed=seed)
        alfcore.train(agent, env, row.steps, seed=seed, progress=False)
    with alfcore.make_env(row.env, 20, seed=10_000 + 100 * seed) as env:
        return alfcore.evaluate(agent, env, EPISODES).mean_return


def main(rows: tuple[str, ...] = tuple(ROWS), /) -> None:
    """Train and evaluate, and print a table.

    Args:
        rows: Which rows to run.
    """
    if unknown := set(rows) - set(ROWS):
        raise SystemExit(f"There is no row {unknown.pop()!r}. Choose from {list(ROWS)}.")
    table = Table("row", "steps", "returns", "median", "target", "s a seed")
    for name in rows:
        row, start = ROWS[name], time.perf_counter()
        returns = [mean_return(row, seed) for seed in SEEDS]
        median, seconds = statistics.median(returns), (time.perf_counter() - start) / len(SEEDS)
        verdict = (
            ""
            if row.target is None
            else f"{row.target} {'met' if median >= row.target else 'MISSED'}"
        )
        each = ", ".join(f"{value:.4g}" for value in returns)
        table.add_row(name, f"{row.steps:,}", each, f"{median:.4g}", verdict, f"{seconds:.0f}")
        print(f"{name}: {each}", flush=True)
    Console(width=120).print(table)


if __name__ == "__main__":
    tyro.cli(main)
