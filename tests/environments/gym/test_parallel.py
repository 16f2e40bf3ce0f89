import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from alfcore import make_env, nest
from alfcore.environments import ParallelAlfEnvironment, WorkerError
from alfcore.environments.gym import parallel
from alfcore.specs import sample_from_spec
from examples.cue_task import CueTask
from tests.processes import finish, start
from tests.toys import Counter, assert_close, assert_same_weights, trained


@pytest.fixture(autouse=True)
def _nothing_is_left_behind():
    yield
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_give_the_trajectories_of_this_process(start_method):
    def play(**options):
        torch.manual_seed(0)
        with make_env(
            "Pendulum-v1", 5, seed=3, max_episode_steps=4, wrappers=[lambda env: env], **options
        ) as env:
            return nest.stack([env.step(sample_from_spec(env.action_spec(), 5)) for _ in range(12)])

    assert_close(play(workers=2, start_method=start_method), play())


def test_training_with_workers_is_the_same_run():
    assert_same_weights(trained(CueTask, env_options={"workers": 2}), trained(CueTask))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shared_memory_has_no_name_that_could_outlive_it():
    with make_env(Counter, workers=1):
        mapped = Path("/proc/self/maps").read_text().splitlines()
    assert {line.endswith("(deleted)") for line in mapped if "/exchange" in line} == {True}


def test_workers_do_not_share_the_global_random_streams():
    class Noisy(Counter):
        observation_space = spaces.Box(0, 1, (2,))

        def observe(self):
            return [np.random.rand(), torch.rand(()).item()]

    def first(seed):
        with make_env(Noisy, 2, seed, workers=2) as env:
            return env.reset().observation

    assert first(None).unique().numel() == first(0).unique().numel() == 4
    assert_close(first(0), first(0))


def explode():
    raise KeyError("boom")


def hang():
    time.sleep(600)


def at_step_3(event):
    return lambda: Counter(9, info=lambda count: event() if count == 3 else {})


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (explode, r"Environment 3 failed(.|\n)*in explode(.|\n)*KeyError: 'boom'"),
        (at_step_3(explode), r"Environment 3 failed(.|\n)*in explode(.|\n)*KeyError: 'boom'"),
        (
            at_step_3(lambda: os.kill(os.getpid(), signal.SIGKILL)),
            "environments 2, 3 died with exit code -9",
        ),
        (
            at_step_3(hang),
            r"timeout of 3 s. Environment 3(.|\n)*time.sleep\(600\)",
        ),
    ],
)
def test_a_failing_worker_is_an_error_that_says_where(factory, message):
    def play():
        env = ParallelAlfEnvironment([Counter] * 3 + [factory], workers=2, worker_timeout=3)
        for _ in range(5):
            env.step(torch.zeros(4, dtype=torch.int64))

    with pytest.raises(WorkerError, match=message):
        play()


def test_ctrl_c_during_a_step_ends_the_workers():
    main_process = os.getpid()  # which is not the parent of a fork server's workers

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)  # a terminal sends it to the whole group
        os.kill(main_process, signal.SIGINT)
        time.sleep(600)

    env = make_env(at_step_3(interrupt), workers=1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            [env.step(torch.zeros(1, dtype=torch.int64)) for _ in range(5)]
    finally:
        signal.signal(signal.SIGINT, previous)
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


def test_workers_end_when_their_parent_is_killed_even_if_one_hangs():
    program = """
import alfcore, gymnasium, os, time
class Hanging(gymnasium.Wrapper):
    def reset(self, seed, options=None):
        if seed == 1:
            os.kill(os.getppid(), 9), time.sleep(150)
        return self.env.reset()
alfcore.make_env("CartPole-v1", 2, 0, workers=2, wrappers=[Hanging], start_method="fork").reset()
"""
    # The workers hold the parent's output open, so this returns only once they have gone.
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (-9, b"")


def test_spawned_workers_run_what_was_typed_at_a_prompt():
    program = """
import gymnasium, torch, alfcore
class Typed(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)
    def reset(self, *, seed=None, options=None): return 0, {}
    def step(self, action): return double(action), 0.0, False, False, {}
double = lambda action: 2 * action
gymnasium.register("Own-v0", Typed)
with alfcore.make_env(lambda: gymnasium.make("Own-v0"), 2, workers=1, start_method="spawn") as env:
    env.reset()
    print(env.step(torch.tensor([1, 3])).observation.tolist())
"""
    assert finish(start("-c", program))[0] == "[2, 6]\n"


class Closing(Counter):
    def __init__(self, close, **options):
        super().__init__(9, **options)
        self.close = close


@pytest.fixture
def _short_grace(monkeypatch):
    monkeypatch.setattr(parallel, "_GRACE_SECONDS", 0.5)


@pytest.mark.usefixtures("_short_grace")
def test_every_environment_gets_to_close_even_after_one_has_failed_to(tmp_path):
    def slowly():
        time.sleep(1.2)
        (tmp_path / "log").touch()

    ParallelAlfEnvironment([partial(Closing, explode), partial(Closing, slowly)], 1).close()
    assert (tmp_path / "log").exists()


def test_a_close_that_never_ends_is_cut_short_with_a_warning():
    env = make_env(partial(Closing, hang), workers=1, worker_timeout=1)
    with pytest.warns(UserWarning, match="killed before close has ended"):
        env.close()


@pytest.mark.usefixtures("_short_grace")
def test_a_busy_worker_closes_its_environment_when_another_fails(tmp_path):
    busy = partial(Closing, (tmp_path / "log").touch, info=lambda _: hang())
    env = ParallelAlfEnvironment([lambda: Counter(info=lambda _: explode()), busy], 2)
    with pytest.raises(WorkerError, match="boom"):
        env.reset()
    assert (tmp_path / "log").exists()


def test_an_environment_can_start_and_terminate_processes(tmp_path):
    def make():
        context = multiprocessing.get_context("fork")
        has_started = context.Event()
        forked = context.Process(target=lambda: (has_started.set(), time.sleep(30)))
        forked.start(), has_started.wait()
        program = subprocess.Popen(["sleep", "30"])

        def close():
            forked.terminate(), program.terminate(), forked.join()
            (tmp_path / "codes").write_text(f"{forked.exitcode} {program.wait()}")

        return Closing(close)

    make_env(make, workers=1).close()
    assert (tmp_path / "codes").read_text() == "-15 -15"


def test_a_warning_in_the_workers_is_raised_once_in_the_parent():
    env = make_env(Counter, 2, workers=2, info_keys=["speed"])
    with env, pytest.warns(UserWarning, match=r"no info \['speed'\]") as caught:
        [env.step(torch.zeros(2, dtype=torch.int64)) for _ in range(4)]
    assert len(caught) == 1
