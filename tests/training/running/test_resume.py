import json
import multiprocessing
import os
import random
import signal
import time
import warnings
from functools import partial

import gymnasium
import pytest
import torch

import alfcore
from alfcore.storage import UnreadableFileError, files
from alfcore.training import ResumeWarning
from alfcore.updates import LinearSchedule
from examples.cue_task import CueTask
from tests.processes import SMALL, command, finish, has_records, start, wait_for, weights
from tests.toys import (
    SLOW_TO_COMPILE,
    Counter,
    Drift,
    assert_close,
    assert_same_weights,
    small_ppo,
    stop_at,
    trained,
)


def records(run_dir):
    lines = (run_dir / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if "second" not in k} for line in lines]


def half_trained(run_dir, *arguments, **options):
    options |= {"steps": 200, "log_every": 1, "callbacks": [stop_at(100)]}
    return trained(*arguments, run_dir=run_dir, **options)


def quietly_resumed(run_dir, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=ResumeWarning):
        return alfcore.resume(run_dir, *arguments, **options)


@pytest.mark.parametrize(
    ("source", "memory", "env_options", "compile"),
    [
        ("Pendulum-v1", None, {}, False),
        ("tests.toys:Drift", "lstm", {"workers": 2}, False),
        ("examples.cue_task:CueTask", "gru", {"replay_on_resume": True}, False),
        pytest.param("CartPole-v1", "lstm", {"workers": 2}, True, marks=SLOW_TO_COMPILE),
        pytest.param("alfcore/Pendulum", None, {}, True, marks=SLOW_TO_COMPILE),
    ],
)
@pytest.mark.slow
def test_resumed_in_a_new_process_it_is_the_same_run(
    source, memory, env_options, compile, tmp_path
):
    run = partial(trained, source, partial(small_ppo, memory=memory), 200, env_options)
    whole = run(run_dir=tmp_path / "whole", log_every=1, compile=compile)
    half = run(run_dir=tmp_path / "parts", log_every=1, compile=compile, callbacks=[stop_at(100)])
    assert half.steps < 120
    assert set(whole.compiled.values()) == {compile}
    _, err = command(f"resume {tmp_path / 'parts'} --allow-import")
    assert "new episodes" not in err
    assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    assert records(tmp_path / "parts") == records(tmp_path / "whole")


@pytest.mark.parametrize(
    "optimizer",
    ["adamw", "rmsprop", "sgd", torch.optim.Adagrad, partial(torch.optim.SGD, momentum=0.9)],
)
def test_every_optimizer_resumes_exactly(optimizer, tmp_path):
    make = partial(small_ppo, optimizer=optimizer, activation=torch.nn.GELU)
    half_trained(tmp_path, "CartPole-v1", make)
    assert_same_weights(quietly_resumed(tmp_path), trained("CartPole-v1", make, 200))


class Halving:
    def __init__(self):
        self.calls = 0

    def __call__(self, run):
        self.calls += 1
        if self.calls in (2, 9):
            run.algorithm.learning_rate = run.metrics["learning_rate"] / 2

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_auto_starts_continues_and_returns_with_what_callbacks_have_done(tmp_path):
    run = partial(trained, steps=200, log_every=1, run_dir=tmp_path, resume="auto")
    run(callbacks=[Halving(), stop_at(100)])
    with pytest.warns(
        ResumeWarning, match=r"run.callbacks was \[Halving, stop\], and is \[Halving\]"
    ):
        finished = run(callbacks=[Halving()])
    whole = trained(steps=200, log_every=1, callbacks=[Halving()])
    assert_same_weights(finished, whole)
    written = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    returned = run(callbacks=[Halving()])
    assert_same_weights(returned, whole)
    assert (returned.steps, returned.history) == (finished.steps, finished.history)
    assert written == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_a_run_that_a_callback_has_stopped_stays_stopped_in_the_same_script(tmp_path, monkeypatch):
    def wander(run):
        monkeypatch.chdir("/")

    for _ in range(2):
        monkeypatch.chdir(tmp_path)
        options = {"run_dir": "run", "resume": "auto", "callbacks": [stop_at(32), wander]}
        assert trained("Pendulum-v1", log_every=1, **options).steps == 32


