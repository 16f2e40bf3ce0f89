"""The GPU path on a real GPU. Without one these are skipped, and test_devices.py stands in."""

from functools import partial

import pytest
import torch

import alfcore
from alfcore import nest
from alfcore.algorithms import DQN, PPO, SAC, TD3
from alfcore.testing.subject import Subject
from examples.crossq import CrossQ
from examples.reservoir import ReservoirDQN
from tests.matrix import ALGORITHMS, richest
from tests.toys import assert_close, assert_same_weights, small, small_ppo, stop_at, trained

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CASES = {
    "ppo": ("CartPole-v1", small_ppo),
    "functional-ppo": ("alfcore/Pendulum", small_ppo),
    "recurrent-ppo": ("CartPole-v1", partial(small_ppo, memory="lstm", sequence_length=4)),
    "sac": ("Pendulum-v1", partial(small, SAC, priorities="proportional")),
    "interleaved-td3": ("Pendulum-v1", partial(small, TD3, interleave=True, backbone="residual")),
    "crossq": ("Pendulum-v1", partial(small, CrossQ, batch_size=32, optimizer="sgd")),
    "categorical-dqn": ("CartPole-v1", partial(small, DQN, value_head="categorical")),
    "quantile-sac": ("CartPole-v1", partial(small, SAC, value_head="quantile")),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_trains_there_and_then_acts_alike_on_the_cpu(name, tmp_path):
    cell = richest(name)
    subject = Subject(cell.make, *cell.specs)
    run = subject.train(device="cuda", run_dir=tmp_path)
    assert all(weight.is_cuda for weight in run.algorithm.state_dict().values())
    assert run.learner.updates or name == "mcts"
    on_cpu = alfcore.load_run(tmp_path).algorithm(subject.another().algorithm)
    assert_close(on_cpu.state_dict(), nest.to_device(run.algorithm.state_dict(), "cpu"))
    for algorithm in (run.algorithm, on_cpu):
        assert len(alfcore.evaluate(algorithm, subject.env, episodes=2).returns) == 2


@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
@pytest.mark.parametrize("name", CASES)
def test_recorded_graphs_train_as_eager_steps_do_and_resume_exactly(name, tmp_path):
    run = partial(trained, *CASES[name], 96, device="cuda", log_every=1)
    whole = run(compile=True)
    assert all(whole.compiled.values())
    assert_same_weights(whole, run(compile=False), 2e-3)
    run(compile=True, run_dir=tmp_path, callbacks=[stop_at(48)])
    assert_same_weights(run(compile=True, run_dir=tmp_path, resume="auto"), whole)


def test_a_source_of_ones_own_works_there():
    def make(env):
        return ReservoirDQN(env.observation_spec(), env.action_spec(), warmup_steps=20)

    assert trained(make=make, device="cuda").learner.updates


def test_ppo_learns_there():
    env = alfcore.make_env("alfcore/CartPole", 64, seed=0)
    agent = PPO(env.observation_spec(), env.action_spec(), batch_size=1024)
    alfcore.train(agent, env, 150_000, device="cuda", compile=True, progress=False)
    assert alfcore.evaluate(agent, env, 64).mean_return > 300
