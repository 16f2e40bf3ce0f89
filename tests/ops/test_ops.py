import pytest
import torch

from alfcore import ops
from alfcore.ops.statistics import masked_moments

FIRST, MID, LAST = 0, 1, 2


def sequence(*rows):
    """(rewards, values, step types, discounts) of one env from rows in that order."""
    return [
        torch.tensor(column, dtype=torch.float32)[:, None] for column in zip(*rows, strict=True)
    ]


@pytest.mark.parametrize(("discount", "expected"), [(1, 5.5), (0, 1)])
@pytest.mark.parametrize("target", [ops.n_step_return, ops.discounted_return])
def test_truncation_bootstraps_from_the_final_observation(target, discount, expected):
    steps = sequence((0, 0, FIRST, 1), (1, 5, LAST, discount), (0, 100, FIRST, 1))
    assert target(*steps, 0.9)[0].item() == pytest.approx(expected)


def test_advantages_do_not_cross_episodes():
    steps = sequence((0, 0, FIRST, 1), (1, 0, LAST, 1), (0, 0, FIRST, 1), (100, 0, LAST, 0))
    assert ops.generalized_advantage(*steps, 0.9, 1.0)[:, 0].tolist() == [1, 0, 100, 0]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ([(2, 8, LAST, 1), (0, 0, FIRST, 1), (100, 0, MID, 1)], 4),
        ([(2, 8, LAST, 0), (0, 0, FIRST, 1), (100, 0, MID, 1)], 2),
        ([(2, 8, MID, 1)], 4),
    ],
)
def test_n_steps_stop_where_the_episode_or_the_data_does(rest, expected):
    assert (
        ops.n_step_return(*sequence((0, 0, FIRST, 1), (1, 0, MID, 1), *rest), 0.5, n_step=3)[0]
        == expected
    )


@pytest.mark.parametrize("length", [1, 2, 7, 33])
def test_returns_equal_their_definitions(length):
    rewards, values = torch.randn(2, length, 4, 2, dtype=torch.float64, requires_grad=True)
    step_types = torch.where(torch.rand(length, 4) < 0.15, LAST, MID)
    discounts = torch.randint(3, (length, 4)).double() / 2
    steps = rewards, values, step_types, discounts

    def n_step(t, b, n):
        if n == 0 or t == length - 1 or step_types[t, b] == LAST:
            return values[t, b]
        return rewards[t + 1, b] + 0.9 * discounts[t + 1, b] * n_step(t + 1, b, n - 1)

    def lambda_return(t, b):
        shorter = sum(0.3 * 0.7 ** (n - 1) * n_step(t, b, n) for n in range(1, length))
        return shorter + 0.7 ** (length - 1) * n_step(t, b, length)

    for result, definition in [
        (ops.n_step_return(*steps, 0.9, 3), lambda t, b: n_step(t, b, 3)),
        (ops.discounted_return(*steps, 0.9), lambda t, b: n_step(t, b, length)),
        (ops.td_lambda_return(*steps, 0.9, 0.7), lambda_return),
    ]:
        expected = torch.stack([definition(t, b) for t in range(length) for b in range(4)])
        torch.testing.assert_close(result.flatten(0, 1), expected)
        assert not result.requires_grad


@pytest.mark.parametrize(("ensemble", "expected"), [("min", 4.5), ("mean", 5.0)])
def test_soft_return(ensemble, expected):
    # (1 + 0.1 * 10) + 0.5 * (2 + 0.1 * 10) + 0.25 * V, where V is 4 or 6.
    rewards, entropies, *rest = sequence((0, 10, FIRST, 1), (1, 10, MID, 1), (2, 99, LAST, 1))
    values = torch.tensor([4.0, 8.0]).expand(3, 1, 2)
    assert ops.soft_return(rewards, values, *rest, 0.5, entropies, 0.1, ensemble)[0] == expected


def test_unequal_shapes_are_refused():
    rewards, values, *rest = sequence((0, 0, FIRST, 1), (1, 0, MID, 1))
    with pytest.raises(ValueError, match=r"values has shape \(2, 1, 1\)"):
        ops.discounted_return(rewards, values[..., None], *rest, 0.9)


def test_statistics_ignore_invalid_steps():
    values, valid = torch.tensor([1.0, torch.nan, 5.0]), torch.tensor([True, False, True])
    assert masked_moments(values, valid) == (3, 4)
    assert ops.standardize(values, valid)[valid].tolist() == [-1, 1]
    assert ops.masked_mean(values, valid & False) == 0


def test_clipping_removes_only_the_gain():
    ratio, advantage = torch.tensor([2.0, 2.0, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    assert ops.clipped_surrogate_loss(ratio, advantage, 0.25).tolist() == [-1.25, 2, -0.5, 0.75]


def test_a_running_sum_starts_at_its_first_term_whatever_the_first_gain():
    terms, gains = torch.tensor([1.0, 2, 4]), torch.full((3,), 0.5)
    assert ops.running_sum(terms, gains).tolist() == [1, 2.5, 5.25]


@pytest.mark.parametrize(
    ("shape", "n_step", "message"), [((3, 1), 0, "at least 1"), ((3, 1, 2), 1, r"must be \[T, B")]
)
def test_n_step_transitions_need_a_step_and_scalar_rewards(shape, n_step, message):
    with pytest.raises(ValueError, match=message):
        ops.n_step_transitions(torch.ones(shape), torch.ones(3, 1), torch.ones(3, 1), 0.9, n_step)
