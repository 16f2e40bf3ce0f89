import collections
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces

from alfcore import StepType
from alfcore.data import Dataset, Episode, Hindsight, Ring, Sampler
from alfcore.data.datasets.dataset_sampler import DatasetSampler
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.storage import UnreadableFileError, files
from tests.toys import assert_close, counting

SPECS = TensorSpec(()), BoundedTensorSpec((), torch.int64, 1, 99)


@pytest.fixture
def data():
    """Observations 0..3, terminated; 10..11, truncated; and 20..22, which just stops."""
    episodes = counting(0, 3, terminated=True), counting(10, 1, truncated=True), counting(20, 2)
    return Dataset.from_episodes(episodes, *SPECS)


def columns(batch):
    return list(map(tuple, batch.time_step.observation.T.tolist()))


def trained_on(batch):
    return batch.time_step.observation[batch.valid].tolist()


def test_a_batch_follows_the_convention_of_time(data):
    [batch] = data.batches(3, None, shuffle=False)
    steps = batch.time_step
    assert columns(batch) == [(0, 1, 2, 3), (10, 11, 11, 11), (20, 21, 22, 22)]
    assert steps.step_type.T.tolist() == [[0, 1, 1, 2], [0, 2, 2, 2], [0, 1, 2, 2]]
    assert steps.reward.T.tolist() == [[0, 1, 2, 3], [0, 11, 0, 0], [0, 21, 22, 0]]
    assert steps.discount.T.tolist() == [[1, 1, 1, 0], [1] * 4, [1] * 4]
    assert batch.action[batch.valid].tolist() == [1, 11, 21, 2, 22, 3]
    assert steps.prev_action.T.tolist() == [[1, 1, 2, 3], [1, 11, 11, 11], [1, 21, 22, 22]]
    assert batch.is_recorded().all()
    assert (len(data), data.steps, data.returns.tolist()) == (3, 6, [6, 11, 43])


