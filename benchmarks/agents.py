"""Several agents, with default options: python -m benchmarks.agents [ROW ...]"""

import copy
import itertools
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import tyro

import alfcore
from alfcore.algorithms import MAPPO, PPO, QMIX, VDN, Algorithm
from benchmarks.rows import require_known
from benchmarks.spread import ORIGINAL, Spread
from benchmarks.two_step import TwoStepGame

NUM_ENVS, EVAL_SEED = 16, 10_000
DUEL = {"agents": 1, "teams": 2}
FORAGING = "lbforaging:Foraging-8x8-2p-2f-coop-v3"
SPEAKER = "mpe2.simple_speaker_listener_v4:parallel_env"
ZOMBIES = "pettingzoo.butterfly.knights_archers_zombies_v11:parallel_env"


class Row(NamedTuple):
    algorithm: Any
    env: Any
    steps: int
    metric: str = "return"


ROWS = {
    "spread-mappo": Row(MAPPO, Spread, 1_000_000, "return_per_agent"),
    "spread-vdn": Row(VDN, Spread, 1_000_000, "return_per_agent"),
    "spread-qmix": Row(QMIX, Spread, 1_000_000, "return_per_agent"),
    "spread-auto": Row(alfcore.auto, Spread, 1_000_000, "return_per_agent"),
    "foraging": Row(QMIX, FORAGING, 2_000_000),
    "two-step-vdn": Row(VDN, TwoStepGame, 20_000),
    "two-step-qmix": Row(QMIX, TwoStepGame, 20_000),
    "two-step-vdn-exploring": Row(partial(VDN, epsilon=1.0), TwoStepGame, 20_000),
    "two-step-qmix-exploring": Row(partial(QMIX, epsilon=1.0), TwoStepGame, 20_000),
    "speaker": Row(MAPPO, SPEAKER, 100_000, "return_per_agent"),
    "zombies": Row(MAPPO, ZOMBIES, 100_000),
}


def trained(kind: Any, env: Any, steps: int, seed: int, callbacks=(), **options: Any) -> Algorithm:
    if kind is alfcore.auto:
        agent = alfcore.auto(env, steps, seed=seed, **options)
    else:
        agent = kind(env.observation_spec(), env.action_spec(), seed=seed, **options)
    alfcore.train(agent, env, steps, seed=seed, progress=False, callbacks=callbacks)
    return agent


def score(row: Row, agent: Any = "random") -> float:
    """Over 96 episodes of the original environment."""
    with alfcore.make_env(ORIGINAL if row.env is Spread else row.env, NUM_ENVS) as env:
        return alfcore.evaluate(agent, env, 96, seed=EVAL_SEED).metrics[row.metric]


def learning(name: str, seeds: tuple[int, ...]) -> None:
    row, scores, start = ROWS[name], [], time.perf_counter()
    for seed in seeds:
        with alfcore.make_env(row.env, NUM_ENVS, seed=100 * seed) as env:
            scores.append(round(score(row, trained(row.algorithm, env, row.steps, seed)), 2))
    seconds = (time.perf_counter() - start) / len(seeds)
    result = f"{statistics.median(scores)} of {scores}, random {score(row):.2f}"
    print(f"{name}: {result}, {seconds:.0f} s a seed", flush=True)


def self_play(seeds: tuple[int, ...], steps: int = 300_000) -> None:
    """One against one in Harvest: the last policy's share of the fruit, by opponent."""
    for seed in seeds:
        env = alfcore.make_env("alfcore/Harvest", NUM_ENVS, seed, env_kwargs=DUEL)
        opponents = {"random": "random"}

        def keep(run: alfcore.training.Run, opponents: dict = opponents) -> None:
            for early in (10_000, 30_000, 100_000):
                if run.steps >= early and early not in opponents:
                    opponents[early] = copy.deepcopy(run.algorithm)

        agent, results = trained(PPO, env, steps, seed, [keep], self_play=True), []
        for name, opponent in opponents.items():
            result = alfcore.evaluate(agent, env, 960, seed=EVAL_SEED, opponent=opponent)
            theirs = result.metrics["info/opponent_reward/sum"]
            results.append(f"{result.mean_return:.2f} to {theirs:.2f} against {name}")
        print(f"self-play, seed {seed}: {', '.join(results)}", flush=True)


def cost(kind: type[Algorithm], agents: int) -> str:
    """The first 4,096 steps include tracing. The next 20,480 are timed."""
    env = alfcore.make_env("alfcore/Harvest", NUM_ENVS, 0, env_kwargs={"agents": agents})
    agent, marks = kind(env.observation_spec(), env.action_spec()), {}

    def mark(run: alfcore.training.Run) -> None:
        if run.steps >= 4096 and not marks:
            marks.update(time=time.perf_counter(), steps=run.steps)

    before, start = peak_megabytes(), time.perf_counter()
    settings = {"compile": True, "progress": False, "log_every": 512, "callbacks": [mark]}
    run = alfcore.train(agent, env, 4096 + 20_480, **settings)
    a_step = (time.perf_counter() - marks["time"]) / (run.steps - marks["steps"])
    tracing = marks["time"] - start - a_step * marks["steps"]
    memory = peak_megabytes() - before
    return f"{1e6 * a_step:.0f} us a step, {tracing:.1f} s to start, {memory:.0f} MB more"


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def scaling() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for kind, agents in itertools.product((MAPPO, QMIX), (3, 30)):
            print(f"{kind.__name__}, {agents} agents: {fresh.submit(cost, kind, agents).result()}")


def main(
    rows: tuple[str, ...] = (*ROWS, "self-play", "scaling"), /, seeds: tuple[int, ...] = (0, 1, 2)
) -> None:
    require_known(rows, [*ROWS, "self-play", "scaling"])
    for name in rows:
        if name == "self-play":
            self_play(seeds)
        elif name == "scaling":
            scaling()
        else:
            learning(name, seeds)


if __name__ == "__main__":
    tyro.cli(main)
