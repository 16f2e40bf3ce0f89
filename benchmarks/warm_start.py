"""From a clone to a better policy, on Pendulum-v1: python -m benchmarks.warm_start [ROW ...]

The good clone imitates an expert. The poor one imitates the same learner early in its training.
"""

import copy
from collections.abc import Callable
from pathlib import Path

import tyro

import alfcore
from alfcore.algorithms import BC, PPO, SAC, XQC, Algorithm
from alfcore.training import Run
from benchmarks.rows import require_known

ENV, GOAL, POOR = "Pendulum-v1", -200, -600
ROWS = {"sac": (SAC, 12_000, 500), "xqc": (XQC, 12_000, 500), "ppo": (PPO, 200_000, 5000)}
"""The algorithm, its steps, and the steps between its evaluations."""


def score(algorithm: Algorithm) -> float:
    with alfcore.make_env(ENV, 100) as env:
        return alfcore.evaluate(algorithm, env, 100, seed=10_000).mean_return


def curve(
    kind: type[Algorithm], steps: int, every: int, seed: int, stop: Callable, **options
) -> dict:
    """The score by steps, until `stop` is true of one."""
    env, scores = alfcore.make_env(ENV, 8, 100 * seed), {}

    def measure(run: Run) -> None:
        scores[run.steps] = score(run.algorithm)
        if stop(scores[run.steps], run.algorithm):
            run.stop()

    agent = kind(env.observation_spec(), env.action_spec(), seed=seed)
    settings = {"seed": seed, "progress": False, "log_every": every, "callbacks": [measure]}
    alfcore.train(agent, env, steps, compile=True, **settings, **options)
    return scores


def clone(teacher: Algorithm, run_dir: Path) -> Algorithm:
    data = alfcore.record(teacher, alfcore.make_env(ENV, 8), 48, seed=0, explore=True)
    student = BC(data.observation_spec, data.action_spec)
    return alfcore.train(student, data=data, steps=5000, run_dir=run_dir, progress=False).algorithm


def make_clones(folder: Path) -> None:
    """Clone one SAC at the end, and at five moments of which the one nearest to -600 is kept."""
    policies = {}
    curve(SAC, 12_000, 128, 9, lambda x, agent: policies.update({x: copy.deepcopy(agent)}))
    clone([*policies.values()][-1], folder / "good")
    teachers = sorted(policies, key=lambda x: abs(x - POOR))[:5]
    gaps = [abs(score(clone(policies[x], folder / str(i))) - POOR) for i, x in enumerate(teachers)]
    (folder / str(gaps.index(min(gaps)))).rename(folder / "poor")


def steps_to_goal(*arguments: object, **options: object) -> int | None:
    steps, last = [*curve(*arguments, lambda x, _: x >= GOAL, **options).items()][-1]
    return steps if last >= GOAL else None


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    /,
    seeds: tuple[int, ...] = (0, 1, 2),
    folder: Path = Path("runs/clones"),
) -> None:
    """Clone, and train from each clone and from scratch.

    Args:
        rows: Which rows to run.
        seeds: The seeds of each.
        folder: Where the clones are kept.
    """
    require_known(rows, ROWS)
    if not folder.exists():
        make_clones(folder)
    good, poor = folder / "good", folder / "poor"
    print("Clones:", *(f"{score(alfcore.load_run(x).algorithm()):.0f}" for x in (good, poor)))
    for name in rows:
        for seed in seeds:
            run = *ROWS[name], seed
            scores = list(curve(*run, lambda *_: False, init_from=good).values())
            print(
                f"{name} {seed}: from the good clone at worst {min(scores):.0f}, finally "
                f"{scores[-1]:.0f}; {GOAL} after {steps_to_goal(*run, init_from=poor)} steps from "
                f"the poor one, and {steps_to_goal(*run)} from scratch",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
