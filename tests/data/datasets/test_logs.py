"""Logs in the layouts that other libraries write."""

import resource

import numpy as np
import pytest
import torch

from alfcore.data import Dataset, Episode
from alfcore.specs import BoundedTensorSpec, TensorSpec

SPECS = TensorSpec(1), BoundedTensorSpec(1, minimum=-9, maximum=9)


def log(**changes):
    """Episodes of 2, 3, 1 and 2 steps: terminated, truncated, truncated, and cut by the end."""
    steps = np.arange(8)
    columns = {"observations": steps, "actions": -steps, "rewards": 10 * steps}
    return columns | {"terminations": steps == 1, "truncations": np.isin(steps, (4, 5))} | changes


def test_without_next_observations_no_step_leads_into_another_episode():
    with pytest.warns(UserWarning, match="the 3 episodes that do not terminate each lose"):
        data = Dataset.from_transitions(*SPECS, **log())
    assert [each.observations[:, 0].tolist() for each in data] == [[0, 1, 1], [2, 3, 4], [6, 7]]
    assert [each.rewards.tolist() for each in data] == [[0, 10], [20, 30], [60]]
    assert [each.actions[:, 0].tolist() for each in data] == [[0, -1], [-2, -3], [-6]]
    ends = [(each.terminations[-1], each.truncations[-1]) for each in data]
    assert ends == [(True, False), (False, True), (False, False)]


def in_cells(column):
    cells = np.empty(len(column), object)
    cells[:] = [np.array([value]) for value in column]
    return cells


@pytest.mark.parametrize(
    "form", [lambda x: x[:, None], lambda x: x[:, None, None], lambda x: x.astype(object), in_cells]
)
def test_columns_may_have_axes_of_length_1_or_hold_objects(form):
    plain = log(next_observations=np.arange(1, 9))
    data = Dataset.from_transitions(*SPECS, **{name: form(x) for name, x in plain.items()})
    assert data.fingerprint == Dataset.from_transitions(*SPECS, **plain).fingerprint
    assert data[1].rewards.tolist() == [20, 30, 40]


def test_an_episodes_flags_may_be_a_column_but_its_rows_are_never_regrouped():
    episode = Episode([0, 1, 2], [0, 0], [[1], [2]], terminations=[[0], [1]])
    assert Dataset.from_episodes([episode], *SPECS)[0].terminations.tolist() == [False, True]
    with pytest.raises(ValueError, match=r"actions has shape \(1, 2\)"):
        Dataset.from_episodes([episode._replace(actions=[[0, 0]])], *SPECS)


def test_batches_hold_no_float64_that_a_spec_does_not_ask_for():
    episode = Episode([0, 1], [0], [1], infos={"height": np.array([0.1, 0.2])})
    data = Dataset.from_episodes([episode], *SPECS).annotate("x", lambda e: e.weight.double())
    batch = data.sample(1, seed=0)
    assert batch.time_step.env_info["height"].dtype == batch.extras["x"].dtype == torch.float32
    assert data[0].infos["height"].tolist() == [0.1, 0.2]


@pytest.mark.parametrize("count", [20, 1000])  # which fail in the last flush, and on the way
def test_a_failed_write_names_the_directory_and_leaves_it_free(count, tmp_path):
    episodes = [Episode(np.zeros(11), np.zeros(10), np.ones(10))] * count
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Cannot write {tmp_path}"):
            Dataset.from_episodes(episodes, *SPECS, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(Dataset.from_episodes(episodes[:2], *SPECS, tmp_path)) == 2
