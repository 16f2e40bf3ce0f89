import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import alfcore
from alfcore import AlgStep
from alfcore.algorithms import A2C, DQN, MAPPO, Agent, MonteCarloQ
from alfcore.networks import CategoricalValue
from alfcore.training import HealthWarning
from alfcore.training.running import health
from alfcore.training.running.setback import find_setback
from tests.toys import Counter, build


class Task(Counter):
    """A healthy task, apart from what its arguments change."""

    observation_space = spaces.Dict(count=spaces.Box(0, np.inf, (1,)), noise=spaces.Box(-9, 9))

    def __init__(self, length=4, noise=None, reward=None, scale=1, continuous=False, cut=False):
        super().__init__(length, terminated=not cut, truncated=cut)
        self.noise, self.reward, self.scale = noise, reward, scale
        if continuous:
            self.action_space = spaces.Box(1, 5, (2,))

    def observe(self):
        noise = self.np_random.random() if self.noise is None else self.noise
        return {"count": super().observe() * self.scale, "noise": np.float32([noise])}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.np_random.random() if self.reward is None else self.reward, *rest


class Pushing(A2C):
    push: float = 5.0

    def rollout_step(self, time_step, state):
        action, state, info = super().rollout_step(time_step, state)
        return AlgStep(torch.full_like(action, self.push), state, info)


NARROW_RANGE = partial(DQN, warmup_steps=100, value_head=CategoricalValue(0, 0.1))


class Deluded(DQN):
    def build(self):
        super().build()
        self.critic.values.members[0][-1].bias.data += 5000


DELUDED = partial(Deluded, warmup_steps=100)
RAW = partial(A2C, normalize_observations=False)


class Fading(Task):
    """Its rewards rise from 0 to 1 over 100 steps, stay there for 100, and then drop to `end`."""

    def __init__(self, end):
        super().__init__()
        self.end, self.age = end, 0

    def step(self, action):
        self.age += 1
        self.reward = min(self.age / 100, 1.0) if self.age <= 200 else self.end
        return super().step(action)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(health, "_EVIDENCE", 200)
    monkeypatch.setattr(health, "_LONGEST_EPISODE", 100)


def symptoms(kind=A2C, steps=500, source=Task, **task):
    env = alfcore.make_env(source, 4, seed=0, env_kwargs=task)
    with warnings.catch_warnings(record=True, action="always") as caught:
        alfcore.train(build(kind, env), env, steps, compile=False, progress=False, log_every=50)
    return [str(warning.message) for warning in caught if warning.category is HealthWarning]


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"kind": partial(DQN, warmup_steps=100)},
        {"kind": partial(Pushing, push=4.9), "continuous": True},
        {"scale": 1e4},
        {"reward": -1.0, "noise": 0.0, "steps": 100},
        {"cut": True, "kind": partial(A2C, gamma=0.95)},
        {"cut": True, "length": 30, "steps": 800},
        {"source": Fading, "end": 0.6, "steps": 2000},
    ],
)
def test_a_healthy_or_short_run_is_quiet(case):
    assert symptoms(**case) == []


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ({"kind": DQN}, "no update in 512 steps. The first 1,000 are a warm-up"),
        (
            {"kind": partial(MonteCarloQ, replay_size=80, warmup_steps=0), "length": 50},
            "Raise replay_size",
        ),
        ({"length": 1000}, "No episode has ended in 104 steps"),
        ({"reward": -1.0}, "every reward was -1 and every episode had 4 steps"),
        ({"reward": 2e6, "steps": 100}, "A reward has reached a size of 2e+06"),
        ({"noise": 0.5}, "observation.noise has not changed"),
        ({"scale": 1e9}, "observation.count has reached a size of 4e+09"),
        ({"kind": RAW, "scale": 500}, "a size of 2e+03"),
        ({"kind": partial(Agent, controller=RAW), "scale": 500}, "a size of 2e+03"),
        ({"kind": Pushing, "continuous": True}, "100% of the actions are at their bounds"),
        ({"kind": partial(Pushing, push=-3), "continuous": True}, "at their bounds"),
        ({"kind": DELUDED}, "The values diverge: train/value is 5e+03"),
        ({"kind": partial(Agent, controller=DELUDED)}, "train/controller/value is 5e+03"),
        ({"kind": DELUDED, "source": "alfcore/Harvest"}, "The values diverge"),
        ({"cut": True}, "within 4 steps. With gamma=0.99, 96% of the discounted future"),
        ({"cut": True, "length": 25, "steps": 600}, "Set gamma=0.96,"),
        ({"source": Fading, "end": 0.25, "steps": 2000}, "has fallen from 4, near step"),
        ({"kind": NARROW_RANGE}, "of the critic's targets lie at an end of its range"),
    ],
)
def test_each_symptom_is_reported_once_with_its_figure(case, text):
    [message] = symptoms(**case)
    assert text in message


