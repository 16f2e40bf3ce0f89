"""What a release has stored opens in every later one. The files in formats/ never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import alfcore
from alfcore import experiments
from alfcore.algorithms import BC
from alfcore.data import Dataset
from alfcore.specs import spec_from_json
from alfcore.testing.learning import build
from alfcore.testing.subject import StillWorld
from alfcore.training import ResumeWarning
from tests import recorded
from tests.matrix import richest
from tests.processes import weights
from tests.toys import assert_close

FORMAT_1, FORMAT_2 = (Path(__file__).parent / "formats" / name for name in "12")
WEIGHTS = json.loads((FORMAT_1 / "weights.json").read_text())


def test_a_run_of_format_1_values_what_it_did():
    agent = alfcore.load_run(FORMAT_1 / "run").algorithm()
    seen = torch.tensor([[0.1, 0.2, 0, -0.3], [-1, 0.5, 0.1, 0.4]])
    step = alfcore.restart(seen, agent.action_spec, batched=True)
    values = agent.value(step, agent.initial_state(2))
    assert values.tolist() == pytest.approx([-0.5117489, -0.5237141], abs=1e-5)
    for checkpoint in ("latest", "previous", "best"):
        assert alfcore.load_policy(FORMAT_1 / "run", checkpoint=checkpoint)(seen[0]) in (0, 1)


def test_a_run_of_format_1_resumes_with_its_episodes_replay_and_metrics(tmp_path, recwarn):
    folder = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    records = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    run = alfcore.resume(folder, 107)
    notes = " ".join(str(each.message) for each in recwarn if each.category is ResumeWarning)
    assert not any(word in notes for word in ("episodes", "replay"))
    assert [record["steps"] for record in run.history[:-1]] == [r["steps"] for r in records]
    assert run.learner.updates > records[-1]["updates"]
    assert run.learner.ring.read(np.array([[0], [50]]), np.array([1])).action.shape == (2, 1)
    assert alfcore.plot([folder]).axes[0].lines


def test_a_dataset_of_format_1_holds_what_was_put_in():
    data = Dataset.load(FORMAT_1 / "dataset")
    assert data.metadata == {"task": "counting"}
    for episode, first, steps, terminated in zip(data, (0, 10), (3, 2), (True, False), strict=True):
        k, is_final = first + np.arange(steps + 1), np.arange(steps) == steps - 1
        seen = {"arm": np.stack([k, -k], 1) / 4, "pair": (k % 3,)}
        flags = is_final & terminated, is_final & (not terminated)
        expected = seen, k[1:] % 2, k[1:] / 2, *flags, {"clock": k}, {"seed": first}
        np.testing.assert_equal(tuple(episode), expected)


def test_the_specs_and_datasets_of_format_2_hold_agents_sets_graphs_and_pointers():
    team, pick = spec_from_json((FORMAT_2 / "specs.json").read_text())
    assert (team, pick) == (
        recorded.TEAM,
        (recorded.Pick.observation_spec, recorded.Pick.action_spec),
    )
    for name, specs in [("team", team), ("graph", pick)]:
        data = Dataset.load(FORMAT_2 / "datasets" / name)
        assert (data.observation_spec, data.action_spec) == specs
        assert len(data) == 2
        run = alfcore.train(BC(*specs, batch_size=4), data=data, steps=8, progress=False)
        assert run.learner.updates > 0


def test_a_grid_of_format_2_makes_a_lost_run_again(tmp_path):
    folder = shutil.copytree(FORMAT_2 / "grid", tmp_path / "grid")
    results = [json.loads(file.read_text()) for file in sorted(folder.glob("*/result.json"))]
    reached = weights(folder / "seed-1")
    shutil.rmtree(folder / "seed-1")
    outcomes = experiments.resume_grid(folder, jobs=1)
    assert [outcome.score for outcome in outcomes] == [result["score"] for result in results]
    assert_close(weights(folder / "seed-1"), reached, 3e-4)
    assert len(experiments.compare([folder]).groups[0].run_dirs) == 2


def test_a_study_of_format_2_reports_what_it_found(tmp_path):
    folder = shutil.copytree(FORMAT_2 / "study", tmp_path / "study")
    best = (folder / "best.toml").read_text()
    study = experiments.resume_study(folder)
    assert f"{study.score:.5g}" in best
    assert study.config.read_text() == best


def richest_agent(name):
    cell = richest(name)
    return build(cell.make, StillWorld(*cell.specs))


def weight_shapes(name):
    return {path: list(weight.shape) for path, weight in richest_agent(name).state_dict().items()}


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_weights_of_format_1_still_fit_their_algorithm(name):
    agent = richest_agent(name)
    agent.load_state_dict({path: torch.ones(shape) for path, shape in WEIGHTS[name].items()})
    assert all((weight == 1).all() for weight in agent.state_dict().values())
