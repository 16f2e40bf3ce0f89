"""PPO learns to order a varying number of jobs on one machine, by pointing at the next one.

It trains on 5 to 10 jobs and is tested on 10 and on 20. Run it with
`python -m examples.scheduling [SEED]`.
"""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import alfcore
from alfcore.algorithms import PPO

MOST_JOBS, TEST_SEED = 20, 1000
RULES = {
    "Earliest due date": lambda jobs: jobs[:, 2].argmin(),
    "Most weight per duration": lambda jobs: (jobs[:, 1] / jobs[:, 0]).argmax(),
    "Weighted modified due date": lambda jobs: (jobs[:, [0, 2]].max(1) / jobs[:, 1]).argmin(),
}


class Scheduling(gymnasium.Env):
    """Total weighted tardiness, which is NP-hard: a late job costs its weight per unit of time.

    The observation has a row for each waiting job: its duration, its weight, and the time until it
    is due. The action is the row of the job to run next.
    """

    def __init__(self, fewest: int = 5, most: int = 10) -> None:
        self.fewest, self.most = fewest, most
        self.observation_space = spaces.Sequence(spaces.Box(-np.inf, np.inf, (3,)), stack=True)
        self.action_space = spaces.Discrete(MOST_JOBS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        count = self.np_random.integers(self.fewest, self.most + 1)
        duration, weight = self.np_random.uniform(0.1, 1, (2, count))
        due = self.np_random.uniform(0.1, 0.7, count) * duration.sum()
        self.jobs = np.stack([duration, weight, due], 1).astype(np.float32)
        return self.jobs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        duration = self.jobs[action, 0]
        _, weight, due = self.jobs.T
        cost = weight @ np.clip(duration - due, 0, duration)  # of all jobs, while this one runs
        self.jobs = np.delete(self.jobs, action, 0) - np.float32([0, 0, duration])
        return self.jobs, -float(cost), not len(self.jobs), False, {}


def mean_cost(choose: Callable[[Any], Any], jobs: int, tests: int) -> float:
    env, total = Scheduling(jobs, jobs), 0.0
    for test in range(tests):
        waiting, _ = env.reset(seed=TEST_SEED + test)
        while len(waiting):
            waiting, reward, *_ = env.step(choose(waiting))
            total -= reward
    return total / tests


def least_cost(jobs: np.ndarray) -> float:
    """The optimum, by dynamic programming over the subsets of jobs that can come first."""
    subsets = np.arange(2 ** len(jobs))
    members = [subsets >> job & 1 == 1 for job in range(len(jobs))]
    time = sum(member * duration for member, duration in zip(members, jobs[:, 0], strict=True))
    sizes, best = sum(members), np.where(subsets == 0, 0.0, np.inf)
    for size in range(1, len(jobs) + 1):
        layer = subsets[sizes == size]
        for last, (_, weight, due) in enumerate(jobs):
            ending = layer[members[last][layer]]
            cost = best[ending ^ 1 << last] + weight * np.maximum(time[ending] - due, 0)
            best[ending] = np.minimum(best[ending], cost)
    return float(best[-1])


def main(seed: int = 0, steps: int = 50_000, tests: int = 200) -> None:
    env = alfcore.make_env(Scheduling, 8, seed, pad_to=MOST_JOBS, points_to="observation")
    agent = PPO(env.observation_spec(), env.action_spec(), seed=seed)
    alfcore.train(agent, env, steps=steps, seed=seed)
    for name, choose in {"PPO": alfcore.Policy(agent), **RULES}.items():
        few, many = (mean_cost(choose, jobs, tests) for jobs in (10, MOST_JOBS))
        print(f"{name}: cost {few:.3f} with 10 jobs, {many:.3f} with {MOST_JOBS}")
    problems = (Scheduling(10, 10).reset(seed=TEST_SEED + test)[0] for test in range(tests))
    print(f"Optimum: cost {np.mean(list(map(least_cost, problems))):.3f} with 10 jobs")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
