"""Grids, comparisons and studies: python -m benchmarks.experiments [ROW ...]"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tyro

from alfcore import experiments
from benchmarks.rows import require_known

TRAIN = "train ppo CartPole-v1 --steps 100000 --no-progress"
REPEATS = 1000
SHAPES = {
    "normal": lambda random, size: random.normal(size=size),
    "one run in five fails": lambda random, size: random.normal(-5.0 * (random.random(size) < 0.2)),
}


def seconds_of(command: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "alfcore", *command.split()], check=True, capture_output=True
    )
    return time.perf_counter() - start


def seeds(folder: Path) -> Iterator[str]:
    seconds_of(TRAIN)  # fills the cache of compiled code
    apart = sum(seconds_of(f"{TRAIN} --seed {s} --run-dir {folder}/{s}") for s in range(4))
    together = seconds_of(f"{TRAIN} --seeds 0 1 2 3 --run-dir {folder}/grid")
    yield f"four commands take {apart:.1f} s, and --seeds {together:.1f} s: {together / apart:.2f}"
    for number in range(200):
        shutil.copytree(
            folder / "0", folder / "many" / str(number), ignore=lambda *_: ["checkpoints"]
        )
        config = folder / "many" / str(number) / "config.json"
        text = config.read_text().replace('"seed": 0', f'"seed": {number % 10}')
        config.write_text(text.replace('"epochs": 10', f'"epochs": {number // 10 + 1}'))
    yield f"compare takes {seconds_of(f'compare {folder}/many'):.1f} s for 20 groups of 10 runs"


def coverage(_: Path) -> Iterator[str]:
    """The share of 95% intervals that hold the true value."""
    random = np.random.default_rng(0)
    for shape, draw in SHAPES.items():
        population = np.sort(draw(random, 10**6))
        truths = {"mean": population.mean(), "median": np.median(population)}
        truths["iqm"] = population[250_000:750_000].mean()
        for statistic, truth in truths.items():
            shares = []
            for runs in (3, 5, 10):
                found = (
                    experiments.estimate([draw(random, runs)], statistic) for _ in range(REPEATS)
                )
                shares.append(np.mean([low <= truth <= high for _, low, high in found]))
            yield f"{shape}, {statistic}, 3, 5 and 10 runs: {', '.join(f'{x:.0%}' for x in shares)}"


def tune(folder: Path) -> Iterator[str]:
    start = time.perf_counter()
    study = experiments.tune("ppo", "Pendulum-v1", 20_000, run_dir=folder, progress=False)
    yield f"{study}\nIt took {time.perf_counter() - start:.0f} s."


ROWS = {row.__name__: row for row in (seeds, coverage, tune)}


def main(rows: tuple[str, ...] = tuple(ROWS), /) -> None:
    """Measure.

    Args:
        rows: Which rows to run.
    """
    require_known(rows, ROWS)
    for name in rows:
        with tempfile.TemporaryDirectory() as folder:
            for line in ROWS[name](Path(folder)):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
