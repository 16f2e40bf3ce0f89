import copy

import pytest
import torch
from gymnasium import spaces
from torch import nn

from alfcore.algorithms import PPO
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.updates import LinearSchedule, set_progress
from tests.toys import Reinforce, assert_close

SPECS = TensorSpec(3), BoundedTensorSpec((), torch.int64)


class OwnConstructor(Reinforce):
    def __init__(self, observation_spec, action_spec, **options):
        super().__init__(observation_spec, action_spec, **options)
        self.actor = nn.Linear(3, 2)


@pytest.mark.parametrize("kind", [PPO, OwnConstructor])
def test_the_seed_alone_decides_the_weights(kind):
    before = torch.get_rng_state()
    one, other = kind(*SPECS), kind(*SPECS, seed=1)
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(1)
    assert_close(one.state_dict(), kind(*SPECS, seed=0).state_dict())
    assert not torch.equal(*(next(agent.actor.parameters()) for agent in (one, other)))


def test_a_scheduled_option_is_a_tensor_that_follows_its_setting():
    class Slow(PPO):
        clip = LinearSchedule(0.5)

    agent = Slow(*SPECS)
    clip, twin = agent.clip, copy.deepcopy(agent)
    set_progress(agent, 0.5)
    assert (clip, twin.clip, PPO(*SPECS).clip) == (0.25, 0.5, 0.2)
    agent.clip = lambda progress: 4 * progress
    assert clip == 2
    agent.clip *= 0.5
    set_progress(agent, 1)
    assert clip == 1
    with pytest.raises(AttributeError, match="epochs is fixed once Slow is built"):
        agent.epochs = 3
    with pytest.raises(ValueError, match="clip must be a number of at least 0"):
        agent.clip = LinearSchedule(0, -1)


def test_training_state_is_what_acting_stored_and_zeros_beyond():
    agent = Reinforce(*SPECS)
    agent.train_state_spec = {"actor": TensorSpec(()), "critic": TensorSpec(())}
    assert_close(
        agent.initial_train_state({"actor": torch.ones(2)}, 2),
        {"actor": torch.ones(2), "critic": torch.zeros(2)},
    )


@pytest.mark.parametrize(
    ("specs", "options", "message"),
    [
        (
            SPECS,
            {"learning_rat": 1},
            "PPO has no option 'learning_rat'. Did you mean 'learning_rate'",
        ),
        (SPECS, {"gamma": 1.1}, "gamma must be a number from 0 to 1"),
        (SPECS, {"memory": "LSTM"}, "memory must be 'lstm' or 'gru'"),
        (SPECS, {"hidden_sizes": 64}, "hidden_sizes must be a list"),
        (SPECS, {"seed": -1}, "seed must be"),
        (SPECS, {"critic_only": ["x"]}, "no path 'x'"),
        (SPECS, {"heads": "deterministic"}, "no density"),
        ((spaces.Dict(), SPECS[1]), {}, "Gymnasium space"),
        (({"a": (3,)}, SPECS[1]), {}, "observation_spec.a.0 must be a TensorSpec"),
        (
            (SPECS[0], {"count": TensorSpec((), torch.int64)}),
            {},
            "action.count: A categorical head needs",
        ),
    ],
)
def test_bad_arguments_are_refused_by_name(specs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PPO(*specs, **options)
