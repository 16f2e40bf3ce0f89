"""Speed beside peers: python -m benchmarks.speed [ROW ...]

Contenders do the same work and take turns, round after round, so that a noisy machine slows all
alike. Each lives in its own process, and a peer is shown at its best thread count.
"""

import contextlib
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import tyro
from rich.console import Console
from rich.table import Table

from alfcore.algorithms import DQN, PPO, SAC
from benchmarks import trainers
from benchmarks.rows import require_known
from benchmarks.trainers import Trainer, baselines

Contenders = dict[str, Callable[[], Trainer]]
"""The first is the one that the others are compared with."""

PEERS = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}
OUR_PPO = {"unroll_length": 128, "epochs": 4, "batch_size": 256, "normalize_rewards": False}
OUR_PPO |= {"entropy_weight": 0.0, "barrier": 0.0, "gae_lambda": 0.95}
THEIR_PPO = {"n_steps": 128, "n_epochs": 4, "batch_size": 256}
PLAIN_DQN = {"double_q": False, "dueling": False, "huber_delta": 1.0, "epsilon": 0.05}
PLAIN_DQN |= {"target_rate": 1.0, "target_every": 2500}


def eager_and_compiled(make: Callable[..., Trainer], *arguments: Any, **options: Any) -> Contenders:
    return {
        f"alfcore, {label}": partial(make, *arguments, label == "compiled", **options)
        for label in ("eager", "compiled")
    }


def both_peers(kind: str, name: str, num_envs: int, **options: Any) -> Contenders:
    return {
        label: partial(baselines, package, kind, "MlpPolicy", name, num_envs, **options)
        for label, package in PEERS.items()
    }


def ppo() -> Contenders:
    theirs = THEIR_PPO | {"policy_kwargs": {"net_arch": [64, 64]}}
    peers = both_peers("PPO", "CartPole-v1", 8, **theirs)
    return peers | eager_and_compiled(trainers.ours, PPO, "CartPole-v1", 8, **OUR_PPO)


def functional_ppo(num_envs: int) -> Contenders:
    own = OUR_PPO | {"batch_size": 32 * num_envs}  # four minibatches
    ours = eager_and_compiled(trainers.ours, PPO, "alfcore/CartPole", num_envs, **own)
    return {"rejax": partial(trainers.rejax_ppo, num_envs)} | ours


def recurrent_ppo() -> Contenders:
    theirs = THEIR_PPO | {"policy_kwargs": {"net_arch": [64, 64], "lstm_hidden_size": 64}}
    peer = partial(baselines, "sb3_contrib", "RecurrentPPO", "MlpLstmPolicy", "CartPole-v1", 8)
    own = OUR_PPO | {"memory": "lstm", "sequence_length": 128}
    ours = eager_and_compiled(trainers.ours, PPO, "CartPole-v1", 8, **own)
    return {"sb3-contrib": partial(peer, **theirs)} | ours


def pong_ppo() -> Contenders:
    peer = partial(baselines, "stable_baselines3", "PPO", "CnnPolicy", trainers.pong, 8)
    own = OUR_PPO | {"share_features": True, "hidden_sizes": ()}
    ours = eager_and_compiled(trainers.ours, PPO, trainers.pong, 8, **own)
    return {"Stable-Baselines3": partial(peer, **THEIR_PPO)} | ours


