"""Actors on a local Ray: python -m benchmarks.actors [ROW ...]"""

import contextlib
import random
import statistics
import time
import uuid
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import psutil
import tyro
from ray.cluster_utils import Cluster

import alfcore
from alfcore.algorithms import DQN, IMPALA, PPO, SAC, Algorithm
from alfcore.training import ActorWarning, Collector, Learner, Run
from alfcore.training.distributed.cluster import NO_PROBED_RESOURCES, on_loopback_only
from benchmarks.rows import require_known

WAIT, NUM_ENVS, EVAL_SEED = 0.01, 8, 10_000
LEARNING = {
    "ppo": (PPO, "CartPole-v1", 100_000),
    "impala": (IMPALA, "CartPole-v1", 100_000),
    "dqn": (DQN, "CartPole-v1", 100_000),
    "sac": (SAC, "Pendulum-v1", 20_000),
}


class Waiting(gymnasium.Wrapper):
    """A simulator that runs elsewhere, and answers after 10 ms."""

    def step(self, action):
        time.sleep(WAIT)
        return super().step(action)


class Counting(gymnasium.Wrapper):
    """Its info names the episode, and counts that episode's steps."""

    def reset(self, **options):
        self.info = {"name": uuid.uuid4().int % 2**24, "count": 0}
        return super().reset(**options)

    def step(self, action):
        self.info["count"] += 1
        time.sleep(WAIT / 10)
        return *super().step(action)[:4], dict(self.info)


def agent_for(kind: Callable[..., Algorithm], env: Any, **options: Any) -> Algorithm:
    return kind(env.observation_spec(), env.action_spec(), **options)


def score(agent: Algorithm, name: str) -> float:
    with alfcore.make_env(name, NUM_ENVS) as env:
        return round(alfcore.evaluate(agent, env, 100, seed=EVAL_SEED).mean_return, 1)


def timed(
    kind: Callable[..., Algorithm], env: Any, steps: int, **options: Any
) -> tuple[float, Run]:
    """Steps a second, after the first third of the run, which holds starting and compiling."""
    marks: list[tuple[float, int]] = []

    def mark(run: Run) -> None:
        if run.steps >= steps / 3:
            marks.append((time.perf_counter(), run.steps))

    with env:
        settings = {"progress": False, "log_every": steps // 12, "callbacks": [mark]}
        run = alfcore.train(agent_for(kind, env), env, steps, **settings, **options)
    (start, first), *_, (end, last) = marks
    return (last - first) / (end - start), run


def slow_env(**options: Any) -> Any:
    return alfcore.make_env("CartPole-v1", NUM_ENVS, 0, wrappers=[Waiting], **options)


def slow() -> None:
    one, eight = (
        timed(PPO, slow_env(), steps, actors=n)[0] for n, steps in [(1, 5000), (8, 20_000)]
    )
    print(f"slow: {one:.0f} steps a second with 1 actor, {eight:.0f} with 8: {eight / one:.2f}x")


def overlap() -> None:
    """PPO gets as many epochs as make an eager update take as long as a rollout's waits."""
    env = alfcore.make_env("CartPole-v1", NUM_ENVS, 0)
    agent, seconds = agent_for(PPO, env, epochs=50), []
    learner, collector = Learner(agent), Collector(agent, env)
    for _ in range(3):
        rollout, start = collector.collect(128), time.perf_counter()
        learner.learn(rollout)
        seconds.append(time.perf_counter() - start)
    kind = partial(PPO, epochs=round(50 * 128 * WAIT / min(seconds)))
    workers, _ = timed(kind, slow_env(workers=8), 20_000, compile=False)
    actors, run = timed(kind, slow_env(), 20_000, compile=False, actors=8)
    waits = {
        name: round(run.history[-2][f"actors/{name}_wait"], 2) for name in ("learner", "actor")
    }
    print(f"overlap: workers {workers:.0f}, actors {actors:.0f}: {actors / workers:.2f}x; {waits}")


def learning(name: str, seeds: tuple[int, ...]) -> None:
    (kind, env_name, steps), scores = LEARNING[name], []
    for seed in seeds:
        with alfcore.make_env(env_name, NUM_ENVS, 100 * seed) as env:
            agent = agent_for(kind, env, seed=seed)
            alfcore.train(agent, env, steps, seed=seed, actors=4, progress=False)
        scores.append(score(agent, env_name))
    print(f"{name}, 4 actors, {steps:,} steps: {statistics.median(scores)} of {scores}", flush=True)


def faults(steps: int = 100_000, seconds_between_kills: float = 5.0) -> None:
    """DQN on two nodes. Actors are killed for two thirds of the run, and then a node is."""
    node = {"num_cpus": 4, "resources": dict(NO_PROBED_RESOURCES)}
    info_keys = ["name", "count"]
    with on_loopback_only(), contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=ActorWarning))
        cluster, last_kill = Cluster(enable_token_auth=False), time.monotonic()
        stack.callback(cluster.shutdown)
        cluster.add_node(**node | {"num_cpus": 2}, include_dashboard=False)
        nodes = [cluster.add_node(**node)]

        def disturb(run: Run) -> None:
            nonlocal last_kill
            if run.steps > 2 / 3 * steps and nodes:
                cluster.remove_node(nodes.pop(), allow_graceful=False)
            elif nodes and time.monotonic() > last_kill + seconds_between_kills:
                children, last_kill = psutil.Process().children(recursive=True), time.monotonic()
                with contextlib.suppress(psutil.Error, IndexError):
                    random.choice([x for x in children if x.name().startswith("ray::Actor")]).kill()

        env = alfcore.make_env("CartPole-v1", NUM_ENVS, 0, wrappers=[Counting], info_keys=info_keys)
        settings = {"ray_address": cluster.address, "callbacks": [disturb], "log_every": 200}
        settings |= {"compile": False, "progress": False}  # so that a new actor starts soon
        run = alfcore.train(agent_for(DQN, env), env, steps, actors=4, **settings)
    true, false = np.sum(
        [_transitions(ring) for ring in run.learner.replay_buffer.rings.values()], 0
    )
    print(
        f"faults: {run.metrics['actors/replaced']} replaced, {run.metrics['actors/running']} left, "
        f"return {score(run.algorithm, 'CartPole-v1')}, {true} true and {false} false transitions"
    )


