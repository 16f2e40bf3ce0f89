import math

import pytest
import torch

from alfcore import nest
from alfcore.algorithms import A2C, IMPALA, PPO, QREPS, REPS, TRPO
from alfcore.distributions import Categorical
from alfcore.training import Learner
from tests.on_paper import (
    CHOICE,
    DIAL,
    LINEAR,
    SEEN,
    TERMINATION,
    TIME_LIMIT,
    assert_rows,
    entropy,
    first_step,
    sequence,
    set_chances,
    set_layer,
    train_info,
    trained_by,
)

PLAIN = LINEAR | {"gamma": 0.5, "normalize_rewards": False}


def acted(agent, batch, *chances):
    """The batch with what the agent stores while it acts with these probabilities."""
    set_chances(agent.actor.heads, *chances)
    state = nest.stack([agent.initial_state(1)] * len(batch.valid))
    with torch.no_grad():  # without memory, all rows can act at once
        info = agent.rollout_step(batch.time_step, state).info
    return batch._replace(rollout_info=info, state=state)


def prepared(agent, batch, *chances):
    """As `acted`, with the advantages under V = s."""
    set_layer(agent.value_head, 1)
    with torch.no_grad():
        return agent.preprocess_experience(acted(agent, batch, *chances))


def with_advantages(actions, advantages):
    """V is 0 throughout, so with gae_lambda=0 each advantage is its reward."""
    return sequence([0] * (len(actions) + 1), actions, advantages)


@pytest.mark.parametrize("share_features", [False, True])
@pytest.mark.parametrize(
    ("ends", "advantages"),
    [
        # The TD errors are 3 + 1 - 1, 4 + 2 - 2 and 8 + 3 - 4, and gamma lambda is 1/4.
        ({}, [3 + 4 / 4 + 7 / 16, 4 + 7 / 4, 7]),
        ({3: TERMINATION}, [3 + 4 / 4 + 4 / 16, 4 + 4 / 4, 4]),
        ({2: TIME_LIMIT}, [3 + 4 / 4, 4]),
    ],
)
def test_the_critics_target_is_its_value_plus_the_generalised_advantage(
    ends, advantages, share_features
):
    agent = A2C(SEEN, CHOICE, gae_lambda=0.5, share_features=share_features, **PLAIN)
    targets = prepared(agent, sequence([1, 2, 4, 6], [0, 0, 0], [3, 4, 8], ends), 0.5, 0.5).extras
    assert_rows(targets.advantage, advantages)
    assert_rows(targets.value, [v + a for v, a in zip([1, 2, 4], advantages, strict=False)])


def test_rewards_are_divided_by_the_deviation_of_returns_and_reported_values_are_not():
    agent = A2C(SEEN, CHOICE, gamma=0.5, **LINEAR)
    agent.reward_normalizer.returns.deviation.fill_(4)
    batch = prepared(agent, sequence([1, 6], [0], [8]), 0.5, 0.5)
    assert_rows(batch.extras.advantage, [8 / 4 + 0.5 * 6 - 1])
    assert agent.value(first_step(3), agent.initial_state(1)).item() == 4 * 3


def test_a2c_weighs_each_log_probability_by_its_raw_advantage():
    agent = A2C(SEEN, CHOICE, gae_lambda=0, **PLAIN)
    # V is 2 throughout, so each advantage is the reward plus 0.5 * 2 - 2.
    batch = prepared(agent, sequence([2, 2, 2], [0, 1], [4, -1]), 0.8, 0.2)
    loss = train_info(agent, batch).losses["policy"]
    assert_rows(loss, [-3 * math.log(0.8), 2 * math.log(0.2)])
    assert trained_by(loss, agent) == {"actor"}


@pytest.mark.parametrize("kind", [A2C, PPO])
def test_the_value_error_and_the_present_entropy_count_by_their_weights(kind):
    weights = {"value_weight": 0.3, "entropy_weight": 0.1} | ({"barrier": 0} if kind is PPO else {})
    agent = kind(SEEN, CHOICE, gae_lambda=0, **PLAIN | weights)
    batch = prepared(agent, sequence([1, 2, 4], [0, 1], [3, 4]), 0.5, 0.5)  # targets 4 and 6
    set_layer(agent.value_head, 5), set_chances(agent.actor.heads, 0.8, 0.2)
    losses = train_info(agent, batch).losses
    assert losses.keys() == {"policy", "value", "entropy"}
    assert_rows(losses["value"], [0.3 * (5 - 4) ** 2, 0.3 * (10 - 6) ** 2])
    assert_rows(losses["entropy"], [-0.1 * entropy(0.8, 0.2)] * 2)
    assert trained_by(losses["value"], agent) == {"value_head"}
    assert trained_by(losses["entropy"], agent) == {"actor"}


