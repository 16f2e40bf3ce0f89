"""Environments and an algorithm that show what actors do. Actors import them from here."""

import os
import random
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from torch import nn

from alfcore import AlgStep, LossInfo
from alfcore.algorithms import Algorithm
from alfcore.steps import StepType
from alfcore.updates import Replay, Scheduled

EPISODE = 11
ANYWHERE = {"progress": False, "actor_resources": {"CPU": 0}}
"""Options of `train` for actors that outnumber the cores."""


class Jitter(gymnasium.Wrapper):
    """Some steps take longer, and no seed says which."""

    def step(self, action):
        time.sleep(0.01 * (random.SystemRandom().random() < 0.05))
        return super().step(action)


def jittery_cart_pole():
    return Jitter(gymnasium.wrappers.TimeLimit(CartPoleEnv(), 50))


class Counter(gymnasium.Env):
    """It shows its first seed, its count of steps and its `level`, and pays the count.

    A file in `orders` that is named "exit", "hang" or "raise" makes one copy do that, once.
    """

    observation_space = gymnasium.spaces.Box(0, 2**32, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, delay=0.0, orders=None, breaks_at=None):
        self.delay, self.orders, self.breaks_at = delay, orders, breaks_at
        self.first_seed = self.count = self.level = 0

    def reset(self, *, seed=None, options=None):
        self.first_seed = self.first_seed if seed is None else seed % 1000
        self.count += -self.count % EPISODE
        return self._seen(), {}

    def step(self, action):
        time.sleep(self.delay)
        if self.breaks_at and Path(self.breaks_at).exists() and self.count % EPISODE == 9:
            raise OSError("The licence server is gone.")
        self._obey()
        self.count += 1
        return self._seen(), float(self.count), self.count % EPISODE == 0, False, {}

    def state_dict(self):
        return [self.first_seed, self.count]

    def load_state_dict(self, state):
        self.first_seed, self.count = state

    def _seen(self):
        return np.array([self.first_seed, self.count, self.level], np.float64)

    def _obey(self):
        for order in Path(self.orders).iterdir() if self.orders else ():
            try:
                order.unlink()
            except FileNotFoundError:  # another copy has taken it
                continue
            if order.name == "exit":
                os._exit(1)
            time.sleep(1000 * (order.name == "hang"))
            raise OSError("The simulator has tripped.")


class Clock(Algorithm):
    """It stores, with each step, the iteration that its weights are from, and its epsilon."""

    epsilon: Scheduled = Scheduled(0.02)

    def build(self):
        self.weight, self.iterations = nn.Parameter(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def rollout_step(self, time_step, state):
        ones = torch.ones_like(time_step.discount)
        info = {"version": self.iterations * ones, "epsilon": self.epsilon * ones}
        return AlgStep(ones.long(), info=info)

    def train_step(self, experience, state):
        return AlgStep(info=LossInfo({"weight": self.weight * experience.time_step.discount}))

    def after_iteration(self, experience):
        self.iterations += 1

    def phases(self):
        return [self.phase(source=Replay(8, 0.01, 0, unroll_length=4, replay_size=60_000))]


def replayed(run):
    """By stream, all that the replay holds, as a `[T, B]` experience."""
    rings = {name: ring for name, ring in run.learner.replay_buffer.rings.items() if len(ring)}
    return {
        name: ring.read(np.arange(ring.start, ring.stop)[:, None], np.arange(ring.width))
        for name, ring in sorted(rings.items())
    }


def count_cuts(run):
    """Check that each transition in the replay is one of a `Counter`. Returns the cut episodes."""
    cuts = 0
    for experience in replayed(run).values():
        steps = experience.time_step
        seed, count, _ = steps.observation.unbind(-1)
        moves = steps.step_type[:-1] != StepType.LAST
        assert (count[1:] == count[:-1] + 1)[moves].all()
        assert (seed[1:] == seed[:-1])[moves].all()
        assert (steps.reward[1:] == count[1:])[moves].all()
        assert (steps.discount[1:] == (count[1:] % EPISODE > 0))[moves].all()
        assert (steps.step_type[1:] != StepType.MID)[~moves].all()
        cuts += int((seed[1:] != seed[:-1]).any(1).sum())
    return cuts
