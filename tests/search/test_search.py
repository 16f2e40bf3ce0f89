import functools
import itertools
import math

import pytest
import torch

from alfcore import nest
from alfcore.distributions import Categorical, DiagonalNormal
from alfcore.search import (
    PUCT,
    AllActions,
    Gumbel,
    Node,
    Tree,
    mcts,
    sample_candidates,
    to_dot,
    to_text,
)
from alfcore.search.selection import _halving
from alfcore.seeding import seeded
from alfcore.specs import BoundedTensorSpec, TensorSpec

both_rules = pytest.mark.parametrize("rule", [PUCT(), Gumbel()], ids=["puct", "gumbel"])


def corridor(**columns):
    """A root and a model with one edge. Each field of a node is listed by its depth."""

    def at(depth):
        fields = {name: torch.tensor(values)[depth] for name, values in columns.items()}
        return Node(depth, torch.zeros(len(depth), 1), **fields)

    return at(torch.zeros(1, dtype=torch.int64)), lambda depth, _: at(depth + 1)


def bandit(rewards, logits=None, **root):
    """One move, whose edges pay `rewards`, `[B, A]`."""
    logits = torch.zeros_like(rewards) if logits is None else logits
    rows, zeros = torch.arange(len(rewards)), torch.zeros(len(rewards))

    def model(state, action):
        return Node(state, logits, zeros, rewards[state, action], terminated=zeros == 0)

    return Node(rows, logits, zeros, **root), model


@both_rules
@pytest.mark.parametrize(("ends", "expected"), [(False, 3.0), (True, 2.0)])
def test_a_return_is_discounted_and_stops_at_a_termination(rule, ends, expected):
    root, model = corridor(reward=[0.0, 1, 2], value=[0.0, 0, 4], terminated=[False, False, ends])
    [edge] = mcts(root, model, 2, rule, gamma=0.5).tree.children()
    assert edge.visits == 2
    assert 2 * edge.q - 1 == pytest.approx(expected)  # the first simulation returned 1


@both_rules
@pytest.mark.parametrize(("players", "expected"), [([0, 1, 0], -1), ([0, 0, 1], 1)])
def test_a_value_changes_sign_only_with_the_player(rule, players, expected):
    root, model = corridor(
        reward=[0.0, 0, 1], value=[0.0, 1, 50], terminated=[False, False, True], player=players
    )
    tree = mcts(root, model, 9, rule).tree  # the model has nothing below depth 2
    [first] = tree.children()
    [second] = tree.children(node=first.child)
    assert (first.q, first.visits) == (expected, 9)
    assert (second.q, second.visits, second.terminated) == (1, 8, True)


@both_rules
@pytest.mark.parametrize("simulations", [1, 2, 16])
@pytest.mark.parametrize("sampled", [False, True])
def test_no_illegal_action_is_tried_at_any_depth(rule, simulations, sampled):
    legal = torch.isin(torch.arange(9), torch.tensor([2, 7])).expand(32, 9)
    logits, tried = torch.where(legal, 0.0, 50.0), []

    def node():
        if not sampled:
            return Node((), logits, torch.randn(32), legal=legal)
        actions, priors = sample_candidates(Categorical(logits, mask=legal), 4)
        return Node((), priors, torch.randn(32), actions=actions)

    def model(_, action):
        tried.extend(action.tolist())
        return node()

    with seeded(0):
        root = node()
        result = mcts(root, model, simulations, rule, explore=True, temperature=1)
    assert {*tried, *result.action.tolist()} == {2, 7}
    forbidden = root.prior_logits.isinf() if sampled else ~legal
    assert not result.policy[forbidden].any()
    assert result.policy.sum(1).tolist() == pytest.approx([1] * 32)
    assert result.value.isfinite().all()


@both_rules
def test_noise_revives_no_edge_whose_prior_is_zero(rule):
    logits = torch.tensor([[0, -math.inf, 0, -1e9]])
    with seeded(0):
        result = mcts(*bandit(torch.tensor([[0.0, 9, 1, 9]]), logits), 30, rule, explore=True)
    assert result.action == 2
    assert result.tree.root("visits")[0, [1, 3]].tolist() == [0, 0]


