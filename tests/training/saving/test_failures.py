"""Whatever else fails, the weights are saved, and what is loaded is what it seems to be."""

import errno
import io
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import gymnasium
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import alfcore
from alfcore.algorithms import DIAYN, DQN, PPO, Agent
from alfcore.storage import files
from alfcore.storage.shelf import Shelf
from alfcore.training import ResumeWarning
from alfcore.updates import CosineSchedule, LinearSchedule
from tests.processes import weights
from tests.toys import Drift, assert_close, assert_same_weights, build, small_ppo, stop_at, trained

FULL = OSError(errno.ENOSPC, "No space left on device")


def small_dqn(env, **options):
    return build(DQN, env, warmup_steps=16, hidden_sizes=[4], updates_per_step=0.1, **options)


def refuse(*_):
    raise FULL


def assert_saved(run, run_dir):
    assert_close(weights(run_dir), dict(run.algorithm.state_dict()))


class Closed(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal

    def write(self, _):
        raise OSError(errno.EIO, "Input/output error")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_that_is_gone_does_not_end_the_run(is_terminal, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Closed(is_terminal))
    with pytest.warns(UserWarning, match="Cannot write the progress") as said:
        run = trained("Pendulum-v1", run_dir=tmp_path, progress=True, log_every=1)
    assert (run.steps, len(said)) == (64, 1)
    assert_saved(run, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_although_nobody_reads_the_message(number, tmp_path, monkeypatch):
    def send(_):
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", refuse)
            signal.raise_signal(number)

    before = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit, match=str(128 + number)):
        trained("Pendulum-v1", run_dir=tmp_path, log_every=32, callbacks=[send])
    signal.signal(number, before)
    assert alfcore.load_run(tmp_path).steps == 32


@pytest.mark.parametrize("name", ["tensorboard", "checkpoints/best.safetensors.partial"])
def test_the_run_goes_on_without_tensorboard_or_its_best_checkpoint(name, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / name).symlink_to("/dev/full")
    with pytest.warns(UserWarning, match="Cannot write .*training goes on"):
        run = trained(run_dir=tmp_path, tensorboard=True, best_by="steps", log_every=1)
    assert run.steps >= 64
    assert_saved(run, tmp_path)


def test_a_log_that_fails_ends_the_run_with_a_checkpoint_and_no_record_is_lost(tmp_path):
    log, aside = tmp_path / "metrics.jsonl", tmp_path / "aside"

    def fill(run):
        if run.steps == 48:
            log.rename(aside)
            log.symlink_to("/dev/full")

    with pytest.raises(OSError, match="saved at step 48"):
        trained("Pendulum-v1", run_dir=tmp_path, log_every=1, callbacks=[fill])
    aside.replace(log)
    with pytest.warns(ResumeWarning) as said:
        run = alfcore.resume(tmp_path)
    assert "gap" not in str(said[0].message)
    assert [record["steps"] for record in run.history] == [16, 32, 48, 64]


@pytest.mark.parametrize("kept", [slice(0), slice(1), slice(1, 3)])
def test_a_resume_tells_of_missing_records(kept, tmp_path):
    trained("Pendulum-v1", run_dir=tmp_path, log_every=1, callbacks=[stop_at(48)])
    lines = (log := tmp_path / "metrics.jsonl").read_text().splitlines(keepends=True)[kept]
    log.write_text("".join(lines))
    with pytest.warns(ResumeWarning, match=f"metrics.jsonl holds only {len(lines)} of its"):
        alfcore.resume(tmp_path)


def test_a_replay_that_cannot_be_written_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(Shelf, "put", refuse)
    with pytest.warns(UserWarning, match="saved without the replay.*No space"):
        run = trained(make=small_dqn, run_dir=tmp_path)
    assert_saved(run, tmp_path)
    monkeypatch.undo()
    with pytest.warns(ResumeWarning, match="the replay starts empty"):
        alfcore.resume(tmp_path, 200)


class Crashing(Drift):
    steps_left = float("inf")

    def step(self, action):
        Crashing.steps_left -= 1
        if Crashing.steps_left < 0:
            raise RuntimeError("The simulator has crashed.")
        return super().step(action)


def test_after_an_error_the_weights_load_and_the_run_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(Crashing, "steps_left", 40)
    with pytest.raises(RuntimeError, match="The weights of step .* are saved in .*rescued"):
        trained(Crashing, run_dir=tmp_path)
    with pytest.warns(UserWarning, match="An error ended the run"):
        saved = alfcore.load_run(tmp_path)
    Crashing.steps_left = float("inf")
    expected = trained(Crashing, steps=saved.steps, schedule_steps=64).algorithm
    assert saved.steps > 16
    assert_close(list(saved.algorithm().parameters()), list(expected.parameters()))
    assert_same_weights(run := alfcore.resume(tmp_path, allow_import=True), trained(Crashing))
    assert_saved(run, tmp_path)


def test_a_callback_whose_state_cannot_be_stored_does_not_cost_the_weights(tmp_path):
    class Keeping(list):
        __call__, load_state_dict = list.append, list.extend

        def state_dict(self):
            return list(self)

    with pytest.raises(TypeError, match="Cannot store the Run"):
        trained("Pendulum-v1", run_dir=tmp_path, callbacks=[Keeping()])
    with pytest.warns(UserWarning, match="at step 64"):
        assert_saved(trained("Pendulum-v1"), tmp_path)


def test_a_rename_waits_for_a_reader_as_windows_needs(tmp_path, monkeypatch):
    replace, attempts = Path.replace, []

    def busy_twice(*paths):
        attempts.append(paths)
        if len(attempts) < 3:
            raise PermissionError
        return replace(*paths)

    monkeypatch.setattr(Path, "replace", busy_twice)
    files.write(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
@pytest.mark.parametrize("checkpoint", ["previous", "best"])
def test_an_abandoned_checkpoint_keeps_its_replay(checkpoint, tmp_path):
    options = {"checkpoint_every": 32, "log_every": 32, "best_by": "steps", "best_is": "lowest"}
    trained(make=small_dqn, steps=96, run_dir=(first := tmp_path / "a"), **options)
    untouched = shutil.copytree(first, tmp_path / "untouched")
    alfcore.resume(first, 200, checkpoint=checkpoint)
    shutil.copytree(first / "abandoned-1", tmp_path / "back" / "checkpoints")
    assert_same_weights(alfcore.resume(tmp_path / "back", 128), alfcore.resume(untouched, 128))


def test_an_older_or_untrained_checkpoint_is_not_loaded_in_silence(tmp_path):
    trained(run_dir=tmp_path)
    (tmp_path / "checkpoints" / "latest.safetensors").unlink()
    with (
        pytest.warns(UserWarning, match="latest.safetensors is missing"),
        pytest.warns(UserWarning, match="step 0, before any training"),
    ):
        alfcore.load_policy(tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        lambda: trained(run_dir=""),
        lambda: trained(data=" "),
        lambda: alfcore.resume(""),
        lambda: alfcore.play("run", video=""),
        lambda: alfcore.data.Dataset.load(""),
    ],
)
def test_an_empty_path_is_refused(call):
    with pytest.raises(ValueError, match="is empty. Give a path"):
        call()


@pytest.mark.parametrize(
    "schedule", [CosineSchedule(1e-3, -1e-5), lambda progress: -1 if 0.5 < progress < 0.6 else 1]
)
def test_a_schedule_that_leaves_its_range_is_refused_before_the_start(schedule, tmp_path):
    with pytest.raises(ValueError, match=r"learning_rate at \d+% of its schedule must be"):
        trained(make=partial(small_ppo, learning_rate=schedule), steps=10**6)


def test_a_schedule_is_judged_only_as_far_as_the_run_goes():
    make = partial(small_ppo, learning_rate=LinearSchedule(1e-3, -1e-3))
    assert trained(make=make, steps=32, schedule_steps=128).metrics["learning_rate"] > 0


def test_an_option_that_was_assigned_is_in_the_config(tmp_path):
    def make(env):
        (agent := small_ppo(env)).learning_rate = 0.25
        return agent

    trained(make=make, steps=8, run_dir=tmp_path)
    assert alfcore.load_run(tmp_path).config["options"]["learning_rate"] == 0.25


def test_so_is_that_of_a_part_and_it_comes_back(tmp_path):
    def make(env):
        options = {"unroll_length": 8, "epochs": 1, "hidden_sizes": [4]}
        agent = build(Agent, env, reward=DIAYN, controller=PPO, controller_options=options)
        agent.parts.controller.learning_rate = 0.125
        return agent

    trained("Pendulum-v1", make, 16, run_dir=tmp_path)
    saved = alfcore.load_run(tmp_path)
    assert saved.config["assigned"] == {"parts.controller.learning_rate": 0.125}
    with pytest.warns(ResumeWarning) as said:
        run = alfcore.resume(tmp_path, 32)
    assert "learning_rate was" not in str(said[0].message)
    assert run.algorithm.parts.controller.learning_rate == 0.125


def test_new_episodes_get_seeds_that_fit_an_int32(tmp_path):
    seeds = []

    class Noting(gymnasium.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed or 0)
            return super().reset(seed=seed, options=options)

    with pytest.warns(ResumeWarning, match="new episodes start"):  # noqa: PT031
        for steps in range(16, 112, 16):
            source = Noting(gymnasium.make_vec("Pendulum-v1", 2))
            trained(source, steps=steps, run_dir=tmp_path, resume="auto")
    assert 2**20 < max(seeds) < 2**31 - 1


def test_an_id_is_saved_with_the_package_of_the_function_inside_a_partial(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Drift-v0", partial(Drift, 1.0))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    trained(spec.id, steps=16, run_dir=tmp_path)
    assert alfcore.load_run(tmp_path).config["environment"]["env"] == "tests:Drift-v0"


def test_tensorboard_hides_what_the_first_resume_has_abandoned(tmp_path):
    trained("Pendulum-v1", run_dir=tmp_path, tensorboard=True, log_every=1, checkpoint_every=32)
    with pytest.warns(ResumeWarning):
        alfcore.resume(tmp_path, 48, checkpoint="previous")
    (reader := EventAccumulator(str(tmp_path / "tensorboard"))).Reload()
    assert [event.step for event in reader.Tensors("updates")] == [16, 32, 48]


@pytest.mark.parametrize("kind", ["proportional", "rank"])
def test_saved_priorities_grow_with_the_replays_contents(kind, tmp_path):
    trained(make=partial(small_dqn, priorities=kind, replay_size=10**6), run_dir=tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("replay/*")) < 50_000
