import math

import pytest
import torch

from alfcore import nest
from alfcore.algorithms import MBMPO, MBPO, MCTS, MPC, AlphaZero, MuZero
from alfcore.algorithms.base.actor_critic import Advantages
from alfcore.algorithms.base.searching import Findings
from alfcore.algorithms.planning.mbmpo import Tasks
from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.search import RandomSearch
from alfcore.specs import TensorSpec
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
    scalar_loss,
    sequence,
    set_chances,
    set_layer,
    set_scalar_head,
    train_info,
)

PLAIN = LINEAR | {"gamma": 0.5}


class Track(FunctionalEnvironment):
    """Counts its steps s. `pay` and `ends` are functions of s and the action."""

    observation_spec = SEEN

    def __init__(self, pay, ends=lambda s, a: s < -9, movers=None, action_spec=CHOICE):
        super().__init__()
        self.pay, self.ends, self.action_spec = pay, ends, action_spec
        self.players, self.movers = 2 if movers else 1, torch.tensor(movers or [0])

    def reset(self, batch_size):
        return torch.zeros(batch_size, 1)

    def step(self, state, action):
        s = state[:, 0]
        return Transition(state + 1, self.pay(s, action).float(), self.ends(s, action))

    def player(self, state):
        return self.movers[state[:, 0].long() % len(self.movers)]


@pytest.mark.parametrize(
    ("start", "steps", "movers", "value"),
    [
        (0, 2, None, 1 + 2 / 2),
        (0, 9, None, 1 + 2 / 2 + 3 / 4 + 4 / 8),
        (0, 9, [0, 1, 1, 0], 1 - 2 / 2 - 3 / 4 + 4 / 8),
        (1, 9, [0, 1, 1, 0], 2 + 3 / 2 - 4 / 4),
    ],
)
def test_a_playout_is_the_discounted_return_of_the_player_to_move(start, steps, movers, value):
    rules = Track(lambda s, a: s + 1, lambda s, a: s == 3, movers)
    agent = MCTS(SEEN, CHOICE, model=rules, gamma=0.5, playout_steps=steps)
    # The second playout never ends, so the first is stepped on beyond its end.
    both = first_step(0, 2)._replace(observation=torch.tensor([[start], [4.0]]))
    assert agent.root(both, ())[0].value[0].item() == value


def test_a_playout_moves_uniformly_at_random_and_is_worth_0_after_the_end():
    agent = MCTS(SEEN, CHOICE, model=Track(lambda s, a: a, lambda s, a: s == 0))
    root, _ = agent.root(first_step(0, 4000), ())
    assert root.value.mean().item() == pytest.approx(0.5, abs=0.03)
    assert not agent.successor(root.state, torch.ones(4000, dtype=torch.int64)).value.any()


def searched(batch, chances, values):
    """The batch with each row's chance of choice 1, and its value, as the search found them."""
    chance = torch.tensor(chances)[:, None]
    found = Findings(torch.stack([1 - chance, chance], -1), torch.tensor(values).float()[:, None])
    return batch._replace(rollout_info=found)


def set_prediction(heads, value_head, reads):
    """Where what it reads is 1 or -1, choice 1 has the chance 3/4 or 1/4, and V is 3 or -3."""
    set_layer(heads.heads[0].logits, [[0] * len(reads), [math.log(3) * r for r in reads]])
    set_scalar_head(value_head, reads)


def cross_entropy(found, own):
    return -found * math.log(own) - (1 - found) * math.log(1 - own)


@pytest.mark.parametrize(
    ("players", "ends", "targets"),
    [
        (None, {}, [1 + 2 / 2 + 6 / 4, 2 + 4 / 2 - 2 / 4]),
        (None, {2: TERMINATION}, [1 + 2 / 2, 2]),
        (None, {2: TIME_LIMIT}, [1 + 2 / 2 + 6 / 4, 2 + 6 / 2]),
        ([0, 1, 1, 0], {}, [1 - 2 / 2 - 6 / 4, 2 + 4 / 2 + 2 / 4]),
    ],
)
def test_alphazero_imitates_its_search_and_bootstraps_from_the_searchs_values(
    players, ends, targets
):
    rules = Track(lambda s, a: s)
    agent = AlphaZero(SEEN, CHOICE, model=rules, n_step=2, value_limit=8, **PLAIN)
    set_prediction(agent.actor.heads, agent.value_head, [1])
    batch = sequence([1, -1, 1, 1], [0, 0, 0], [1, 2, 4], ends, players=players)
    losses, _, priority = train_info(agent, searched(batch, [0.9, 0.4, 0, 0], [7, 5, 6, -2]))
    assert_rows(losses["policy"], [cross_entropy(0.9, 0.75), cross_entropy(0.4, 0.25)])
    assert_rows(losses["value"], [scalar_loss(3, targets[0]), scalar_loss(-3, targets[1])])
    assert_rows(priority, [abs(3 - targets[0]), abs(-3 - targets[1])])