def test_puct_visits_edges_as_its_formula_says():
    prior, rewards = [0.6, 0.3, 0.1], [0.2, 0.5, 0.9]
    visits, total = [0, 0, 0], 0.0
    for count in range(1, 61):
        weight = math.sqrt(count) * (1.25 + math.log((count + 19653) / 19652))
        scores = [
            (reward if n else total / count) + p * weight / (n + 1)
            for p, reward, n in zip(prior, rewards, visits, strict=True)
        ]
        best = scores.index(max(scores))
        visits[best], total = visits[best] + 1, total + rewards[best]
    game = bandit(torch.tensor([rewards]), torch.tensor([prior]).log())
    result = mcts(*game, 60, PUCT(bounds=(0, 1)))
    assert result.tree.root("visits")[0].tolist() == visits
    assert result.value.item() == pytest.approx(rewards[visits.index(max(visits))])


@both_rules
def test_the_scale_of_rewards_changes_nothing(rule):
    rewards = torch.rand(20, 5, generator=torch.Generator().manual_seed(0))
    small, large = (mcts(*bandit(scale * rewards), 40, rule) for scale in (1, 1024))
    assert torch.equal(small.tree.root("visits"), large.tree.root("visits"))


def test_root_noise_is_a_quarter_of_the_prior_and_comes_from_torch():
    def priors(seed):
        logits = torch.tensor([[0.0, math.log(3), 5]]).expand(4000, 3)
        legal = torch.tensor([[True, True, False]]).expand(4000, 3)
        with seeded(seed):
            game = bandit(torch.zeros(4000, 3), logits, legal=legal)
            return mcts(*game, 1, explore=True).tree.root("prior")

    assert priors(0).mean(0).tolist() == pytest.approx([0.3125, 0.6875, 0], abs=0.005)
    assert (priors(0)[:, 0].min(), priors(0)[:, 0].max()) == pytest.approx((0.1875, 0.4375), 1e-3)
    assert torch.equal(priors(0), priors(0))
    assert not torch.equal(priors(0), priors(1))


def test_temperature_draws_by_powers_of_the_visits():
    logits = torch.tensor([[0.0, math.log(3)]]).expand(5000, 2)
    with seeded(0):
        result = mcts(*bandit(torch.zeros(5000, 2), logits), 12, temperature=0.5)
    assert result.tree.root("visits")[0].tolist() == [3, 9]
    assert result.action.float().mean() == pytest.approx(81 / 90, abs=0.015)


def test_sequential_halving_splits_the_budget_evenly_among_its_rounds():
    assert _halving(4, 16).tolist() == [0] * 4 + [1] * 4 + [2, 2, 3, 3, 4, 4, 5, 5]
    result = mcts(*bandit(torch.tensor([[0.0, 3, 1, 2]])), 16, Gumbel())
    assert result.tree.root("visits")[0].tolist() == [2, 6, 2, 6]
    assert result.action == 1
    expected = ((50 + 6) * 0.1 * torch.tensor([0, 3, 1, 2]) / 3).softmax(0)
    torch.testing.assert_close(result.policy[0], expected)


def test_gumbel_improves_on_its_prior_with_two_simulations():
    prior, rewards = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.0, 0, 1])
    with seeded(0):
        game = bandit(rewards.expand(8000, 3), prior.log().expand(8000, 3))
        result = mcts(*game, 2, Gumbel(c_scale=10), explore=True)
    # It is chosen whenever it is among two draws without replacement.
    assert rewards[result.action].mean() == pytest.approx(0.2 + 0.2 + 0.3 * 2 / 7, abs=0.015)


