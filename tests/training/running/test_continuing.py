from functools import partial

import numpy as np
import pytest
import torch

import alfcore
from alfcore.algorithms import BC, DQN
from alfcore.training import ResumeWarning
from tests.toys import Counter, assert_same_weights, build, small_ppo

train = partial(alfcore.train, compile=False, progress=False)
small_dqn = partial(build, DQN, warmup_steps=60, batch_size=8, hidden_sizes=[8], replay_size=500)


def cartpole():
    return alfcore.make_env("CartPole-v1", 2, seed=0)


@pytest.mark.parametrize("make", [small_ppo, small_dqn])
def test_a_run_in_rounds_is_the_run_in_one_call(make):
    whole = train(make(env := cartpole()), env, 200)
    agent, run = make(env := cartpole()), None
    for steps in (50, 100, 150, 200):
        run = train(agent, env, steps, resume=run, schedule_steps=200)
        torch.rand(3)
    assert (run.steps, run.learner.updates) == (whole.steps, whole.learner.updates)
    assert run.learner.updates > 0
    assert_same_weights(run, whole)


def test_rounds_may_evaluate_in_the_training_environment_between_them():
    env = alfcore.make_env(Counter, env_kwargs={"length": 5})
    run = train(agent := small_ppo(env), env, 20, schedule_steps=80)
    alfcore.evaluate(agent, env, 1)
    train(agent, env, 80, resume=run)
    assert [record["episode/length"] for record in run.history] == [5, 5]


def test_a_run_on_data_stays_offline():
    env = cartpole()
    data = alfcore.record(small_ppo(env), env, 2)
    run = train(agent := build(BC, env), env, 64, data=data, schedule_steps=640)
    train(agent, env, 640, data=data, resume=run)
    assert (run.steps >= 640, run.collector.steps) == (True, 0)


def test_ended_schedules_and_a_total_that_is_reached_are_reported():
    run = train(agent := small_ppo(env := cartpole()), env, 32)
    with pytest.warns(ResumeWarning, match="hold learning_rate at 0.* schedule_steps=64"):
        train(agent, env, 64, resume=run)
    with pytest.warns(ResumeWarning, match=r"give steps=run.steps \+ 32"):
        train(agent, env, 32, resume=run)


def test_a_run_goes_on_only_with_its_own_parts(tmp_path):
    run = train(agent := small_ppo(env := cartpole()), env, 16)
    with pytest.raises(ValueError, match="had another algorithm"):
        train(small_ppo(env), env, 32, resume=run)
    with pytest.raises(ValueError, match="had another env"):
        train(agent, cartpole(), 32, resume=run)
    with pytest.raises(ValueError, match='resume="auto"'):
        train(agent, env, 32, resume=run, run_dir=tmp_path)


def test_a_single_simulator_serves_evaluation_and_no_false_transition_is_stored():
    env = alfcore.make_env(Counter(length=7))
    run = train(small_dqn(env), env, 100, eval_every=10, eval_episodes=1, eval_shares_env=True)
    assert {record["eval/length"] for record in run.history} == {7}
    assert {record.get("episode/length", 7) for record in run.history} == {7}
    sampler = run.learner.runners[0].feed.sampler
    batch = sampler.read(sampler.draw(500, np.random.default_rng(0)))
    counts = batch.time_step.observation[..., 0]
    assert (counts[1:] - counts[:-1])[batch.valid[:-1]].unique().tolist() == [1]


def test_a_run_that_shares_its_environment_resumes_exactly(tmp_path):
    options = {"eval_every": 32, "eval_episodes": 1, "eval_shares_env": True, "schedule_steps": 128}
    whole = train(small_ppo(env := cartpole()), env, 128, **options)
    train(small_ppo(env := cartpole()), env, 64, run_dir=tmp_path, **options)
    with pytest.warns(ResumeWarning, match="run.steps was 64"):
        assert_same_weights(alfcore.resume(tmp_path, 128), whole)
