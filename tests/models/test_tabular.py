import itertools

import pytest
import torch

from alfcore.models import TabularMDP, solve_by_qreps, solve_by_reps
from alfcore.models.entropy_search import primal
from tests.toys import assert_close


def test_values_worked_out_on_paper():
    # State 0 ends for 1, or moves to state 1 for nothing; that stays and pays 2 or 0.
    mdp = TabularMDP([[[0, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, 0], [2, 0]], [1, 0], gamma=0.5)
    assert mdp.td_error(torch.tensor([1.0, 4.0]).double()).tolist() == [[0, 1], [0, -2]]
    assert mdp.evaluate([[0.5, 0.5]] * 2).values.tolist() == pytest.approx([1, 2])
    best = mdp.value_iteration()
    assert (best.policy.tolist(), best.value) == ([[0, 1], [1, 0]], pytest.approx(2))


def test_value_iteration_equals_brute_force():
    mdp = TabularMDP(torch.randn(4, 3, 4).double().mul(2).softmax(-1), torch.randn(4, 3))
    policies = (torch.eye(3)[list(each)] for each in itertools.product(range(3), repeat=4))
    assert mdp.value_iteration().value == pytest.approx(
        max(mdp.evaluate(p).value for p in policies)
    )


@pytest.mark.parametrize("solve", [solve_by_reps, solve_by_qreps])
@pytest.mark.parametrize(
    # The way along the cliff has 13 steps. The lake's value is the one that is widely published.
    ("name", "best"),
    [("FrozenLake-v1", 0.542026), ("CliffWalking-v1", -(1 - 0.99**13) / 0.01)],
)
def test_entropy_search_comes_within_a_percent_of_the_best(solve, name, best):
    mdp = TabularMDP.from_gymnasium(name)
    assert mdp.value_iteration().value == pytest.approx(best, rel=1e-4)
    assert solve(mdp).value == pytest.approx(best, rel=0.01)


def test_one_iteration_in_a_bandit_is_a_softmax_of_the_rewards():
    mdp = TabularMDP(torch.ones(1, 3, 1), [[0, 1, 2]], gamma=0.5)
    assert_close(solve_by_reps(mdp, 1, 1).policy[0], torch.arange(3.0).double().softmax(0), 1e-5)
    # Two relative entropies share the step.
    assert_close(solve_by_qreps(mdp, 2, 1).policy[0], torch.arange(3.0).double().softmax(0), 1e-5)


def test_the_primal_does_not_underflow():
    found = primal(torch.tensor([[-2000.0, -1.0]]), torch.tensor([[-1.0, -2000.0]]))
    assert_close(found.exp(), torch.full((1, 2), 0.5), 1e-3)


def test_bad_tables_are_refused():
    for arguments, message in [
        ((torch.ones(2, 1, 2), torch.ones(2, 1)), "add up to at most 1"),
        ((torch.zeros(2, 1, 3), torch.ones(2, 1)), r"must be \[S, A, S\]"),
        ((torch.zeros(1, 1, 1), torch.ones(1, 1), None, 1.0), "gamma below 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            TabularMDP(*arguments)
    with pytest.raises(ValueError, match="no table P"):
        TabularMDP.from_gymnasium("CartPole-v1")
    with pytest.raises(ValueError, match="chances"):
        TabularMDP(torch.ones(1, 2, 1), [[0, 1]]).evaluate([[2, -1]])


def test_large_rewards_need_a_small_eta_and_say_so():
    cliff = TabularMDP.from_gymnasium("CliffWalking-v1")
    mdp = TabularMDP(cliff.transitions, 50 * cliff.rewards, cliff.start)
    with pytest.raises(ValueError, match="too sharp"):
        solve_by_qreps(mdp)
    assert solve_by_qreps(mdp, eta=4).value == pytest.approx(-50 * (1 - 0.99**13) / 0.01, rel=0.01)
