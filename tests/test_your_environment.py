"""Each line in the first table of docs/your-environment.md runs, at a small size, and trains.

A new row needs no new test. If its line uses a name of the reader's, add that to `NAMES`.
"""

import re
from functools import partial

import gymnasium
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

import alfcore
from alfcore.algorithms import PPO
from alfcore.environments import AlfEnvironment
from alfcore.environments.builtin.classic import Pendulum
from examples.forager import Forager
from examples.simulator import Reach
from tests.environments.gym.test_padding import Largest
from tests.processes import ROOT
from tests.test_docs import assert_trained, learners, run_line  # noqa: F401

NAMES = {
    "make_env": alfcore.make_env,
    "gymnasium": gymnasium,
    "partial": partial,
    "FrozenLakeEnv": FrozenLakeEnv,
    "MyEnv": Forager,
    "MyGraphEnv": Largest,
    "MySimulator": Reach,
    "MyFunctionalEnv": Pendulum,
}
PAGE = (ROOT / "docs" / "your-environment.md").read_text("utf-8")
ROWS = re.search(r"^\| You have .*\n.*\n((?:\|.*\n)+)", PAGE, re.M)[1].splitlines()


@pytest.mark.parametrize("line", [row.split(" | ")[1].strip("` |") for row in ROWS])
def test_a_line_runs_and_trains(line, learners):  # noqa: F811
    if line.startswith("alfcore "):
        run_line(f"{line} --num-envs 2 --max-episode-steps 20")
    else:
        env = alfcore.make_env("Pendulum-v1", num_envs=2)  # for a line that changes one
        made = eval(line, NAMES | {"env": env})
        with made if isinstance(made, AlfEnvironment) else env as env:
            agent = PPO(env.observation_spec(), env.action_spec(), unroll_length=8)
            alfcore.train(agent, env, steps=8, progress=False)
    assert len(learners) == 1
    assert_trained(learners)
