"""The Python blocks of the docs and the examples run, at a small size."""

import re
from pathlib import Path

import pytest

import alfcore
from examples import bit_flip, cue_task, skills

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def _small(monkeypatch, tmp_path):
    train, evaluate = alfcore.train, alfcore.evaluate
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        alfcore, "train", lambda agent, env, steps, **k: train(agent, env, 500, **k)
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
