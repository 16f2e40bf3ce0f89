"""Learning from recorded episodes, with default options: python -m benchmarks.imitation [ROW ...]

A score is 0 for random actions and 1 for the expert. Each of seeds 0, 1 and 2 records its own log.
"""

import functools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tyro
from gymnasium.wrappers import TransformReward

import alfcore
from alfcore.algorithms import AIRL, BC, GAIL, IQL, PPO, SAC, Agent, Algorithm, QTOpt
from alfcore.data import Dataset
from benchmarks.learning import ENVS, EPISODES, SEEDS
from benchmarks.rows import require_known

EXPERTS = {"Pendulum-v1": (SAC, 20_000), "Acrobot-v1": (PPO, 300_000)}
RANDOM = partial(QTOpt, epsilon=1.0)  # whenever it explores
UNPAID = [partial(TransformReward, func=lambda _: 0.0)]


class Row(NamedTuple):
    algorithm: Callable[..., Algorithm]
    env: str
    steps: int
    random_episodes: int = 0
    """In the log, beside the expert's 20. Without any, all rewards are hidden."""


ROWS = {
    "bc-pendulum": Row(BC, "Pendulum-v1", 10_000),
    "gail-pendulum": Row(partial(Agent, reward=GAIL, controller=SAC), "Pendulum-v1", 30_000),
    "airl-pendulum": Row(partial(Agent, reward=AIRL, controller=SAC), "Pendulum-v1", 30_000),
    "gail-acrobot": Row(partial(Agent, reward=GAIL, controller=SAC), "Acrobot-v1", 30_000),
    "gail-ppo-pendulum": Row(partial(Agent, reward=GAIL, controller=PPO), "Pendulum-v1", 300_000),
    "bc-mixed": Row(BC, "Pendulum-v1", 20_000, 80),
    "iql-mixed": Row(IQL, "Pendulum-v1", 20_000, 80),
}


def build(make: Callable[..., Algorithm], name: str, seed: int = 0) -> Algorithm:
    with alfcore.make_env(name) as env:
        return make(env.observation_spec(), env.action_spec(), seed=seed)


@functools.cache
def expert(name: str) -> Algorithm:
    make, steps = EXPERTS[name]
    with alfcore.make_env(name, ENVS, seed=0) as env:
        return alfcore.train(build(make, name), env, steps, progress=False).algorithm


def mean_return(agent: Algorithm, name: str, seed: int, explore: bool = False) -> float:
    with alfcore.make_env(name, 20, seed=10_000 + 100 * seed) as env:
        return alfcore.evaluate(agent, env, EPISODES, explore=explore).mean_return


def score(row: Row, seed: int) -> float:
    teacher, novice = expert(row.env), build(RANDOM, row.env)
    wrappers = [] if row.random_episodes else UNPAID
    with alfcore.make_env(row.env, ENVS, seed=1000 + 100 * seed, wrappers=wrappers) as env:
        log = list(alfcore.record(teacher, env, 20))
        if row.random_episodes:
            log += alfcore.record(
                novice, env, row.random_episodes, explore=True, seed=2000 + 100 * seed
            )
        data = Dataset.from_episodes(log, env.observation_spec(), env.action_spec())
        agent = build(row.algorithm, row.env, seed)
        alfcore.train(agent, env, row.steps, data=data, seed=seed, progress=False)
    low, high = mean_return(novice, row.env, seed, True), mean_return(teacher, row.env, seed)
    return (mean_return(agent, row.env, seed) - low) / (high - low)


def main(rows: tuple[str, ...] = tuple(ROWS), /) -> None:
    """Record, train and evaluate.

    Args:
        rows: Which rows to run.
    """
    require_known(rows, ROWS)
    for name in rows:
        row, start = ROWS[name], time.perf_counter()
        scores = [score(row, seed) for seed in SEEDS]
        print(
            f"{name}: {', '.join(f'{score:.3f}' for score in scores)}, median "
            f"{statistics.median(scores):.3f}; the expert's return is "
            f"{mean_return(expert(row.env), row.env, 0):.0f} ({time.perf_counter() - start:.0f} s)",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
