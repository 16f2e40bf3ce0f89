import collections
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

import alfcore
from alfcore import Experience, TimeStep, nest
from alfcore.data import Hindsight, Priorities, Ring, Sampler
from alfcore.data.replay.sampler import Draw
from alfcore.storage.shelf import Shelf
from alfcore.training import Collector
from examples.bit_flip import BitFlip
from examples.cue_task import CueTask
from tests.toys import Counter, assert_close, small_ppo


@pytest.fixture
def random():
    return np.random.default_rng(0)


def rows(numbers, step_types=None):
    """One column, whose observation and state are `numbers`."""
    numbers = torch.tensor(list(numbers))[:, None]
    step_type = torch.tensor(step_types or [1] * len(numbers), dtype=torch.int32)[:, None]
    return Experience(TimeStep(step_type, observation=numbers), state=numbers)


def windows(sampler, random, count=300):
    batch = sampler.read(sampler.draw(count, random))
    return collections.Counter(map(tuple, batch.time_step.observation.T.tolist()))


@pytest.mark.parametrize("priorities", [None, "proportional", "rank"])
def test_no_window_spans_the_write_head(priorities, random):
    ring = Ring(5)
    sampler = Sampler(ring, 2, priorities=priorities)
    assert sampler.draw(1, random) is None
    for number in range(6):
        ring.add(rows([number, number + 1]))
        sampler.draw(1, random)
    seen = windows(sampler, random)
    assert set(seen) == {(2, 3, 4), (3, 4, 5), (4, 5, 6)}
    assert min(seen.values()) > 70


def test_windows_start_on_stored_states(random):
    ring = Ring(9, state_stride=2)
    ring.add(rows(range(14), [1] * 9 + [2, 0, 1, 1, 1]))
    sampler = Sampler(ring, 2, burn_in=1)
    assert set(windows(sampler, random)) == {(6, 7, 8, 9), (8, 9, 10, 11), (10, 11, 12, 13)}
    batch = sampler.read(sampler.draw(20, random))
    assert_close(batch.state, batch.time_step.observation[:1])
    assert batch.valid.any(1).tolist() == [False, True, True, False]
    (bare := Ring(9, state_stride=None)).add(rows(range(1, 4)))
    assert bare.read(np.array([[1]]), np.array([0])).state.tolist() == [[0]]


def test_whole_episodes_are_padded_with_their_own_end(random):
    ring = Ring(100)
    ring.add(rows(range(11), [0, 2, 0, 1, 1, 2, 0, 1, 1, 1, 1]))
    sampler = Sampler(ring, 5, whole_episodes=True)
    assert set(windows(sampler, random)) == {(0, 1, 1, 1, 1, 1), (2, 3, 4, 5, 5, 5)}
    assert set(sampler.read(sampler.draw(9, random)).valid.sum(0).tolist()) == {1, 3}
    ring.add(rows(range(10, 18), [1] * 7 + [2]))
    assert (*range(6, 18), *[17] * 5) in windows(sampler, random)
    assert sampler.window == 16


def test_an_episode_that_is_given_up_is_cut_and_not_joined_to_the_next(random):
    ring = Ring(100)
    ring.add(rows([0, 1], [0, 1]))
    ring.add(rows([10, 11], [0, 1]))
    assert set(windows(Sampler(ring), random)) == {(0, 1), (10, 11)}


def collected(source, ring, lengths, **options):
    env = alfcore.make_env(source, 2, seed=0, **options)
    collector, parts = Collector(small_ppo(env, memory="gru"), env), []
    for length in lengths:
        ring.add(experience := collector.collect(length))
        parts.append(experience.time_step)
        yield nest.concatenate([*(nest.index(part, slice(-1)) for part in parts[:-1]), parts[-1]])


def contents(ring):
    return ring.read(np.arange(ring.start, ring.stop)[:, None], np.arange(ring.width))


def stacked(padding):
    return {
        "wrappers": [
            partial(gymnasium.wrappers.FrameStackObservation, stack_size=3, padding_type=padding)
        ]
    }


@pytest.mark.parametrize(
    ("source", "env_options", "options"),
    [
        (CueTask, {}, {"state_stride": 3}),
        ("CartPole-v1", stacked("reset"), {"frame_stacks": {"": 0}}),
        (partial(Counter, 1), stacked("zero"), {"frame_stacks": {"": -2}}),
    ],
)
def test_it_holds_what_was_collected_and_so_does_each_save(source, env_options, options, tmp_path):
    ring, shelf = Ring(60, **options), Shelf(tmp_path)
    for steps in collected(source, ring, [7, 1, 12, 40, 3, 9, 9], **env_options):
        assert ring.stop - ring.start >= min(ring.stop, 12)
        assert_close(contents(ring).time_step, nest.index(steps, slice(ring.start, None)))
        before = set(tmp_path.iterdir())
        saved, loaded = ring.save(shelf), Ring(60, **options)
        assert len(set(tmp_path.iterdir()) - before) == 1
        loaded.prepare(contents(ring))
        assert loaded.load(saved, shelf)
        assert_close(contents(loaded), contents(ring))


