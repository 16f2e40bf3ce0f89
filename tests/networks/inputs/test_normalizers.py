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
        "image": BoundedTensorSpec((8, 8, 3), torch.float32, 0, 1),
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


def fed(spec, *batches, **options):
    normalizer = ObservationNormalizer(spec, **options)
    for batch in batches:
        normalizer.update(batch, torch.ones(len(batch), dtype=torch.bool))
    return normalizer


@pytest.mark.parametrize("glitch", [1e9, -3e38])
@pytest.mark.parametrize("which", [0, 5])
def test_one_glitch_leaves_the_statistics_usable(glitch, which):
    batches = torch.randn(100, 1000, 1)
    batches[which, 7] = glitch
    # One value at 100 among 100,000 adds at most 0.1 to a variance of 1.
    assert 0.94 < fed(TensorSpec(1), *batches)(torch.ones(1)).item() < 1.01


def test_a_lasting_jump_is_no_glitch():
    before, after = torch.randn(1000, 1), 1e6 + torch.randn(1000, 1)
    normalizer = fed(TensorSpec(1), before, after)
    assert_close(normalizer(torch.tensor([[0.0], [1e6]])), torch.tensor([[-1.0], [1.0]]), 1e-3)


@pytest.mark.parametrize(("offset", "spread"), [(30_000, 50), (0, 1e-4)])
def test_floats_in_the_shape_of_an_image_are_standardised_if_out_of_scale(offset, spread):
    values = offset + spread * torch.randn(500, 3, 6, 5)
    expected = (values - values.mean(0)) / values.std(0, correction=0)
    assert_close(fed(TensorSpec((3, 6, 5)), values)(values), expected, 1e-2)


def test_pictures_and_the_images_of_a_users_encoder_stay_as_they_are():
    spec, pictures = TensorSpec((3, 6, 5)), torch.rand(50, 3, 6, 5)
    assert_close(fed(spec, pictures, 255 * pictures)(pictures), pictures)
    assert_close(fed(spec, 255 * pictures, raw_images=[""])(255 * pictures), 255 * pictures)


def test_weights_that_were_saved_without_image_statistics_keep_reading_raw_images():
    prices = 30_000 + torch.randn(50, 3, 6, 5)
    normalizer = fed(TensorSpec((3, 6, 5)), prices)
    normalizer.load_state_dict({})
    normalizer.update(prices, torch.ones(50, dtype=torch.bool))
    assert_close(normalizer(prices), prices)
