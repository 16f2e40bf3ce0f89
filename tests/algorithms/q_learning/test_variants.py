"""The later methods' losses and parts, on cases that can be worked out on paper."""

import math
from functools import partial

import pytest
import torch

from alfcore import nest, testing
from alfcore.algorithms import DDPG, DQN, MBPO, PPO, PQN, SAC, TD7, TQC, XQC, ActionNoise, Rainbow
from alfcore.data import Dataset, Episode
from alfcore.networks import MLP, CategoricalValue, Noisy, QuantileValue, Spherical, UnitLinear
from alfcore.specs import TensorSpec
from alfcore.training import Learner
from tests.matrix import Cell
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
    set_layer,
    set_q,
    train_info,
    trained_by,
)
from tests.toys import assert_same_weights, small, small_ppo, trained

PLAIN = LINEAR | {"gamma": 0.5}
MANY = 40_000


def set_critics_output(critic, values):
    for member, value in zip(critic.values.members, values, strict=True):
        set_layer(member[-1], 0, value)


@pytest.mark.parametrize(
    ("ends", "returns"),
    [
        # The best Q is 2 s, so 4, 8 and 12 after the first row. gamma and lambda are 1/2.
        ({}, [3 + (4 + 9.5) / 4, 4 + (8 + 14) / 4, 8 + 12 / 2]),
        ({3: TERMINATION}, [3 + (4 + 8) / 4, 4 + (8 + 8) / 4, 8]),
        ({2: TIME_LIMIT}, [3 + (4 + 8) / 4, 4 + 8 / 2]),
    ],
)
def test_pqn_fits_the_action_taken_to_lambda_returns_of_the_best_q(ends, returns):
    agent = PQN(SEEN, CHOICE, td_lambda=0.5, epsilon=1, **PLAIN)
    set_q(agent.critic, [[-1], [2]], 0)
    batch = sequence([1, 2, 4, 6], [0, 1, 0], [3, 4, 8], ends)
    with torch.no_grad():
        steps = [agent.rollout_step(nest.index(batch.time_step, t), ()) for t in range(4)]
        batch = batch._replace(rollout_info=torch.stack([step.info for step in steps]))
        batch = agent.preprocess_experience(batch)
    expected = [(q - g) ** 2 / 2 for q, g in zip([-1, 4, -4], returns, strict=False)]
    assert_rows(train_info(agent, batch).losses["value"], expected)


@pytest.mark.parametrize(("temperature", "action"), [(0.5, 0), (0.5, 1), (1.0, 0)])
def test_munchausen_adds_the_clipped_log_probability_to_a_soft_target(temperature, action):
    options = {"munchausen": 0.9, "munchausen_temperature": temperature}
    agent = DQN(SEEN, CHOICE, n_step=1, dueling=False, **PLAIN | options)
    set_q(agent.critic, 0, 0)
    # The target's policy is (1/4, 3/4) where s is 1, and (1/10, 9/10) where it is 2.
    set_q(agent.target.network, [[0], [temperature * math.log(3)]], 5)
    bonus = 0.9 * max(temperature * math.log([0.25, 0.75][action]), -1)
    soft_value = 5 + temperature * (0.9 * math.log(9) + entropy(0.1, 0.9))
    assert soft_value == pytest.approx(5 + temperature * math.log(1 + 9))
    info = train_info(agent, sequence([1, 2], [action], [3]))
    assert_rows(info.priority, [3 + bonus + 0.5 * soft_value])


def test_munchausens_policy_is_over_the_legal_choices():
    spec = {"seen": SEEN, "action_mask": TensorSpec(2, torch.bool)}
    agent = DQN(spec, CHOICE, n_step=1, dueling=False, munchausen=0.9, **PLAIN)
    set_q(agent.critic, 0, 0), set_q(agent.target.network, 0, [4, 20])
    batch = sequence([0, 0], [0], [1])
    masks = torch.tensor([[[True, False]]] * 2)
    observation = {"seen": batch.time_step.observation, "action_mask": masks}
    batch = batch._replace(time_step=batch.time_step._replace(observation=observation))
    assert_rows(train_info(agent, batch).priority, [1 + 0.5 * 4])


