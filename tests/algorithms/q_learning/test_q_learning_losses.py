import math

import pytest
import torch

from alfcore.algorithms import (
    DDPG,
    DQN,
    SAC,
    TD3,
    CorrectedMonteCarloQ,
    MonteCarloQ,
    QTOpt,
    SupervisedQ,
)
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

PLAIN = LINEAR | {"gamma": 0.5}
MANY = 40_000  # copies of a step, for a mean over noise


@pytest.mark.parametrize(
    ("huber_delta", "expected"), [(None, [0.5, 12.5, 8]), (2.0, [0.5, 2 * (5 - 1), 2 * (4 - 1)])]
)
def test_dqns_errors_count_linearly_beyond_huber_delta(huber_delta, expected):
    agent = DQN(SEEN, CHOICE, huber_delta=huber_delta, n_step=1, dueling=False, **PLAIN)
    set_q(agent.critic, 0, 0), set_q(agent.target.network, 0, 0)
    info = train_info(agent, sequence([0] * 4, [0, 0, 0], [1, 5, -4]))
    assert_rows(info.losses["value"], expected)
    assert_rows(info.priority, [1, 5, 4])


@pytest.mark.parametrize(("double_q", "bootstrap"), [(True, 6), (False, 10)])
def test_double_q_chooses_on_the_next_observation_and_fits_the_action_taken(double_q, bootstrap):
    agent = DQN(SEEN, CHOICE, double_q=double_q, n_step=1, dueling=False, **PLAIN)
    set_q(agent.critic, [[1], [-1]], 0)  # it prefers 1 on the first observation, and then 0
    set_q(agent.target.network, [[3], [5]], 0)
    loss = train_info(agent, sequence([-1, 2], [0], [1])).losses["value"]
    assert_rows(loss, [(-1 - (1 + 0.5 * bootstrap)) ** 2 / 2])
    loss.backward()
    slope = agent.critic.values.members[0][-1].bias.grad
    assert slope.tolist() == [-1 - (1 + 0.5 * bootstrap), 0]


@pytest.mark.parametrize(("kind", "options"), [(DQN, {"n_step": 1}), (SAC, {"critics": 1})])
def test_the_next_action_obeys_the_next_observations_mask(kind, options):
    spec = {"seen": SEEN, "action_mask": TensorSpec(2, torch.bool)}
    agent = kind(spec, CHOICE, **PLAIN | options)
    # Dueling heads give a value and two advantages. Choice 1 is better, but is then masked.
    set_q(agent.critic, 0, [1, -1, 1])
    set_q(agent.target.network, 0, [14, -10, 10])
    batch = sequence([0, 0], [0], [1])
    masks = torch.tensor([[[True, True]], [[True, False]]])
    observation = {"seen": batch.time_step.observation, "action_mask": masks}
    batch = batch._replace(time_step=batch.time_step._replace(observation=observation))
    assert_rows(train_info(agent, batch).priority, [1 + 0.5 * 4])


def test_dueling_adds_advantages_less_their_mean_to_the_value():
    agent = DQN(SEEN, CHOICE, n_step=1, **PLAIN)
    set_q(agent.critic, 0, [10, 1, 5]), set_q(agent.target.network, 0, 0)
    assert_rows(train_info(agent, sequence([0] * 3, [0, 1], [0, 0])).priority, [10 - 2, 10 + 2])
    assert agent.value(first_step(0), ()).item() == 12


def test_epsilon_is_spread_evenly_over_all_choices_and_evaluation_is_greedy():
    agent = DQN(SEEN, BoundedTensorSpec((), torch.int64, 0, 3), epsilon=0.4, dueling=False, **PLAIN)
    set_q(agent.critic, 0, [0, 1, 3, 2])
    step = first_step(0, MANY)
    shares = agent.rollout_step(step, ()).output.bincount() / MANY
    assert shares.tolist() == pytest.approx([0.1, 0.1, 0.7, 0.1], abs=0.01)
    assert (agent.predict_step(step, ()).output == 2).all()


def test_qtopt_explores_uniformly_within_the_bounds():
    agent = QTOpt(SEEN, DIAL, epsilon=0.4, **PLAIN)
    set_critics(agent.critic, (0, -1, 0))  # so the best action is 1
    action = agent.rollout_step(first_step(0, 4000), ()).output
    shares = action.histc(4, 1, 5) / 4000
    assert shares.tolist() == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.02)


def test_qtopt_without_double_q_bootstraps_from_the_targets_own_best():
    agent = QTOpt(SEEN, DIAL, double_q=False, **PLAIN)
    set_critics(agent.critic, (0, 1, 0)), set_critics(agent.target.network, (2, -3, 0))
    error = train_info(agent, sequence([0, 4], [4.0], [1])).priority
    assert error.item() == pytest.approx(1 + 0.5 * (2 * 4 + 3) - 0.5, abs=0.03)