@pytest.mark.parametrize("rare", [0.2, 1e-6])
def test_ppos_barrier_pulls_on_a_choice_however_rare_it_is(rare):
    agent = PPO(SEEN, CHOICE, entropy_weight=0.1, barrier=3, **PLAIN)
    batch = prepared(agent, sequence([0, 0], [0], [0]), 1 - rare, rare)
    losses, metrics, _ = train_info(agent, batch)
    loss = losses["entropy"] + 0.1 * metrics["entropy"]
    assert_rows(loss, [0.3 * (math.log(0.5 / rare) + math.log(0.5 / (1 - rare))) / 2])
    loss[0].backward()
    slope = agent.actor.heads.heads[0].logits.bias.grad[1].item()
    assert slope == pytest.approx(0.3 * (rare - 0.5), rel=1e-4)


def test_the_barrier_leaves_out_masked_choices():
    policy = Categorical(torch.tensor([1.0, 3, 7]).log(), mask=torch.tensor([True, True, False]))
    assert policy.kl_from_uniform().item() == pytest.approx((math.log(2) + math.log(2 / 3)) / 2)


def test_normalised_values_keep_their_predictions_and_their_loss_is_in_deviations():
    agent = PPO(SEEN, CHOICE, gae_lambda=0, value_weight=1, normalize_values=True, **PLAIN)
    set_layer(agent.value_head.layer, 1)
    batch = acted(agent, sequence([1, 2, 4], [0, 1], [3, 22]), 0.5, 0.5)  # targets 4 and 24
    with torch.no_grad():
        agent.after_iteration(batch)
        batch = agent.preprocess_experience(batch)
    assert (agent.value_head.mean, agent.value_head.deviation) == (14, 10)
    assert agent.value(first_step(3), agent.initial_state(1)).item() == pytest.approx(3)
    assert_rows(train_info(agent, batch).losses["value"], [0.3**2, 2.2**2])


# From (0.5, 0.5) to (0.8, 0.2), the KL divergence is 0.223.
@pytest.mark.parametrize(("desired_kl", "factor"), [(0.11, 1 / 1.5), (0.12, 1), (0.45, 1.5)])
def test_the_rate_is_steered_towards_the_desired_kl_within_limits(desired_kl, factor):
    agent = PPO(SEEN, CHOICE, desired_kl=desired_kl, learning_rate=0.3, optimizer="sgd", **PLAIN)
    batch = acted(agent, sequence([0, 0], [0], [0]), 0.5, 0.5)
    set_chances(agent.actor.heads, 0.8, 0.2)
    [update], weight = agent.phases()[0].updates, torch.zeros(1)
    with torch.no_grad():
        agent.after_iteration(batch)
        update.rule.apply([weight], [torch.full((1,), 0.1)], update.rule.initial_state([weight]))
        assert weight.item() == pytest.approx(-0.03 * factor)
        for _ in range(9):
            agent.after_iteration(batch)
    limit = {1 / 1.5: 0.03, 1: 0.3, 1.5: 3}[factor]
    assert agent.logged_learning_rates() == {"learning_rate": pytest.approx(limit)}


@pytest.mark.parametrize(
    ("clip", "ratios", "clipped"), [(0.3, [1.3, 1.6, 0.4, 0.7], 1), (0.7, [1.6, 1.6, 0.4, 0.4], 0)]
)
def test_ppo_clips_the_ratio_only_where_that_lowers_the_gain(clip, ratios, clipped):
    agent = PPO(SEEN, CHOICE, clip=clip, gae_lambda=0, normalize_advantages=False, **PLAIN)
    advantages = [3, -2, 3, -2]
    batch = prepared(agent, with_advantages([0, 0, 1, 1], advantages), 0.5, 0.5)
    set_chances(agent.actor.heads, 0.8, 0.2)  # so the ratios are 1.6, 1.6, 0.4 and 0.4
    losses, metrics, _ = train_info(agent, batch)
    assert_rows(losses["policy"], [-r * a for r, a in zip(ratios, advantages, strict=True)])
    assert_rows(metrics["clip_fraction"].float(), [clipped] * 4)


