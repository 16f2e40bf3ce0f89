"""In each suite, one command trains, and new processes resume and evaluate the run."""

import json
import statistics

import pytest

import alfcore
from alfcore.cli import main
from tests.processes import command, finish, start, wait_for, weights
from tests.toys import assert_close

SWINGUP = "sac shimmy:dm_control/cartpole-swingup-v0 --action-repeat 8"
BRIEF = "--steps 640 --warmup-steps 128 --batch-size 16 --updates-per-step 0.25 --num-envs 2"


def killed_and_resumed(arguments, run_dir, checkpoint_every):
    """What the resuming command has said on standard error."""
    arguments += f" --run-dir {run_dir} --checkpoint-every {checkpoint_every} --eval-episodes 1"
    process = start("-m", "alfcore", "train", *arguments.split())
    try:
        wait_for((run_dir / "checkpoints" / "previous.safetensors").exists, process)
        wait_for((run_dir / "checkpoints" / "latest.safetensors").exists, process)
    finally:
        process.kill()
    finish(process, -9)
    saved = alfcore.load_run(run_dir)
    assert 0 < saved.steps < saved.config["run"]["steps"]
    return command(f"resume {run_dir}")[1]


def evaluation(run_dir, episodes=1):
    return json.loads(command(f"eval {run_dir} --json --episodes {episodes}")[0])


def test_a_new_process_evaluates_a_dm_control_run_without_allow_import(tmp_path, capsys):
    flags = f"--steps 8 --num-envs 1 --eval-episodes 1 --no-progress --run-dir {tmp_path}"
    assert main(f"train {SWINGUP} {flags}".split()) == 0
    result = evaluation(tmp_path)
    assert result["lengths"] == [1000 / 8]
    assert f"mean return {result['mean_return']:.2f} " in capsys.readouterr().out


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "lowest", "highest"),
    [(SWINGUP, 0, 1000), ("dqn ALE/Pong-v5 --preset atari", -21, 21)],
    ids=["dm_control", "atari"],
)
def test_a_killed_run_ends_as_if_it_had_not_been(arguments, lowest, highest, tmp_path):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    assert "Resuming" not in killed_and_resumed(f"{arguments} {BRIEF}", killed, 192)
    command(f"train {arguments} {BRIEF} --run-dir {whole} --eval-episodes 1")
    assert_close(weights(killed), weights(whole), 0)
    assert lowest <= evaluation(killed)["mean_return"] <= highest


@pytest.mark.full
def test_a_killed_envpool_run_starts_new_episodes_and_learns(tmp_path):
    said = killed_and_resumed("ppo envpool/CartPole-v1 --steps 20000", tmp_path, 5000)
    assert "new episodes start" in said
    assert evaluation(tmp_path, 10)["mean_return"] > 150  # random play gets 22


@pytest.mark.full
def test_fetch_reach_is_learned_with_hindsight_across_a_kill(tmp_path):
    shares = []
    for seed in range(3):
        run_dir = tmp_path / str(seed)
        arguments = f"sac gymnasium_robotics:FetchReach-v4 --hindsight --steps 3000 --seed {seed}"
        assert "Resuming" not in killed_and_resumed(arguments, run_dir, 1500)
        shares.append(evaluation(run_dir, 100)["metrics"]["success"])
    print("success:", shares)
    assert statistics.median(shares) >= 0.95
