"""Training speed beside peers: python -m benchmarks.speed [ROW ...]

Contenders do the same work and take turns, round after round, so that a noisy machine slows all
alike. Each is shown at its best thread count, with its set-up (compiling, mostly) apart.
"""

import copy
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import tyro
from rich.console import Console
from rich.table import Table

import alfcore
from alfcore.algorithms import DQN, PPO, SAC
from alfcore.training import Collector, Learner, Run

Trainer = Callable[[int], int]
"""Trains for about this many more steps, and says how many it took."""


def ours(kind: type, name: str, num_envs: int, compile: bool, **options: Any) -> Trainer:
    env = alfcore.make_env(name, num_envs, seed=0)
    options = {"learning_rate": 3e-4, "normalize_observations": False} | options
    agent = kind(env.observation_spec(), env.action_spec(), **options)
    run = Run(Collector(agent, env, compile=compile), Learner(agent, compile=compile), 10**9)

    def advance(steps: int) -> int:
        before = run.steps
        while run.steps < before + steps:
            run.iterate()
        run.record()
        if any(is_compiled != compile for is_compiled in run.compiled.values()):
            raise RuntimeError(f"Part of the run is not compiled: {run.compiled}")
        return run.steps - before

    return advance


def peer(package: str, kind: str, name: str, num_envs: int, **options: Any) -> Trainer:
    from stable_baselines3.common.env_util import make_vec_env

    model = getattr(importlib.import_module(package), kind)(
        "MlpLstmPolicy" if kind == "RecurrentPPO" else "MlpPolicy",
        make_vec_env(name, num_envs, seed=0),
        **{"learning_rate": 3e-4, "seed": 0, "device": "cpu"} | copy.deepcopy(options),
    )

    def advance(steps: int) -> int:
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return model.num_timesteps - before

    return advance


def contenders(
    kind: type, name: str, num_envs: int, own: dict[str, Any], peers: dict[str, tuple], theirs: dict
) -> dict[str, Callable[[], Trainer]]:
    """The first is the one that the others are compared with."""
    return {
        label: partial(peer, *source, name, num_envs, **theirs) for label, source in peers.items()
    } | {
        f"alfcore, {label}": partial(ours, kind, name, num_envs, label == "compiled", **own)
        for label in ("eager", "compiled")
    }


def both_peers(kind: str) -> dict[str, tuple]:
    return {"Stable-Baselines3": ("stable_baselines3", kind), "SBX": ("sbx", kind)}


def ppo(memory: str | None) -> dict[str, Callable[[], Trainer]]:
    own = {"unroll_length": 128, "epochs": 4, "batch_size": 256, "normalize_rewards": False}
    own |= {"memory": memory, "sequence_length": 128, "entropy_weight": 0.0}
    layers = {"net_arch": [64, 64]} | ({"lstm_hidden_size": 64} if memory else {})
    theirs = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "policy_kwargs": layers}
    peers = {"sb3-contrib": ("sb3_contrib", "RecurrentPPO")} if memory else both_peers("PPO")
    return contenders(PPO, "CartPole-v1", 8, own, peers, theirs)


def off_policy(kind: type, name: str, width: int, batch: int, period: int, **own: Any) -> dict:
    """All collect 64 steps from one environment, and then make an update for every `period`."""
    own |= {"hidden_sizes": (width, width), "batch_size": batch, "updates_per_step": 1 / period}
    own |= {"warmup_steps": 128, "unroll_length": 64, "n_step": 1}
    theirs = {"batch_size": batch, "train_freq": 64, "gradient_steps": 64 // period}
    theirs |= {"learning_starts": 128, "policy_kwargs": {"net_arch": [width, width]}}
    return contenders(kind, name, 1, own, both_peers(kind.__name__), theirs)


PLAIN_DQN = {"double_q": False, "dueling": False, "huber_delta": 1.0, "epsilon": 0.05}
PLAIN_DQN |= {"target_rate": 1.0, "target_period": 2500}
# The steps of one turn, and who takes turns.
ROWS: dict[str, tuple[int, dict[str, Callable[[], Trainer]]]] = {
    "ppo": (4096, ppo(None)),
    "recurrent-ppo": (2048, ppo("lstm")),
    "sac-64": (128, off_policy(SAC, "Pendulum-v1", 64, 256, 1)),
    "sac-256": (64, off_policy(SAC, "Pendulum-v1", 256, 256, 1)),
    "dqn": (1024, off_policy(DQN, "CartPole-v1", 64, 32, 4, **PLAIN_DQN)),
}


def measure(row: str, rounds: int, thread_counts: tuple[int, ...]) -> Table:
    steps, makers = ROWS[row]
    trainers, set_up, rates = {}, {}, {}
    for name, make in makers.items():
        for threads in thread_counts:
            torch.set_num_threads(threads)
            start = time.perf_counter()
            trainers[name, threads] = make()
            trainers[name, threads](max(steps, 256))
            set_up[name, threads], rates[name, threads] = time.perf_counter() - start, []
    for _ in range(rounds):
        for (name, threads), advance in trainers.items():
            torch.set_num_threads(threads)
            time.sleep(0.1)  # idle threads of the last contender spin for a while
            start = time.perf_counter()
            rates[name, threads].append(advance(steps) / (time.perf_counter() - start))

    best = {
        name: max(thread_counts, key=lambda threads: statistics.median(rates[name, threads]))
        for name in makers
    }
    baseline = rates[next(iter(best.items()))]
    table = Table(row, "threads", "steps/s", "ratio", "ratio's range", "set-up (s)")
    for name, threads in best.items():
        ratios = [
            ours / theirs for ours, theirs in zip(rates[name, threads], baseline, strict=True)
        ]
        table.add_row(
            name,
            str(threads),
            f"{statistics.median(rates[name, threads]):,.0f}",
            f"{statistics.median(ratios):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{max(set_up[name, count] for count in thread_counts):.1f}",
        )
    return table


def main(
    rows: tuple[str, ...] = tuple(ROWS), /, rounds: int = 25, threads: tuple[int, ...] = (1, 2)
) -> None:
    """Time training, and print a table for each row.

    Args:
        rows: Which rows to time.
        rounds: Turns that each contender gets. The figures are medians over them.
        threads: The thread counts to try for torch. JAX chooses its own.
    """
    if unknown := set(rows) - set(ROWS):
        raise SystemExit(f"There is no row {unknown.pop()!r}. Choose from {list(ROWS)}.")
    for row in rows:
        Console(width=100).print(measure(row, rounds, threads))


if __name__ == "__main__":
    tyro.cli(main)