def test_noisy_layers_explore_and_evaluation_takes_their_means():
    agent = DQN(SEEN, CHOICE, noisy=True, epsilon=0, dueling=False, **PLAIN)
    [layer] = agent.critic.values.members[0]
    set_layer(layer.mean, 0, [0, 1]), set_layer(layer.deviation, 0, [1, 0])
    step = first_step(0, MANY)
    # Choice 0 wins where sign(z) sqrt(|z|) is above 1, which is where z is.
    share = (agent.rollout_step(step, ()).output == 0).float().mean()
    assert share.item() == pytest.approx(0.1587, abs=0.006)
    assert agent.predict_step(step, ()).output.all()


def test_tqc_drops_the_highest_of_the_pooled_quantiles_and_its_actor_takes_the_mean():
    options = {"value_head": QuantileValue(2, huber_delta=1e-3), "dropped_quantiles": 1}
    agent = TQC(SEEN, DIAL, temperature=1e-9, **PLAIN | options)
    set_critics_output(agent.critic, [[0, 0], [4, 8]])
    set_critics_output(agent.target.network, [[2, 90], [6, 50]])
    losses = train_info(agent, sequence([0, 0], [3.0], [1])).losses
    # 2 and 6 are kept, so the targets are 2 and 4. The quantiles are those at 1/4 and 3/4.
    first, second = (0.25 + 0.75) * (2 + 4), 0.75 * (2 + 0) + 0.25 * (6 + 4)
    assert losses["critic"].item() == pytest.approx((first + second) / 4, abs=1e-3)
    assert_rows(losses["actor"], [-(0 + 6) / 2])


def test_tqc_needs_quantiles_to_keep():
    for head in ("categorical", QuantileValue(2)):
        with pytest.raises(ValueError, match="more than dropped_quantiles=2 quantiles"):
            TQC(SEEN, DIAL, value_head=head)


def constant_td7(q, target_q):
    agent = TD7(SEEN, DIAL, embedding_size=2, target_noise=0, **PLAIN)
    set_critics_output(agent.critic, q), set_critics_output(agent.target.network, target_q)
    return agent


@pytest.mark.parametrize(("highest", "next_value"), [(100, 8), (6, 6)])
def test_td7_clips_the_next_value_to_the_range_of_earlier_targets(highest, next_value):
    agent = constant_td7([0, 0], [8, 12])
    agent.target.network.highest.fill_(highest)
    info = train_info(agent.train(), sequence([0, 0], [3.0], [1]))
    target = 1 + 0.5 * next_value
    assert_rows(info.losses["critic"], [2 * (target - 0.5)])  # Huber's, for two critics
    assert agent.critic.highest == target


def test_td7s_priorities_are_at_least_one():
    info = train_info(constant_td7([0, 0], [0, 0]), sequence([0] * 3, [3.0] * 2, [0.2, 3]))
    assert_rows(info.priority, [1, 3])


def test_td7s_embedding_predicts_the_next_code_which_has_no_gradient():
    agent = TD7(SEEN, DIAL, embedding_size=2, **PLAIN)
    [embedding] = agent.embeddings
    # Above 0 ELU changes nothing, so a code is (s, 1) over its mean size.
    for layer, weight in zip(embedding.of_state[::2], [1, 0.5, [[0.5], [0]]], strict=True):
        set_layer(layer, weight)
    embedding.of_state[-1].bias.data[1] = 1
    set_layer(embedding.of_pair[-1], 0, [2, 1])
    loss = train_info(agent, sequence([1, 3], [3.0], [0])).losses["embedding"]
    assert_rows(loss, [((2 - 1.5) ** 2 + (1 - 0.5) ** 2) / 2])
    assert trained_by(loss, agent) == {"embeddings"}
    loss.backward()
    assert not embedding.of_state[-1].bias.grad.any()


def test_td7s_networks_read_a_fixed_embedding_and_their_targets_the_one_before():
    agent = TD7(SEEN, DIAL, embedding_size=2, target_every=1, **PLAIN)
    for generation in (1, 2):
        set_layer(agent.embeddings[0].of_state[0], generation)
        agent.after_update()
    readers = [agent.actor, agent.critic.values]
    readers += [agent.target_actor.network, agent.target.network.values]
    assert [reader.embedding.of_state[0].weight[0, 0] for reader in readers] == [2, 2, 1, 1]
    losses = train_info(agent, sequence([1, 3], [3.0], [0])).losses
    assert trained_by(losses["critic"], agent) == {"critic"}