# Below the root, Gumbel trusts the values and hardly returns to an edge that looked bad.
@pytest.mark.parametrize(("rule", "knows_values"), [(PUCT(), False), (Gumbel(), True)])
def test_it_finds_the_best_path_over_a_nested_state(rule, knows_values):
    table = torch.rand(30, 15, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(30)

    def node(place):
        state = {"place": place, "more": (place[:, None, None].expand(-1, 2, 3).float(),)}
        value = knows_values * (torch.stack([worth(p) for p in range(15)], 1) - table)[rows, place]
        return Node(state, torch.zeros(30, 2), value, table[rows, place], (), place > 6)

    def model(state, action):
        assert torch.equal(state["more"][0][:, 1, 2].long(), state["place"])
        return node(2 * state["place"] + 1 + action)

    @functools.cache
    def worth(place):
        below = torch.maximum(worth(2 * place + 1), worth(2 * place + 2)) if place < 7 else 0
        return table[:, place] + below

    result = mcts(node(rows * 0), model, 3000, rule)
    options = torch.stack([worth(1), worth(2)], 1)
    assert (options.amax(1) - options[rows, result.action]).mean() < 0.02
    assert result.tree.state(3, result.tree.children(3)[1].child)["place"] == 2


def test_sampled_candidates_find_a_continuous_optimum():
    def node(reward, ended):
        policy = {"x": DiagonalNormal(torch.zeros(8, 1), torch.ones(8, 1), 1)}
        actions, logits = sample_candidates(policy, 16)
        return Node((), logits, torch.zeros(8), reward, (), torch.full((8,), ended), (), actions)

    with seeded(0):
        root = node(torch.zeros(8), False)
        result = mcts(root, lambda _, a: node(-(a["x"][:, 0] - 1).abs(), True), 64, Gumbel())
    nearest = (root.actions["x"] - 1).abs().amin(1)
    assert torch.equal((result.action["x"] - 1).abs(), nearest)


def test_repeated_draws_become_one_edge():
    with seeded(0):
        actions, logits = sample_candidates(Categorical(torch.zeros(1, 3)), 10)
    draws = actions[0].tolist()
    counts = [draws.count(a) * (draws.index(a) == place) for place, a in enumerate(draws)]
    assert logits[0].exp().tolist() == pytest.approx(counts)


def test_all_actions_lists_a_nest_under_its_masks():
    spec = {
        "a": BoundedTensorSpec((), torch.int64, -1, 0),
        "b": BoundedTensorSpec(2, torch.int32, 0, [1, 2]),
    }
    every = AllActions({"action_mask": {"b": TensorSpec(5, torch.bool)}}, spec)
    listed = every(torch.arange(every.count))
    rows = torch.cat([listed["a"][:, None], listed["b"]], 1).tolist()
    assert rows == list(map(list, itertools.product([-1, 0], [0, 1], [0, 1, 2])))
    legal = every.legal({"action_mask": {"b": torch.tensor([[0, 1, 1, 0, 1]]).bool()}})
    assert legal[0].tolist() == [b == 1 and c != 1 for _, b, c in rows]
    policy = nest.map_structure(
        lambda s: Categorical(torch.zeros(1, *s.shape, s.num_choices), s), spec
    )
    assert every.log_probs(policy).exp()[0].tolist() == pytest.approx([1 / 12] * 12)


@both_rules
def test_a_terminated_root_is_harmless(rule):
    legal = torch.tensor([[False, False], [True, True]])
    game = bandit(torch.tensor([[5.0, 6], [0, 1]]), legal=legal, terminated=~legal.any(1))
    with seeded(0):
        result = mcts(*game, 20, rule, explore=True)
    assert (result.policy[0].tolist(), result.value[0], result.action[1]) == ([0, 0], 0, 1)


@both_rules
def test_the_public_steps_are_the_search(rule):
    root, model = bandit(torch.tensor([[0.1, 0.9, 0.4]]))
    tree = Tree(root, 10)
    for _ in range(10):
        leaves = rule.select(tree)
        tree.expand(leaves, model(*tree.inputs(leaves)))
        tree.back_up(leaves)
    assert torch.equal(rule.decide(tree)[1].float(), mcts(root, model, 10, rule).policy)
    with pytest.raises(ValueError, match="full"):
        tree.expand(leaves, root)


def test_a_tree_is_drawn():
    root, model = corridor(reward=[0.0, 1, 2], value=[0.0, 0, 0], terminated=[False, False, True])
    tree = mcts(root, model, 2).tree
    assert to_text(tree) == "0: visits 2, Q 2, prior 1\n  0: visits 1, Q 2, prior 1, ends"
    assert "1 -> 2" in to_dot(tree)
    assert "1 -> 2" not in to_dot(tree, depth=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": torch.zeros(2, 1)}, r"node.value must be a tensor of shape \(2,\)"),
        ({"state": torch.zeros(1)}, r"node.state must be a tensor of shape \(2,\)"),
        ({"state": torch.zeros(2)}, "node.state is torch.float32, but the root's is torch.int64"),
        ({"prior_logits": torch.zeros(2, 4)}, r"prior_logits must be .* \(2, 3\)"),
        ({"value": torch.tensor([0, math.nan])}, "In tree 1, node 1 has a value"),
        ({"prior_logits": torch.full((2, 3), math.nan)}, "NaN or"),
        ({"player": torch.zeros(2)}, "or in neither"),
        ({"legal": torch.zeros(2, 3, dtype=torch.bool)}, "no legal action"),
    ],
)
def test_a_faulty_model_is_named(change, message):
    root, _ = bandit(torch.zeros(2, 3))
    with pytest.raises(ValueError, match=message):
        mcts(root, lambda *_: root._replace(**change), 2)
