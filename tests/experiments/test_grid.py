import json
import os
import signal
import warnings

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

import alfcore
from alfcore.cli import main
from alfcore.experiments import Outcome, jobs, train_grid
from alfcore.training.reporting import read_metrics
from tests.processes import SMALL, finish, has_records, start, wait_for, weights
from tests.toys import Counter, assert_close

TRAIN = f"train ppo CartPole-v1 {SMALL} --eval-episodes 1 --compile false --no-progress"


class Fragile(Counter):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        warnings.warn("It creaks.", stacklevel=1)
        print("noise")
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "error":
            raise RuntimeError("It broke.")
        return super().step(action)


@pytest.mark.slow
def test_killed_and_resumed_each_run_is_that_seed_run_alone(tmp_path, capsys):
    train, grid = f"{TRAIN} --steps 1600 --log-every 16 --checkpoint-every 64", tmp_path / "grid"
    process = start("-m", "alfcore", *f"{train} --seeds 3 4 --jobs 1 --run-dir {grid}".split())
    wait_for(has_records(grid / "seed-3"), process)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert not (grid / "seed-4").exists()
    assert main(["resume", str(grid), "--jobs", "1"]) == 0  # so that one worker makes both
    printed = capsys.readouterr().out
    for seed in (3, 4):
        alone, own = tmp_path / str(seed), grid / f"seed-{seed}"
        assert main(f"{train} --seed {seed} --run-dir {alone}".split()) == 0
        assert_close(weights(own), weights(alone))
        steps = [[x["steps"] for x in read_metrics(run / "metrics.jsonl")] for run in (own, alone)]
        assert steps[0] == steps[1]
        assert f"{own}: mean return {capsys.readouterr().out.split()[2]}\n" in printed
    assert "--seeds 3 4" in alfcore.load_run(grid / "seed-3").config["origin"]["command"]
    before = (grid / "seed-3" / "result.json").stat().st_mtime_ns
    assert main(f"{train} --seeds 3 4 --run-dir {grid}".split()) == 0
    assert (grid / "seed-3" / "result.json").stat().st_mtime_ns == before
    assert main(f"{train} --seeds 3 4 --gamma 0.5 --run-dir {grid}".split()) == 1
    assert "holds another experiment: its variants.options.gamma is 0.99" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_fails_or_crashes_is_reported_and_stops_no_other(tmp_path, capsys):
    vary = {"env_kwargs": [{"fault": fault} for fault in ("crash", "error", None)]}
    options = {"unroll_length": 4, "epochs": 1, "eval_episodes": 1, "progress": False}
    with pytest.warns(UserWarning, match="creaks|failed") as warned:
        outcomes = train_grid("ppo", Fragile, 8, run_dir=tmp_path, seeds=[0], vary=vary, **options)
    assert [(x.score, x.error) for x in outcomes] == [
        (None, "Its process ended with status -9."),
        (None, "RuntimeError: It broke."),
        (2, None),
    ]
    assert sorted("creaks" in str(each.message) for each in warned) == [False, False, True]
    assert outcomes[2].run_dir == tmp_path / "env_kwargs=fault=None" / "seed-0"
    assert "noise" in (outcomes[2].run_dir / "output.log").read_text()
    assert main(["resume", str(tmp_path)]) == 1
    assert "--allow-import" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--seeds 0 1", "need a --run-dir"),
        ("--seeds 0 0 --run-dir {}", "seeds must differ"),
        ("--seeds 0 --seed 1 --run-dir {}", "not both"),
        ("--vary gama=1,2 --run-dir {}", "Did you mean 'gamma'"),
        ("--vary gamma=0.5,2 --run-dir {}", "gamma must be"),
        ("--vary gamma=0.5,0.5 --run-dir {}", "would share the folder"),
        ("--vary seed=1,2 --run-dir {}", "gets its own seed"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run_starts(flags, text, tmp_path, capsys):
    assert main(f"{TRAIN} {flags.format(tmp_path)}".split()) == 1
    assert text in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_plan_from_a_stranger_imports_nothing_and_stays_in_its_folder(tmp_path, capsys):
    setting = {"kind": {"$import": "alfcore.algorithms:PPO"}, "env": "this:s"}
    plan = {"format": 1, "kind": "grid", "seeds": [0], "variants": {"../out": setting}}
    (tmp_path / "experiment.json").write_text(json.dumps(plan))
    assert main(["resume", str(tmp_path)]) == 1
    assert "it names 'this:s'" in capsys.readouterr().err


@pytest.fixture
def settings(monkeypatch):
    """Those of the runs that would have started."""
    seen = []

    def note(pool, job):
        seen.append(job.setting)
        return Outcome(job.folder)

    monkeypatch.setattr(jobs.Pool, "_run_in_process", note)
    return seen


def test_varied_algorithms_keep_their_own_defaults(settings, tmp_path, capsys):
    train = f"train ppo CartPole-v1 --vary algorithm=ppo,dqn --jobs 1 --run-dir {tmp_path}"
    assert main(f"{train} --clip 0.1".split()) == 1
    assert "DQN has no option 'clip'" in capsys.readouterr().err
    assert main(f"{train} --gamma 0.9".split()) == 0
    assert [(x.kind.__name__, x.options) for x in settings] == [
        (n, {"gamma": 0.9}) for n in ("PPO", "DQN")
    ]


def test_a_folder_keeps_its_seeds_and_paths_and_takes_no_other_runs(
    settings, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    train = f"{TRAIN} --steps 8 --jobs 1 --run-dir grid"
    for seeds in ("0 1", "2"):
        assert main(f"{train} --init-from parent --seeds {seeds}".split()) == 0
    for flags, text in {"--seeds 0": "init_from is", "": "holds a grid or a study"}.items():
        assert main(f"{train} {flags}".split()) == 1
        assert text in capsys.readouterr().err
    monkeypatch.chdir(tmp_path / "grid")
    assert main(["resume", ".", "--jobs", "1"]) == 0
    found = [(x.of_run("seed"), x.of_run("init_from")) for x in settings[3:]]
    assert found == [(seed, str(tmp_path / "parent")) for seed in range(3)]


def test_an_id_that_the_caller_has_registered_reaches_the_runs(tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", Counter))
    [outcome] = train_grid("a2c", "Own-v0", 8, run_dir=tmp_path, seeds=[0], progress=False)
    assert (outcome.error, outcome.score) == (None, 2)
