import json
import tomllib

import pytest

from alfcore.algorithms import PPO
from alfcore.algorithms.naming import built_in
from alfcore.cli import main
from alfcore.cli.experiments import StudyOptions
from alfcore.cli.settings import parse_setting
from alfcore.experiments import Outcome, jobs, resume_study, tune, tuning
from alfcore.experiments.setting import Setting
from alfcore.experiments.spaces import as_toml, space_of, with_values
from alfcore.networks import MLP
from alfcore.updates import LinearSchedule

SPACE = {name: [] for name in space_of(Setting(PPO, None), (), {})} | {
    "gamma": {"low": 0.1, "high": 0.9}
}


class Killed(Exception):
    pass


@pytest.fixture
def started(monkeypatch):
    """Stands in for the runs' processes. A run's return is its gamma, less 1 above 0.9."""
    folders = []

    def run(pool, job):
        folders.append(job.folder)
        if getattr(run, "fails_at", None) == len(folders):
            raise Killed
        steps, every = job.setting.of_run("steps"), job.setting.of_run("eval_every")
        gamma = job.setting.options.get("gamma", 0.99)
        score = gamma - (gamma > 0.9) + 0.5 * (job.folder.name == "trial-2")  # which is lucky
        job.folder.mkdir(parents=True, exist_ok=True)
        for step in range(every, steps + 1, every):
            record = {"steps": step, "eval/steps": step, "eval/return": score}
            with (job.folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(record), file=file)
            if job.should_stop(record):
                break
        result = {"total_steps": steps, "steps": step, "score": score}
        (job.folder / "result.json").write_text(json.dumps(result))
        return Outcome(job.folder, step, score)

    monkeypatch.setattr(jobs.Pool, "_run_in_process", run)
    return folders, run


def study(folder, **options):
    options = {"trials": 16, "space": SPACE, "jobs": 1, "progress": False} | options
    return tune("ppo", "CartPole-v1", 800, run_dir=folder, **options)


def test_it_prunes_and_reports_the_score_on_fresh_seeds_and_not_the_lucky_one(tmp_path, started):
    found = study(tmp_path)
    tried = [
        json.loads((x.run_dir / "trial.json").read_text())["values"]["gamma"] for x in found.trials
    ]
    assert max(found.trials, key=lambda trial: trial.score).run_dir.name == "trial-2"
    assert found.best == {"gamma": max(tried)} != {"gamma": tried[2]}
    assert (found.score, found.default_score) == pytest.approx((max(tried), -0.01))
    assert found.saved_share == pytest.approx(1 - sum(x.steps for x in found.trials) / 16 / 800)
    assert found.saved_share > 0.2
    assert tomllib.loads(found.config.read_text()) == {"steps": 800, "gamma": max(tried)}


@pytest.mark.parametrize("moment", [1, 7, 18])
def test_an_interrupted_study_ends_as_a_whole_one_and_repeats_no_finished_run(
    moment, tmp_path, started
):
    (folders, run), whole = started, study(tmp_path / "whole")
    folders.clear()
    run.fails_at = moment
    with pytest.raises(Killed):
        study(tmp_path / "cut")
    resumed = resume_study(tmp_path / "cut", jobs=1)
    assert len(folders) - 1 == len(set(folders)) == 16 + 4 * 3
    assert [(x.steps, x.score) for x in resumed.trials] == [
        (x.steps, x.score) for x in whole.trials
    ]


@pytest.mark.slow
def test_the_command_runs_real_trials_and_its_file_is_a_config(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "_FRESH_SEEDS", 1)
    (tmp_path / "space.toml").write_text("hidden-sizes = [[8], [8, 8]]\nunroll_length = [8]")
    flags = "CartPole-v1 --num-envs 2 --eval-episodes 1 --no-progress"
    options = (
        f"--steps 32 --epochs 1 --trials 1 --space {tmp_path}/space.toml --run-dir {tmp_path}/s"
    )
    assert main(f"tune ppo {flags} {options}".split()) == 0
    assert "Of 1 trials 0 failed" in capsys.readouterr().out
    tried = json.loads((tmp_path / "s" / "trials" / "trial-0" / "config.json").read_text())
    assert (tried["options"]["epochs"], tried["options"]["unroll_length"]) == (1, 8)
    assert main(f"train ppo {flags} --config {tmp_path}/s/best.toml".split()) == 0


def test_the_file_gives_the_setting_back_with_its_schedules_and_backbones(tmp_path):
    given = {"backbone": MLP((8,), norm="layer"), "max_grad_norm": None, "env_kwargs": {"g": 3.0}}
    setting = with_values(
        Setting(PPO, "Pendulum-v1").with_options(**given), {"learning_rate": 0.004}
    )
    assert setting.options["learning_rate"] == LinearSchedule(0.004, 0.0)
    (file := tmp_path / "best.toml").write_text(as_toml(setting, "A\nheading"))
    read, _ = parse_setting("tune", ["ppo", "--config", str(file)], StudyOptions, only_given=True)
    assert (read.options, read.env_options["env_kwargs"]) == (setting.options, {"g": 3.0})


def test_every_declared_space_fits_its_algorithm():
    for name, kind in built_in().items():
        if name not in ("agent", "multiagent", "mcts"):
            assert space_of(Setting(kind, None), (), {}), name


@pytest.mark.parametrize(
    ("space", "text"),
    [
        ({"gama": [1]}, "Did you mean 'gamma'"),
        ({"gamma": {"low": 0.5, "high": 2}}, "gamma must be"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "for log above 0"),
        ({"gamma": 0.5}, "must be a list of choices"),
        (SPACE | {"gamma": []}, "nothing to tune"),
    ],
)
def test_a_bad_space_is_refused(space, text, tmp_path):
    with pytest.raises(ValueError, match=text):
        study(tmp_path, space=space)
