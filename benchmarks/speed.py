"""Training speed beside peers: python -m benchmarks.speed [ROW ...]

Contenders do the same work and take turns, round after round, so that a noisy machine slows all
alike. Each is shown at its best thread count, with its set-up (compiling, mostly) apart.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import tyro
from rich.console import Console
from rich.table import Table

import alfcore
from alfcore.algorithms import PPO
from alfcore.training import Collector, Learner, Run

Trainer = Callable[[int], int]
"""Trains for about this many more steps, and says how many it took."""

ENVS, UNROLL, EPOCHS, BATCH, WIDTH = 8, 128, 4, 256, 64
ITERATION = ENVS * UNROLL


def our_ppo(compile: bool, memory: str | None = None) -> Trainer:
    env = alfcore.make_env("CartPole-v1", num_envs=ENVS, seed=0)
    agent = PPO(
        env.observation_spec(),
        env.action_spec(),
        unroll_length=UNROLL,
        epochs=EPOCHS,
        batch_size=BATCH,
        hidden_sizes=(WIDTH, WIDTH),
        learning_rate=3e-4,
        memory=memory,
        memory_size=WIDTH,
        sequence_length=UNROLL,
        normalize_observations=False,
        normalize_rewards=False,
    )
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


def peer_ppo(package: str) -> Trainer:
    from stable_baselines3.common.env_util import make_vec_env

    layers = {"net_arch": [WIDTH, WIDTH]}
    if package == "sb3":
        from stable_baselines3 import PPO as Peer
    elif package == "sbx":
        from sbx import PPO as Peer
    else:
        from sb3_contrib import RecurrentPPO as Peer

        layers["lstm_hidden_size"] = WIDTH
    model = Peer(
        "MlpLstmPolicy" if "lstm_hidden_size" in layers else "MlpPolicy",
        make_vec_env("CartPole-v1", ENVS, seed=0),
        n_steps=UNROLL,
        n_epochs=EPOCHS,
        batch_size=BATCH,
        learning_rate=3e-4,
        policy_kwargs=layers,
        seed=0,
        device="cpu",
    )

    def advance(steps: int) -> int:
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return model.num_timesteps - before

    return advance


# The first contender of a row is the one that the others are compared with.
ROWS: dict[str, tuple[int, dict[str, Callable[[], Trainer]]]] = {
    "ppo": (
        4 * ITERATION,
        {
            "Stable-Baselines3": partial(peer_ppo, "sb3"),
            "SBX": partial(peer_ppo, "sbx"),
            "alfcore, eager": partial(our_ppo, False),
            "alfcore, compiled": partial(our_ppo, True),
        },
    ),
    "recurrent-ppo": (
        2 * ITERATION,
        {
            "sb3-contrib": partial(peer_ppo, "sb3-contrib"),
            "alfcore, eager": partial(our_ppo, False, "lstm"),
            "alfcore, compiled": partial(our_ppo, True, "lstm"),
        },
    ),
}


def measure(row: str, rounds: int, thread_counts: tuple[int, ...]) -> Table:
    steps, makers = ROWS[row]
    trainers, set_up, rates = {}, {}, {}
    for name, make in makers.items():
        for threads in thread_counts:
            torch.set_num_threads(threads)
            start = time.perf_counter()
            trainers[name, threads] = make()
            trainers[name, threads](2 * ITERATION)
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
