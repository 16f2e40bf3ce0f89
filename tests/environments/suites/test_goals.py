"""Hindsight that takes its functions from the environment."""

import gymnasium
import numpy as np
import pytest

import alfcore
from alfcore import make_env
from alfcore.algorithms import DQN
from alfcore.cli import main
from alfcore.data import Hindsight
from alfcore.environments.suites.goals import goal_functions
from examples.bit_flip import BitFlip
from tests.toys import assert_close

GOALS = "achieved_goal", "desired_goal"


class OneGoalAtATime(BitFlip):
    """Given a batch, one method raises, and the other gives a single flag."""

    def compute_reward(self, achieved, desired, info):
        return 0.0 if all(achieved == desired) else -1.0

    def compute_terminated(self, achieved, desired, info):
        return np.array_equal(achieved, desired)


class Unrewarded(gymnasium.Env):
    observation_space, action_space = BitFlip().observation_space, BitFlip().action_space


def weights_after_training(env, hindsight):
    options = {"warmup_steps": 64, "batch_size": 32, "updates_per_step": 0.25, "hidden_sizes": [8]}
    agent = DQN(env.observation_spec(), env.action_spec(), hindsight=hindsight, **options)
    with env:
        assert alfcore.train(agent, env, 160, progress=False).learner.updates
    return dict(agent.state_dict())


@pytest.mark.parametrize(("kind", "workers"), [(BitFlip, 0), (OneGoalAtATime, 2)])
def test_the_environments_own_functions_train_as_those_that_are_passed(kind, workers):
    passed = Hindsight(BitFlip.compute_reward, BitFlip.compute_terminated)
    options = {"num_envs": 2, "seed": 0, "env_kwargs": {"bits": 4}}
    expected = weights_after_training(make_env(BitFlip, **options), passed)
    found = weights_after_training(make_env(kind, workers=workers, **options), "future")
    assert_close(found, expected, 0)


def test_fetchs_rewards_follow_its_threshold_and_no_goal_ends_an_episode():
    env = make_env("gymnasium_robotics:FetchReach-v4")
    functions = goal_functions(env, *GOALS)
    goals = np.zeros((3, 3)), np.diag([0.04, 0.06, 0.2]), {}
    assert functions["compute_reward"](*goals).tolist() == [0, -1, -1]
    env.set_attr("distance_threshold", 0.1)
    assert functions["compute_reward"](*goals).tolist() == [0, 0, -1]
    assert functions["compute_terminated"](*goals) == [False] * 3


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("CartPole-v1", {}, "needs 'achieved_goal' in the observation"),
        ("alfcore/CartPole", {}, "steps all its rows as one"),
        (Unrewarded, {}, "has no such method"),
        (BitFlip, {"action_repeat": 2}, "the sum over several steps"),
    ],
)
def test_an_environment_that_cannot_score_goals_is_refused(source, options, message):
    with pytest.raises(ValueError, match=message):
        weights_after_training(make_env(source, **options), Hindsight())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--hindsight", Hindsight()),
        ("--hindsight share=0.5", Hindsight(share=0.5)),
        ("--config a.toml", Hindsight(horizon=7)),
        ("--config a.toml --hindsight none", None),
    ],
)
def test_the_command_takes_it_and_the_run_saves_it(words, expected, tmp_path):
    (tmp_path / "a.toml").write_text('hindsight = "future horizon=7"')
    flags = f"--steps 8 --eval-episodes 1 --run-dir {tmp_path}/run {words}"
    flags = flags.replace("a.toml", str(tmp_path / "a.toml"))
    assert main(f"train dqn examples.bit_flip:BitFlip {flags}".split()) == 0
    assert alfcore.load_run(tmp_path / "run").algorithm().hindsight == expected
