"""Five methods learn to grasp from a log of random tries: python -m examples.grasping

It needs mujoco and matplotlib. The setting follows Quillen et al. (2018).
"""

from collections.abc import Iterator

import matplotlib.figure
import numpy as np
import tyro

import alfcore
from alfcore import nest
from alfcore.algorithms import DDPG, CorrectedMonteCarloQ, MonteCarloQ, QTOpt, SupervisedQ
from alfcore.data import Dataset, Episode
from alfcore.options import options_of
from examples.grasp_env import Grasping

METHODS = QTOpt, MonteCarloQ, CorrectedMonteCarloQ, SupervisedQ, DDPG
OPTIONS = {"gamma": 0.9, "hidden_sizes": (128, 64), "updates_per_step": 1.0, "batch_size": 128}


def random_tries(env: Grasping, episodes: int, seed: int) -> Iterator[Episode]:
    """Uniform actions, which go down more often than up."""
    random = np.random.default_rng(seed)
    for _ in range(episodes):
        observations, actions, rewards = [env.reset(seed=int(random.integers(2**31)))[0]], [], []
        terminations = [False]
        while not terminations[-1]:
            actions.append(random.uniform(-1, [1, 1, 0.2, 1]).astype(np.float32))
            observation, reward, terminated, *_ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
            terminations.append(terminated)
        stacked = nest.map_structure(lambda *leaves: np.stack(leaves), *observations)
        yield Episode(stacked, np.stack(actions), rewards, terminations[1:])


def success_after_training(method: type, log: Dataset, steps: int, tests: int, seed: int) -> float:
    options = {name: value for name, value in OPTIONS.items() if name in options_of(method)}
    agent = method(log.observation_spec, log.action_spec, seed=seed, **options)
    alfcore.train(agent, data=log, steps=steps, seed=seed, progress=False)
    with alfcore.make_env(Grasping, 10, seed, env_kwargs={"pool": "test"}) as unseen:
        return alfcore.evaluate(agent, unseen, tests).metrics["success"]


def main(
    episodes: int = 10_000,
    steps: int = 10_000,
    tests: int = 500,
    seed: int = 0,
    out: str = "grasping.png",
) -> None:
    """Log, train and test.

    Args:
        episodes: Random tries in the log.
        steps: Updates of each method.
        tests: Tries of each method, on objects that are not in the log.
        seed: Of the log, the training and the tests.
        out: The picture of the results.
    """
    env = Grasping()
    tries = random_tries(env, episodes, seed)
    log = Dataset.from_episodes(tries, env.observation_space, env.action_space)
    baseline = random_tries(Grasping("test"), 4 * tests, seed + 1)
    rates = {"Logging policy": np.mean([episode.rewards[-1] for episode in baseline])}
    print(f"{log}\nLogging policy: success {rates['Logging policy']:.1%}", flush=True)
    for method in METHODS:
        rates[method.__name__] = success_after_training(method, log, steps, tests, seed)
        print(f"{method.__name__}: success {rates[method.__name__]:.1%}", flush=True)
    figure = matplotlib.figure.Figure((6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="Success on unseen objects", xlim=(0, 1))
    axes.bar_label(axes.barh(list(rates)[::-1], list(rates.values())[::-1]), fmt="{:.0%}")
    figure.savefig(out)


if __name__ == "__main__":
    tyro.cli(main)