@pytest.mark.parametrize("window", [1, 2, 5, None])
def test_an_epoch_has_every_step_once_and_never_pads_with_the_next_episode(data, window):
    batches = list(data.batches(2, window, seed=0))
    assert sorted(step for batch in batches for step in trained_on(batch)) == [0, 1, 2, 10, 20, 21]
    assert all(len({x // 10 for x in column}) == 1 for b in batches for column in columns(b))


def test_shuffling_shuffles_and_follows_its_seed():
    data = Dataset.from_episodes([counting(0, 50)], *SPECS)
    first, again, other = (trained_on(*data.batches(50, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other
    assert np.abs(np.corrcoef(first, range(50))[0, 1]) < 0.4


@pytest.mark.parametrize("window", [1, 3])
def test_every_step_is_drawn_as_often_the_last_too(data, window):
    counts = collections.Counter(trained_on(data.sample(20_000, window, seed=0)))
    assert set(counts) == {0, 1, 2, 10, 20, 21}
    assert max(counts.values()) < 1.1 * min(counts.values())


def test_a_sample_of_an_impossible_size_is_refused_by_name(data):
    for size in (-1, 2.5, "3"):
        with pytest.raises((TypeError, ValueError), match="batch_size"):
            data.sample(size)
    assert data.sample(0).valid.shape == (2, 0)


def test_a_window_with_burn_in_and_lookahead_stays_in_its_episode(data):
    sampler = DatasetSampler(data, burn_in=2, lookahead=2)
    batch = sampler.read(sampler.draw(200, np.random.default_rng(0)))
    assert {(0, 0, 0, 1, 2), (0, 1, 2, 3, 3), (10, 10, 10, 11, 11)} < set(columns(batch))
    assert batch.valid.all(1).tolist() == batch.valid.any(1).tolist() == [0, 0, 1, 0, 0]


def test_priorities_and_hindsight_work_as_in_a_ring():
    seen = {"achieved_goal": np.arange(4.0), "desired_goal": np.full(4, 9.0)}
    spec, random = dict.fromkeys(seen, TensorSpec(())), np.random.default_rng(0)
    data = Dataset.from_episodes([Episode(seen, [1, 1, 1], [0, 0, 0])] * 2, spec, SPECS[1])
    sampler = DatasetSampler(data, priorities="proportional", priority_alpha=1.0)
    sampler.update(draw := sampler.draw(6, random), np.array([1e-6] * 4 + [1, 1e-6]))
    draw = sampler.draw(100, random)
    hindsight = Hindsight(lambda achieved, desired, _: achieved == desired, share=1.0)
    steps = hindsight.relabel(sampler.read(draw), sampler, draw, random).time_step
    assert (set(draw.columns), set(draw.starts)) == ({1}, {1})
    pairs = zip(
        steps.observation["desired_goal"][0].tolist(), steps.reward[1].tolist(), strict=True
    )
    assert set(pairs) == {(2, 1), (3, 0)}


def test_shards_and_selections_hold_their_own_episodes(data):
    assert [data.shard(rank, 2).returns.tolist() for rank in (0, 1)] == [[6, 43], [11]]
    best = data.select(data.returns > 10)
    assert set(trained_on(best.sample(100, seed=0))) == {10, 20, 21}
    assert best.fingerprint != data.fingerprint
    with pytest.raises(ValueError, match="3 episodes have no shard 0 of 4"):
        data.shard(0, 4)


def test_annotations_are_added_beside_the_originals_and_are_saved(data, tmp_path):
    data = data.select([2, 0])
    marked = data.annotate("value", lambda e: {"v": -e.time_step.observation}, batch_size=1)
    marked = marked.annotate("reward", lambda e: 100 + e.time_step.reward)
    for dataset in (marked, Dataset.load(marked.save(tmp_path / "d").path)):
        [batch] = dataset.batches(2, None, shuffle=False)
        assert_close(batch.extras["value"]["v"], -batch.time_step.observation)
        assert batch.time_step.reward.T.tolist() == [[0, 121, 122, 0], [0, 101, 102, 103]]
        assert batch.extras["original_reward"][:, 1].tolist() == [0, 1, 2, 3]
        assert dataset.returns.tolist() == [43, 6]
        assert dataset.fingerprint == marked.fingerprint != data.fingerprint
    assert data.sample(1).extras == ()
    with pytest.raises(ValueError, match=r"annotation short has shape \(3, 2\)"):
        data.annotate("short", lambda e: e.time_step.reward[1:])


GOOD = {"observations": {"x": np.zeros((3, 2)), "action_mask": [[1, 0]] * 3}}
GOOD |= {"actions": [0, 0], "rewards": [0, 1], "infos": {"n": [1, 2, 3]}}
SPACES = (
    spaces.Dict(x=spaces.Box(-1, 1, (2,)), action_mask=spaces.MultiBinary(2)),
    spaces.Discrete(2),
)


def seeing(x):
    return {"observations": GOOD["observations"] | {"x": x}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (seeing(np.zeros((2, 2))), r"observations.x has shape \(2, 2\).*Add the final one"),
        (seeing([[0, 0], [0, np.nan], [0, 0]]), "observations.x holds nan at step 1"),
        (seeing([[0, 0], [0], [0, 0]]), "rows of observations.x differ"),
        (seeing(np.full((3, 2), 1e300)), "not a finite torch.float32"),
        (seeing(["a", "b", "c"]), "must be an array of numbers"),
        ({"observations": {"x": np.zeros((3, 2))}}, "must hold an array at each of"),
        ({"actions": [0, 2]}, "actions holds 2 at step 1, which is not inside"),
        ({"actions": [0.5, 0]}, "actions holds 0.5 at step 0"),
        ({"actions": [0, 1]}, "step 1, which is not allowed by that step's action_mask"),
        ({"rewards": []}, "needs a reward for each"),
        ({"rewards": [0, np.inf]}, "rewards holds inf"),
        ({"terminations": [True, False]}, "terminations is true at step 0, before its end"),
        ({"truncations": [True]}, r"truncations has shape \(1,\)"),
        ({"infos": {"m": [1, 2, 3]}}, "infos"),
        ({"infos": {"n": [1, 2.5, 3]}}, "infos.n has float64 rows"),
        ({"terminations": [0, np.nan]}, "holds nan at step 1, which is not true or false"),
        ({"dones": [0, 1]}, "dones"),
    ],
)
def test_a_malformed_episode_is_named_and_leaves_no_files(change, message, tmp_path):
    with pytest.raises(ValueError, match=f"Episode 1 is malformed: .*{message}"):
        Dataset.from_episodes([GOOD, GOOD | change], *SPACES, tmp_path)
    assert not list(tmp_path.iterdir())


def test_whole_rewards_in_the_first_episode_do_not_round_later_ones():
    data = Dataset.from_episodes([GOOD, GOOD | {"rewards": [0.5, 0.25]}], *SPACES)
    assert data.returns.tolist() == [1, 0.75]


def test_a_later_episode_is_never_rounded_to_the_dtype_of_the_first():
    episodes = [GOOD | seeing(x) for x in (np.zeros((3, 2), np.float16), np.full((3, 2), 1e5))]
    with pytest.raises(ValueError, match="Episode 1 .* first episode's are float16"):
        Dataset.from_episodes(episodes, *SPACES)


def test_actions_in_other_units_get_a_warning():
    with pytest.warns(UserWarning, match="other units"):
        Dataset.from_episodes([counting(30, 2)], SPECS[0], spaces.Box(-1, 1, ()))


def test_flat_transitions_are_cut_at_their_flags():
    seen = np.array([0, 1, 10, 20, 21.0])
    arrays = {"observations": seen, "actions": [1] * 5, "rewards": [1, 2, 3, 4, 5]}
    arrays |= {"next_observations": seen + 1, "terminations": [0, 1, 0, 0, 0]}
    data = Dataset.from_transitions(*SPECS, **arrays, truncations=[0, 0, 1, 0, 0])
    assert [e.observations.tolist() for e in data] == [[0, 1, 2], [10, 11], [20, 21, 22]]
    assert [(e.terminations[-1], e.truncations[-1]) for e in data] == [(1, 0), (0, 1), (0, 0)]
    with pytest.raises(ValueError, match="Episode 1 .* transition 2 is not .* truncations"):
        Dataset.from_transitions(*SPECS, **arrays, truncations=[0] * 5)
    with pytest.raises(ValueError, match=r"truncations has shape \(4,\), but there are 5"):
        Dataset.from_transitions(*SPECS, **arrays, truncations=[0] * 4)


def test_files_are_checked_and_never_overwritten(data, tmp_path):
    saved = data.save(tmp_path)
    assert Dataset.load(tmp_path).fingerprint == data.fingerprint == saved.fingerprint
    with pytest.raises(FileExistsError, match="in use"):
        data.save(tmp_path)
    for path in sorted(tmp_path.iterdir()):
        good = path.read_bytes()
        for bad in (good[:-1], good[:-1] + bytes([good[-1] ^ 1])):
            path.write_bytes(bad)
            with pytest.raises(UnreadableFileError, match=path.name):
                Dataset.load(tmp_path)
        path.write_bytes(good)
    files.write(tmp_path / "dataset.safetensors", files.dumps({"episodes": 3}))
    with pytest.raises(UnreadableFileError, match="describes no dataset"):
        Dataset.load(tmp_path)
    (tmp_path / "dataset.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="whose writing was cut short"):
        Dataset.load(tmp_path)


def test_neither_writing_nor_drawing_holds_the_data_in_memory(tmp_path):
    spec = BoundedTensorSpec((100, 100), torch.uint8, 0, 255)
    episodes = (
        Episode(np.full((21, 100, 100), n, np.uint8), [1] * 20, [n] * 20) for n in range(200)
    )
    tracemalloc.start()
    Dataset.from_episodes(episodes, spec, SPECS[1], tmp_path)
    steps = Dataset.load(tmp_path).sample(8, seed=0).time_step
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 < 42e6 <= sum(path.stat().st_size for path in tmp_path.iterdir())
    assert steps.observation.dtype == torch.uint8
    assert steps.observation[1, :, 5, 5].tolist() == steps.reward[1].tolist()


def test_a_ring_fills_from_a_dataset_and_from_a_ring_with_the_boundaries_kept(data):
    first, second, random = Ring(100), Ring(100), np.random.default_rng(0)
    first.extend(data)
    for _ in range(2):
        second.extend(first)
    assert (len(first), len(second)) == (9, 18)
    sampler = Sampler(second)
    batch = sampler.read(sampler.draw(200, random))
    assert set(columns(batch)) == {(n, n + 1) for n in (0, 1, 2, 10, 20, 21)}
    steps = batch.time_step
    assert set(steps.observation[steps.step_type == StepType.LAST].tolist()) == {3, 11, 22}
    assert set(steps.observation[steps.discount == 0].tolist()) == {3}


def test_joined_windows_run_on_into_the_next_episode(data):
    [batch] = data.batches(9, 3, shuffle=False, join_episodes=True)
    assert columns(batch) == [(0, 1, 2, 3), (3, 10, 11, 20), (20, 21, 22, 22)]
    assert batch.time_step.step_type.T.tolist() == [[0, 1, 1, 2], [2, 0, 2, 0], [0, 1, 2, 2]]
    assert batch.time_step.reward.T.tolist() == [[0, 1, 2, 3], [3, 0, 11, 0], [0, 21, 22, 0]]
    assert batch.time_step.discount[:, 1].tolist() == [0, 1, 1, 1]
    assert sorted(batch.action[batch.valid].tolist()) == [1, 2, 3, 11, 21, 22]


@pytest.mark.parametrize("window", [1, 2, 4, 50])
def test_an_epoch_of_joined_windows_has_every_step_once(data, window):
    batches = data.batches(2, window, seed=window, join_episodes=True)
    assert sorted(step for batch in batches for step in trained_on(batch)) == [0, 1, 2, 10, 20, 21]


def test_a_marker_for_a_missing_observation_gets_one_warning(recwarn):
    spec = BoundedTensorSpec(2, torch.float32, [0, -np.inf], [200, np.inf])
    rows = [[210, 1e9], [-9999, 0], [-8888, 0]]
    episodes = [Episode(np.array([row, row], float), np.zeros(1), np.zeros(1)) for row in rows]
    Dataset.from_episodes(episodes, spec, TensorSpec(()))
    [warning] = recwarn
    assert "observations[0] holds -9999 at step 0 of episode 1, far outside" in str(warning.message)


def test_so_does_one_for_a_missing_action_which_clipping_would_hide():
    episode = Episode(np.zeros(6), np.array([1, 1, 1, -9999, 1.0]), np.zeros(5))
    with pytest.warns(UserWarning, match="actions holds -9999 at step 3 of episode 0"):
        Dataset.from_episodes([episode], TensorSpec(()), BoundedTensorSpec((), torch.float32, 0, 9))
