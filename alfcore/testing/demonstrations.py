"""Datasets for the algorithms that learn from one."""

from typing import Any, ClassVar

import torch

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.data import Dataset
from alfcore.distributions import RandomActions
from alfcore.environments import AlfEnvironment
from alfcore.environments.functional import FunctionalBatch
from alfcore.nest import Nest
from alfcore.steps import AlgStep, TimeStep
from alfcore.testing.probes import Probe
from alfcore.training import record

_TRIES = 128


class _Demonstrator(Algorithm):
    """In a probe it takes the best of many random legal actions, and elsewhere any one."""

    takes_agents: ClassVar = True

    env: Any = None
    gamma: float = 0.99

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        env, draw = self.env, RandomActions(self.observation_spec, self.action_spec)
        if not (isinstance(env, FunctionalBatch) and isinstance(env.rules, Probe)):
            return AlgStep(draw(time_step.observation, env.batch_size))
        tries = [draw(time_step.observation, env.batch_size) for _ in range(_TRIES)]
        regrets = torch.stack([env.rules.regret(env.world.state, a, self.gamma) for a in tries])
        best = regrets.argmin(0), torch.arange(env.batch_size)
        return AlgStep(nest.index(nest.stack(tries), best))


def wants_data(algorithm: Algorithm) -> bool:
    return algorithm.learns_from != "environment"


def demonstrations(env: AlfEnvironment, episodes: int, gamma: float = 0.99) -> Dataset:
    options: dict[str, Any] = {"env": env, "gamma": gamma}
    teacher = _Demonstrator(env.observation_spec(), env.action_spec(), **options)
    return record(teacher, env, episodes)
