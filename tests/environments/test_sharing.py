"""Buffers and simulators that have more than one user."""

import pytest
import torch
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit

import alfcore
from alfcore.environments import AlfEnvironment, WorkerError
from alfcore.specs import TensorSpec
from alfcore.training import Collector
from tests.toys import Counter, small_ppo


class InPlace(AlfEnvironment):
    """It counts in buffers of its own, and uses the action as scratch space."""

    def __init__(self):
        super().__init__({"count": TensorSpec(1)}, TensorSpec(1))
        self.count, self.actions = torch.zeros(1, 1), []

    def _reset(self, seed):
        return alfcore.restart({"count": self.count.zero_()}, self.action_spec(), batched=True)

    def _step(self, action):
        self.actions.append(action.item())
        self.count += 1
        return alfcore.transition({"count": self.count}, action.zero_(), self.count[0])


def test_a_batched_environment_may_write_to_its_buffers_and_the_action():
    env = InPlace()
    experience = Collector(small_ppo(env), env).collect(3)
    assert experience.time_step.observation["count"].flatten().tolist() == [0, 1, 2, 3]
    assert experience.time_step.reward.flatten().tolist() == [0, 1, 2, 3]
    assert experience.action[:3].flatten().tolist() == env.actions


class Closable(Counter):
    is_closed = False

    def close(self):
        self.is_closed = True


@pytest.mark.parametrize(
    "disguise",
    [
        lambda one: one,
        lambda one: TimeLimit(one, 9),
        lambda one: VectorWrapper(SyncVectorEnv([lambda: one])),
    ],
)
@pytest.mark.parametrize("is_given", [False, True])
def test_evaluating_in_the_training_simulator_is_refused_and_leaves_it_open(disguise, is_given):
    simulator = Closable()
    env = alfcore.make_env(lambda: disguise(simulator))
    eval_env = alfcore.make_env(simulator) if is_given else None
    agent = small_ppo(env)
    with pytest.raises(ValueError, match="separate environment.*eval_shares_env=True"):
        alfcore.train(agent, env, 16, eval_every=8, eval_env=eval_env, progress=False)
    assert not simulator.is_closed
    alfcore.train(agent, env, 16, progress=False)
    assert alfcore.evaluate(agent, env, 1).returns == [2]


def test_a_collector_notices_that_another_batch_has_used_its_simulator():
    simulator = Counter(9)
    env = alfcore.make_env(simulator)
    collector = Collector(small_ppo(env), env)
    collector.collect(2)
    alfcore.evaluate(collector.algorithm, alfcore.make_env(simulator), 1)
    with pytest.raises(RuntimeError, match="the simulator behind it"):
        collector.collect(2)


def test_a_worker_refuses_one_object_for_two_rows():
    simulator = Counter()
    with pytest.raises(WorkerError, match="separate object"):
        alfcore.make_env(lambda: simulator, 2, workers=1)
