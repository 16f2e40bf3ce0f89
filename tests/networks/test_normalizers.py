import numpy as np
import pytest
import torch

from alfcore import TimeStep
from alfcore.networks import Normalizer, ObservationNormalizer, RewardNormalizer
from alfcore.specs import BoundedTensorSpec, TensorSpec, sample_from_spec
from alfcore.steps import valid_mask
from tests.toys import assert_close


def test_statistics_are_those_of_all_valid_values():
    values, valid = (
        1000 + torch.randn(6, 20, 3, 2) + torch.arange(6.0)[:, None, None, None],
        torch.rand(6, 20, 3) < 0.7,
    )
    valid[2] = False
    normalizer = Normalizer(2)
    assert_close(normalizer(torch.ones(2)), torch.ones(2))
    for batch in zip(values, valid, strict=True):
        normalizer.update(*batch)
    kept = values[valid].double()
    assert_close(
        normalizer(values[0]),
        ((values[0] - kept.mean(0)) / kept.std(0, correction=0)).float(),
        1e-3,
    )


@pytest.mark.parametrize("constant", [5.0, 0.0, 1234.567])
def test_a_feature_that_never_varied_is_not_blown_up(constant):
    normalizer = Normalizer()
    for _ in range(3):
        normalizer.update(torch.full((1001,), constant), torch.ones(1001, dtype=torch.bool))
    assert normalizer(torch.tensor(constant + 0.1)).item() == pytest.approx(0.1, abs=1e-3)


def test_only_quantities_are_normalised():
    spec = {
        "x": TensorSpec(2),
        "image": TensorSpec((8, 8, 3)),
        "n": BoundedTensorSpec((), torch.int64, 0, 4),
        "action_mask": TensorSpec(3),
    }
    normalizer, observation = ObservationNormalizer(spec), sample_from_spec(spec, 9)
    normalizer.update(observation, torch.ones(9, dtype=torch.bool))
    assert [
        key for key, leaf in normalizer(observation).items() if leaf is not observation[key]
    ] == ["x"]


def test_rewards_are_scaled_by_the_deviation_of_their_running_sum():
    steps = TimeStep(
        torch.tensor([[0], [1], [2], [0], [1]]), torch.tensor([[0.0], [4], [4], [0], [2]])
    )
    normalizer = RewardNormalizer(gamma=0.5)
    normalizer.update(steps, torch.full((1,), 99.0), valid_mask(steps.step_type))
    assert normalizer(torch.tensor(1.0)).item() == pytest.approx(1 / np.std([4, 6, 2]))


def test_the_running_return_carries_over_from_the_rollout_before():
    mid, normalizer = torch.ones(3, 1, dtype=torch.int32), RewardNormalizer(gamma=0.5)
    steps = TimeStep(mid, torch.tensor([[2.0], [1], [5]]))
    assert normalizer.accumulate(TimeStep(mid[0], steps.reward[0]), torch.tensor([8.0])) == 6
    normalizer.update(steps, torch.tensor([8.0]), valid_mask(mid))
    assert normalizer.returns.mean.item() == pytest.approx((4 + 7) / 2)
