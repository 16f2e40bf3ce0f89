from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import alfcore
from alfcore import nest, testing
from alfcore.algorithms import Agent
from alfcore.specs import BoundedTensorSpec
from alfcore.testing import strategies
from c51 import C51
from curiosity import Curiosity
from forager import Forager


def test_the_forager_keeps_to_its_spaces():
    testing.check_environment(Forager, info_keys=["picked"])


@pytest.mark.parametrize("memory", [None, "gru"])
def test_c51_keeps_the_contract(memory):
    testing.check_algorithm(partial(C51, memory=memory), skip=["learning"])


@pytest.mark.parametrize("probe", [testing.DiscountProbe(), testing.MaskProbe()])
def test_c51_learns(probe):
    testing.check_learns(partial(C51, value_limit=2), probe)


def test_curiosity_keeps_the_contract_on_the_foragers_specs():
    env, make = alfcore.make_env(Forager), partial(Agent, reward=Curiosity, memory="gru")
    testing.check_algorithm(make, env.observation_spec(), env.action_spec(), skip=["learning"])


@settings(max_examples=20, deadline=None)
@given(st.data(), strategies.nests(strategies.tensor_specs()).filter(nest.flatten))
def test_together_they_act_on_any_observation(data, observation_spec):
    action_spec = BoundedTensorSpec((), torch.int64, -1, 1)
    agent = Agent(observation_spec, action_spec, reward=Curiosity, controller=C51)
    observation = data.draw(strategies.values(observation_spec, batch_size=1))
    step = alfcore.restart(observation, action_spec)
    action, _, _ = agent.predict_step(step, agent.initial_state(1))
    testing.assert_matches_spec(action, action_spec)