def test_ppos_penalty_is_the_divergence_from_the_policy_that_acted():
    agent = PPO(SEEN, CHOICE, kl_weight=3.0, **PLAIN)
    batch = prepared(agent, with_advantages([0, 1], [1, 2]), 0.9, 0.1)
    set_chances(agent.actor.heads, 0.6, 0.4)
    loss = train_info(agent, batch).losses["kl"]
    assert_rows(loss, [3 * (0.9 * math.log(0.9 / 0.6) + 0.1 * math.log(0.1 / 0.4))] * 2)
    assert trained_by(loss, agent) == {"actor"}


def test_ppo_standardises_the_advantages_of_valid_steps_and_leaves_the_critics_target():
    agent = PPO(SEEN, CHOICE, gae_lambda=0, **PLAIN)
    targets = prepared(agent, with_advantages([0, 1], [1, 7]), 0.5, 0.5).extras
    assert_rows(targets.advantage, [(1 - 4) / 3, (7 - 4) / 3])
    assert_rows(targets.value, [1, 7])


@pytest.mark.parametrize(
    ("max_kl", "kl", "stops"), [(0.1, 0.09, False), (0.1, 0.11, True), (None, 9.0, False)]
)
def test_ppo_stops_as_soon_as_the_divergence_passes_max_kl(max_kl, kl, stops):
    [phase] = PPO(SEEN, CHOICE, max_kl=max_kl).phases()
    assert bool(phase.stop and phase.stop({"kl": kl})) == stops


def test_trpo_gains_the_unclipped_ratio_times_the_standardised_advantage():
    agent = TRPO(SEEN, CHOICE, gae_lambda=0, entropy_weight=0.1, value_weight=0.3, **PLAIN)
    batch = prepared(agent, with_advantages([0, 1], [1, 7]), 0.5, 0.5)  # standardised: -1 and 1
    set_chances(agent.actor.heads, 0.8, 0.2), set_layer(agent.value_head, bias=3)
    losses, metrics, _ = train_info(agent, batch, "policy_step")
    assert_rows(losses["policy"], [1.6, -0.4])
    assert_rows(losses["entropy"], [-0.1 * entropy(0.8, 0.2)] * 2)
    assert_rows(metrics["kl"], [0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2)] * 2)
    [(name, loss)] = train_info(agent, batch).losses.items()
    assert name == "value"
    assert_rows(loss, [0.3 * (3 - 1) ** 2, 0.3 * (3 - 7) ** 2])


@pytest.mark.parametrize(("max_kl", "damping"), [(0.02, 0.0), (0.05, 0.3)])
def test_trpos_step_is_as_long_as_the_damped_curvature_allows(max_kl, damping):
    agent = TRPO(SEEN, CHOICE, max_kl=max_kl, damping=damping, gae_lambda=0, **PLAIN)
    set_layer(agent.value_head)
    Learner(agent).learn(acted(agent, with_advantages([0, 1], [1, 7]), 0.5, 0.5))
    # Along (-d, d) the Fisher matrix is 1/2, so the modelled divergence is (1/2 + damping) d^2.
    worse, better = agent.actor.heads.heads[0].logits.bias.tolist()
    assert (better - worse) / 2 == pytest.approx(math.sqrt(max_kl / (0.5 + damping)), rel=1e-3)


@pytest.mark.parametrize(
    ("reward", "end", "mass", "onwards"),
    [
        # V goes from 1 to 4, and eta is 2.
        (0.5, TIME_LIMIT, math.exp(2 * (0.5 + 2 - 1)), 2),
        (0.5, TERMINATION, math.exp(2 * (0.5 - 1)), 0),
        (3, TIME_LIMIT, math.exp(5) * (1 + 3), 2),  # the exponent 8 is on the tangent at 5
    ],
)
def test_the_dual_of_reps_is_exponential_in_the_td_error(reward, end, mass, onwards):
    agent = REPS(SEEN, CHOICE, eta=2, **PLAIN)
    set_layer(agent.value_head, 1)
    loss = train_info(agent, sequence([1, 4], [0], [reward], {1: end})).losses["dual"]
    assert_rows(loss, [(mass - 1) / 2 + 1 - onwards])


def test_the_dual_of_reps_has_a_slope_through_both_values():
    agent = REPS(SEEN, CHOICE, eta=2, **PLAIN)
    set_layer(agent.value_head, 1)
    train_info(agent, sequence([1, 6], [0], [-1.5])).losses["dual"][0].backward()
    # With V = w s the TD error is 2 w - 1.5, and the dual is (exp(4 w - 3) - 1) / 2 - 2 w.
    assert agent.value_head.weight.grad.item() == pytest.approx(2 * math.e - 2)