def muzero():
    """Its latent is s (1, -1). Choice 0 keeps that, and choice 1 turns it to s = -1."""
    weights = {"consistency_weight": 0.7, "entropy_weight": 0.1}
    sizes = {"latent_size": 2, "imagined_steps": 2, "n_step": 2, "value_limit": 8}
    agent = MuZero(SEEN, CHOICE, **weights | sizes | PLAIN)
    set_layer(agent.to_latent, [[10], [-10]])
    set_layer(agent.change, [[0, 0, 0, -10], [0, 0, 0, 10]])
    set_prediction(agent.policy, agent.value_head, [1, 0])
    set_scalar_head(agent.reward_head, [1, 0, 0, 0])  # 3 s, for the s before the move
    set_layer(agent.events, bias=[math.log(0.1 / 0.9), math.log(0.8 / 0.2)])  # to end, to pass
    return agent


def unrolled(**options):
    """The model imagines s = 1, -1, -1, where the real steps have 1, -1, 1."""
    batch = sequence([1, -1, 1, 1, -1], [1, 0, 0, 0], [1, 2, 4, -2], **options)
    return searched(batch, [0.9, 0.4, 0.3, 0, 0], [7] * 5)


@pytest.mark.parametrize(
    ("players", "returns", "turns"),
    [
        (None, [1 + 2 / 2 + 3 / 4, 2 + 4 / 2 + 3 / 4, 4 - 2 / 2 - 3 / 4], [0.2, 0.2]),
        ([0, 1, 1, 0, 1], [1 - 2 / 2 - 3 / 4, 2 + 4 / 2 - 3 / 4, 4 + 2 / 2 - 3 / 4], [0.8, 0.2]),
    ],
)
def test_each_of_muzeros_losses_is_a_mean_along_the_imagined_steps(players, returns, turns):
    losses, _, priority = train_info(muzero(), unrolled(players=players))
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {
            "policy": sum(map(cross_entropy, [0.9, 0.4, 0.3], [0.75, 0.25, 0.25])) / 3,
            "entropy": -0.1 * entropy(0.75, 0.25),
            "value": sum(map(scalar_loss, [3, -3, -3], returns)) / 3,
            "reward": (scalar_loss(3, 1) + scalar_loss(-3, 2)) / 2,
            "events": -math.log(0.9) - sum(map(math.log, turns)) / 2,
            "consistency": 0.7 * (0 + 0 + 2**2) / 3,
        },
        rel=1e-4,
    )
    assert_rows(priority, [abs(3 - returns[0])])


@pytest.mark.parametrize(
    ("end", "final_value", "ending"), [(TERMINATION, 0, 0.1), (TIME_LIMIT, -3, 0.9)]
)
def test_muzero_learns_the_final_value_of_an_episode_and_nothing_beyond(end, final_value, ending):
    losses = train_info(muzero(), unrolled(ends={1: end})).losses
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {
            "policy": cross_entropy(0.9, 0.75) / 3,
            "entropy": -0.1 * entropy(0.75, 0.25) / 3,
            "value": (scalar_loss(3, 1 + final_value / 2) + scalar_loss(-3, final_value)) / 3,
            "reward": scalar_loss(3, 1) / 2,
            "events": -(math.log(ending) + math.log(0.2)) / 2,
            "consistency": 0,
        },
        rel=1e-4,
    )


def test_no_gradient_reaches_the_later_observations_that_muzeros_targets_come_from():
    agent, batch = MuZero(SEEN, CHOICE, imagined_steps=2, n_step=2), unrolled()
    agent.to_latent.bias.data.normal_()
    seen = batch.time_step.observation.requires_grad_()
    sum(train_info(agent, batch).losses.values()).backward()
    assert (seen.grad.flatten() != 0).tolist() == [True, False, False, False, False]


def test_muzeros_search_follows_the_predicted_reward_value_turn_and_end():
    root, _ = (agent := muzero()).root(first_step(1), ())
    child = agent.successor(root.state, torch.tensor([1]))
    grandchild = agent.successor(child.state, torch.tensor([0]))
    facts = [x.item() for n in (child, grandchild) for x in (n.reward, n.value, n.player)]
    assert facts == pytest.approx([3, -3, 1, -3, -3, 0], abs=1e-4)
    assert not child.terminated


def planned(rules, copies=8, **options):
    agent = MPC(SEEN, rules.action_spec, model=rules, **options)
    return agent.rollout_step(first_step(0, copies), agent.initial_state(copies)).output.tolist()


@pytest.mark.parametrize(("gamma", "horizon", "waits"), [(0.6, 3, 1), (0.55, 3, 0), (1.0, 2, 0)])
def test_mpc_waits_for_a_prize_that_is_within_its_horizon_and_worth_the_discount(
    gamma, horizon, waits
):
    # Choice 0 ends the episode. It pays 1 at once, or 3 two steps on: worth 1.08 or 0.91 now.
    rules = Track(lambda s, a: (a == 0) * ((s == 0) + 3 * (s == 2)), lambda s, a: a == 0)
    assert planned(rules, gamma=gamma, horizon=horizon) == [waits] * 8


