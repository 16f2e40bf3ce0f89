"""The algorithms of the guides are right, and get every feature with no code of their own."""

import math
from functools import partial

import pytest
import torch

import alfcore
from alfcore import testing
from alfcore.algorithms import Agent
from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.specs import BoundedTensorSpec, TensorSpec
from examples.c51 import C51
from examples.curiosity import Curiosity


class Lock(FunctionalEnvironment):
    """Twelve right digits in a row pay 1, and a wrong one starts again."""

    observation_spec = BoundedTensorSpec((), torch.int64, 0, 12)
    action_spec = BoundedTensorSpec((), torch.int64, 0, 2)
    max_episode_steps = 24

    def reset(self, batch_size):
        return torch.zeros(batch_size, dtype=torch.int64)

    def step(self, state, action):
        state = (state + 1) * (action == (state * state + state // 2) % 3)
        return Transition(state, (state == 12).float(), state == 12)