def curve(returns):
    return [{"steps": 10 * (i + 1), "episode/return": x} for i, x in enumerate(returns)]


def test_a_setback_is_from_the_best_tenth_to_the_last():
    returns = [*range(100), *[100] * 20, *range(100, 20, -1)]
    assert find_setback(curve(returns)) == (100, 1200, 30.5)  # the mean of 40, ..., 21
    assert find_setback(curve(returns[:160])) is None  # over half of the gain is left
    assert find_setback(curve(returns[::11])) is None  # too few records to tell


def test_noise_or_a_slight_fall_is_no_setback():
    noise = np.random.default_rng(0).normal(size=(200, 50))
    assert not any(find_setback(curve(returns)) for returns in noise)
    assert find_setback(curve(np.linspace(500, 480, 100))) is None
    assert find_setback(curve(np.linspace(500, 300, 100)))


@pytest.mark.parametrize(("teams", "warns"), [(1, True), (2, False)])
def test_a_return_may_fall_where_opponents_learn(monkeypatch, teams, warns):
    monkeypatch.setattr(health, "find_setback", lambda _: find_setback(curve(range(99, 0, -1))))
    found = symptoms(partial(MAPPO, epochs=1), 100, "alfcore/Harvest", teams=teams)
    assert any("The return has fallen" in message for message in found) == warns


class Prices(Counter):
    observation_space = spaces.Box(0, np.inf, (3, 6, 5))

    def __init__(self, jump_at=0):
        super().__init__(length=100)
        self.jump_at = jump_at

    def observe(self):
        return np.full((3, 6, 5), 30_000 * (self.count >= self.jump_at), np.float32)


def test_large_numbers_in_an_image_are_reported_unless_they_are_standardised():
    def train(jump_at):
        env = alfcore.make_env(partial(Prices, jump_at))
        alfcore.train(build(A2C, env, unroll_length=4), env, 16, compile=False, progress=False)

    with warnings.catch_warnings(action="error", category=HealthWarning):
        train(jump_at=0)
    with pytest.warns(HealthWarning, match="size of 3e.04. Its shape makes it an image"):
        train(jump_at=10)


def test_an_overflow_names_the_huge_reward_behind_it():
    with pytest.raises(FloatingPointError, match=r"A reward has reached a size of 1e\+30"):
        symptoms(partial(A2C, normalize_rewards=False), reward=-1e30)


def test_rollouts_that_are_read_together_count_as_if_read_one_by_one(monkeypatch):
    together = symptoms(reward=-1.0)
    monkeypatch.setattr(health, "_READ_TOGETHER", 1)
    assert together == symptoms(reward=-1.0) != []


def test_equal_rewards_are_fine_where_episodes_differ_in_length():
    env = alfcore.make_env("CartPole-v1", 4, seed=0)
    with warnings.catch_warnings(action="error", category=HealthWarning):
        run = alfcore.train(build(A2C, env), env, 1500, compile=False, progress=False)
    assert run.metrics["episodes"] > 20


def test_evaluations_carry_the_step_at_which_they_fell_due():
    env = alfcore.make_env("CartPole-v1", 4, seed=0)
    options = {"eval_every": 100, "eval_episodes": 1, "compile": False, "progress": False}
    run = alfcore.train(build(A2C, env), env, 250, **options)
    assert [record["eval/steps"] for record in run.history] == [100, 200, 250]
    assert run.history[0]["steps"] > 100
