import math

import pytest

from alfcore.algorithms import BC, IQL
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
    set_chances,
    set_critics,
    set_layer,
    train_info,
    trained_by,
)


def surprise(action, mean):
    """Minus the log density of a normal with the deviation 2, which is half of DIAL's range."""
    return ((action - mean) / 2) ** 2 / 2 + math.log(2 * math.sqrt(2 * math.pi))


def test_bc_loses_the_surprise_of_each_recorded_choice_whatever_it_earned():
    agent = BC(SEEN, CHOICE, **LINEAR)
    set_chances(agent.actor.heads, 0.8, 0.2)
    loss = train_info(agent, sequence([0] * 3, [0, 1], [5, -5])).losses["action"]
    assert_rows(loss, [-math.log(0.8), -math.log(0.2)])


def test_bc_pairs_each_action_with_the_observation_that_it_was_taken_on():
    agent = BC(SEEN, DIAL, **LINEAR)
    set_layer(agent.actor.heads.heads[0].loc, 0.5)  # the mean is 3 + s
    loss = train_info(agent, sequence([1, -1, 0], [2.0, 5.0], [0, 0])).losses["action"]
    assert_rows(loss, [surprise(2, 4), surprise(5, 2)])
    assert [agent.predict_step(first_step(s), ()).output.item() for s in (1, 9)] == [4, 5]


def iql(order=1):
    """V = s, and the lower target is Q = s + 2 u, so an advantage is 2 u = a - 3."""
    agent = IQL(SEEN, DIAL, gamma=0.5, expectile=0.7, advantage_weight=0.5, max_weight=2, **LINEAR)
    set_layer(agent.state_value[0], 1), set_layer(agent.actor.heads.heads[0].loc, 0.5)
    set_critics(agent.critic, (0, 0, -1), (1, 2, 1))
    set_critics(agent.target.network, *[(1, 2, 0), (0, 0, 50)][::order])
    return agent


@pytest.mark.parametrize("order", [1, -1])
def test_iqls_expectile_and_capped_weights_go_by_the_lower_target_critic(order):
    batch = sequence([1, -1, 2, 0], [1.0, 4.0, 5.0], [0, 0, 0])  # advantages -2, 1 and 2
    losses = train_info(iql(order), batch).losses
    assert_rows(losses["value"], [0.3 * 4, 0.7 * 1, 0.7 * 4])
    assert_rows(
        losses["actor"],
        [math.exp(-1) * surprise(1, 4), math.exp(0.5) * surprise(4, 2), 2 * surprise(5, 5)],
    )


@pytest.mark.parametrize(("end", "target"), [(TIME_LIMIT, 4 + 0.5 * 6), (TERMINATION, 4)])
def test_both_of_iqls_critics_fit_the_reward_plus_the_next_state_value(end, target):
    loss = train_info(iql(), sequence([1, 6], [4.0], [4], {1: end})).losses["critic"]
    assert_rows(loss, [(-1 - target) ** 2 / 2 + (3 - target) ** 2 / 2])


def test_each_of_iqls_losses_trains_its_own_network_alone():
    losses = train_info(agent := iql(), sequence([2, 6], [4.0], [4])).losses
    trained = {name: trained_by(loss, agent) for name, loss in losses.items()}
    assert trained == {"critic": {"critic"}, "value": {"state_value"}, "actor": {"actor"}}
