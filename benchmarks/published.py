"""Learning beside published results: python -m benchmarks.published [ROW ...]

Each row runs the command with a file of configs/, on seeds 0, 1 and 2.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro

from benchmarks.rows import require_known

CONFIGS = Path(__file__).parents[1] / "configs"
ROWS = {
    "lunarlander": ("ppo", "LunarLander-v3", "ppo-lunarlander.toml"),
    "hopper": ("ppo", "Hopper-v5", "ppo-mujoco.toml"),
    "halfcheetah": ("ppo", "HalfCheetah-v5", "ppo-mujoco.toml"),
}


def alfcore(*arguments: object) -> str:
    command = [sys.executable, "-m", "alfcore", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def returns(algorithm: str, env: str, config: str, seed: int) -> tuple[float, float]:
    """The mean of 100 evaluation episodes, and that of the last twentieth of training."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        # Environment i gets seed + i, so the runs' seeds are kept apart.
        flags = "--config", CONFIGS / config, "--seed", 100 * seed, "--run-dir", run
        alfcore("train", algorithm, env, *flags, "--no-progress")
        judged = json.loads(alfcore("eval", run, "--episodes", 100, "--json"))["mean_return"]
        records = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    late = [record for record in records if record["steps"] > 0.95 * records[-1]["steps"]]
    return judged, statistics.mean(r["episode/return"] for r in late if "episode/return" in r)


def main(rows: tuple[str, ...] = tuple(ROWS), /) -> None:
    """Train and evaluate.

    Args:
        rows: Which rows to run.
    """
    require_known(rows, ROWS)
    for name in rows:
        for seed in range(3):
            judged, trained = returns(*ROWS[name], seed)
            print(f"{name}, seed {seed}: {judged:.0f}, and in training {trained:.0f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
