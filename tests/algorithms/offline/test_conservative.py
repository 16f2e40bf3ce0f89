import itertools
import math
from functools import partial

import pytest
import torch

import alfcore
from alfcore import testing
from alfcore.algorithms import CQL, RLPD, ReBRAC
from alfcore.data import Dataset, Episode
from alfcore.networks import ActionValues, CategoricalValue, QuantileValue
from alfcore.specs import BoundedTensorSpec, TensorSpec
from tests.on_paper import (
    CHOICE,
    DIAL,
    LINEAR,
    SEEN,
    TERMINATION,
    TIME_LIMIT,
    assert_rows,
    first_step,
    sequence,
    set_critics,
    set_layer,
    set_q,
    train_info,
    trained_by,
)


def rebrac():
    """Both actors take u = 0.5, which is the action 4. The lower target critic is Q = s + 2 u."""
    options = {"actor_penalty": 2, "critic_penalty": 4, "critic_backbone": None, "target_noise": 0}
    agent = ReBRAC(SEEN, DIAL, gamma=0.5, **options, **LINEAR)
    for actor in (agent.actor, agent.target_actor.network):
        set_layer(actor.heads.heads[0].value, 0, math.atanh(0.5))
    set_critics(agent.critic, (0, 0, 9), (1, 2, 0))
    set_critics(agent.target.network, (0, 0, 50), (1, 2, 0))
    return agent


@pytest.mark.parametrize(
    ("ends", "target"),
    [
        ({}, 1 + 0.5 * (7 - 4 * 1.5**2)),  # the recorded next action is u = -1
        ({1: TIME_LIMIT}, 1 + 0.5 * 7),  # and here there is none
        ({1: TERMINATION}, 1),
    ],
)
def test_rebracs_target_falls_with_the_distance_from_the_next_recorded_action(ends, target):
    loss = train_info(rebrac(), sequence([2, 6, 0], [3.0, 1.0], [1, 0], ends)).losses["critic"]
    assert_rows(loss, [(9 - target) ** 2 / 2 + (2 - target) ** 2 / 2])


def test_rebracs_actor_weighs_its_distance_against_the_lower_q_over_its_mean_size():
    agent, batch = rebrac(), sequence([2, 4, 1000, 0], [3.0, 1.0, 3.0], [0, 0, 0], {2: TIME_LIMIT})
    loss = train_info(agent, batch, "actor_step").losses["actor"]
    assert_rows(loss, [2 * 0.5**2 - 3 / 4, 2 * 1.5**2 - 5 / 4])  # Q is 3 and 5
    assert trained_by(loss, agent) == {"actor"}
    loss[0].backward()
    slope = agent.actor.heads.heads[0].value.bias.grad.item()
    assert slope == pytest.approx((2 * 2 * 0.5 - 2 / 4) * (1 - 0.5**2))  # the size is a constant


@pytest.mark.parametrize(
    ("mask", "gap"), [([True, True], math.log(math.e + math.e**3) - 1), ([True, False], 0)]
)
def test_cql_adds_the_exact_gap_over_the_legal_choices_to_sacs_loss(mask, gap):
    spec = {"seen": SEEN, "action_mask": TensorSpec(2, torch.bool)}
    batch = sequence([0, 0], [0], [5], {1: TERMINATION})
    observation = {"seen": batch.time_step.observation, "action_mask": torch.tensor([[mask]] * 2)}
    batch = batch._replace(time_step=batch.time_step._replace(observation=observation))
    agent = CQL(spec, CHOICE, critics=1, conservatism=3, **LINEAR)
    set_q(agent.critic, 0, [2, -1, 1])  # a value and two advantages: Q is 1 and 3
    loss = train_info(agent, batch).losses["critic"]
    assert_rows(loss, [(1 - 5) ** 2 / 2 + 3 * gap])
    assert trained_by(loss, agent) == {"critic"}


def test_cqls_soft_maximum_over_continuous_actions_is_the_integral():
    agent = CQL(SEEN, DIAL, action_samples=20_000, **LINEAR)
    set_critics(agent.critic, (0, 2, 0), (0, 2, 7))  # Q = a - 3, and the same shifted
    set_layer(agent.actor.heads.heads[0].pair, 0, [0.3, 0.0])
    info = train_info(agent, sequence([0, 0], [4.0], [0]))
    integral = math.exp(2) - math.exp(-2)
    assert info.metrics["gap"].item() == pytest.approx(math.log(integral) - 1, abs=0.02)
    assert trained_by(info.losses["critic"], agent) == {"critic"}


@pytest.mark.parametrize("head", [None, QuantileValue(3), CategoricalValue(-2, 2, atoms=5)])
def test_the_soft_maximum_equals_brute_force_over_all_combinations(head):
    spec = {"gears": BoundedTensorSpec(2, torch.int64, 0, [1, 2]), "gas": DIAL, "horn": CHOICE}
    values, features = ActionValues(3, spec, members=2, head=head), 3 * torch.randn(4, 3)
    gas, may_honk = DIAL.sample(4), torch.tensor([[True, False]]).expand(4, 2)
    each = [
        values.of(
            features, {"gears": torch.tensor([gears] * 4), "gas": gas, "horn": CHOICE.zeros(4)}
        )
        for gears in itertools.product(range(2), range(3))
    ]
    found = values.soft_maximum(features, [gas], [None, None, may_honk])
    torch.testing.assert_close(found, torch.stack(each).logsumexp(0))


@pytest.mark.parametrize(("kind", "weight"), [(CQL, "conservatism"), (ReBRAC, "actor_penalty")])
def test_its_penalty_keeps_it_from_following_a_slope_out_of_the_data(kind, weight):
    actions = torch.linspace(1.6, 2.4, 50).tolist()
    episodes = [Episode([[0.0], [0.0]], [[a]], [a], [True]) for a in actions]
    data = Dataset.from_episodes(episodes, SEEN, DIAL)

    def learned(penalty):
        options = {"hidden_sizes": [32], "batch_size": 32, "learning_rate": 0.02, weight: penalty}
        agent = kind(SEEN, DIAL, critic_backbone=None, **options)
        alfcore.train(agent, data=data, steps=250, progress=False, compile=False)
        return agent.predict_step(first_step(0), agent.initial_state(1)).output.item()

    assert 2 < learned(2) < 2.7
    assert not 1.3 < learned(0) < 2.7


@pytest.mark.parametrize(
    ("kind", "probe"),
    [
        (ReBRAC, testing.PolicyProbe(DIAL)),
        (CQL, testing.PolicyProbe()),
        (RLPD, testing.PolicyProbe(DIAL)),
    ],
)
def test_it_learns(kind, probe):
    options = {"hidden_sizes": [32], "batch_size": 32, "warmup_steps": 100, "learning_rate": 0.01}
    testing.check_learns(partial(kind, **options), probe, steps=3000)
