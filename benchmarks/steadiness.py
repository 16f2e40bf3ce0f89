"""Whether every seed learns: python -m benchmarks.steadiness [ROW ...]

All runs share one process, so that graphs are compiled once.
"""

import contextlib
import io
from collections.abc import Iterator

import tyro

import alfcore
from alfcore import cli
from alfcore.algorithms import PPO
from benchmarks.published import CONFIGS
from benchmarks.rows import require_known


def closing_return(*arguments: object) -> float:
    """That of the evaluation with which `alfcore train` ends."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(["train", *map(str, arguments), "--no-progress"])
    return float(printed.getvalue().split()[2])


def demo() -> Iterator[float]:
    for seed in range(20):
        yield closing_return("ppo", "CartPole-v1", "--steps", 100_000, "--seed", seed)


def frozen_lake() -> Iterator[float]:
    """The share of successes, from ten initial weights."""
    for seed in range(10):
        env = alfcore.make_env("FrozenLake-v1", 8, seed=seed)
        agent = PPO(env.observation_spec(), env.action_spec(), seed=seed)
        alfcore.train(agent, env, 200_000, seed=seed, progress=False)
        yield alfcore.evaluate(agent, env, episodes=500, seed=10_000).mean_return


def mountain_car() -> Iterator[float]:
    """A return above -200 means that the goal is reached."""
    for seed in range(0, 500, 100):
        config = CONFIGS / "dqn-mountaincar.toml"
        yield closing_return("dqn", "MountainCar-v0", "--config", config, "--seed", seed)


ROWS = {"demo": demo, "frozen-lake": frozen_lake, "mountain-car": mountain_car}


def main(rows: tuple[str, ...] = tuple(ROWS), /) -> None:
    """Train and evaluate.

    Args:
        rows: Which rows to run.
    """
    require_known(rows, ROWS)
    for name in rows:
        print(f"{name}: {', '.join(f'{score:.4g}' for score in ROWS[name]())}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
