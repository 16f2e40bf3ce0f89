"""Small environments and algorithms whose right answers are plain to see."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import alfcore
from alfcore import AlgStep, LossInfo, nest
from alfcore.algorithms import PPO, Algorithm
from alfcore.data import Episode
from alfcore.distributions import compute_log_probability, sample_action_distribution
from alfcore.networks import ActorDistributionNetwork, Core
from alfcore.ops import discounted_return
from alfcore.specs import distributions_to_params

SLOW_TO_COMPILE = [pytest.mark.compiles, pytest.mark.full]


class Counter(gymnasium.Env):
    """Shows 0, 1, ..., `length` and ends. Each step pays 1."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=2, terminated=True, truncated=False, info=lambda count: {}):
        self.length, self.ending, self.info = length, (terminated, truncated), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), self.info(0)

    def step(self, action):
        self.count += 1
        ending = self.ending if self.count == self.length else (False, False)
        return self.observe(), 1.0, *ending, self.info(self.count)

    def observe(self):
        return np.array([self.count], np.float32)


class Echo(gymnasium.Env):
    """Samples its observations, and refuses any action that is not in its space."""

    def __init__(self, observation_space, action_space, length=5):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.length, self.actions, self.observations = length, [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.count += 1
        return self.observe(), self.np_random.normal(), False, self.count == self.length, {}

    def observe(self):
        self.observations.append(self.observation_space.sample())
        return self.observations[-1]


class Adder(Core):
    """h += x."""

    def __init__(self, spec):
        super().__init__(spec, spec, spec)

    def step(self, inputs, state):
        return state + inputs, state + inputs


class Reinforce(Algorithm):
    """An algorithm as a user would write it."""

    def build(self):
        self.actor = ActorDistributionNetwork(
            self.observation_spec, self.action_spec, hidden_sizes=[8]
        )

    def rollout_step(self, time_step, state):
        return AlgStep(sample_action_distribution(self.actor(time_step.observation)[0]))

    def train_step(self, experience, state):
        steps = experience.time_step
        returns = discounted_return(
            steps.reward, 0 * steps.reward, steps.step_type, steps.discount, 0.9
        )
        log_prob = compute_log_probability(self.actor(steps.observation)[0], experience.action)
        return AlgStep(info=LossInfo({"policy": -log_prob * returns * self.scale()}))

    def scale(self):
        return 1.0


def build(algorithm, env, **options):
    return algorithm(env.observation_spec(), env.action_spec(), **options)


def small_ppo(env, **options):
    return build(
        PPO,
        env,
        **{"unroll_length": 8, "epochs": 2, "batch_size": 8, "hidden_sizes": [8], "memory_size": 8}
        | options,
    )


def trained(source="CartPole-v1", make=small_ppo, steps=64, env_options=None, **options):
    """The finished run of a small agent in two copies of an environment."""
    with alfcore.make_env(source, 2, seed=0, **env_options or {}) as env:
        return alfcore.train(
            make(env), env, steps, **{"progress": False, "compile": False} | options
        )


def assert_close(actual, expected, tolerance=0.0):
    actual, expected = distributions_to_params((actual, expected))
    nest.assert_same_structure(actual, expected)
    for (path, one), other in zip(
        nest.flatten_with_path(actual), nest.flatten(expected), strict=True
    ):
        torch.testing.assert_close(
            one, other, atol=tolerance, rtol=tolerance, msg=f"{path}: {{}}".format
        )


def assert_same_weights(one, other, tolerance=0.0):
    assert_close(one.algorithm.state_dict(), other.algorithm.state_dict(), tolerance)


class Drift(gymnasium.Env):
    """A user's environment that can be saved."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, origin=0.0):
        self.origin = origin

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(size=2)
        return self.origin + self.place, {}

    def step(self, action):
        self.place = self.place + 0.3 * self.np_random.normal(size=2)
        reward = float(action == (self.place[0] > 0))
        return self.origin + self.place, reward, bool(abs(self.place[1]) > 1.5), False, {}

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def counting(first, steps, terminated=False, truncated=False):
    """An episode that counts up from `first`. Actions and rewards name the number they lead to."""
    numbers, is_final = first + np.arange(steps + 1), np.arange(steps) == steps - 1
    return Episode(numbers, numbers[1:], numbers[1:], is_final & terminated, is_final & truncated)


def stop_at(steps):
    def stop(run):
        if run.steps >= steps:
            run.stop()

    return stop


def small(algorithm, env, **options):
    """A small off-policy agent."""
    sizes = {"hidden_sizes": [8], "memory_size": 8, "batch_size": 8, "sequence_length": 4}
    return build(algorithm, env, **sizes | {"warmup_steps": 20, "unroll_length": 8} | options)


class Nim:
    """Take 1, 2 or 3 stones; the last wins. So the right move leaves a multiple of 4."""

    num_actions, max_moves, players = 3, 10, 2

    def __init__(self, stones=10):
        self.stones, self.turn = stones, 0

    def player(self):
        return self.turn

    def observation(self):
        return np.arange(11) == self.stones

    def legal_actions(self):
        return range(min(self.stones, 3))

    def play(self, action):
        self.stones, self.turn = self.stones - action - 1, 1 - self.turn
        return float(self.stones == 0)
