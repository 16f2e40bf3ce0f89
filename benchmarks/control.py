"""`auto` on real control tasks: python -m benchmarks.control [ROW ...]

Each run is the command `alfcore train auto`, in a process of its own and on one thread. Its score
is the mean of the 10 episodes with which the command ends. Runs are kept in --folder, and a
finished one is not repeated. With --plot, their curves are drawn beside the published scores.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import tyro

from benchmarks.rows import require_known


class Row(NamedTuple):
    env: str
    steps: int
    flags: str = ""


def dm_control(task: str) -> Row:
    return Row(f"shimmy:dm_control/{task}-v0", 50_000, "--action-repeat 2")


def minatar(game: str) -> Row:
    return Row("benchmarks.tasks:minatar", 5_000_000, f"--env-kwargs game={game}")


ROWS = {
    **{t: dm_control(t) for t in ("cheetah-run", "walker-run", "reacher-hard", "quadruped-walk")},
    "halfcheetah": Row("HalfCheetah-v4", 100_000),
    "walker2d": Row("Walker2d-v4", 100_000),
    **{game: minatar(game) for game in ("breakout", "asterix", "freeway")},
    "cartpole": Row("CartPole-v1", 100_000),
    "acrobot": Row("Acrobot-v1", 100_000),
    "pendulum": Row("Pendulum-v1", 20_000),
    "taxi": Row("Taxi-v4", 500_000, "--mask-from-info"),
    "fetch-reach": Row("gymnasium_robotics:FetchReach-v4", 20_000),
    "cartpole-no-velocity": Row(
        "benchmarks.tasks:cartpole_without_velocities", 200_000, "--memory lstm"
    ),
    "pendulum-no-velocity": Row(
        "benchmarks.tasks:pendulum_without_velocity", 60_000, "--memory lstm"
    ),
}


def result(name: str, seed: int, folder: Path) -> dict:
    """The closing evaluation of a run, the seconds from its launch, and its training curve."""
    row, run = ROWS[name], folder / f"{name}-{seed}"
    summary = run.with_suffix(".json")
    if not summary.exists():
        # Environment i gets seed + i, so the runs' seeds are kept apart.
        flags = f"--steps {row.steps} --seed {100 * seed} --log-every {row.steps // 50} {row.flags}"
        command = [sys.executable, "-m", "alfcore", "train", "auto", row.env, *flags.split()]
        command += ["--run-dir", str(run), "--no-progress"]
        start, one_thread = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"}
        printed = subprocess.check_output(command, env=one_thread, text=True).splitlines()[0]
        seconds = time.perf_counter() - start
        records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        columns = "steps", "seconds", "episode/return"
        curve = [[each[name] for name in columns] for each in records if columns[-1] in each]
        found = {"printed": printed, "return": float(printed.split()[2]), "seconds": seconds}
        summary.write_text(json.dumps(found | {"curve": curve}))
    return json.loads(summary.read_text())


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    /,
    seeds: tuple[int, ...] = (0, 1, 2),
    folder: Path = Path("runs/control"),
    plot: Path | None = None,
) -> None:
    """Train and evaluate.

    Args:
        rows: Which rows to run.
        seeds: The seeds of each.
        folder: Where the runs are kept.
        plot: A picture to draw the curves in.
    """
    require_known(rows, ROWS)
    results = {}
    for name in rows:
        runs = results[name] = [result(name, seed, folder) for seed in seeds]
        returns = [run["return"] for run in runs]
        each, seconds = ", ".join(f"{x:.5g}" for x in returns), [run["seconds"] for run in runs]
        mean = f"mean {statistics.mean(returns):.5g}, in {statistics.mean(seconds):.0f} s"
        print(f"{name} {list(seeds)}: {each}; {mean}", flush=True)
    if plot:
        from benchmarks.curves import draw

        draw(results, plot)


if __name__ == "__main__":
    tyro.cli(main)
