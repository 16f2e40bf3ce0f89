import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers

import alfcore
from alfcore.environments import RandomAlfEnvironment
from alfcore.environments.base import NotResumableError
from alfcore.specs import TensorSpec, sample_from_spec
from alfcore.storage import files
from examples.cue_task import CueTask
from tests.toys import Counter, Drift, assert_close, trained


def assert_continues_alike(make, before=13, after=30):
    def play(env, seed, steps):
        noise = torch.Generator().manual_seed(seed)
        return [env.step(sample_from_spec(env.action_spec(), 2, noise)) for _ in range(steps)]

    with make(seed=0) as env, make(seed=50) as other:
        env.reset(), other.reset()
        last = play(env, 0, before)[-1]
        state = files.dumps(env.state_dict())
        expected = play(env, 1, after)
        other.load_state_dict(files.loads(state))
        other.continue_from(last)
        assert_close(play(other, 1, after), expected)


OURS = ["alfcore/CartPole", "alfcore/Pendulum"]
CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
TEXT = ["FrozenLake-v1", "Taxi-v4", "Blackjack-v1", "CliffWalkingSlippery-v1"]
MUJOCO = [
    name
    for name, spec in gymnasium.registry.items()
    if name.endswith("-v5") and "mujoco" in str(spec.entry_point)
]


@pytest.mark.parametrize("name", [*OURS, *CLASSIC, *TEXT, *MUJOCO])
def test_built_in_environments_continue_exactly(name):
    assert len(MUJOCO) == 11
    assert_continues_alike(partial(alfcore.make_env, name, 2, max_episode_steps=20))


class Scaling(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.factor = 1

    def reward(self, reward):
        self.factor += 1
        return reward * self.factor


class Slipping(gymnasium.ActionWrapper):
    def action(self, action):
        return self.action_space.sample()


STACK = partial(wrappers.FrameStackObservation, stack_size=3)
STATEFUL = [wrappers.NormalizeObservation, wrappers.NormalizeReward, STACK, Scaling]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("CartPole-v1", {"wrappers": STATEFUL}),
        ("FrozenLake-v1", {"env_kwargs": {"map_name": None}}),
        ("Pendulum-v1", {"wrappers": [Slipping]}),
        (Drift, {}),
        (Drift, {"workers": 2}),
        (partial(Counter, 5), {"replay_on_resume": True, "workers": 1}),
        (partial(Counter, 13), {"replay_on_resume": True, "wrappers": STATEFUL}),
        (lambda **_: RandomAlfEnvironment(TensorSpec(2), TensorSpec(1), batch_size=2), {}),
    ],
)
def test_wrappers_workers_and_users_environments_continue_exactly(source, options):
    assert_continues_alike(partial(alfcore.make_env, source, 2, **options))


class Unseeded(Counter):
    def observe(self):
        return np.random.default_rng().random(1, np.float32)


class Hooked(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.device = object()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (CueTask, {}, "CueTask has no state_dict"),
        (Counter, {"workers": 1}, "Counter has no state_dict"),
        ("CartPole-v1", {"wrappers": [Hooked]}, "Hooked has no state_dict"),
        (Unseeded, {"replay_on_resume": True}, "did not lead to the saved observation"),
        (partial(gymnasium.make_vec, "CartPole-v1", 2), {}, "VectorEnv"),
    ],
)
def test_an_environment_that_cannot_continue_says_why_and_stays_usable(source, options, message):
    with alfcore.make_env(source, 2, **options) as env:
        env.reset()
        with pytest.raises(NotResumableError, match=message):
            env.load_state_dict(env.state_dict())
        assert env.reset().is_first().all()


class Legacy(Drift):
    """Its generator is numpy's old one, as in dm_control."""

    def __init__(self):
        super().__init__()
        self.np_random = np.random.RandomState()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random.seed(seed)
        return super().reset()


class Jitter(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.noise = random.Random()

    def reward(self, reward):
        return self.noise.random()


@pytest.mark.parametrize("options", [{}, {"replay_on_resume": True}, {"wrappers": [Jitter]}])
def test_other_kinds_of_generator_are_saved(options):
    assert_continues_alike(partial(alfcore.make_env, Legacy, 2, **options))


class Spoiling(Counter):
    """Its state can be saved at first, and later is whatever `spoil` gives."""

    def __init__(self, spoil):
        super().__init__(5)
        self.spoil, self.steps = spoil, 0

    def step(self, action):
        self.steps += 1
        return super().step(action)

    def state_dict(self):
        return self.spoil() if self.steps else 0

    def load_state_dict(self, state):
        raise OSError("The simulator's file is gone.")


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"replay_on_resume": True}])
@pytest.mark.parametrize("spoil", [object, lambda: 1 / 0])
def test_a_state_that_cannot_be_saved_costs_no_weights(spoil, options, tmp_path):
    make = partial(Spoiling, spoil)
    with pytest.warns(UserWarning, match="will start new episodes") as caught:
        run = trained(make, steps=32, env_options=options, run_dir=tmp_path, checkpoint_every=16)
    assert sum("new episodes" in str(one.message) for one in caught) == 1
    assert_close(alfcore.load_run(tmp_path).algorithm().state_dict(), run.algorithm.state_dict())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_that_cannot_be_restored_costs_only_the_episodes(workers, tmp_path):
    run = partial(trained, partial(Spoiling, int), env_options={"workers": workers})
    run(steps=16, run_dir=tmp_path)
    with pytest.warns(UserWarning, match="new episodes start.*simulator's file is gone"):
        assert run(steps=32, run_dir=tmp_path, resume="auto").steps >= 32