def test_a_changed_option_wins_and_callbacks_find_their_state(tmp_path):
    run = partial(trained, steps=200, log_every=1, run_dir=tmp_path, resume="auto")
    run(callbacks=[Halving(), stop_at(130)])
    with pytest.warns(ResumeWarning, match="options.learning_rate"):
        done = run(make=partial(small_ppo, learning_rate=0.5), callbacks=[id, halving := Halving()])
    assert (done.metrics["learning_rate"], halving.calls) == (0.5, len(done.history))


def test_going_back_twice_loses_nothing_and_leaves_no_best_from_the_future(tmp_path):
    whole = trained(
        "Pendulum-v1", run_dir=tmp_path, log_every=1, checkpoint_every=32, best_by="steps"
    )
    for _ in range(2):
        quietly_resumed(tmp_path, 48, checkpoint="previous")
        assert alfcore.load_run(tmp_path, checkpoint="best").steps == 48
    for name in ("latest", "best"):
        kept = weights(tmp_path / "abandoned-1" / f"{name}.safetensors")
        assert_close(kept, dict(whole.algorithm.state_dict()))
    assert len(records(tmp_path / "abandoned-1")) == 4


def test_a_longer_run_keeps_its_horizon_and_says_so(tmp_path):
    make = partial(small_ppo, learning_rate=LinearSchedule(0.01, 0.002))
    trained("Pendulum-v1", make, 64, run_dir=tmp_path, log_every=1)
    with pytest.warns(ResumeWarning, match="end at step 64 and then hold learning_rate at 0.002"):
        longer = alfcore.resume(tmp_path, 128)
    assert longer.metrics["learning_rate"] == pytest.approx(0.002)
    assert_same_weights(longer, trained("Pendulum-v1", make, 128, schedule_steps=64))
    stretched = quietly_resumed(tmp_path, 256, schedule_steps=256)
    assert stretched.metrics["learning_rate"] == pytest.approx(0.01 - 0.008 * 240 / 256)


def test_resuming_names_what_differs_and_keeps_the_compile_choice(tmp_path, monkeypatch):
    half_trained(tmp_path, compile="auto")
    monkeypatch.setattr("alfcore.training.planning.is_worth_compiling", lambda *_: True)
    monkeypatch.setattr("alfcore.training.saving.config.version", lambda name: "9")
    changed = {"threads": 2, "compile": "auto", "run_dir": tmp_path, "resume": "auto"}
    with pytest.warns(ResumeWarning) as caught:
        run = trained(make=partial(small_ppo, gamma=0.5), steps=200, log_every=1, **changed)
    for line in ("options.gamma was 0.99, and is 0.5", "threads was 1, and is 2", "torch was 2."):
        assert line in str(caught[0].message)
    assert "compile" not in str(caught[0].message).partition(":\n")[2]
    assert not any(run.compiled.values())


def test_an_agent_of_another_shape_is_refused_and_nothing_is_lost(tmp_path):
    half = half_trained(tmp_path)
    with pytest.raises(ValueError, match=r"actor.encoder.layers.0.weight is \(9, 4\)"):
        trained(make=partial(small_ppo, hidden_sizes=[9]), run_dir=tmp_path, resume="auto")
    assert alfcore.load_run(tmp_path).steps == half.steps