def off_policy(
    kind: type, name: str, width: int, batch: int, period: int, **own: Any
) -> Contenders:
    """All collect 64 steps from one environment, and then make an update for every `period`."""
    own |= {"hidden_sizes": (width, width), "batch_size": batch, "updates_per_step": 1 / period}
    own |= {"warmup_steps": 128, "unroll_length": 64, "n_step": 1}
    theirs = {"batch_size": batch, "train_freq": 64, "gradient_steps": 64 // period}
    theirs |= {"learning_starts": 128, "policy_kwargs": {"net_arch": [width, width]}}
    peers = both_peers(kind.__name__, name, 1, **theirs)
    return peers | eager_and_compiled(trainers.ours, kind, name, 1, **own)


def mixed_precision(width: int) -> Contenders:
    own = {"hidden_sizes": (width, width), "warmup_steps": 16, "unroll_length": 16}
    compiled = partial(trainers.ours, SAC, "Pendulum-v1", 1, True, **own)
    return {"alfcore, float32": compiled, "alfcore, autocast": partial(compiled, autocast=True)}


def collecting() -> Contenders:
    return {
        "TorchRL, a vector environment": partial(trainers.torchrl_collector, True),
        "TorchRL, SerialEnv": partial(trainers.torchrl_collector, False),
    } | eager_and_compiled(trainers.our_collector)


def stepping(name: str = "HalfCheetah-v5") -> Contenders:
    return {
        "AsyncVectorEnv": partial(trainers.async_stepping, name),
        "alfcore, in process": partial(trainers.our_stepping, name, 0),
        "alfcore, 2 workers": partial(trainers.our_stepping, name, 2),
    }


# The steps of one turn, the thread counts to try (alfcore's default first), and who takes turns.
ROWS: dict[str, tuple[int, tuple[int, ...], Contenders]] = {
    "ppo": (4096, (1, 2), ppo()),
    "functional-ppo": (32_000, (1,), functional_ppo(8)),
    "functional-ppo-256": (60_000, (1,), functional_ppo(256)),
    "recurrent-ppo": (2048, (1, 2), recurrent_ppo()),
    "sac-64": (128, (1, 2), off_policy(SAC, "Pendulum-v1", 64, 256, 1)),
    "sac-256": (64, (2, 1), off_policy(SAC, "Pendulum-v1", 256, 256, 1)),
    "autocast": (16, (2,), mixed_precision(1024)),
    "dqn": (1024, (1, 2), off_policy(DQN, "CartPole-v1", 64, 32, 4, **PLAIN_DQN)),
    "pong": (1000, (2,), pong_ppo()),
    "leaves": (1024, (1,), collecting()),
    "workers": (4096, (1,), stepping()),
}


def serve(pipe: Connection, row: str, name: str, threads: int) -> None:
    """Send the seconds of set-up, and then for each request a rate and the peak memory in MB."""
    torch.set_num_threads(threads)
    steps, _, contenders = ROWS[row]
    start = time.perf_counter()
    advance = contenders[name]()
    advance(max(steps, 256))
    pipe.send(time.perf_counter() - start)
    while pipe.recv():
        start = time.perf_counter()
        rate = advance(steps) / (time.perf_counter() - start)
        pipe.send((rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


@contextlib.contextmanager
def started(row: str, name: str, threads: int) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=serve, args=(theirs, row, name, threads))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with contextlib.suppress(OSError):
            ours.send(False)
        process.join()


def measure(row: str, rounds: int) -> Table:
    _, thread_counts, contenders = ROWS[row]
    tried = {name: thread_counts[: 1 if "alfcore" in name else None] for name in contenders}
    pipes, set_up, memory = {}, {}, {}
    with contextlib.ExitStack() as stack:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        for key in ((name, threads) for name in contenders for threads in tried[name]):
            pipes[key] = stack.enter_context(started(row, *key))
            set_up[key] = pipes[key].recv()
        rates: dict[tuple[str, int], list[float]] = {key: [] for key in pipes}
        for key, pipe in list(pipes.items()) * rounds:
            time.sleep(0.1)  # idle threads of the last contender spin for a while
            pipe.send(True)
            rate, memory[key] = pipe.recv()
            rates[key].append(rate)

    best = [
        max(((name, n) for n in tried[name]), key=lambda key: statistics.median(rates[key]))
        for name in contenders
    ]
    table = Table(row, "threads", "steps/s", "ratio", "ratio's range", "set-up (s)", "peak MB")
    for key in best:
        ratios = [ours / theirs for ours, theirs in zip(rates[key], rates[best[0]], strict=True)]
        table.add_row(
            *map(str, key),
            f"{statistics.median(rates[key]):,.0f}",
            f"{statistics.median(ratios):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{max(set_up[key[0], n] for n in tried[key[0]]):.1f}",
            f"{memory[key]:,.0f}",
        )
    return table


def main(rows: tuple[str, ...] = tuple(ROWS), /, rounds: int = 15) -> None:
    """Time each row, and print a table for it.

    Args:
        rows: Which rows to time.
        rounds: Turns that each contender gets. The figures are medians over them.
    """
    require_known(rows, ROWS)
    for row in rows:
        Console(width=110).print(measure(row, rounds))


if __name__ == "__main__":
    tyro.cli(main)