def normalising_sac(**options):
    """Both the critic and its target give the standardised observation as Q."""
    agent = SAC(SEEN, DIAL, critics=1, critic_backbone=MLP(norm="batch"), **PLAIN | options)
    for critic in agent.critic, agent.target.network:
        set_layer(critic.values.members[0][-1], [1, 0])
    agent.critic.train()
    return agent


@pytest.mark.parametrize("target_rate", [None, 0.5])
def test_with_batch_norm_both_halves_share_their_statistics_in_the_target_too(target_rate):
    agent = normalising_sac(target_rate=target_rate, temperature=1e-9)
    # 10 and 14 become -1 and 1.
    assert_rows(train_info(agent, sequence([10, 14], [3.0], [2])).priority, [2 + 0.5 * 1 + 1])


def test_padding_stays_out_of_batch_norms_statistics():
    agent = normalising_sac(temperature=1e-9)
    batch = sequence([10, 14, 1000], [3.0, 3.0], [2, 0], {1: TIME_LIMIT})
    assert_rows(train_info(agent, batch).priority, [2 + 0.5 * 1 + 1])


@pytest.mark.parametrize(("kind", "spec"), [(SAC, DIAL), (DQN, CHOICE)])
def test_rewards_are_scaled_in_training_and_values_reported_in_their_own_units(kind, spec):
    options = {"critics": 1, "temperature": 1e-9} if kind is SAC else {"dueling": False}
    agent = kind(SEEN, spec, normalize_rewards=True, n_step=1, **PLAIN | options)
    set_q(agent.critic, 0, 3), set_q(agent.target.network, 0, 0)
    action = 3.0 if kind is SAC else 0
    agent.after_iteration(sequence([0] * 3, [action] * 2, [4, 10]))  # sums 4 and 12
    assert_rows(train_info(agent, sequence([0, 0], [action], [20])).priority, [20 / 4 - 3])
    assert agent.value(first_step(0), agent.initial_state(1)).item() == 4 * 3


@pytest.mark.parametrize("kind", [SAC, MBPO])
def test_a_delayed_actor_and_its_temperature_have_an_update_of_their_own(kind):
    agent = kind(SEEN, DIAL, actor_delay=3)
    critic, actor = agent.phases()[0].updates
    assert (critic.every, critic.trains, actor.every) == (1, [agent.critic], 3)
    trained = {parameter for parameter in actor.trains if parameter.requires_grad}
    assert trained == {*agent.actor.parameters(), agent.log_temperature}


def test_noise_is_held_for_runs_whose_chance_falls_with_the_square_of_their_length():
    noise, step = ActionNoise(DIAL, hold=3), first_step(0, MANY)
    state = nest.map_structure(lambda spec: spec.ones(MANY), noise.state_spec)
    drawn = []
    for _ in range(4):
        value, state = noise.draw(torch.zeros(MANY, 1), step, state)
        drawn.append(value)
        step = step._replace(step_type=torch.ones_like(step.step_type))
    kept = [(later == drawn[0]).float().mean().item() for later in drawn[1:]]
    assert kept == pytest.approx([(9 + 4) / 49, 4 / 49, 0], abs=0.01)  # 1, 1/4, 1/9 is 36 : 9 : 4
    assert drawn[0].std().item() == pytest.approx(1, abs=0.02)


def test_sacs_held_noise_goes_through_its_policy():
    agent = SAC(SEEN, DIAL, noise_hold=4, **PLAIN)
    set_layer(agent.actor.heads.heads[0].pair, 0, [0.2, math.log(0.5)])
    state = nest.map_structure(torch.ones_like, agent.initial_state(1))
    action = agent.rollout_step(nest.index(sequence([0, 0], [3.0], [0]).time_step, 1), state).output
    assert action.item() == pytest.approx(3 + 2 * math.tanh(0.2 + 0.5))
    with pytest.raises(ValueError, match="Choose one"):
        DDPG(SEEN, DIAL, noise_hold=4, noise_correlation=0.5)