def test_an_environment_that_cannot_be_saved_starts_new_episodes_and_says_so(tmp_path):
    half_trained(tmp_path, partial(Counter, 1000))
    env = alfcore.make_env(partial(Counter, 1000), 2)
    with pytest.warns(ResumeWarning, match="new episodes start.*Counter has no state_dict"):
        run = alfcore.resume(tmp_path, env=env)
    assert (run.steps, env.current_time_step().observation.tolist()) == (208, [[48], [48]])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda g: ("Pendulum-v1", {"env_kwargs": {"g": g}}), "env_kwargs.g has changed"),
        (lambda g: (lambda: gymnasium.make("Pendulum-v1", g=g), {}), "arguments were {'g': 9}"),
    ],
)
def test_a_changed_environment_is_not_overwritten_with_the_old_state(changed, message, tmp_path):
    half_trained(tmp_path, changed(9)[0], env_options=changed(9)[1])
    env = alfcore.make_env(changed(1)[0], 2, **changed(1)[1])
    with pytest.warns(ResumeWarning, match=message):
        alfcore.resume(tmp_path, env=env)
    assert env._driver.envs[0].unwrapped.g == 1


@pytest.mark.parametrize(("best_is", "step"), [("highest", 32), ("lowest", 48)])
def test_any_metric_chooses_the_best_and_it_survives_a_resume(best_is, step, tmp_path):
    def score(run):
        run.metrics["mine"] = {32: 5, 48: -1, 112: float("nan")}.get(run.steps, 2)

    options = {"best_by": "mine", "best_is": best_is, "log_every": 1, "callbacks": [score]}
    trained("Pendulum-v1", steps=64, run_dir=tmp_path, **options)
    quietly_resumed(tmp_path, 128, callbacks=[score])
    expected = trained("Pendulum-v1", steps=step, schedule_steps=64).algorithm.state_dict()
    assert_close(weights(tmp_path, checkpoint="best"), dict(expected))
    with pytest.warns(ResumeWarning, match="Did you mean 'episode/return'"):
        trained(run_dir=tmp_path / "other", best_by="episode/retrun")


def test_checkpoints_come_by_steps_and_by_the_timer(tmp_path):
    for name, option in {"checkpoint_every": 32, "checkpoint_seconds": 1e-9}.items():
        seen = []
        look = [lambda run: seen.append(alfcore.load_run(tmp_path / name).steps)]  # noqa: B023
        trained(
            "Pendulum-v1", run_dir=tmp_path / name, log_every=1, callbacks=look, **{name: option}
        )
        assert seen == ([0, 0, 32, 32] if option == 32 else [0, 16, 32, 48])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "do not match their checksum"),
        (lambda data: data.replace(b'"version":"2"', b'"version":"3"'), "format 3.*Upgrade"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_previous_one_resumes(damage, message, tmp_path):
    half_trained(tmp_path, checkpoint_every=50)
    latest = tmp_path / "checkpoints" / "latest.safetensors"
    latest.write_bytes(damaged := damage(latest.read_bytes()))
    for attempt in (alfcore.resume, alfcore.load_policy):
        with pytest.raises(UnreadableFileError, match=f"(?s){message}.*--checkpoint previous"):
            attempt(tmp_path)
    resumed, whole = (
        quietly_resumed(tmp_path, checkpoint="previous"),
        trained(steps=200, log_every=1),
    )
    assert_same_weights(resumed, whole)
    assert [r["steps"] for r in records(tmp_path)] == [r["steps"] for r in whole.history]
    assert (tmp_path / "abandoned-1" / latest.name).read_bytes() == damaged


@pytest.mark.parametrize("name", ["checkpoints/latest.safetensors.partial", "metrics.jsonl"])
def test_a_full_disk_is_named_and_the_run_resumes(name, tmp_path):
    def fill(run):
        if run.steps > 100:
            (tmp_path / name).unlink(missing_ok=True)
            (tmp_path / name).symlink_to("/dev/full")

    with pytest.raises(OSError, match="Cannot write .*No space left"):
        trained(steps=200, run_dir=tmp_path, log_every=1, checkpoint_every=1, callbacks=[fill])
    (tmp_path / name).unlink(missing_ok=True)
    assert_same_weights(quietly_resumed(tmp_path), trained(steps=200))


def test_a_run_that_fails_at_once_leaves_the_directory_free(tmp_path):
    with pytest.raises(TypeError):
        trained(
            partial(
                Counter, info=lambda count: {}[count] if count < 0 else len(count) if count else {}
            ),
            run_dir=tmp_path,
        )
    assert trained(run_dir=tmp_path).steps >= 64
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="files of the same names"):
        trained(run_dir=tmp_path / "mine", resume="auto")


