import math

import pytest
import torch
import torch.distributions as td

from alfcore import distributions as dist
from alfcore.specs import BoundedTensorSpec, validate
from alfcore.specs.distribution_spec import map_params
from tests.toys import assert_close

BOX = BoundedTensorSpec(1, minimum=-1, maximum=3)
FAMILIES = {
    "normal": lambda p: dist.DiagonalNormal(p[:1], p[1:2].exp()),
    "squashed": lambda p: dist.SquashedNormal(p[:1], p[1:2].exp() / 2, BOX),
    "beta": lambda p: dist.Beta(p[:1] + 3, p[1:2] + 2, BOX),
    "mixture": lambda p: dist.NormalMixture(p[:2], 3 * p[2:, None], torch.tensor([[0.5], [1.0]])),
}
P, Q = torch.tensor([0.3, -0.2, -0.9, 0.8]), torch.tensor([-0.1, 0.2, -0.5, 0.4])


def batch_of(family, parameters, size=40_000):
    return map_params(lambda x: x.expand(size, *x.shape), FAMILIES[family](parameters))


@pytest.mark.parametrize("family", FAMILIES)
def test_continuous_families_agree_with_numerical_integration(family):
    low, high = (-1, 3) if family in ("squashed", "beta") else (-10, 10)
    grid = torch.linspace(low, high, 20_001)[1:-1, None]
    log_p, log_q = (FAMILIES[family](parameters).log_prob(grid) for parameters in (P, Q))
    mass = log_p.exp() * (high - low) / 20_000
    p, q = batch_of(family, P), batch_of(family, Q)
    for estimate, integral, tolerance in [
        (torch.ones(1), mass, 0.001),
        (p.sample(), mass * grid[:, 0], 0.04),
        (dist.compute_entropy(p), -mass * log_p, 0.02),
        (dist.compute_kl(p, q), mass * (log_p - log_q), 0.02),
    ]:
        assert estimate.mean().item() == pytest.approx(integral.sum().item(), abs=tolerance)
    if family != "squashed":
        assert p.mode[0].item() == pytest.approx(grid[log_p.argmax()].item(), abs=0.01)


def test_a_sampled_entropy_has_the_right_gradient():
    scale = torch.full((40_000, 1, 1), 2.0, requires_grad=True)
    one_normal = dist.NormalMixture(torch.zeros(40_000, 1), torch.zeros_like(scale), scale)
    dist.compute_entropy(one_normal).mean().backward()
    assert scale.grad.sum() == pytest.approx(1 / 2, abs=0.05)  # d log(scale)


def test_discrete_families_agree_with_torch():
    logits, others = torch.randn(2, 5, 3)
    bits = BoundedTensorSpec(3, torch.int8)
    for ours, theirs in [
        (dist.Categorical, lambda x: td.Categorical(logits=x)),
        (lambda x: dist.Bernoulli(x, bits), lambda x: td.Independent(td.Bernoulli(logits=x), 1)),
    ]:
        p, draws = ours(logits), ours(logits).sample([20_000])
        assert_close(p.log_prob(draws), theirs(logits).log_prob(draws.float()), 1e-5)
        assert_close(p.entropy(), theirs(logits).entropy(), 1e-5)
        assert_close(-p.log_prob(draws).mean(0), p.entropy(), 0.02)
        assert_close(
            dist.compute_kl(p, ours(others)), td.kl_divergence(theirs(logits), theirs(others)), 1e-5
        )
        assert_close(p.mode.float(), theirs(logits).mode.float())


def test_categoricals_of_unequal_size_and_offset():
    start = torch.tensor([[-1, 0], [5, 0]])
    spec = BoundedTensorSpec((2, 2), torch.int32, start, start + torch.tensor([[1, 2], [3, 4]]))
    p = dist.Categorical(torch.zeros(500, 2, 2, 5), spec)
    action = p.sample()
    validate(action, spec, 500)
    assert action[:, 1, 0].unique().tolist() == [5, 6, 7, 8]
    assert_close(dist.compute_log_probability(p, action), torch.full((500,), -math.log(120)), 1e-6)