@pytest.mark.parametrize("make", [small_ppo, partial(small, DDPG)])
@pytest.mark.parametrize("backbone", [MLP(unit_weights=True), Spherical()])
def test_unit_weights_turn_but_keep_their_length_in_any_algorithm(make, backbone):
    def rows(steps):
        run = trained("Pendulum-v1", partial(make, backbone=backbone, learning_rate=0.1), steps)
        layers = [x for x in run.algorithm.actor.modules() if isinstance(x, UnitLinear)]
        return [row for layer in layers for row in layer.weight.detach()]

    early, late = rows(16), rows(64)
    assert [row.norm().item() for row in late] == pytest.approx([1] * len(late))
    assert (early[0] - late[0]).norm() > 0.01


@pytest.mark.parametrize(
    ("make", "action"),
    [
        (partial(SAC, noise_hold=3, actor_delay=2, memory="gru"), "mixed"),
        (partial(DDPG, noise_hold=3, critic_backbone=MLP(norm="batch")), "continuous"),
        (partial(Rainbow, munchausen=0.9, memory="gru"), "multi-discrete"),
        (partial(PQN, value_head=CategoricalValue(-5, 5, 11), normalize_rewards=True), "discrete"),
        (partial(TD7, critic_only=["b"], embedding_size=4), "continuous"),
        (partial(PPO, normalize_values=True, desired_kl=0.01, memory="gru"), "mixed"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.func.__name__,
)
@pytest.mark.slow
def test_the_pieces_combine(make, action):
    specs = Cell("", "nested", action, action != "continuous", None).specs
    testing.check_algorithm(partial(make, hidden_sizes=[8]), *specs, skip=["learning", "schedule"])


@pytest.mark.compiles
@pytest.mark.filterwarnings("error::alfcore.training.CompileWarning")
def test_xqc_compiles_and_trains_as_it_does_eagerly():
    make = partial(small, XQC, batch_size=32, optimizer="sgd", noise_hold=3)
    compiled, eager = (trained("Pendulum-v1", make, 48, compile=each) for each in (True, False))
    assert list(compiled.compiled.values()) == [True] * 5
    assert_same_weights(compiled, eager, 1e-3)


def test_offline_the_scale_is_that_of_the_datasets_returns():
    episode = Episode(observations=torch.zeros(201, 1), actions=[0] * 200, rewards=[1] * 200)
    data = Dataset.from_episodes([episode] * 3, SEEN, CHOICE)
    agent = Rainbow(SEEN, CHOICE, hidden_sizes=[2], gamma=0.9)
    Learner(agent, data=data).learn_offline(1)
    assert agent.return_scale.value.item() == pytest.approx(10 / 5)


def test_a_model_learns_raw_rewards_as_the_imagined_ones_are_scaled_later(monkeypatch):
    agent, fitted = MBPO(SEEN, DIAL, normalize_rewards=True), []
    agent.return_scale.value.fill_(4)
    monkeypatch.setattr(agent.world, "fit", lambda windows: fitted.append(windows.time_step.reward))
    agent.fits()[0].procedure(sequence([0, 0], [3.0], [20]))
    assert_rows(fitted[0], [0, 20])


def test_a_subclasss_own_loss_trains_beside_a_delayed_actor():
    class Shrinking(SAC):
        def train_step(self, experience, state):
            step = super().train_step(experience, state)
            pull = 1e4 * (self.critic.values.members[0][-1].bias - 9).square().sum()
            return step._replace(info=step.info.with_losses(pull=pull))

    run = trained("Pendulum-v1", partial(small, Shrinking, actor_delay=2, learning_rate=0.3))
    assert run.algorithm.critic.values.members[0][-1].bias.item() == pytest.approx(9, abs=2)


@pytest.mark.parametrize("backbone", ["residual", "spherical"])
def test_the_layers_inside_blocks_are_noisy_too(backbone):
    agent = Rainbow(SEEN, CHOICE, backbone=backbone, hidden_sizes=[4])
    widths = [x.mean.in_features for x in agent.critic.modules() if isinstance(x, Noisy)]
    assert widths[-3:] == [4, 16, 4]
