"""The Python blocks of the docs and the examples run, at a small size."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import alfcore
from alfcore import testing
from examples import bit_flip, cue_task, grasping, sample_efficiency, skills

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def _small(monkeypatch, tmp_path):
    train, evaluate = alfcore.train, alfcore.evaluate
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        alfcore,
        "train",
        lambda agent, env=None, steps=0, **k: train(agent, env, min(steps, 500), **k),
    )
    monkeypatch.setattr(alfcore, "evaluate", lambda agent, env, episodes=2: evaluate(agent, env, 2))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "page"}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block.replace("10_000", "500"), page.name, "exec"), namespace)
    for target in re.findall(r"\]\(([\w./-]+)", text):
        assert (page.parent / target).exists()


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
