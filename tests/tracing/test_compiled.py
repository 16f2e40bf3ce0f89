"""Compiled runs against eager ones. Each compiles for real, so there are few."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributions as td
from torch import nn

from alfcore import AlgStep, LossInfo
from alfcore.algorithms import Algorithm
from alfcore.tracing.watch import may_run_users_code
from alfcore.updates import LinearSchedule, Rollout
from examples.cue_task import CueTask
from tests.toys import assert_same_weights, build, small_ppo, trained


def assert_compiled_equals_eager(*arguments, **options):
    compiled, eager = (trained(*arguments, compile=choice, **options) for choice in (True, False))
    assert list(compiled.compiled.values()) == [True] * 3
    assert compiled.compile_seconds > 0
    assert compiled.learner.updates == eager.learner.updates > 5
    assert_same_weights(compiled, eager, 1e-4)
    for name in (name for name in eager.metrics if name.startswith("train/")):
        assert compiled.metrics[name] == pytest.approx(eager.metrics[name], abs=1e-3), name


@pytest.mark.compiles
def test_ppo_with_everything_at_once_and_changing_rates():
    make = partial(
        small_ppo,
        memory="lstm",
        sequence_length=4,
        learning_rate=LinearSchedule(0.01),
        clip=LinearSchedule(0.2, 0.01),
        entropy_weight=0.01,
        kl_weight=0.1,
    )
    assert_compiled_equals_eager(CueTask, make, 64)


class Users(Algorithm):
    """Torch's own layers and distributions, noise in training, and buffers written three ways."""

    optimizer = partial(torch.optim.SGD, momentum=0.9)
    learning_rate = 0.05

    def build(self):
        self.net = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2)
        )
        self.net[0].weight.data = self.net[0].weight.data.T.contiguous().T
        self.register_buffer("updates", torch.zeros(()))
        self.register_buffer("baseline", torch.zeros(()))
        self.temperature = torch.ones(())  # not even a buffer

    def policy(self, observation):
        logits = self.net(observation.reshape(-1, 4)).reshape(*observation.shape[:-1], 2)
        return td.Categorical(logits=logits / self.temperature)

    def rollout_step(self, time_step, state):
        return AlgStep(self.policy(time_step.observation).sample())

    def train_step(self, experience, state):
        log_prob = self.policy(experience.time_step.observation).log_prob(experience.action)
        return AlgStep(
            info=LossInfo({"policy": log_prob * (self.baseline - self.updates)}, {"one": 1.0})
        )

    def after_update(self):
        self.updates = self.updates + 1

    def after_iteration(self, experience):
        self.baseline = experience.time_step.observation.mean()
        self.temperature *= 1.1

    def phases(self):
        return [self.phase(source=Rollout(8))]


@pytest.mark.compiles
def test_a_users_algorithm_with_a_rate_that_a_callback_sets():
    def halve(run):
        run.algorithm.learning_rate = run.metrics["learning_rate"] / 2

    assert_compiled_equals_eager(
        "CartPole-v1", partial(build, Users), 128, log_every=1, callbacks=[halve]
    )


def test_without_a_compiler_it_trains_eagerly_and_says_so_once():
    command = "-W always -m alfcore train a2c CartPole-v1 --steps 200 --compile true --no-progress"
    result = subprocess.run(
        [sys.executable, *command.split()],
        env=os.environ | {"CXX": "no-such-compiler"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.stderr.count("Running eagerly, because there is no working C++ compiler") == 1
    assert "mean return" in result.stdout


@pytest.mark.compiles
@pytest.mark.slow
def test_a_second_process_loads_what_the_first_compiled_and_is_the_same_run(tmp_path):
    code = (
        "from tests.toys import small_ppo, trained\n"
        "run = trained('alfcore/CartPole', small_ppo, 64, compile=True)\n"
        "print(run.compiled, [p.tolist() for p in run.algorithm.parameters()])"
    )
    environment, seen = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}, []
    for _ in range(2):
        said = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
        seen.append((said, {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.so")}))
    assert "False" not in seen[0][0]
    assert len(seen[0][1]) > 3
    assert seen[1] == seen[0]


def test_an_alias_of_a_class_can_be_watched():
    kind = list[int]

    def step():
        return kind.count

    assert may_run_users_code([step])
