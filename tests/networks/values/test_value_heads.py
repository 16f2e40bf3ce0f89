import itertools
import math
from functools import partial

import pytest
import torch

from alfcore import nest, testing
from alfcore.algorithms import DQN, IQL, SAC, TD3, CorrectedMonteCarloQ, Critic, QTOpt
from alfcore.distributions import Categorical
from alfcore.networks import ActionValues, CategoricalValue, QuantileValue, ScalarValue
from alfcore.specs import ActionMasks, BoundedTensorSpec, TensorSpec
from alfcore.testing.contract import CHECKS
from tests.matrix import Cell, richest
from tests.toys import assert_close

HEADS = [ScalarValue(), CategoricalValue(-1, 2, 7), QuantileValue(5)]
ACTION = {
    "a": BoundedTensorSpec((), torch.int64, -1, 1),
    "b": BoundedTensorSpec(2, torch.int32, 0, [1, 2]),
    "c": BoundedTensorSpec(1),
}
MASKS = {"action_mask": {"a": TensorSpec(3, torch.bool)}}
ROWS = 16


def name(value):
    return type(value).__name__


def every_action(floats):
    for a, first, second in itertools.product([-1, 0, 1], range(2), range(3)):
        b = torch.tensor([first, second], dtype=torch.int32).expand(ROWS, 2)
        yield {"a": torch.full((ROWS,), a), "b": b, "c": floats}


def sharp_values(head):
    """With outputs so large that a softmax of them is far from linear."""
    values = ActionValues(3, ACTION, [8], members=2, head=head).requires_grad_(False)
    for member in values.members:
        member[-1].weight *= 20
    return values


def test_a_categorical_target_moves_each_atom_by_the_reward_and_the_bonus():
    head, chances = CategoricalValue(0, 4, 3), torch.tensor([0.5, 0.25, 0.25])
    target = head.target(*torch.tensor([1.0, 0.5]), chances.log(), bonus=torch.tensor(3.0))
    # The atoms 0, 2 and 4 go to 1 + 0.5 (z + 3) = 2.5, 3.5 and 4.5, which is cut to 4.
    assert target.tolist() == pytest.approx([0, 0.4375, 0.5625])
    assert head.metrics(target)["target_at_limits"].item() == pytest.approx(0.5625)
    assert head.mean(chances.log()).item() == pytest.approx(1.5)
    assert head.loss(chances.log(), target).item() == pytest.approx(math.log(4))


def test_a_quantile_target_moves_each_quantile():
    head, quantiles = QuantileValue(2), torch.tensor([0.0, 4.0])
    assert head.target(*torch.tensor([1.0, 0.5]), quantiles, torch.tensor(3.0)).tolist() == [
        2.5,
        4.5,
    ]
    assert head.mean(quantiles) == 2
    # Against 3 the errors are 3 and -1, and each lies on the side that has the weight 1/4.
    assert head.loss(quantiles, head.target_for(torch.tensor(3.0))) == (2.5 + 0.5) / 4 / 2


def test_a_target_takes_the_whole_distribution_of_the_member_with_the_lower_mean():
    critic = Critic(None, ActionValues(1, ACTION["c"], members=2, head=QuantileValue(2)))
    outputs = torch.tensor([[[[0.0, 10], [1, 2]]], [[[3, 4], [-5, 9]]]])  # [2, 1, 2, 2]

    class Batch:
        reward, discount = torch.zeros(1, 2), torch.ones(1, 2)

    assert critic.bellman_target(Batch, outputs).tolist() == [[[3, 4], [1, 2]]]


@pytest.mark.parametrize("head", HEADS, ids=name)
def test_the_best_legal_action_is_that_of_brute_force(head):
    values, features, floats = sharp_values(head), torch.randn(ROWS, 3), torch.rand(ROWS, 1)
    mask = torch.arange(3) != torch.arange(ROWS)[:, None] % 3
    actions = list(every_action(floats))
    q = torch.stack([values.of(features, action).mean(0) for action in actions])
    is_legal = torch.stack([mask[torch.arange(ROWS), action["a"] + 1] for action in actions])
    best_q, best = torch.where(is_legal, q, -math.inf).max(0)
    masks = ActionMasks(MASKS, ACTION)({"action_mask": {"a": mask}})
    action, outputs = values.maximize(features, [floats], masks)
    assert_close(action, nest.index(nest.stack(actions), (best, torch.arange(ROWS))))
    assert_close(values.mean(outputs), best_q, 1e-5)


@pytest.mark.parametrize("head", HEADS, ids=name)
def test_a_policys_value_is_the_mean_over_its_actions(head):
    values, features, floats = sharp_values(head), torch.randn(ROWS, 3), torch.rand(ROWS, 1)
    policy = {
        "a": Categorical(torch.randn(ROWS, 3), ACTION["a"]),
        "b": Categorical(torch.randn(ROWS, 2, 3), ACTION["b"]),
    }
    expected = sum(
        sum(policy[key].log_prob(action[key]) for key in policy).exp() * values.of(features, action)
        for action in every_action(floats)
    )
    assert_close(values.of(features, policy | {"c": floats}), expected, 1e-4)


@pytest.mark.parametrize(
    ("kind", "head", "memory"),
    [
        (DQN, HEADS[1], "gru"),
        (SAC, HEADS[1], "lstm"),
        (SAC, HEADS[2], None),
        (TD3, HEADS[1], None),
        (QTOpt, HEADS[1], None),
        (IQL, HEADS[2], None),
        (CorrectedMonteCarloQ, HEADS[1], None),
    ],
    ids=lambda value: getattr(value, "__name__", name(value)),
)
@pytest.mark.slow
def test_a_head_combines_with_nests_masks_mixed_actions_and_memory(kind, head, memory):
    cell = Cell(*richest(kind.__name__.lower())[:4], memory)
    make = partial(cell.make, value_head=head)
    testing.check_algorithm(make, *cell.specs, skip=["learning", "schedule"])


@pytest.mark.parametrize("head", HEADS[1:], ids=name)
@pytest.mark.parametrize("kind", [DQN, SAC])
def test_a_head_learns_the_probes(kind, head):
    options = {"warmup_steps": 100, "batch_size": 64, "learning_rate": 3e-3, "target_rate": 0.05}
    options |= {"epsilon": 0.3} if kind is DQN else {"temperature": 0.02}
    make = partial(kind, **options, gamma=0.8, value_head=head)
    testing.check_algorithm(make, skip=list(CHECKS), steps=10_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value_head": "quantil"}, "value_head: .*Did you mean 'quantile'"),
        ({"value_head": {"name": "categorical", "atom": 3}}, "no option 'atom'. Did you mean"),
        ({"value_head": {"name": "categorical", "low": 200}}, "low must be below high"),
        ({"value_head": {"name": "categorical", "atoms": 1}}, "atoms must be .* at least 2"),
        ({"value_head": QuantileValue}, "value_head must be of type ValueHead or one of the names"),
        ({"value_head": "quantile", "huber_delta": 1}, "huber_delta is for the default"),
        ({"value_head": "categorical"}, "there are 10,000.*Use QuantileValue"),
    ],
)
def test_a_bad_head_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        DQN(TensorSpec(1), BoundedTensorSpec(4, torch.int64, 0, 9), **options)
