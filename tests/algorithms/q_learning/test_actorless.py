import math
from functools import partial

import pytest
import torch
from torch import nn

from alfcore import Experience, TimeStep, nest, restart, testing
from alfcore.algorithms import CorrectedMonteCarloQ, MonteCarloQ, QTOpt, SupervisedQ
from alfcore.search import RandomSearch
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.steps import valid_mask

SPECS = TensorSpec(1), BoundedTensorSpec(1, torch.float32, -1, 1)
EXACT = {"hidden_sizes": [], "normalize_observations": False}


def linear(critic, of_observation, of_action):
    [layer] = critic.values.members[0]
    layer.weight.data, layer.bias.data = torch.tensor([[of_observation, of_action]]), torch.zeros(1)


def episodes(*columns, discount=0.0):
    """Each column lists (observation, action, reward after it). All end on observation 4."""
    rows = torch.tensor([[*column, (4, 0, 0)] for column in columns]).float().permute(2, 1, 0)
    step_type = torch.ones(rows[0].shape, dtype=torch.int32)
    step_type[0], step_type[-1] = 0, 2
    discounts = torch.where(step_type == 2, discount, 1.0)
    steps = TimeStep(step_type, rows[2].roll(1, 0), discounts, rows[0, ..., None])
    return Experience(steps, rows[1, ..., None], valid=valid_mask(step_type))


def test_qtopt_chooses_with_the_online_network_and_values_with_the_target():
    agent = QTOpt(*SPECS, gamma=0.5, **EXACT)
    linear(agent.critic, 0.0, 1.0)  # so the best action is 1
    linear(agent.target.network, 2.0, -3.0)  # which is worth 2 x 4 - 3
    batch = episodes([(0, 0.5, 1)], discount=1.0)
    error = agent.train_step(batch, agent.initial_train_state((), 1)).info.priority
    assert error.item() == pytest.approx(1 + 0.5 * 5 - 0.5, abs=0.03)


@pytest.mark.parametrize(
    ("kind", "discount", "targets"),
    [
        # Q = a, so the best is 1, and the advantages are -1, -2 and -0.5.
        (MonteCarloQ, 0.0, [1 + 0.5 * 2 + 0.25 * 4, 2 + 0.5 * 4, 4]),
        (MonteCarloQ, 1.0, [3.125, 4.25, 4.5]),
        (CorrectedMonteCarloQ, 0.0, [1 + 0.5 * (2 + 2) + 0.25 * (4 + 0.5), 2 + 0.5 * 4.5, 4]),
    ],
)
def test_monte_carlo_targets_are_right_and_pass_no_gradient(kind, discount, targets):
    agent, actions = kind(*SPECS, gamma=0.5, **EXACT), torch.tensor([0, -1, 0.5])
    linear(agent.critic, 0.0, 1.0)
    if kind is CorrectedMonteCarloQ:
        agent.correction = 1
        linear(agent.target.network, 0.0, 1.0)
    batch = episodes([(0, 0, 1), (0, -1, 2), (0, 0.5, 4)], discount=discount)
    info, errors = agent.train_step(batch, ()).info, actions - torch.tensor(targets)
    torch.testing.assert_close(info.priority[:3, 0], errors.abs(), atol=0.01, rtol=0)
    info.losses["value"][:3].sum().backward()
    slope = agent.critic.values.members[0][0].weight.grad[0, 1]
    assert slope.item() == pytest.approx((errors * actions).sum().item(), abs=0.02)


def test_an_action_that_beats_the_optimiser_has_no_advantage():
    agent = CorrectedMonteCarloQ(
        *SPECS, gamma=0.5, correction=1, action_optimizer=RandomSearch(1), **EXACT
    )
    linear(agent.target.network, 0.0, 1.0)
    assert agent.returns(episodes([(0, 1, 1), (0, 1, 2)]), ())[:2, 0].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("outcomes", "weight"), [([1, 0, 0, 0], 1 / 3), ([0, 0, 0, 0], 1), ([1, 1, 1, 1], None)]
)
def test_supervised_q_balances_the_classes_and_averages_the_remaining_actions(outcomes, weight):
    agent = SupervisedQ(*SPECS, **EXACT)
    linear(agent.critic, 0.0, 1.0)
    batch = episodes(*([(0, 1, outcome), (0, -0.5, 0)] for outcome in outcomes))
    loss = agent.train_step(batch, ()).info.losses["success"]
    for column, outcome in enumerate(outcomes):
        for row, logit in enumerate([0.25, -0.5]):
            expected = (
                math.log1p(math.exp(-logit)) if outcome else weight * math.log1p(math.exp(logit))
            )
            assert loss[row, column].item() == pytest.approx(expected)


def test_an_observation_is_encoded_once_and_mixed_actions_match_brute_force():
    rows = []
    (encoder := nn.Linear(3, 8)).register_forward_hook(lambda _, x, __: rows.append(len(x[0])))
    action_spec = {"a": BoundedTensorSpec((), torch.int64, 0, 2), "b": SPECS[1]}
    spec = {"x": TensorSpec(3), "action_mask": TensorSpec(3, torch.bool)}
    agent = QTOpt(spec, action_spec, encoders={"x": encoder})
    seen = {
        "x": 5 * torch.randn(20, 3),
        "action_mask": torch.tensor([True, False, True]).expand(20, 3),
    }
    step, _ = restart(seen, action_spec, batched=True), rows.clear()
    action = agent.predict_step(step, ()).output
    assert rows == [20]
    features, values = agent.critic.encoder(agent.percept(step))[0], agent.critic.values
    grid = [
        {"a": torch.tensor(a), "b": b} for a in (0, 2) for b in torch.linspace(-1, 1, 99)[:, None]
    ]
    best = torch.cat([values.of(features, nest.stack([one] * 20)) for one in grid]).amax(0)
    torch.testing.assert_close(values.of(features, action)[0], best, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("make", "probe"),
    [
        (QTOpt, testing.TruncationProbe(continuous=True)),
        (QTOpt, testing.MixedActionProbe()),
        (MonteCarloQ, testing.DiscountProbe(continuous=True)),
        (partial(CorrectedMonteCarloQ, memory="gru", memory_size=16), testing.MemoryProbe()),
        (partial(SupervisedQ, success_return=0.7), testing.PolicyProbe(continuous=True)),
    ],
)
def test_it_learns(make, probe):
    testing.check_learns(partial(make, batch_size=32, warmup_steps=200), probe, 8000)


class Halfway(RandomSearch):
    def maximize(self, score, points):
        point = torch.full_like(points[:1], 0.5)
        return point[0], score(point)[0]


@pytest.mark.parametrize("kind", [QTOpt, MonteCarloQ, CorrectedMonteCarloQ])
def test_targets_may_have_an_optimizer_apart_from_that_of_acting(kind):
    agent = kind(*SPECS, gamma=0.5, target_optimizer=Halfway(), **EXACT)
    for critic in (agent.critic, getattr(getattr(agent, "target", None), "network", agent.critic)):
        linear(critic, 0.0, 8.0)
    batch = episodes([(0, 0, 1)], discount=1.0)
    error = agent.train_step(batch, agent.initial_train_state((), 1)).info.priority
    assert error[0].item() == pytest.approx(1 + 0.5 * 8 * 0.5)
    assert agent.predict_step(nest.index(batch.time_step, 0), ()).output.item() > 0.95