def _train_until_killed(run_dir, saving, slow):
    write, replace = files.write, type(run_dir).replace

    def announced(path, *rest):
        saving.value += path.stem == "latest"
        write(path, *rest)

    files.write = announced
    if slow:  # so that kills also fall between the two renames
        type(run_dir).replace = lambda *paths: (time.sleep(0.01), replace(*paths))[1]
    warnings.simplefilter("ignore")
    trained(Drift, steps=1500, run_dir=run_dir, resume="auto", checkpoint_every=1, log_every=40)


@pytest.mark.slow
def test_killed_at_twenty_random_moments_it_is_still_the_same_run(tmp_path):
    whole = trained(Drift, steps=1500, run_dir=tmp_path / "whole", log_every=40)
    context, chance, during_save = multiprocessing.get_context("fork"), random.Random(0), 0
    for attempt in range(20):
        saving = context.RawValue("i", 0)
        arguments = tmp_path / "killed", saving, attempt % 2
        (process := context.Process(target=_train_until_killed, args=arguments)).start()
        wait_for(lambda: saving.value > 1 or not process.is_alive())  # noqa: B023
        time.sleep(chance.uniform(0, 0.02))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_save += any((tmp_path / "killed").rglob("*.partial"))
        alfcore.load_run(tmp_path / "killed")
    assert during_save
    assert_same_weights(quietly_resumed(tmp_path / "killed", allow_import=True), whole)
    assert records(tmp_path / "killed") == records(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_to_the_whole_job_saves_first_and_the_lock_goes_with_it(number, tmp_path):
    flags = f"train ppo CartPole-v1 --steps 1e9 --compile false --workers 2 --log-every 50 {SMALL}"
    process = start("-m", "alfcore", *flags.split(), "--run-dir", tmp_path, start_new_session=True)
    wait_for(has_records(tmp_path), process)
    with pytest.raises(FileExistsError, match="Another run is using"):
        trained(run_dir=tmp_path, resume="auto")
    os.killpg(process.pid, number)
    finish(process, 128 + number)
    saved = alfcore.load_run(tmp_path).steps
    assert saved >= records(tmp_path)[-1]["steps"] > 0
    resumed = quietly_resumed(tmp_path, saved + 100, progress=False)
    assert_same_weights(resumed, trained(steps=saved + 100, schedule_steps=10**9))


def test_a_notebooks_classes_resume_when_they_are_passed(tmp_path):
    def make(env):
        return small_ppo(env, encoders={"clock": lambda spec: Scale(spec)})

    class Scale(alfcore.networks.Network):
        def __init__(self, spec):
            super().__init__(spec, alfcore.specs.TensorSpec(()))

        def forward(self, inputs, state=(), first=None):
            return inputs[0] / 6, ()

    options = {"env_options": {"replay_on_resume": True}}
    half_trained(tmp_path, lambda: CueTask(), make, **options)
    env = alfcore.make_env(lambda: CueTask(), 2, replay_on_resume=True)
    with pytest.raises(ValueError, match=rf"call: resume\('{tmp_path}', algorithm=algorithm\)"):
        alfcore.resume(tmp_path)
    with pytest.raises(
        ValueError, match=rf"call: resume\('{tmp_path}', algorithm=algorithm, env=env\)"
    ):
        alfcore.resume(tmp_path, algorithm=make(env))
    resumed = quietly_resumed(tmp_path, algorithm=make(env), env=env)
    assert_same_weights(resumed, trained(CueTask, make, 200, **options))
