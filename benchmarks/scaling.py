"""What ten times the work costs: python -m benchmarks.scaling

Each size runs in two processes, and the second is measured. Memory is how far its peak rose.
"""

import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

import alfcore
from alfcore.algorithms import DQN, PPO, AlphaZero
from alfcore.training import Collector, Learner, Run
from benchmarks.trainers import ManyLeaves

Work = tuple[Callable[[], Any], Run | None]


def iterating(kind: type, source: Any, num_envs: int, **options: Any) -> Work:
    env = alfcore.make_env(source, num_envs, seed=0)
    agent = kind(env.observation_spec(), env.action_spec(), **options)
    run = Run(Collector(agent, env, compile=True), Learner(agent, compile=True), 10**9)
    return run.iterate, run


def replaying(size: int) -> Work:
    iterate, run = iterating(DQN, "alfcore/CartPole", 64, replay_size=size)
    while run.learner.ring.stop * 64 < size:
        run.learner.ring.add(run.collector.collect(128))
    return iterate, run


def searching(simulations: int) -> Work:
    env = alfcore.make_env("alfcore/ConnectFour", 16, seed=0)
    options = {"model": "alfcore/ConnectFour", "eval_simulations": simulations}
    agent = AlphaZero(env.observation_spec(), env.action_spec(), **options)
    return torch.no_grad()(partial(agent.predict_step, env.reset(), ())), None


def remembering(length: int) -> Work:
    sizes = {"unroll_length": length, "sequence_length": length, "batch_size": 8 * length}
    return iterating(PPO, "CartPole-v1", 8, memory="lstm", **sizes)


ROWS: dict[str, tuple[int, Callable[[int], Work]]] = {
    "environments": (8, partial(iterating, PPO, "CartPole-v1")),
    "leaves": (4, lambda leaves: iterating(PPO, partial(ManyLeaves, leaves), 8)),
    "sequence length": (32, remembering),
    "replay size": (100_000, replaying),
    "simulations": (100, searching),
}


def measure(row: str, size: int) -> tuple[float, float, float]:
    """Milliseconds for a unit of work, seconds of compiling, and megabytes."""
    torch.set_num_threads(1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    work, run = ROWS[row][1](size)
    seconds = []
    while len(seconds) < 10 or (run and run.learner.updates < 200):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return 1000 * statistics.median(seconds[-7:]), run.compile_seconds if run else 0, grown


def apart(row: str, size: int) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, row, size).result()


def main() -> None:
    for row, (small, _) in ROWS.items():
        for size in (small, 10 * small):
            with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
                (_, cold, _), (took, warm, grown) = apart(row, size), apart(row, size)
            compiling = f"compiled for {cold:.0f} s, and again for {warm:.1f} s"
            print(f"{row} {size}: {took:.1f} ms, {grown:.0f} MB, {compiling}", flush=True)


if __name__ == "__main__":
    main()