@pytest.mark.parametrize(("sure", "gambles"), [(0.3, 1), (0.7, 0)])
def test_mpc_values_a_gamble_by_the_mean_of_its_particles(sure, gambles):
    rules = Track(lambda s, a: torch.where(a == 1, torch.rand_like(s), sure))
    assert planned(rules, horizon=1, particles=100) == [gambles] * 8


@pytest.mark.parametrize(("weights", "best"), [(None, 1), ([6, 1], 0)])
def test_mpc_weighs_the_parts_of_a_reward(weights, best):
    rules = Track(lambda s, a: torch.tensor([[1, 0], [0, 5]])[a])
    rules.reward_spec = TensorSpec(2)
    assert planned(rules, horizon=1, reward_weights=weights) == [best] * 8


def test_mpc_starts_from_the_rest_of_its_last_plan_but_not_in_a_new_episode():
    rules = Track(lambda s, a: s, action_spec=DIAL)
    agent = MPC(SEEN, DIAL, model=rules, horizon=2, action_optimizer=RandomSearch(1))
    state = agent.initial_state(2)._replace(guess=torch.tensor([[[0.5], [-1]]] * 2))
    step = first_step(0, 2)._replace(step_type=torch.tensor([1, 0]))
    action, state, _ = agent.rollout_step(step, state)  # its one candidate is the guess
    assert action.tolist() == [[4], [3]]
    assert state.guess[..., 0].tolist() == [[-1, 0], [0, 0]]


def replayed(agent, batch):
    """The batch with the state of its first row."""
    return batch._replace(state=nest.stack([agent.initial_state(batch.valid.shape[1])]))


def test_mbpo_replaces_all_but_the_real_share_by_its_policys_steps_in_the_model():
    rules = Track(lambda s, a: s + 10 * a)
    agent = MBPO(SEEN, CHOICE, model=rules, imagined_steps=2, real_share=0.25, **PLAIN)
    set_chances(agent.actor.heads, 1e-20, 1)
    [imagine] = agent.phases()[0].source.preprocessing()
    batch = imagine(replayed(agent, sequence([3, 0, 0], [0, 0], [-1, -1], copies=4)))
    assert batch.action[:2].tolist() == [[0, 1, 1, 1]] * 2
    assert batch.time_step.reward[1:].tolist() == [[-1, 13, 13, 13], [-1, 14, 14, 14]]


def test_mbmpo_clips_the_ratios_of_the_policies_that_one_step_adapts_to_each_member():
    weights = {"inner_rate": math.log(3), "clip": 0.3, "value_weight": 0.3, "entropy_weight": 0.1}
    agent = MBMPO(SEEN, CHOICE, model_options={"members": 2}, **weights | PLAIN)
    set_chances(agent.actor.heads, 0.5, 0.5), set_layer(agent.value_head, bias=1)
    batch = sequence([0] * 3, [0, 0], [0, 0], copies=4)

    def targets(*advantages):
        each = torch.tensor(advantages).float().expand(3, 4)
        return Advantages(each, torch.full((3, 4), 5.0), torch.full((3, 4), math.log(0.5)))

    # Columns alternate between the members. The log odds of choice 0 rise by inner_rate times a
    # member's mean advantage, 1 or -2, so its chances are 3/4 and 1/10: ratios of 1.5 and 0.2.
    before = batch._replace(extras=targets(0, -1, 2, -3))
    losses = train_info(agent, batch._replace(extras=Tasks(targets(2, 2, -1, -1), before))).losses
    assert losses["policy"][0].tolist() == pytest.approx([-1.3 * 2, -0.2 * 2, 1.5, 0.7])
    assert losses["entropy"][0, :2].tolist() == pytest.approx(
        [-0.1 * entropy(0.75, 0.25), -0.1 * entropy(0.1, 0.9)]
    )
    assert_rows(losses["value"], [0.3 * (1 - 5) ** 2])


def test_mbmpo_imagines_with_its_policy_and_then_with_the_adapted_one():
    rules, options = Track(lambda s, a: 4 * a), {"normalize_rewards": False}
    agent = MBMPO(SEEN, CHOICE, model=rules, inner_rate=math.log(3), **options | PLAIN)
    set_chances(agent.actor.heads, 0.5, 0.5), set_layer(agent.value_head, 1)
    real = replayed(agent, sequence([0, 0], [0], [0], copies=4000))
    with torch.no_grad():
        after = agent.preprocess_experience(real)
    (targets, before), action = after.extras, after.action[0]
    # Standardised, the advantages are -1 and 1, so the step takes the odds from 1 to 3.
    assert before.action[0].float().mean().item() == pytest.approx(0.5, abs=0.03)
    assert action.float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert targets.log_prob[0].exp().unique().tolist() == pytest.approx([0.25, 0.75], abs=1e-3)
    assert torch.equal(targets.value[0], 4 * action + 0.5 * 1)
