"""Observing apart from updating, from several collectors."""

import collections
from functools import partial

import numpy as np
import pytest

import alfcore
from alfcore.algorithms import DQN, MBPO, PPO
from alfcore.training import Collector, Learner
from alfcore.updates import Phase, Source
from tests.toys import Counter, assert_close, assert_same_weights, build, small, stop_at, trained


class Offset(Counter):
    """Counts up from `start`, so that an observation tells which environment it is from."""

    def __init__(self, start):
        super().__init__(length=99)
        self.start = start

    def observe(self):
        return super().observe() + self.start


class Noting(DQN):
    def build(self):
        super().build()
        self.pairs = []

    def train_step(self, experience, state):
        seen = experience.time_step.observation[..., 0]
        self.pairs += seen[:2, experience.valid[0]].T.tolist()
        return super().train_step(experience, state)


def collectors(kind, widths, **options):
    envs = [alfcore.make_env(partial(Offset, 100 * i), n) for i, n in enumerate(widths)]
    agent = build(kind, envs[0], hidden_sizes=[4], **options)
    return agent, Learner(agent), [Collector(agent, env) for env in envs]


@pytest.mark.parametrize("priorities", [None, "rank"])
def test_streams_are_never_joined_and_are_drawn_from_by_their_size(priorities):
    options = {"n_step": 1, "warmup_steps": 0, "priorities": priorities}
    agent, learner, each = collectors(Noting, [1, 3], **options)
    for _ in range(4):
        for index, collector in enumerate(each):
            learner.observe(collector.collect(5), stream=f"actor {index}")
    assert (learner.steps, learner.updates) == (80, 0)
    learner.update()
    assert learner.updates == 20
    assert {after - before for before, after in agent.pairs} == {1}
    assert {before for before, _ in agent.pairs} == {*range(20), *range(100, 120)}
    assert np.mean([before >= 100 for before, _ in agent.pairs]) == pytest.approx(0.75, abs=0.03)


def test_two_collectors_in_one_stream_are_cut_apart_with_a_warning():
    agent, learner, each = collectors(Noting, [2, 2], n_step=1, warmup_steps=0)
    for collector in each:
        learner.learn(collector.collect(5))
    with pytest.warns(UserWarning, match=r"name each: observe\(experience, stream=name\)"):
        learner.learn(each[0].collect(5))
    assert {after - before for before, after in agent.pairs} == {1}
    step_types = learner.ring.read(np.arange(18)[:, None], np.array([0])).time_step.step_type
    assert step_types.flatten().tolist() == [0, 1, 1, 1, 1, 2] * 2 + [0, 1, 1, 1, 1, 1]


def test_a_nan_in_the_observation_does_not_cut_an_episode():
    _, learner, [collector] = collectors(DQN, [1])
    for _ in range(3):
        rollout = collector.collect(4)
        rollout.time_step.observation.fill_(np.nan)
        learner.observe(rollout)
    assert learner.ring.stop == 13


def test_observing_changes_no_weights_and_updating_needs_no_new_steps():
    agent, learner, [collector] = collectors(DQN, [1], warmup_steps=8)
    before = {name: weight.clone() for name, weight in agent.state_dict().items()}
    assert learner.update(100) == {}
    learner.observe(collector.collect(8))
    assert_close(dict(agent.state_dict()), before)
    with pytest.raises(RuntimeError, match=r"Call update\(\) first"):
        learner.state_dict()
    for steps, updates in [(None, 0), (None, 0), (12, 3)]:  # the warm-up earns none
        learner.update(steps)
        assert learner.updates == updates
    assert agent.normalizer.leaves[0].count == 8


def test_an_on_policy_phase_trains_once_on_all_that_was_observed():
    seen = collections.Counter()

    class Counting(PPO):
        def train_step(self, experience, state):
            seen.update(experience.time_step.observation[experience.valid].flatten().tolist())
            return super().train_step(experience, state)

    _, learner, each = collectors(Counting, [1, 2, 1], epochs=1)
    for index, (collector, length) in enumerate(zip(each, [3, 3, 2], strict=True)):
        learner.observe(collector.collect(length), str(index))
    learner.update(), learner.update()
    assert seen == {0: 1, 1: 1, 2: 1, 100: 2, 101: 2, 102: 2, 200: 1, 201: 1}
    assert learner.updates == 2


def test_a_model_is_fitted_to_every_stream():
    fitted = []
    _, learner, each = collectors(MBPO, [1, 2], warmup_steps=9, updates_per_step=0.01)
    learner.algorithm.world.fit = lambda windows: fitted.append(windows) or {}
    for index, collector in enumerate(each):
        learner.observe(collector.collect(3), str(index))
    learner.update()
    [windows] = fitted
    starts = windows.time_step.observation[0].flatten().tolist()
    assert sorted(starts) == [0, 1, 2, 100, 100, 101, 101, 102, 102]
    assert len(windows.extras[0].unique()) == 9


@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
def test_a_named_stream_is_saved_with_the_run(tmp_path):
    def add_once(run):
        if run.learner.iterations == 1:
            env = alfcore.make_env("CartPole-v1", 3, seed=5)
            run.learner.observe(Collector(run.algorithm, env).collect(6), "extra")
            run.learner.update()

    run = partial(trained, make=partial(small, DQN, priorities="rank"), steps=120, log_every=1)
    run(run_dir=tmp_path, callbacks=[add_once, stop_at(60)])
    resumed = run(run_dir=tmp_path, resume="auto", callbacks=[add_once])
    assert_same_weights(resumed, run(callbacks=[add_once]))
    assert len(resumed.learner.replay_buffer.rings["extra"]) == 21


def test_what_is_no_source_or_opens_no_feed_is_refused():
    class Shut(Source):
        def open(self, context):
            return None

    agent, *_ = collectors(PPO, [1])
    with pytest.raises(TypeError, match="subclass of alfcore.updates.Source, but got 'replay'"):
        Phase(agent.train_step, "replay", [])
    with pytest.raises(TypeError, match="Shut.open must return a Feed"):
        Learner(agent, phases=[agent.phase(source=Shut())])
    with pytest.raises(TypeError, match="must return a list of Phase"):
        Learner(agent, phases=agent.phase())
