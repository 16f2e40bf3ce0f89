import pytest
import torch

from alfcore.search import CEM, RandomSearch
from alfcore.specs import BoundedTensorSpec, TensorSpec

BOX = BoundedTensorSpec(2, torch.float32, [-1, 0], [1, 4])
ALL = [RandomSearch(), CEM(), CEM(covariance="full"), CEM(chunk=5)]


def watched(optimizer, objective, spec=BOX, batch=3):
    tried, values = [], []

    def watch(candidates):
        tried.append(candidates)
        values.append(objective(candidates))
        return values[-1]

    return *optimizer(watch, spec, batch), torch.cat(tried), torch.cat(values)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_cem_finds_the_peak_of_each_problem_off_the_diagonal_too(covariance):
    peaks = torch.tensor([[-0.9, 3.8], [0.9, 0.2], [0.0, 2.0]])

    def objective(action):
        return -(action["x"] - peaks).square().sum(-1) - (action["y"] - 7).square()

    spec = {"x": BOX, "y": BoundedTensorSpec((), torch.float32, 5, 8)}
    action, value = CEM(256, elites=24, refits=8, covariance=covariance)(objective, spec, 3)
    torch.testing.assert_close(action["x"], peaks, atol=0.03, rtol=0)
    torch.testing.assert_close(value, objective(action))


@pytest.mark.parametrize("optimizer", ALL, ids=repr)
def test_candidates_stay_in_bounds_and_the_best_ever_seen_wins(optimizer):
    action, value, tried, values = watched(
        optimizer, lambda a: a.sum(-1) + 9 * torch.rand(a.shape[:2])
    )
    assert torch.equal(BOX.clip(tried), tried)
    assert torch.equal(value, values.amax(0))
    assert torch.equal(action, tried[values.argmax(0), torch.arange(3)])


def test_the_first_draws_are_independent_and_fill_the_box():
    first = watched(CEM(2000, refits=0), lambda a: a.sum(-1))[2].flatten(1)
    assert (torch.corrcoef(first.T) - torch.eye(6)).abs().max() < 0.1
    torch.testing.assert_close(first.std(0)[:2], torch.tensor([2, 4]) / 12**0.5, atol=0.05, rtol=0)


def test_a_full_covariance_follows_a_ridge_and_a_diagonal_one_does_not():
    def correlation(covariance):
        optimizer = CEM(1000, elites=30, refits=1, covariance=covariance)
        tried = watched(optimizer, lambda a: -(a[..., 1] - 2 * a[..., 0] - 2).abs(), batch=1)[2]
        return torch.corrcoef(tried[1000:, 0].T)[0, 1]

    assert abs(correlation("diagonal")) < 0.1 < 0.95 < correlation("full")


@pytest.mark.parametrize("optimizer", ALL, ids=repr)
def test_equal_bounds_and_nan_values_are_survived(optimizer):
    spec = BoundedTensorSpec(2, torch.float32, [3, -1], [3, 1])
    action, value = optimizer(lambda a: a[..., 1].sqrt(), spec, (2, 2))
    assert (action[..., 0] == 3).all()
    assert (value > 0.5).all()


def test_chunks_bound_the_batch_and_change_nothing():
    results, sizes = [], []
    for chunk in (None, 10):
        torch.manual_seed(0)
        results.append(CEM(chunk=chunk)(lambda a: sizes.append(len(a)) or a.prod(-1), BOX, 3))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert max(sizes[3:]) == 10


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="action.a needs finite bounds"):
        CEM()(lambda a: a, {"a": TensorSpec(1)}, 1)
    with pytest.raises(ValueError, match=r"one value a candidate, \(64, 1\)"):
        CEM()(lambda a: a, BOX, 1)
    with pytest.raises(ValueError, match="4 samples cannot hold 6 elites"):
        CEM(4)
