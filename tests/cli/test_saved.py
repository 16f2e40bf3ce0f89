import json

import pytest

import alfcore
from alfcore.cli import main
from alfcore.updates import LinearSchedule
from tests.processes import SMALL
from tests.toys import trained

TOML = """steps = 1e2
learning-rate = "linear:1e-2:0"
max_grad_norm = "none"
[environment]
max_episode_steps = 1_0
[algorithm]
gamma = 0.5
normalize_rewards = false
[env_kwargs]
length = 3
terminated = false
truncated = true
"""


def run(command):
    return main(command.split())


def test_the_commands_follow_a_run_through(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        assert (
            run(f"train ppo CartPole-v1 --steps 100 --log-every 20 --run-dir runs/{name} {SMALL}")
            == 0
        )
    assert run("resume runs/a --steps 2e2 --no-progress") == 0
    assert "run.steps was 100, and is 200" in capsys.readouterr().err
    assert alfcore.load_run("runs/a").config["run"]["log_every"] == 20
    assert run("eval runs/a --episodes 3 --json") == 0
    result, saved = json.loads(capsys.readouterr().out), alfcore.load_run("runs/a")
    expected = alfcore.evaluate(saved.algorithm(), saved.env(), 3, seed=1_000_000)
    assert (result["mean_return"], result["lengths"]) == (expected.mean_return, expected.lengths)
    assert result["steps"] >= 200
    assert run("plot runs/a runs/b --out curves.png") == 0
    assert run("play runs/a --video out.gif --checkpoint best") == 0
    assert run("export runs/a --out policy.onnx") == 0
    assert {"curves.png", "out.gif", "policy.onnx"} < {path.name for path in tmp_path.iterdir()}
    assert run(f"train ppo CartPole-v1 --steps 100 --run-dir runs/a {SMALL}") == 1
    assert "alfcore resume runs/a" in capsys.readouterr().err
    assert run("eval runs/c") == 1
    assert "There is no run in 'runs/c'" in capsys.readouterr().err


def test_eval_uses_the_runs_evaluation_environment_and_names_mistakes(tmp_path, capsys):
    short = alfcore.make_env("CartPole-v1", max_episode_steps=5)
    trained(run_dir=tmp_path, eval_every=50, eval_env=short)
    assert run(f"eval {tmp_path} --json") == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 5
    assert run(f"resume {tmp_path} --steps 99 --eval-every none") == 0
    for command, message in [
        ("eval {} --env-kwargs bad=1", "takes no argument 'bad'"),
        ("play {} --video out", "video must end in"),
        ("plot {} --out a.xyz", "out must end in"),
    ]:
        assert run(command.format(tmp_path)) == 1
        assert message in capsys.readouterr().err


def test_a_refused_import_prints_the_command_that_allows_it(tmp_path, capsys):
    run(f"train ppo tests.toys:Counter --steps 9 --run-dir {tmp_path} {SMALL}")
    assert run(f"eval {tmp_path} --json") == 1
    command = capsys.readouterr().err.partition("run: alfcore ")[2]
    assert command == f"eval {tmp_path} --json --allow-import\n"
    assert run(command) == 0


@pytest.mark.parametrize(
    "data",
    [
        TOML.encode(),
        TOML.replace("\n", "\r\n").encode("utf-8-sig"),
        TOML.replace("\n", "\r").replace("1e2", '"100"').encode("utf-16"),
    ],
)
def test_flags_override_a_config_file_however_it_was_saved(data, tmp_path):
    (tmp_path / "a.toml").write_bytes(data)
    flags = f"--config {tmp_path}/a.toml --gamma 0.7 --env-kwargs length=4 --run-dir {tmp_path}/run"
    assert run(f"train ppo tests.toys:Counter {flags} {SMALL}") == 0
    saved = alfcore.load_run(tmp_path / "run")
    options, environment = saved.algorithm().options, saved.config["environment"]
    assert (saved.config["run"]["steps"], environment["max_episode_steps"]) == (100, 10)
    assert environment["env_kwargs"] == {"length": 4, "terminated": False, "truncated": True}
    expected = {
        "gamma": 0.7,
        "learning_rate": LinearSchedule(0.01),
        "max_grad_norm": None,
        "normalize_rewards": False,
    }
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 0.9", "Did you mean 'gamma'"),
        ("[algoritm]\ngamma = 0.9", "Did you mean 'algorithm'"),
        ("steps = 1.5", "steps must be a whole number"),
        ("backbone = 'mlp wide'", "backbone: Expected KEY=VALUE"),
        ("gamma = 0.9\n[algorithm]\ngamma = 0.8", "gamma is given twice"),
        ("\nmemory = lstm", "line 2"),
        ("# caf\xe9", "Line 1 is not UTF-8"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(text, message, tmp_path, capsys):
    (tmp_path / "a.toml").write_text(text, "latin-1")
    assert run(f"train ppo CartPole-v1 --config {tmp_path}/a.toml") == 1
    error = capsys.readouterr().err
    assert message in error
    assert "a.toml" in error
