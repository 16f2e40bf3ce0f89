"""Environments that draw from `np.random` and `random`, and not from `self.np_random`."""

import random

import numpy as np
import pytest
import torch
from gymnasium import spaces

import alfcore
from alfcore.environments import AlfEnvironment
from alfcore.specs import TensorSpec
from tests.toys import Counter, assert_close, assert_same_weights, small_ppo, trained


class Dice(Counter):
    observation_space = spaces.Box(-9, 9, (3,))

    def __init__(self):
        super().__init__(3)
        self.offset = np.random.rand() + random.random()

    def observe(self):
        return [np.random.randn(), random.gauss(0, 1), self.offset]

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


class Reseeding(Dice):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed), random.seed(seed)
        return super().reset(seed=seed)


class BatchedDice(AlfEnvironment):
    def __init__(self):
        super().__init__(TensorSpec(1), TensorSpec(1), batch_size=2)

    def _reset(self, seed):
        return alfcore.restart(torch.zeros(2, 1), self.action_spec(), batched=True)

    def _step(self, action):
        return alfcore.transition(torch.full((2, 1), random.random()), action, torch.ones(2))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def draws(count):
    return [(np.random.randn(), random.gauss(0, 1)) for _ in range(count)]


@pytest.mark.parametrize(("source", "workers"), [(Dice, 0), (Reseeding, 0), (Dice, 2)])
def test_a_seed_fixes_the_run_whatever_evaluation_and_callbacks_draw(source, workers):
    options = {"env_options": {"workers": workers}}
    busy = {"eval_every": 16, "eval_episodes": 1, "callbacks": [lambda _: draws(1)]}
    assert_same_weights(trained(source, **options), trained(source, **options, **busy))


def test_the_caller_and_its_callbacks_draw_on_as_if_nothing_else_had():
    np.random.seed(1), random.seed(1)
    seen = draws(1)  # leaves half a pair of normals waiting in both
    callbacks = [lambda _: seen.extend(draws(1))]
    run = trained(Reseeding, eval_every=16, eval_episodes=1, callbacks=callbacks)
    alfcore.evaluate(run.algorithm, alfcore.make_env(Dice, seed=0), 1)
    seen += draws(1)
    np.random.seed(1), random.seed(1)
    assert seen == draws(len(run.history) + 2)


def test_evaluations_follow_their_seed_and_go_on_without_one():
    env = alfcore.make_env(Dice)
    agent = small_ppo(env)

    def observed(seed):
        steps = []
        alfcore.evaluate(agent, env, 1, seed=seed, on_step=steps.append)
        return steps[0].observation[0, 0].item()

    first = [observed(seed) for seed in (0, None, 1)]
    assert len(set(first)) == 3
    assert [observed(seed) for seed in (0, None, 1)] == first


def test_a_constructor_draws_the_same_with_and_without_workers():
    def offsets(seed, workers):
        with alfcore.make_env(Dice, 3, seed, workers=workers) as env:
            return env.reset().observation[:, 2]

    assert_close(offsets(0, 2), offsets(0, 0))
    assert torch.cat([offsets(0, 0), offsets(3, 0)]).unique().numel() == 6


@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
@pytest.mark.parametrize("source", [Dice, BatchedDice])
def test_a_resumed_run_draws_on_where_it_stopped(source, tmp_path):
    trained(source, steps=32, schedule_steps=64, run_dir=tmp_path)
    assert_same_weights(trained(source, run_dir=tmp_path, resume="auto"), trained(source))