def test_a_squashed_normal_is_exact_in_saturation_and_finite_on_the_bound():
    loc = torch.tensor([20.0], requires_grad=True)
    p = dist.SquashedNormal(loc, torch.ones(1), BoundedTensorSpec(1, minimum=-1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn", torch.zeros)
        drawn = p.log_prob(p.rsample())
    assert drawn.item() == pytest.approx(37.695, abs=1e-3)
    for log_prob in (drawn, p.log_prob(torch.ones(1)), p.log_prob(-torch.ones(1))):
        assert log_prob.isfinite()
        assert torch.autograd.grad(log_prob, loc)[0].isfinite()


def test_a_squashed_normal_accounts_for_its_bounds():
    p = dist.SquashedNormal(
        torch.zeros(1), torch.ones(1), BoundedTensorSpec(1, minimum=-2, maximum=2)
    )
    assert p.log_prob(torch.zeros(1)).item() == pytest.approx(-1.612, abs=1e-3)


def test_masked_actions_have_no_mass_however_large_their_logits():
    mask = (torch.arange(8000) < 2).expand(300, -1)
    logits = torch.where(mask, 0.0, 50.0).requires_grad_()
    p, q = (
        dist.Categorical(logits, mask=mask),
        dist.Categorical(2 * logits + torch.rand(8000), mask=mask),
    )
    assert_close(p.entropy(), torch.full((300,), math.log(2)), 1e-6)
    assert set(p.sample().tolist()) | set(dist.epsilon_greedy_sample(p, 0.5).tolist()) == {0, 1}
    for value in (p.entropy(), dist.compute_kl(p, q), dist.compute_kl(q, p)):
        assert torch.autograd.grad(value.sum(), logits, retain_graph=True)[0].isfinite().all()


def test_an_all_false_mask_allows_every_choice_that_exists():
    spec = BoundedTensorSpec(2, torch.int64, 0, [1, 2])
    p = dist.Categorical(torch.zeros(2, 3), spec, torch.tensor([[0, 0, 1], [0, 1, 0]]))
    assert p.probs.tolist() == [[0.5, 0.5, 0], [0, 1, 0]]


def mixed(batch=4):
    return {
        "pick": dist.Categorical(torch.zeros(batch, 3)),
        "move": [dist.DiagonalNormal(torch.zeros(batch, 2), torch.ones(2))],
    }


def test_nests_sum_over_leaves():
    action = {"move": [torch.zeros(4, 2)], "pick": torch.ones(4, dtype=torch.int64)}
    expected = torch.full((4,), -math.log(3) - math.log(2 * math.pi))
    assert_close(dist.compute_log_probability(mixed(), action), expected, 1e-6)
    assert_close(dist.compute_entropy(mixed()), 1 - expected, 1e-6)


def test_nothing_broadcasts_by_accident():
    action = dist.sample_action_distribution(mixed())
    with pytest.raises(ValueError, match=r"action.pick has shape \(4, 1\)"):
        dist.compute_log_probability(mixed(), action | {"pick": action["pick"][:, None]})
    with pytest.raises(ValueError, match=r"'move': \(4, 4\).*Independent"):
        dist.compute_entropy(mixed() | {"move": td.Normal(torch.zeros(4, 4), 1)})
    with pytest.raises(TypeError, match="'pick' is a Categorical, which has no rsample"):
        dist.rsample_action_distribution(mixed())


def test_epsilon_greedy_tosses_one_coin_a_row():
    p = [dist.DiagonalNormal(torch.zeros(5000, size), torch.ones(size)) for size in (1, 2)]
    explored = torch.cat(dist.epsilon_greedy_sample(p, 0.3), -1) != 0
    assert (explored.all(-1) == explored.any(-1)).all()
    assert explored.float().mean() == pytest.approx(0.3, abs=0.02)


def test_modes_that_torch_lacks():
    squashed = td.TransformedDistribution(td.Normal(1.0, 1.0), [td.TanhTransform()])
    modes = dist.get_mode(
        [td.Bernoulli(0.5), td.Beta(1.0, 1.0), squashed, dist.Deterministic(torch.tensor(7.0), 0)]
    )
    assert torch.stack(modes).tolist() == pytest.approx([0, 0.5, math.tanh(1), 7])
