"""Learning results with default options: python -m benchmarks.learning [ROW ...]

Each row trains with seeds 0, 1 and 2, and plays 100 episodes on seeds that training never saw.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import tyro
from rich.console import Console
from rich.table import Table

import alfcore
from alfcore.algorithms import (
    A2C,
    DDPG,
    DQN,
    MBMPO,
    MBPO,
    MPC,
    PPO,
    PQN,
    QREPS,
    REPS,
    SAC,
    TD3,
    TD7,
    TQC,
    TRPO,
    XQC,
    Algorithm,
    CrossQ,
    Merlin,
    MuZero,
    QTOpt,
    Rainbow,
    SimbaV2,
)
from alfcore.data import Hindsight
from alfcore.testing import MemoryProbe
from benchmarks import speed
from benchmarks.rows import require_known
from benchmarks.tasks import cartpole_without_velocities, pendulum_without_velocity
from benchmarks.trainers import LIKE_THE_PEERS
from examples import crossq, skills
from examples.bit_flip import BitFlip
from examples.cue_task import CueTask
from examples.qr_dqn import QRDQN
from examples.reservoir import ReservoirDQN

SEEDS, ENVS, EPISODES = (0, 1, 2), 8, 100


TAXI = {"mask_from_info": True}
HINDSIGHT = Hindsight(BitFlip.compute_reward, BitFlip.compute_terminated)


class Row(NamedTuple):
    algorithm: Callable[..., Algorithm]
    env: Any
    steps: int
    target: float | None = None
    env_options: Mapping[str, Any] = {}
    metric: str | Callable[[Any], float] = "return"
    """Of the evaluation, or a function of the trained agent."""
    episodes: int = EPISODES
    num_envs: int = ENVS


def as_timed(row: str, steps: int) -> Row:
    """With the settings of a row of the speed benchmark, in place of the defaults."""
    timed: Any = speed.ROWS[row][2]["alfcore, compiled"]
    kind, env, num_envs, _ = timed.args
    return Row(partial(kind, **LIKE_THE_PEERS | timed.keywords), env, steps, num_envs=num_envs)


ROWS = {
    "ppo-cartpole": Row(PPO, "CartPole-v1", 100_000, 495),
    "ppo-acrobot": Row(PPO, "Acrobot-v1", 300_000, -90),
    "ppo-pendulum": Row(PPO, "Pendulum-v1", 300_000, -190),
    "ppo-lstm-cartpole-no-velocity": Row(
        partial(PPO, memory="lstm"), cartpole_without_velocities, 200_000, 475
    ),
    "ppo-cartpole-no-velocity": Row(PPO, cartpole_without_velocities, 200_000),
    "ppo-lstm-cue": Row(partial(PPO, memory="lstm"), CueTask, 50_000),
    "ppo-cue": Row(PPO, CueTask, 50_000),
    "a2c-cartpole": Row(A2C, "CartPole-v1", 200_000),
    "trpo-cartpole": Row(TRPO, "CartPole-v1", 150_000, 490),
    "dqn-cartpole": Row(DQN, "CartPole-v1", 100_000, 475),
    "dqn-acrobot": Row(DQN, "Acrobot-v1", 100_000, -95),
    "sac-pendulum": Row(SAC, "Pendulum-v1", 20_000, -180),
    "td3-pendulum": Row(TD3, "Pendulum-v1", 20_000, -180),
    "td3-interleaved-pendulum": Row(partial(TD3, interleave=True), "Pendulum-v1", 20_000, -180),
    "crossq-pendulum": Row(CrossQ, "Pendulum-v1", 10_000, -200),
    "crossq-example-pendulum": Row(crossq.CrossQ, "Pendulum-v1", 10_000, -200),
    "simbav2-pendulum": Row(SimbaV2, "Pendulum-v1", 10_000, -200),
    "xqc-pendulum": Row(XQC, "Pendulum-v1", 10_000, -200),
    "tqc-pendulum": Row(TQC, "Pendulum-v1", 10_000, -200),
    "td7-pendulum": Row(TD7, "Pendulum-v1", 10_000, -200),
    "rainbow-cartpole": Row(Rainbow, "CartPole-v1", 100_000, 475),
    "pqn-cartpole": Row(PQN, "CartPole-v1", 500_000, num_envs=32),
    "qr-dqn-cartpole": Row(QRDQN, "CartPole-v1", 100_000, 475),
    "categorical-dqn-cartpole": Row(partial(DQN, value_head="categorical"), "CartPole-v1", 100_000),
    "reservoir-dqn-cartpole": Row(ReservoirDQN, "CartPole-v1", 100_000),
    "ddpg-pendulum": Row(DDPG, "Pendulum-v1", 20_000, -180),
    "qtopt-pendulum": Row(QTOpt, "Pendulum-v1", 30_000, -200),
    "sac-cartpole": Row(SAC, "CartPole-v1", 100_000, 475),
    "dqn-taxi": Row(DQN, "Taxi-v4", 500_000, 7, TAXI),
    "ppo-taxi": Row(PPO, "Taxi-v4", 500_000, 7, TAXI),
    "dqn-hindsight-15-bits": Row(
        partial(DQN, hindsight=HINDSIGHT), BitFlip, 150_000, 0.9, metric="success"
    ),
    "sac-lstm-pendulum-no-velocity": Row(
        partial(SAC, memory="lstm"), pendulum_without_velocity, 60_000, -300
    ),
    "dqn-lstm-priorities-cue-10": Row(
        partial(DQN, memory="lstm", priorities="proportional"),
        partial(MemoryProbe, gap=10),
        30_000,
        0.99,
    ),
    "muzero-cartpole": Row(MuZero, "CartPole-v1", 100_000, 450),
    "muzero-pendulum": Row(MuZero, "Pendulum-v1", 100_000, -400),
    "mpc-pendulum": Row(MPC, "Pendulum-v1", 3000, -220, episodes=40),
    "mpc-gp-pendulum": Row(partial(MPC, model="gp"), "Pendulum-v1", 1000, -300, episodes=40),
    "mpc-true-pendulum": Row(partial(MPC, model="alfcore/Pendulum"), "alfcore/Pendulum", 0, -180),
    "mbpo-pendulum": Row(MBPO, "Pendulum-v1", 6000, -220),
    "mbpo-inverted-pendulum": Row(MBPO, "InvertedPendulum-v5", 20_000, 900),
    "mbmpo-pendulum": Row(MBMPO, "Pendulum-v1", 30_000, -400),
    "reps-cartpole": Row(REPS, "CartPole-v1", 200_000),
    "qreps-cartpole": Row(QREPS, "CartPole-v1", 200_000, 400),
    "timed-ppo": as_timed("ppo", 300_000),
    "timed-sac": as_timed("sac-64", 20_000),
    "timed-dqn": as_timed("dqn", 150_000),
    "merlin-cue-10": Row(Merlin, partial(MemoryProbe, gap=10), 50_000, 0.99),
    "diayn-point-mass": Row(
        skills.make_agent,
        skills.PointMass,
        30_000,
        0.9,
        metric=lambda a: skills.paths(a, EPISODES)[2],
    ),
}
ROWS |= {
    f"ppo-{memory}-{name}": Row(partial(PPO, memory=memory), env, steps)
    for name, env, steps in [
        ("cue-30", partial(MemoryProbe, gap=30), 100_000),
        ("repeat-previous", "popgym:popgym-RepeatPreviousEasy-v0", 200_000),
    ]
    for memory in ("lstm", "gru", "transformer", "external")
}


def score(row: Row, seed: int) -> float:
    # Environment i gets seed + i, so the runs' seeds are kept apart.
    with alfcore.make_env(row.env, row.num_envs, seed=100 * seed, **row.env_options) as env:
        agent = row.algorithm(env.observation_spec(), env.action_spec(), seed=seed)
        if row.steps:
            alfcore.train(agent, env, row.steps, seed=seed, progress=False)
    if callable(row.metric):
        return row.metric(agent)
    with alfcore.make_env(row.env, 20, seed=10_000 + 100 * seed, **row.env_options) as env:
        return alfcore.evaluate(agent, env, row.episodes).metrics[row.metric]


def main(rows: tuple[str, ...] = tuple(ROWS), /) -> None:
    """Train and evaluate, and print a table.

    Args:
        rows: Which rows to run.
    """
    require_known(rows, ROWS)
    table = Table("row", "steps", "returns", "median", "target", "s a seed")
    for name in rows:
        row, start = ROWS[name], time.perf_counter()
        returns = [score(row, seed) for seed in SEEDS]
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
