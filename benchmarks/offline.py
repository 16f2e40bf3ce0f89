"""Learning from logs of HalfCheetah-v5: python -m benchmarks.offline [ROW ...]

One RLPD trains without data until it gets 4,000. The "replay" log is all that it went through, and
the "medium" log is 100 episodes of its final policy, exploring.
"""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tyro

import alfcore
from alfcore.algorithms import BC, CQL, IQL, RLPD, Algorithm, ReBRAC
from alfcore.data import Dataset, Episode
from alfcore.training import Run
from benchmarks.rows import require_known

ENV, MEDIUM, UPDATES, MOST_STEPS = "HalfCheetah-v5", 4000, 50_000, 100_000
TD3_BC = {"actor_penalty": 0.4, "critic_penalty": 0, "critic_backbone": None}
OFFLINE = {
    "bc": (BC, {}),
    "rebrac": (ReBRAC, {}),
    "td3-bc": (ReBRAC, TD3_BC),
    "iql": (IQL, {}),
    "cql": (CQL, {}),
}
ROWS = [*OFFLINE, "rlpd"]


class Logged(gymnasium.Wrapper):
    """Keeps the observations, actions and rewards of each episode."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.episodes: list[tuple[list, list, list]] = []

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        self.episodes.append(([observation], [], []))
        return observation, info

    def step(self, action: np.ndarray) -> Any:
        observation, reward, *others = self.env.step(action)
        for column, value in zip(self.episodes[-1], (observation, action, reward), strict=True):
            column.append(value)
        return observation, reward, *others


def score(algorithm: Algorithm, episodes: int = 10, explore: bool = False) -> float:
    with alfcore.make_env(ENV, episodes) as env:
        return alfcore.evaluate(algorithm, env, episodes, seed=10_000, explore=explore).mean_return


def train_until(goal: float, env: Any, seed: int, data: Dataset | None = None) -> Run:
    """RLPD, until five exploring episodes have a mean return above `goal`."""

    def stop_at_goal(run: Run) -> None:
        if score(run.algorithm, 5, explore=True) > goal:
            run.stop()

    env = alfcore.make_env(env, seed=100 * seed)
    agent = RLPD(env.observation_spec(), env.action_spec(), seed=seed)
    options = {"seed": seed, "progress": False, "callbacks": [stop_at_goal]}
    return alfcore.train(agent, env, MOST_STEPS, data=data, **options)


def record_logs(folder: Path) -> None:
    logged = Logged(gymnasium.make(ENV))
    agent = train_until(MEDIUM, logged, seed=9).algorithm
    whole = (Episode(*map(np.array, each)) for each in logged.episodes if len(each[1]) == 1000)
    Dataset.from_episodes(whole, agent.observation_spec, agent.action_spec, folder / "replay")
    alfcore.record(agent, alfcore.make_env(ENV, 20), 100, folder / "medium", seed=0, explore=True)


def offline_score(name: str, data: Dataset, seed: int) -> float:
    kind, options = OFFLINE[name]
    agent = kind(data.observation_spec, data.action_spec, seed=seed, **options)
    alfcore.train(agent, data=data, steps=UPDATES, seed=seed, progress=False)
    return score(agent)


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    /,
    seeds: tuple[int, ...] = (0, 1, 2),
    folder: Path = Path("runs/logs"),
) -> None:
    """Record the logs, and learn from them.

    Args:
        rows: Which rows to run.
        seeds: The seeds of each.
        folder: Where the logs are kept.
    """
    require_known(rows, ROWS)
    if not folder.exists():
        record_logs(folder)
    logs = {name: Dataset.load(folder / name) for name in ("medium", "replay")}
    for name, log in logs.items():
        print(f"{name}: {log}, mean return {log.returns.mean():.0f}", flush=True)
        for row in (row for row in rows if row in OFFLINE):
            scores = (f"{offline_score(row, log, seed):.0f}" for seed in seeds)
            print(f"{row} on {name}: {', '.join(scores)}", flush=True)
    if "rlpd" in rows:
        goal = logs["medium"].returns.mean()
        for label, data in {"with": logs["medium"], "without": None}.items():
            steps = [train_until(goal, ENV, seed, data).steps for seed in seeds]
            print(f"rlpd {label} the medium log passes {goal:.0f} after {steps} steps", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
