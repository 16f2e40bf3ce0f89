"""Every code block of the docs and every example runs, at a small size."""

import itertools
import math
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import alfcore
from alfcore import cli, testing
from examples import bit_flip, cue_task, grasping, sample_efficiency, skills
from tests.processes import ROOT, TORCHRUN, finish, start

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMALL_FLAGS = {
    "--steps": "64",
    "--schedule-steps": "64",
    "--offline-steps": "32",
    "--episodes": "2",
    "--num-envs": "2",
    "--compile": "false",
}


@pytest.fixture(autouse=True)
def _small(monkeypatch, tmp_path):
    train, evaluate = alfcore.train, alfcore.evaluate
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", sys.path.copy())  # the command adds its folder
    monkeypatch.setattr(
        alfcore,
        "train",
        lambda agent, env=None, steps=0, **k: train(agent, env, min(steps, 500), **k),
    )
    monkeypatch.setattr(alfcore, "evaluate", lambda agent, env, episodes=2: evaluate(agent, env, 2))


def shrunk(words):
    if words[0] == "train":
        words += ["--eval-episodes", "1", *["--steps", "64"] * ("--steps" not in words)]
        words += ["--max-episode-steps", "20"] * (words[1] == "mpc")  # each step is a search
    return [SMALL_FLAGS.get(flag, word) for flag, word in itertools.pairwise(["", *words])]


def run_line(line):
    match shlex.split(line, comments=True):
        case []:
            pass
        case ["alfcore", *words, "--help"]:
            with pytest.raises(SystemExit, match="^0$"):
                cli.main([*words, "--help"])
        case ["alfcore", *words]:
            assert cli.main(shrunk(words)) == 0, line
        case ["torchrun", "--standalone", "--nproc-per-node", "2", "-m", "alfcore", *words]:
            finish(start(*TORCHRUN, "-m", "alfcore", *shrunk(words), cwd="."))
        case ["pytest", name]:  # this test run includes it
            assert (ROOT / "examples" / name).exists()
        case ["make", target]:  # CI has begun with make test; of the rest, run our own command
            recipe = re.search(rf"^{target}:.*\n\t(.*)", (ROOT / "Makefile").read_text(), re.M)[1]
            if target != "test":
                run_line(recipe.removeprefix("$(BIN)/"))
        case _:
            pytest.fail(f"No test runs {line!r}.")


def run_block(language, code, namespace):
    if named := re.match(r"# (\w+\.(py|toml))\n", code):
        Path(named[1]).write_text(code := code[named.end() :])
        assert language == "toml" or code == (ROOT / "examples" / named[1]).read_text()
    elif language == "sh":
        for line in code.replace("\\\n", "").splitlines():
            run_line(line)
    else:
        assert language == "python", code
        exec(compile(code.replace("10_000", "500"), "the page", "exec"), namespace)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_code_runs(page):
    namespace = {"__name__": "page"}
    for block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
        run_block(*block, namespace)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    assert page.name == "README.md" or f"({name(page)})" in (ROOT / "README.md").read_text("utf-8")


@pytest.mark.parametrize("example", [bit_flip, cue_task, skills])
def test_an_example_runs(example, capsys):
    example.main()
    assert "success" in capsys.readouterr().out


def test_the_grasping_example_reports_and_draws_all_methods(capsys):
    grasping.main(episodes=5, steps=1, tests=2)
    assert capsys.readouterr().out.count(": success") == 6
    assert Path("grasping.png").stat().st_size


def test_the_sample_efficiency_example_draws_its_curves():
    sample_efficiency.main(steps=200)
    assert Path("sample_efficiency.png").stat().st_size


def test_the_gripper_lifts_what_it_is_aimed_at_and_nothing_else():
    testing.check_environment(grasping.Grasping)
    env, lifted = grasping.Grasping(), {}
    for offset in (0.0, 0.3):
        for seed in range(10):
            env.reset(seed=seed)
            place, axes = env.data.xpos[-1, :2], env.data.xmat[-1]
            across = math.atan2(axes[3], axes[0]) + math.pi / 2
            env.data.qpos[[0, 1, 3]] = env.data.ctrl[[0, 1, 3]] = *(place + offset), across
            rewards = [env.step(np.array([0, 0, -1, 0]))[1] for _ in range(4)]
            lifted[offset] = lifted.get(offset, 0) + sum(rewards)
    assert lifted[0.0] >= 7
    assert lifted[0.3] == 0
