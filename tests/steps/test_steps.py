import numpy as np
import pytest
import torch

import alfcore
from alfcore import nest
from alfcore.specs import BoundedTensorSpec, TensorSpec, validate
from alfcore.steps import valid_mask

ACTION = BoundedTensorSpec((), torch.int64, 2, 5)


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("outer", [(), (3,)])
@pytest.mark.parametrize("reward_spec", [TensorSpec(()), TensorSpec(2)])
def test_builders_obey_the_spec_in_the_library_they_were_given(library, outer, reward_spec):
    observation = {"x": library.ones((*outer, 4), dtype=library.float32)}
    first = alfcore.restart(observation, ACTION, reward_spec, batched=bool(outer))
    rest = observation, first.prev_action, library.ones(outer + reward_spec.shape), reward_spec
    steps = [
        first,
        alfcore.transition(*rest),
        alfcore.termination(*rest),
        alfcore.truncation(*rest, discount=0.5),
    ]
    assert {type(leaf) for leaf in nest.flatten(steps)} == {type(observation["x"])}
    steps = nest.stack(nest.array_to_tensor(steps))
    validate(steps, alfcore.time_step_spec({"x": TensorSpec(4)}, ACTION, reward_spec), (4, *outer))
    row = nest.index(steps, (slice(None), -1)) if outer else steps
    assert row.step_type.tolist() == [0, 1, 2, 2]
    assert (row.is_first().sum(), row.is_mid().sum(), row.is_last().sum()) == (1, 1, 2)
    assert row.discount.tolist() == [1, 1, 0, 0.5]
    assert row.reward.reshape(4, -1)[:, 0].tolist() == [0, 1, 1, 1]
    assert (row.prev_action[0], row.env_id[0]) == (2, 2 if outer else 0)


def test_a_mix_of_numpy_and_torch_is_refused():
    with pytest.raises(
        TypeError, match="prev_action is from torch, but observation.x is from numpy"
    ):
        alfcore.transition({"x": np.zeros(2)}, torch.tensor(1), 1.0)


def test_batches_must_agree():
    with pytest.raises(ValueError, match="observation has shape .* a batch of 3"):
        alfcore.transition(torch.zeros(4, 2), torch.zeros(4), torch.zeros(3))


def test_valid_mask():
    step_type = torch.tensor([[0, 1, 2, 0, 1], [1, 1, 1, 1, 1]]).T
    assert valid_mask(step_type).T.tolist() == [[1, 1, 0, 1, 0], [1, 1, 1, 1, 0]]
    assert valid_mask(step_type, skip=torch.tensor([0, 3])).T.tolist() == [
        [1, 1, 0, 1, 0],
        [0, 0, 0, 1, 0],
    ]
