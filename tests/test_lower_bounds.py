"""The oldest releases that pyproject.toml allows. This needs a package index."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import gymnasium, alfcore
from alfcore.cli import main
assert gymnasium.__file__.startswith({site!r})
for command in [
    "train dqn CartPole-v1 --steps 300 --warmup-steps 100 --workers 2 --run-dir run",
    "resume run --steps 600",
    "record run --episodes 2 --out data",
    "train bc --data data --steps 100",
    "train ppo Pendulum-v1 --steps 100 --memory lstm",
]:
    assert main(command.split()) == 0, command
alfcore.data.Dataset.load("data").to_minari("lower/bounds-v0")
"""


@pytest.mark.full
def test_the_commands_work_with_the_lower_bounds(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = project["dependencies"] + project["optional-dependencies"]["minari"]
    # torch is left as it is, for the size of its download.
    oldest = [n.replace(">=", "==") for n in needs if ">=" in n and not n.startswith("torch")]
    site = str(tmp_path / "site")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site]
    subprocess.run([*install, *oldest], check=True)
    variables = {
        "PYTHONPATH": os.pathsep.join([site, str(ROOT)]),
        "MINARI_DATASETS_PATH": str(tmp_path / "minari"),
    }
    program = [sys.executable, "-c", PROGRAM.format(site=site)]
    subprocess.run(program, check=True, cwd=tmp_path, env=os.environ | variables)
