import csv
import io
import json
import shutil

import pytest

import alfcore
from alfcore.algorithms import MAPPO
from alfcore.cli import main
from alfcore.experiments import compare
from tests.processes import ROOT

RELEASED = ROOT / "tests" / "formats" / "1" / "run"


def fake(folder, seed, returns, env="A-v0", name="PPO", metric="eval/return", **options):
    """A run with a record every 100 steps and 30 seconds."""
    config = {"algorithm": {"$import": f"x:{name}"}, "options": {"seed": seed, **options}}
    config |= {"environment": {"env": env}, "run": {"seed": seed, "steps": 100 * len(returns)}}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    records = [{"steps": 100 * n, "seconds": 30 * n, metric: x} for n, x in enumerate(returns, 1)]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in records))


@pytest.fixture
def runs(tmp_path):
    for seed in range(5):
        fake(tmp_path / "slow" / str(seed), seed, [0, 1, seed], clip=0.1, epochs=4)
        fake(tmp_path / "fast" / str(seed), seed, [0, 3 + seed, 3 + seed], clip=0.2, epochs=4)
    return tmp_path


def test_runs_are_grouped_by_what_differs_and_ranked(runs):
    comparison = compare([runs, runs / "fast" / "0"], threshold=4)
    fast, slow = comparison.groups
    assert (fast.label, slow.label, comparison.notes) == ("PPO, clip=0.2", "PPO, clip=0.1", [])
    assert (fast.scores, fast.mean.value) == ({"A-v0": [3, 4, 5, 6, 7]}, 5)
    assert fast.beats[slow.label].value == pytest.approx(1 - (1 + 0.5 + 0.5) / 25)
    assert (fast.reached, fast.steps, fast.minutes) == (4, 200, 1)
    assert (slow.reached, slow.steps, slow.minutes) == (1, None, None)


def test_tasks_are_strata_and_can_be_normalised(tmp_path):
    for seed in range(2):
        fake(tmp_path / f"a{seed}", seed, [10 * seed])
        fake(tmp_path / f"b{seed}", seed, [-500], env="B-v0")
    assert "pooled as they are" in str(compare([tmp_path]))
    comparison = compare([tmp_path], normalize={"A-v0": [0, 10], "B-v0": [-1000, 0]})
    assert comparison.groups[0].scores == {"A-v0": [0, 1], "B-v0": [0.5, 0.5]}
    assert "Too few seeds to tell: a task has only 2" in str(comparison)
    with pytest.raises(ValueError, match="no scores for 'B-v0'"):
        compare([tmp_path], normalize={"A-v0": [0, 10]})


def test_without_evaluations_a_score_is_the_mean_of_the_last_tenth(tmp_path):
    fake(tmp_path / "a", 0, list(range(1, 21)), metric="episode/return")
    assert compare([tmp_path]).groups[0].mean.value == 19


def test_overlapping_groups_are_not_ranked_with_confidence(tmp_path):
    for seed in range(5):
        (
            fake(tmp_path / f"a{seed}", seed, [seed]),
            fake(tmp_path / f"b{seed}", seed, [seed + 0.1], name="B"),
        )
    assert "do not show that the first is better" in str(compare([tmp_path]))


def test_a_damaged_run_is_named_and_a_released_one_is_read(runs):
    (runs / "slow" / "1" / "config.json").write_text("{")
    (runs / "slow" / "2" / "metrics.jsonl").write_text("what\n")
    (runs / "slow" / "3" / "metrics.jsonl").unlink()
    with pytest.warns(UserWarning, match="is left out"):
        comparison = compare([runs])
    assert list(comparison.left_out) == [str(runs / "slow" / name) for name in "123"]
    assert comparison.groups[1].scores == {"A-v0": [0, 4]}
    shutil.copytree(RELEASED, runs / "old")
    assert compare([runs / "old"], metric="steps").groups[0].mean.value > 0


def test_names_stay_text_in_every_output(runs, capsys):
    name = '=SUM(1,"2") $x^$ [red]\x1b[2J'
    fake(runs / "odd", 0, [9, 9], name=name)
    assert main(["compare", str(runs), "--csv", "--out", str(runs / "picture.png")]) == 0
    first, second, _ = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (first["group"], first["mean"], first["mean_low"]) == (f"'{name}", "9.0", "")
    assert (second["group"], second["first_beats_it"]) == ("PPO, clip=0.2", "1.0")
    assert (runs / "picture.png").stat().st_size > 10_000
    assert main(["compare", str(runs), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["groups"][0]
    assert (printed["label"], printed["iqm"]) == (name, {"value": 9, "low": None, "high": None})
    assert main(["compare", str(runs)]) == 0
    assert '=SUM(1,"2") $x^$ [red]\\x1b[2J  1' in capsys.readouterr().out


def test_runs_that_no_config_tells_apart_are_grouped_by_their_folders(tmp_path):
    for folder in ("before", "after"):
        for seed in range(2):
            fake(tmp_path / folder / str(seed), seed, [seed])
    (tmp_path / "output.log").touch()
    assert [len(group.run_dirs) for group in compare([tmp_path]).groups] == [2, 2]


def test_factories_of_one_name_are_two_tasks(tmp_path):
    fake(tmp_path / "a", 0, [1], env="maze:make"), fake(tmp_path / "b", 1, [2], env="arm:make")
    assert compare([tmp_path]).groups[0].scores == {"arm:make": [2], "maze:make": [1]}


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ({"returns": [500, None]}, "The last 'eval/return' of the run .* is nan"),
        ({"returns": [1], "metric": "train/loss/action"}, "has no metric 'episode/return'"),
    ],
)
def test_neither_a_value_before_a_nan_nor_a_loss_is_a_score(case, text, tmp_path):
    fake(tmp_path / "a", 0, **case)
    with pytest.raises(ValueError, match=text):
        compare([tmp_path])


def test_independent_learners_go_by_their_algorithm_however_they_were_built(tmp_path):
    """The command saves all of a learner's options, and Python only those that it was given."""
    env = alfcore.make_env("alfcore/Harvest", 8)
    for name, seed, options in [("python", 1, {}), ("other", 0, {"gamma": 0.5})]:
        agent = MAPPO(env.observation_spec(), env.action_spec(), seed=seed, **options)
        alfcore.train(agent, env, 500, seed=seed, run_dir=tmp_path / name, progress=False)
    main(f"train mappo alfcore/Harvest --steps 500 --run-dir {tmp_path}/command".split())
    runs = {group.label: len(group.run_dirs) for group in compare([tmp_path]).groups}
    assert runs == {"MAPPO, gamma=0.99": 2, "MAPPO, gamma=0.5": 1}
