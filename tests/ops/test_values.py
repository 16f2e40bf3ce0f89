import math

import pytest
import torch

from alfcore import ops
from tests.toys import assert_close


def test_the_huber_loss_is_square_then_linear():
    errors = torch.tensor([-3.0, -0.5, 0.0, 2.0, 5.0])
    assert ops.huber_loss(errors, 2.0).tolist() == [4, 0.125, 0, 2, 8]
    assert ops.huber_loss(errors, math.inf).tolist() == [4.5, 0.125, 0, 2, 12.5]


def test_a_value_on_an_atom_or_past_an_end_keeps_all_its_mass():
    values = torch.tensor([-9.0, -2.0, -1.5, 0.0, 2.0, 9.0])
    first, last = [1, 0, 0], [0, 0, 1]
    expected = [first, first, [0.75, 0.25, 0], [0, 1, 0], last, last]
    assert ops.two_hot(values, -2, 2, 3).tolist() == expected


def test_the_projection_equals_the_papers_triangular_kernel():
    returns, chances = 4 * torch.randn(6, 2, 9), torch.rand(6, 2, 9).softmax(-1)
    atoms, gap = torch.linspace(-3, 5, 5), 2
    kernel = (1 - (returns.clamp(-3, 5)[..., None] - atoms).abs() / gap).clamp(0, 1)
    expected = (chances[..., None] * kernel).sum(-2)
    assert_close(ops.categorical_projection(returns, chances, -3, 5, 5), expected, 1e-6)


def test_a_return_that_is_nan_shows_in_the_projection():
    assert ops.two_hot(torch.tensor(math.nan), 0, 1, 4).isnan().any()


def test_the_quantile_loss_weighs_the_two_sides_by_the_level():
    # The levels are 1/4 and 3/4. Against 3, the errors are 3 and -1: Huber's 4 and 0.5 at delta 2.
    loss = ops.quantile_huber_loss(torch.tensor([0.0, 4.0]), torch.tensor([3.0]), delta=2)
    assert loss.item() == pytest.approx((0.25 * 4 + 0.25 * 0.5) / 2 / 2)


def test_minimising_the_quantile_loss_finds_the_quantiles():
    quantiles, samples = torch.zeros(4, requires_grad=True), torch.linspace(0, 8, 801)
    for _ in range(300):
        loss = ops.quantile_huber_loss(quantiles, samples, delta=0.01)
        quantiles.data -= 4 * torch.autograd.grad(loss, quantiles)[0]
    assert quantiles.tolist() == pytest.approx([1, 3, 5, 7], abs=0.03)
