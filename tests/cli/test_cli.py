import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import alfcore.cli.train
from alfcore.algorithms import PPO
from alfcore.cli import main
from alfcore.options import options_of
from alfcore.options.declared import descriptions_of
from alfcore.updates import CosineSchedule
from tests.processes import ROOT


def run(command):
    try:
        return main(command.split())
    except SystemExit as exit:
        return exit.code


def test_flags_reach_the_algorithm_the_environment_and_the_run(monkeypatch, tmp_path, capsys):
    runs = []
    spy = functools.wraps(alfcore.train)(
        lambda *a, **k: runs.append(alfcore.train(*a, **k)) or runs[0]
    )
    monkeypatch.setattr(alfcore.cli.train, "train", spy)
    status = run(
        f"train ppo tests.toys:Counter --steps 1e1 --seed 3 --run-dir {tmp_path} --memory lstm "
        "--num-envs 2 --hidden-sizes 4 5 --learning-rate cosine:1e-2:0 --no-normalize-rewards "
        "--max-grad-norm none --unroll-length 8 --info-keys none "
        "--env-kwargs length=7 terminated=False truncated=true"
    )
    [result] = runs
    expected = {
        "seed": 3,
        "memory": "lstm",
        "hidden_sizes": (4, 5),
        "learning_rate": CosineSchedule(0.01),
        "normalize_rewards": False,
        "max_grad_norm": None,
        "epochs": 10,
    }
    assert {name: result.algorithm.options[name] for name in expected} == expected
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["steps"] == 14
    assert (status, capsys.readouterr().out) == (
        0,
        "mean return 7.00 +/- 0.00 over 10 episodes, mean length 7.0\n",
    )


def test_help_shows_every_option_that_text_can_set(capsys):
    assert run("train ppo --help") == 0
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    for name in options_of(PPO).keys() - {"encoders", "seed"}:
        assert f"--{name.replace('_', '-')}" in text
        assert descriptions_of(PPO)[name] in text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train ppo CartPole-v1 --drop a --drop b", "--drop is given twice"),
        ("train ppo CartPole-v1 --steps 9 --learning-rate inf", "learning_rate must be"),
        ("trian", "Did you mean 'train'"),
        ("train pop CartPole-v1", "Did you mean 'ppo'"),
        ("train tests.toys:Counter CartPole-v1", "not an Algorithm"),
        ("train ppo", "Name an environment"),
        ("train ppo CartPol-v1 --steps 9", "Did you mean: `CartPole`"),
        ("train ppo nowhere:Env --steps 9", "No module named 'nowhere'"),
        ("train ppo CartPole-v1 --steps 9 --gamma 2", "gamma must be a number from 0 to 1"),
        ("train ppo CartPole-v1 --steps 9 --gama 1", "--gamma"),
        ("train ppo CartPole-v1 --steps 9 --env-kwargs x", "KEY=VALUE"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(command, message, capsys):
    assert run(command) in (1, 2)
    assert message in capsys.readouterr().err


def test_a_fault_in_the_users_code_keeps_its_traceback():
    with pytest.raises(TypeError, match="not callable"):
        run("train a2c tests.toys:Counter --steps 9 --env-kwargs info=1")


def test_the_script_and_the_module_run_a_users_classes_alike():
    arguments = ["train", "tests.toys:Reinforce", "CartPole-v1", "--steps", "500", "--no-progress"]
    script, module = (
        subprocess.run(
            [*start, *arguments],
            capture_output=True,
            text=True,
            check=True,
            cwd=Path(__file__).parents[2],
        ).stdout
        for start in (
            [Path(sys.executable).with_name("alfcore")],
            [sys.executable, "-m", "alfcore"],
        )
    )
    assert script == module
    assert script.startswith("mean return")


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.toml")), ids=lambda file: file.stem)
def test_a_shipped_config_builds_what_its_comment_names(file, monkeypatch):
    [(algorithm, env)] = re.findall(r"^# alfcore train (\S+) (\S+)", file.read_text(), re.M)
    built = []
    spy = functools.wraps(alfcore.train)(lambda agent, *_, **__: built.append(agent))
    monkeypatch.setattr(alfcore.cli.train, "train", spy)
    monkeypatch.setattr(alfcore.cli.train, "print_evaluation", lambda *_: None)
    env = "Pendulum-v1" if env.startswith("LunarLander") else env  # which needs Box2D
    assert main(["train", algorithm, env, "--config", str(file)]) == 0
    assert [type(agent).__name__.lower() for agent in built] == [algorithm]