def test_stacked_frames_take_a_byte_for_each_new_pixel():
    frames = torch.randint(256, (9, 1, 84, 84), dtype=torch.uint8)
    like = rows(range(6))._replace(state=())
    like = nest.set_field(like, "time_step.observation", frames.unfold(0, 4, 1))
    (ring := Ring(10_000, frame_stacks={"": -1})).add(like)
    assert ring.nbytes / (10_000 * 84 * 84) <= 1.1
    assert_close(contents(ring).time_step, like.time_step)
    with pytest.raises(ValueError, match="observation is no stack of frames along axis 0"):
        Ring(10, frame_stacks={"": 0}).add(like)
    with pytest.raises(MemoryError, match=r"1,000,000,000 steps needs 28,228.0 GB"):
        Ring(10**9).add(like)
    (usual := Ring()).add(like)
    assert 1.9e9 < usual.nbytes <= 2e9


def test_memory_stays_flat_and_the_ring_keeps_a_copy():
    ring, sizes = Ring(100), set()
    for _ in range(100):
        experience = rows(range(201), [0, 2] * 100 + [0])
        experience = experience._replace(action=torch.ones(201, 1, requires_grad=True) * 2)
        ring.add(experience)
        experience.time_step.observation.zero_()
        sizes.add((len(ring), ring.nbytes))
    assert len(sizes) == 1
    assert (contents(ring).action.grad_fn, contents(ring).time_step.observation.max()) == (
        None,
        200,
    )


def prioritized(values, *settings):
    priorities = Priorities(8, *settings)
    priorities.update(np.arange(len(values)), np.array(values, float))
    return priorities


def test_a_new_item_gets_the_highest_priority(random):
    priorities = prioritized([1, 4], "proportional", 0.5)
    priorities.add(np.array([2]))
    assert np.bincount(priorities.draw(1000, random)).tolist() == [200, 400, 400]
    assert priorities.probabilities(np.arange(3)) == pytest.approx([0.2, 0.4, 0.4])


def test_weights_undo_the_chances():
    assert prioritized([1, 2], "proportional", 1).weights(np.arange(2), beta=1).tolist() == [1, 0.5]


def test_ranks_are_ranks_and_follow_changes(random):
    priorities = prioritized([1, 5, 3], "rank", 1)
    assert priorities.probabilities(np.arange(3)) == pytest.approx(np.array([2, 6, 3]) / 11)
    priorities.update(np.array([0]), np.array([9.0]))
    assert priorities.probabilities(np.arange(3)) == pytest.approx(np.array([6, 3, 2]) / 11)


def test_an_update_to_an_overwritten_slot_is_dropped(random):
    ring = Ring(4)
    ring.add(rows(range(4)))
    sampler, old = (
        Sampler(ring, priorities="proportional", priority_alpha=1),
        Draw(np.array([0, 2]), np.array([0, 0]), None),
    )
    sampler.draw(1, random)
    ring.add(rows(range(3, 6)))
    sampler.update(old, np.array([1000, 2.0]))
    assert windows(sampler, random, 400) == {(2, 3): 200, (3, 4): 100, (4, 5): 100}


def test_hindsight_goals_come_from_later_in_the_episode_and_score_the_step_anew(random):
    ring = Ring()
    *_, steps = collected(partial(BitFlip, 5), ring, [60])
    sampler = Sampler(ring, lookahead=2)
    draw = sampler.draw(400, random)
    before = sampler.read(draw)
    hindsight = Hindsight(BitFlip.compute_reward, BitFlip.compute_terminated, share=1)
    after = hindsight.relabel(before, sampler, draw, random).time_step
    distances = set()
    for index, (start, column) in enumerate(zip(*draw[:2], strict=True)):
        rest = nest.index(steps, (slice(start + 1, None), column))
        length = ([*rest.step_type.tolist(), 0]).index(0)
        goal = after.observation["desired_goal"][0, index]
        matches = (rest.observation["achieved_goal"][:length] == goal).all(-1).tolist()
        distances.add(matches.index(True))
        if after.step_type[0, index] == 2:  # it stood on the new goal, so nothing is left to learn
            assert (after.observation["achieved_goal"][0, index] == goal).all()
            continue
        result = after.reward[1, index], after.discount[1, index], after.step_type[1, index]
        assert result == ((0, 0, 2) if matches[0] else (-1, 1, rest.step_type[0]))
    assert distances == {0, 1, 2, 3, 4}
    assert_close(sampler.read(draw), before)