def test_monte_carlo_q_bootstraps_at_a_time_limit_from_the_best_final_value():
    agent = MonteCarloQ(SEEN, CHOICE, dueling=False, **PLAIN)
    set_q(agent.critic, 1, [0, 2])  # Q = s + 2 a
    loss = train_info(agent, sequence([1, 2, 6], [1, 0], [4, 2], {2: TIME_LIMIT})).losses["value"]
    assert_rows(loss, [(3 - (4 + 0.5 * 2 + 0.25 * 8)) ** 2 / 2, (2 - (2 + 0.5 * 8)) ** 2 / 2])


@pytest.mark.parametrize("correction", [0, 0.25])
def test_the_correction_weighs_the_target_networks_later_advantages(correction):
    agent = CorrectedMonteCarloQ(SEEN, CHOICE, dueling=False, correction=correction, **PLAIN)
    set_q(agent.critic, 0, 0), set_q(agent.target.network, 1, [0, 4])  # choice 0 loses 4
    errors = train_info(agent, sequence([1, 2, 6], [0, 0], [4, 2], {2: TIME_LIMIT})).priority
    assert_rows(errors, [4 + 0.5 * (2 + 4 * correction) + 0.25 * 10, 2 + 0.5 * 10])


@pytest.mark.parametrize(("success_return", "sign"), [(2.9, -1), (3.0, 1)])
def test_a_success_is_a_whole_undiscounted_return_above_success_return(success_return, sign):
    agent = SupervisedQ(SEEN, CHOICE, dueling=False, success_return=success_return, **LINEAR)
    set_q(agent.critic, 0, [1, -2])  # choices are not averaged
    batch = sequence([0] * 4, [0, 1, 0], [2, -1, 2], {3: TERMINATION})
    loss = train_info(agent, batch).losses["success"]
    assert_rows(loss, [math.log1p(math.exp(sign * logit)) for logit in (1, -2, 1)])


# The entropy of tanh(x) for a narrow normal x is the normal's plus log(1 - tanh(mean)^2).
SQUASHED = math.log(0.01 * math.sqrt(2 * math.pi * math.e)) + math.log(1 - 0.6**2)


def narrow_sac(spec=DIAL, **options):
    """Each element of its action is close to u = 0.6 s, where s is 1 or -1."""
    agent = SAC(SEEN, spec, temperature=0.5, **PLAIN | options)
    weight, bias = [[math.atanh(0.6)], [0]] * spec.numel, [0, math.log(0.01)] * spec.numel
    set_layer(agent.actor.heads.heads[0].pair, weight, bias)
    return agent


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("end", "discount"), [(TIME_LIMIT, 0.5), (TERMINATION, 0)])
def test_sacs_critics_fit_the_lower_target_plus_the_next_entropy(end, discount, order):
    agent = narrow_sac()
    set_critics(agent.critic, (1, 2, 0), (0, 0, 3))  # 2 and 3 for the action taken
    set_critics(agent.target.network, *[(1, 5, 10), (0, 0, 9)][::order])  # then 6 and 9
    loss = train_info(agent, sequence([1, -1], [4.0], [1], {1: end}, MANY)).losses["critic"]
    assert trained_by(loss, agent) == {"critic"}
    loss.mean().backward()
    errors = [layer.bias.grad.item() for [layer] in agent.critic.values.members]
    target = 1 + discount * (6 + 0.5 * SQUASHED)
    assert errors == pytest.approx([2 - target, 3 - target], abs=0.01)


@pytest.mark.parametrize("order", [1, -1])
def test_sacs_actor_climbs_the_lower_live_critic_plus_the_entropy(order):
    agent = narrow_sac()
    set_critics(agent.critic, *[(1, 5, 0), (0, 0, 7)][::order])  # 4 and 7
    loss = train_info(agent, sequence([1, -1], [1.0], [0], copies=MANY)).losses["actor"]
    assert loss.mean().item() == pytest.approx(-4 - 0.5 * SQUASHED, abs=0.01)
    assert trained_by(loss, agent) == {"actor"}
    loss.mean().backward()
    # By the mean, u rises by 1 - u^2 and the entropy by -2 u. By the log scale, that rises by 1.
    slopes = agent.actor.heads.heads[0].pair.bias.grad.tolist()
    assert slopes == pytest.approx([-5 * 0.64 + 0.5 * 1.2, -0.5], abs=0.01)


@pytest.mark.parametrize("bounds", [(-1, 1), (1, 5), ([0, -10], [0.5, 10])])
@pytest.mark.parametrize("target", [-1.0, -5.0])
def test_the_temperature_follows_the_entropys_gap_to_its_target_whatever_the_bounds(target, bounds):
    agent = narrow_sac(BoundedTensorSpec(2, torch.float32, *bounds), continuous_entropy=target)
    batch = sequence([1, -1], [0.0], [0], copies=MANY)
    losses, metrics, _ = train_info(agent, batch._replace(action=torch.zeros(2, MANY, 2)))
    assert metrics["entropy"].mean().item() == pytest.approx(2 * SQUASHED, abs=0.02)
    assert trained_by(losses["temperature"], agent) == {"learned_temperature"}
    # The entropy is about -3.6 for each element: descent raises the temperature for -1 alone.
    [slope] = torch.autograd.grad(losses["temperature"].mean(), agent.log_temperature)
    assert slope.tolist() == pytest.approx([2 * (SQUASHED - target), 0], abs=0.02)


