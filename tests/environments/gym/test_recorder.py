"""Rollouts that are written in place, against those of an environment's own `step`."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import alfcore
from alfcore.environments import AlfGymWrapper
from alfcore.environments.gym.recorder import can_record
from alfcore.specs import distributions_to_params
from alfcore.training import Collector
from tests.toys import Counter, Echo, small_ppo

OBSERVATION = spaces.Dict(
    image=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    cell=spaces.Discrete(5, start=-2),
    pose=spaces.Box(-1, 1, (2,), np.float64),
)
ACTION = spaces.Dict(push=spaces.Box(0.1, 0.3, (2,), np.float64), gear=spaces.Discrete(3, start=1))


class Stepped(AlfGymWrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


def test_it_gives_what_step_gives_and_leaves_a_subclass_its_own_step():
    envs = [
        kind([Echo(OBSERVATION, ACTION, length) for length in (3, 5)], seed=0)
        for kind in (AlfGymWrapper, Stepped)
    ]
    results = []
    for env in envs:
        collector = Collector(small_ppo(env, memory="gru"), env)
        torch.manual_seed(0)
        rollouts = [collector.collect(length) for length in (7, 1, 4)]
        results.append((distributions_to_params(rollouts), env.current_time_step()))
        assert [episode.length for episode in collector.episodes] == [3, 5]
    assert [can_record(env) for env in envs] == [True, False]
    assert envs[1].steps == 12
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Glitching(Counter):
    def __init__(self, at):
        super().__init__(length=5)
        self.at = at

    def observe(self):
        return super().observe() * (np.nan if self.count == self.at else 1)


def test_a_fault_names_the_environment_the_step_and_the_leaf():
    env = AlfGymWrapper([Glitching(None), Glitching(3)])
    with pytest.raises(
        ValueError, match="Environment 1, step 3 of its episode: observation holds nan"
    ):
        Collector(small_ppo(env), env).collect(8)
    assert env.current_time_step().observation.tolist() == [[2], [2]]


def test_an_unusable_terminal_observation_repeats_the_one_before():
    env = alfcore.make_env(lambda: Glitching(5))
    observations = Collector(small_ppo(env), env).collect(6).time_step.observation
    assert observations.flatten().tolist() == [0, 1, 2, 3, 4, 4, 0]
