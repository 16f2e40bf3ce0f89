import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given

from alfcore import make_env, nest
from alfcore.environments import gym_space_from_tensor_spec, tensor_spec_from_gym_space
from alfcore.specs import BoundedTensorSpec, sample_from_spec, validate
from alfcore.testing.strategies import gym_spaces
from tests.toys import Echo


@given(gym_spaces())
def test_a_spec_survives_the_trip_through_its_space(space):
    spec = tensor_spec_from_gym_space(space)
    assert tensor_spec_from_gym_space(gym_space_from_tensor_spec(spec)) == spec


@given(gym_spaces(), gym_spaces())
def test_any_spaces_pass_through_the_adapter_unharmed(observation_space, action_space):
    raw = Echo(observation_space, action_space, length=2)
    env = make_env(raw, seed=0)
    env.reset()
    for _ in range(4):
        action = sample_from_spec(env.action_spec(), 1)
        step = env.step(action)
        validate(step, env.time_step_spec(), 1)
        pairs = [(step.observation, raw.observations[-1])]
        pairs += (
            []
            if step.is_first()
            else [(action, raw.actions[-1]), (step.prev_action, raw.actions[-1])]
        )
        for ours, theirs in pairs:
            nest.map_structure(
                lambda a, b: np.testing.assert_allclose(a[0], b, rtol=1e-6), ours, theirs
            )


@pytest.mark.parametrize(
    ("space", "spec"),
    [
        (spaces.Discrete(3, start=-1), BoundedTensorSpec((), torch.int64, -1, 1)),
        (spaces.MultiDiscrete([2, 3], start=[1, 1]), BoundedTensorSpec(2, torch.int64, 1, [2, 3])),
        (spaces.MultiBinary(3), BoundedTensorSpec(3, torch.int8)),
        (spaces.Box(0, 255, (4, 4), np.uint8), BoundedTensorSpec((4, 4), torch.uint8, 0, 255)),
        (spaces.Box(-np.inf, 2, (2,)), BoundedTensorSpec(2, torch.float32, -np.inf, 2)),
    ],
)
def test_known_pairs(space, spec):
    assert tensor_spec_from_gym_space(space) == spec
    assert gym_space_from_tensor_spec(spec) == space


def test_text_is_refused_until_it_is_dropped():
    inner = spaces.Tuple([spaces.Text(5), spaces.Discrete(2)])
    space = spaces.Dict(note=spaces.Text(5), inner=inner)
    with pytest.raises(TypeError, match=r"Text space at 'inner.0'.*drop=\['inner.0'\]"):
        tensor_spec_from_gym_space(space, drop=["note"])
    with pytest.raises(ValueError, match="no path 'nope'"):
        tensor_spec_from_gym_space(space, drop=["nope"])
    raw = Echo(space, spaces.Discrete(2))
    observation = make_env(raw, drop=["note", "inner.0"]).reset().observation
    assert observation == {"inner": ((), raw.observations[0]["inner"][1])}
