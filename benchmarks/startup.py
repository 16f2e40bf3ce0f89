"""Whole processes, from their launch: python -m benchmarks.startup [ROW ...]

alfcore has its default options, and Stable-Baselines3 the settings of RL Baselines3 Zoo. A task
counts as solved once the latest 8 training episodes reach a mean return.
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from benchmarks.rows import require_known

TASKS = {"ppo": ("CartPole-v1", 100_000, 475), "sac": ("Pendulum-v1", 20_000, -200)}
_WATCH = """
import sys, time
name, env_id, steps, target, seed = *sys.argv[1:3], *map(int, sys.argv[3:])
returns, solved = [], []
def note(ended):
    returns.extend(ended)
    if not solved and len(returns) >= 8 and sum(returns[-8:]) / 8 >= target:
        solved.append(time.time())
"""
_OURS = """
import alfcore
env = alfcore.make_env(env_id, 8, seed=100 * seed)
kind = getattr(alfcore.algorithms, name.upper())
agent = kind(env.observation_spec(), env.action_spec(), seed=seed)
def watch(run):
    note([episode.total_reward for episode in run.collector.episodes])
    if solved and name != "ppo":
        run.stop()
run = alfcore.train(agent, env, steps, seed=seed, progress=False, log_every=1, callbacks=[watch])
print(*solved or ["inf"], run.compile_seconds)
"""
_THEIRS = """
import stable_baselines3 as sb3, torch
from stable_baselines3.common.env_util import make_vec_env
if name == "ppo":
    torch.set_num_threads(1)  # the faster for it
    tuned = dict(n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98, n_epochs=20, ent_coef=0)
    tuned |= dict(learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left)
    model = sb3.PPO("MlpPolicy", make_vec_env(env_id, 8, 100 * seed), seed=seed, **tuned)
else:
    model = sb3.SAC("MlpPolicy", make_vec_env(env_id, 1, 100 * seed), 1e-3, seed=seed)
def watch(variables, _):
    note([info["episode"]["r"] for info in variables["infos"] if "episode" in info])
    return name == "ppo" or not solved
model.learn(steps, watch)
print(*solved or ["inf"], 0)
"""


def launch(code: str, *arguments: object, temporary: str | None = None) -> tuple[float, list[str]]:
    """When it started, and the words that it printed. The compiled graphs are under `temporary`."""
    variables = {key: value for key, value in os.environ.items() if "CACHE_DIR" not in key}
    variables |= {"TMPDIR": temporary} if temporary else {}
    command, start = [sys.executable, "-c", code, *map(str, arguments)], time.time()
    return start, subprocess.check_output(command, env=variables, text=True).split()


def solving(name: str) -> None:
    results: dict[str, list[tuple[float, float, float]]] = {}
    for seed in range(3):
        with tempfile.TemporaryDirectory() as cache:
            for who, code in [("Stable-Baselines3", _THEIRS), ("cold", _OURS), ("warm", _OURS)]:
                start, words = launch(_WATCH + code, name, *TASKS[name], seed, temporary=cache)
                solved, compiling = map(float, words[-2:])
                results.setdefault(who, []).append((solved - start, time.time() - start, compiling))
    for who, rows in results.items():
        solved, ended, compiling = (
            ", ".join(f"{s:.1f}" for s in c) for c in zip(*rows, strict=True)
        )
        print(
            f"{name}, {who}: solved at {solved} s; ended at {ended} s; compiled for {compiling} s"
        )


def importing() -> None:
    compileall.compile_dir(Path(__file__).parents[1] / "alfcore", quiet=1)  # as installing does
    code = "import time, torch, gymnasium; t = time.time(); import alfcore; print(time.time() - t)"
    seconds = statistics.median(float(launch(code)[1][0]) for _ in range(9))
    print(f"import alfcore adds {seconds:.2f} s to torch and gymnasium")


def main(rows: tuple[str, ...] = ("import", *TASKS), /) -> None:
    """Launch and time. SAC, which takes minutes, stops once it has solved.

    Args:
        rows: Which rows to time.
    """
    require_known(rows, ["import", *TASKS])
    for name in rows:
        importing() if name == "import" else solving(name)


if __name__ == "__main__":
    tyro.cli(main)
