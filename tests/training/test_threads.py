import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import alfcore
from tests.toys import assert_same_weights, small_ppo, trained


def run_beside(explore):
    """A run that pauses at each record while a policy acts in another thread."""
    policy = alfcore.Policy(small_ppo(alfcore.make_env("CartPole-v1")), explore=explore)
    policy([0, 0, 0, 0])
    with ThreadPoolExecutor(1) as other:
        return trained(callbacks=[lambda _: other.submit(policy, [0, 0, 0, 0]).result()])


def test_a_policy_that_draws_nothing_stays_out_of_a_runs_way():
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_same_weights(run_beside(explore=False), trained())


def test_one_that_samples_is_reported():
    with pytest.warns(UserWarning, match="Two threads"):
        run_beside(explore=True)