def test_reps_imitates_by_weights_that_are_exponential_in_the_td_error_and_average_1():
    agent = REPS(SEEN, CHOICE, eta=math.log(3), entropy_weight=0.1, **PLAIN)
    set_layer(agent.value_head, 1)
    batch = acted(agent, sequence([1, 2, 8], [0, 1], [2, -1]), 0.5, 0.5)  # TD errors 2 and 1
    with torch.no_grad():
        batch = agent.weigh(batch)
    assert_rows(batch.extras, [1.5, 0.5, 0])
    set_chances(agent.actor.heads, 0.8, 0.2)
    losses, kl = train_info(agent, batch, "policy_step").losses, math.log(1.25)
    assert_rows(losses["policy"], [kl - 0.5 * math.log(0.8), kl + 0.5 * math.log(0.2)])
    assert_rows(losses["entropy"], [-0.1 * entropy(0.8, 0.2)] * 2)


def test_qreps_takes_the_td_error_from_q_and_weighs_by_q_less_its_soft_maximum():
    agent = QREPS(SEEN, CHOICE, eta=2, **PLAIN)
    set_layer(agent.q.members[0][-1], [[1], [0], [0]], [0.5, -0.5, 0.5])  # Q = s + a
    batch = acted(agent, sequence([1, 2, 4], [0, 1], [0.25, 0.5]), 0.75, 0.25)
    set_chances(agent.actor.heads, 0.1, 0.9)  # V stays that of the policy that acted
    soft = math.log(0.75 + 0.25 * math.exp(2)) / 2  # V = s + soft
    one, two, four = (s + soft for s in (1, 2, 4))
    assert_rows(
        train_info(agent, batch).losses["dual"],
        [
            math.expm1(2 * (0.25 + two / 2 - 1)) / 2 + one - two / 2,
            math.expm1(2 * (0.5 + four / 2 - 3)) / 2 + two - four / 2,
        ],
    )
    mean = (1 + math.exp(2)) / 2
    assert_rows(agent.weigh(batch).extras, [1 / mean, math.exp(2) / mean, 0])


def test_the_soft_value_of_continuous_actions_is_the_log_of_a_mean_over_draws():
    agent = QREPS(SEEN, DIAL, eta=4, action_samples=20_000, **PLAIN)
    set_layer(agent.q.members[0][-1], [1, 1])  # Q = s + u
    set_layer((head := agent.actor.heads.heads[0]).loc)
    head.log_scale.data.fill_(math.log(0.2))
    # For a normal u, log E exp(eta u) / eta is eta sigma^2 / 2.
    value = agent.value(first_step(3), agent.initial_state(1))
    assert value.item() == pytest.approx(3 + 4 * 0.2**2 / 2, abs=0.006)


@pytest.mark.parametrize("kind", [A2C, PPO, TRPO])
def test_with_an_entropy_reward_the_critic_fits_the_entropy_regularised_return(kind):
    agent = kind(SEEN, CHOICE, entropy_reward=2, gae_lambda=1, **PLAIN)
    batch = acted(agent, sequence([0, 0, 8], [0, 1], [1, 3]), 0.5, 0.5)
    chances = torch.tensor([[[0.5, 0.5]], [[0.9, 0.1]], [[0.99, 0.01]]])
    info = batch.rollout_info._replace(policy=Categorical(chances.log(), CHOICE))
    set_layer(agent.value_head, 1)
    targets = agent.preprocess_experience(batch._replace(rollout_info=info)).extras.value
    second = 3 + 2 * entropy(0.9, 0.1) + 0.5 * 8
    assert_rows(targets, [1 + 2 * entropy(0.5, 0.5) + 0.5 * second, second])


def test_impala_weighs_its_errors_by_the_capped_ratios_of_its_present_policy():
    agent = IMPALA(SEEN, CHOICE, gae_lambda=1.0, value_weight=1.0, entropy_weight=0.0, **PLAIN)
    batch = prepared(agent, sequence([1, 2, 4, 6], [0, 1, 0], [3, 4, 8]), 0.5, 0.5)
    set_chances(agent.actor.heads, 0.25, 0.75)
    losses = train_info(agent, batch).losses

    # The ratios are 1/2, 3/2 (capped at 1) and 1/2, and the TD errors 3, 4 and 7.
    last = 7 / 2
    middle = 4 + last / 2
    advantages = [(3 + middle / 2) / 2, middle, last]
    chances = [0.25, 0.75, 0.25]
    assert_rows(
        losses["policy"], [-math.log(p) * a for p, a in zip(chances, advantages, strict=True)]
    )
    assert_rows(losses["value"], [a**2 for a in advantages])
    assert trained_by(losses["policy"], agent) == {"actor"}
    assert trained_by(losses["value"], agent) == {"value_head"}