def _transitions(ring: Any) -> tuple[int, int]:
    """How many of those in a ring are successive steps of one episode, and how many are not."""
    if not len(ring):
        return 0, 0
    steps = ring.read(np.arange(ring.start, ring.stop)[:, None], np.arange(ring.width)).time_step
    name, count = steps.env_info["name"], steps.env_info["count"]  # both are 0 on a first step
    is_same = (name.diff(dim=0) == 0) | (count[:-1] == 0)
    is_true = (is_same & (count.diff(dim=0) == 1))[~steps.is_last()[:-1]]
    return int(is_true.sum()), int((~is_true).sum())


def costs() -> None:
    """What a step costs the learner's process: its CPU time, which leaves out the waits."""
    pong = partial(alfcore.make_env, "ALE/Pong-v5", preset="atari")
    rows = [
        ("PPO, CartPole", PPO, partial(alfcore.make_env, "CartPole-v1"), 100_000),
        ("IMPALA, CartPole", IMPALA, partial(alfcore.make_env, "CartPole-v1"), 100_000),
        ("DQN, CartPole", DQN, partial(alfcore.make_env, "CartPole-v1"), 30_000),
        ("SAC, Pendulum", SAC, partial(alfcore.make_env, "Pendulum-v1"), 9000),
        ("IMPALA, Pong", IMPALA, pong, 9000),
    ]
    for title, kind, make, steps in rows:
        marks: list[tuple[float, int]] = []

        def mark(run: Run, marks: list = marks) -> None:
            marks.append((time.process_time(), run.steps))

        with make(16, 0) as env:
            settings = {"log_every": steps // 3, "callbacks": [mark], "compile": True, "threads": 1}
            run = alfcore.train(
                agent_for(kind, env), env, steps, actors=2, progress=False, **settings
            )
        (start, first), *_, (end, last) = marks
        weights = sum(x.nbytes for x in run.algorithm.state_dict().values())
        print(
            f"{title}: {run.metrics['actors/bytes_per_step']:,.0f} bytes and "
            f"{1e6 * (end - start) / (last - first):,.0f} us a step, {weights:,} bytes of weights",
            flush=True,
        )


OTHERS: dict[str, Callable[[], None]] = {f.__name__: f for f in (slow, overlap, faults, costs)}


def main(
    rows: tuple[str, ...] = (*LEARNING, *OTHERS), /, seeds: tuple[int, ...] = (0, 1, 2)
) -> None:
    require_known(rows, [*LEARNING, *OTHERS])
    for name in rows:
        learning(name, seeds) if name in LEARNING else OTHERS[name]()


if __name__ == "__main__":
    tyro.cli(main)