def test_a_fixed_temperature_has_no_slope():
    info = train_info(narrow_sac(learn_temperature=False), sequence([1, -1], [1.0], [0]))
    assert not info.losses["temperature"].requires_grad


def test_sac_explores_by_its_policy_and_is_evaluated_by_its_mode():
    agent, step = narrow_sac(), first_step(1, MANY)
    action = agent.rollout_step(step, agent.initial_state(MANY)).output
    assert action.std().item() == pytest.approx(2 * 0.64 * 0.01, rel=0.02)
    chosen = agent.predict_step(step, agent.initial_state(MANY)).output
    assert chosen.unique().tolist() == pytest.approx([3 + 2 * 0.6])


def set_actor(actor, unit):
    """Make its action u = unit s, where s is 1 or -1."""
    set_layer(actor.heads.heads[0].value, math.atanh(unit))


@pytest.mark.parametrize(("end", "target"), [(TIME_LIMIT, 1 + 0.5 * 6), (TERMINATION, 1)])
def test_ddpg_bootstraps_from_the_target_actor_and_the_target_critic_without_noise(end, target):
    agent = DDPG(SEEN, DIAL, **PLAIN)
    set_actor(agent.actor, -0.2), set_actor(agent.target_actor.network, 0.6)
    set_critics(agent.critic, (1, 12, 0)), set_critics(agent.target.network, (1, 5, 10))
    loss = train_info(agent, sequence([1, -1], [4.0], [1], {1: end})).losses["critic"]
    assert_rows(loss, [(1 + 12 * 0.5 - target) ** 2 / 2])
    assert trained_by(loss, agent) == {"critic"}


@pytest.mark.parametrize("order", [1, -1])
def test_both_of_td3s_critics_fit_the_lower_target(order):
    agent = TD3(SEEN, DIAL, target_noise=0, **PLAIN)
    set_actor(agent.target_actor.network, 0.6)
    set_critics(agent.critic, (0, 0, 2), (0, 0, 7))
    set_critics(agent.target.network, *[(1, 5, 10), (0, 0, 9)][::order])  # 6 and 9
    loss = train_info(agent, sequence([1, -1], [4.0], [1])).losses["critic"]
    assert_rows(loss, [(2 - 4) ** 2 / 2 + (7 - 4) ** 2 / 2])


def target_actions(unit, **options):
    """The u of many actions that TD3 bootstraps from, when its target actor gives `unit`."""
    agent = TD3(SEEN, DIAL, **PLAIN | options)
    set_actor(agent.target_actor.network, unit)
    set_critics(agent.critic, (0, 0, 0), (0, 0, 0))
    set_critics(agent.target.network, (0, 2, 20), (0, 2, 20))  # so the error is 10 + u
    return train_info(agent, sequence([1, 1], [4.0], [0], copies=MANY)).priority - 10


@pytest.mark.parametrize(("options", "deviation"), [({}, 0.2), ({"target_noise": 0.04}, 0.04)])
def test_td3s_target_noise_is_in_half_ranges_and_cut_at_2_5_deviations(options, deviation):
    noise = (target_actions(0.3, **options) - 0.3) / deviation
    assert [noise.min().item(), noise.max().item()] == pytest.approx([-2.5, 2.5], abs=1e-3)
    assert noise.mean().item() == pytest.approx(0, abs=0.02)
    assert noise.std().item() == pytest.approx(0.989, abs=0.02)  # that of a normal, so clamped


def test_td3s_noisy_target_action_stays_within_the_bounds():
    unit = target_actions(0.9)
    assert [unit.min().item(), unit.max().item()] == pytest.approx([0.9 - 0.5, 1], abs=1e-4)


@pytest.mark.parametrize("second", [-9, 9])
def test_td3s_live_actor_climbs_the_first_live_critic(second):
    agent = TD3(SEEN, DIAL, **PLAIN)
    set_actor(agent.actor, 0.6), set_critics(agent.critic, (1, 5, 0), (0, 0, second))
    loss = train_info(agent, sequence([1, -1], [1.0], [0]), "actor_step").losses["actor"]
    assert_rows(loss, [-(1 + 5 * 0.6)])
    assert trained_by(loss, agent) == {"actor"}
    loss.backward()
    assert agent.actor.heads.heads[0].value.bias.grad.item() == pytest.approx(-5 * (1 - 0.6**2))


def test_ddpg_explores_around_its_live_actor_within_the_bounds():
    agent, step = DDPG(SEEN, DIAL, noise=0.4, **PLAIN), first_step(1, MANY)
    set_actor(agent.actor, 0.6)
    action = agent.rollout_step(step, agent.initial_state(MANY)).output
    assert action.median().item() == pytest.approx(3 + 2 * 0.6, abs=0.02)
    # The bound is one deviation away, and a normal has 15.9% of its mass beyond that.
    assert (action == 5).float().mean().item() == pytest.approx(0.159, abs=0.01)
