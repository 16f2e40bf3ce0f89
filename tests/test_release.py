"""Programs written against a release keep working, and give the same results."""

import contextlib
import importlib
import json
import shutil
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest

import alfcore
from alfcore import algorithms
from alfcore.algorithms.base.algorithm import current_weight_name
from alfcore.algorithms.base.defaults import FIRST_EDITION, building_with
from alfcore.training.saving.references import describe, import_trusted
from tests import api, recorded
from tests.processes import weights
from tests.toys import assert_close, build, trained

FORMATS = Path(__file__).with_name("formats")
FIRST_RELEASE, RELEASES = FORMATS / "1", sorted(FORMATS.glob("[0-9]*"))
UPDATES = {
    name: (release, summary)
    for release in RELEASES
    for name, summary in json.loads((release / "updates.json").read_text()).items()
}
# Another processor rounds differently. A changed formula moves these numbers by far more.
TOLERANCE = 3e-4


def lines(name, release=FIRST_RELEASE):
    return (release / name).read_text().splitlines()


def test_its_names_arguments_and_flags_are_all_there():
    current = api.promises(inherited=True)
    for release in RELEASES:
        assert api.broken(lines("api.txt", release), current) == []


def test_its_modules_import_as_the_modules_that_hold_their_code_now():
    for name in lines("modules.txt"):
        module = importlib.import_module(name)
        assert module is importlib.import_module(module.__name__)
        assert module.__spec__.name == module.__name__


def test_a_moved_module_is_still_an_attribute_of_its_package():
    program = "import alfcore; assert alfcore.algorithms.ppo.PPO is alfcore.algorithms.PPO"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_its_public_objects_are_still_in_the_modules_that_defined_them():
    public = {name: value for names in api.public().values() for name, value in names.items()}
    for module, name in (line.split(":") for line in lines("homes.txt")):
        assert getattr(importlib.import_module(module), name) is public[name]


def test_the_classes_that_its_runs_may_name_are_found_and_the_public_ones_named_alike():
    for name in lines("trusted.txt"):
        found = import_trusted(name, allow_import=False)
        assert found.__name__ == name.partition(":")[2]
        if name.count(".") == 1:
            assert describe(found) == {"$import": name}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_its_algorithms_keep_their_bases(release):
    for name, bases in json.loads((release / "bases.json").read_text()).items():
        for base in bases:
            assert issubclass(getattr(algorithms, name), getattr(algorithms, base))


@pytest.mark.parametrize("name", UPDATES)
def test_a_few_updates_give_what_they_gave(name):
    release, then = UPDATES[name]
    with building_with(FIRST_EDITION) if release == FIRST_RELEASE else contextlib.nullcontext():
        run = recorded.trained(name)
    now = recorded.summary(run)
    then["weights"] = {current_weight_name(run.algorithm, n): x for n, x in then["weights"].items()}
    for part in ("metrics", "weights"):
        assert now[part] == pytest.approx(then[part], rel=TOLERANCE, abs=TOLERANCE)


@pytest.mark.parametrize("saved", sorted(FORMATS.glob("*/resumable/*")), ids=lambda path: path.name)
def test_its_runs_resume_to_the_weights_that_they_reached(saved, tmp_path, recwarn):
    folder = shutil.copytree(saved, tmp_path / "run")
    reached = weights(folder)
    run = alfcore.resume(folder, checkpoint="previous", allow_import=saved.name == "graph")
    reached = {current_weight_name(run.algorithm, name): w for name, w in reached.items()}
    assert_close(dict(run.algorithm.state_dict()), reached, TOLERANCE)
    notes = [line for each in recwarn for line in str(each.message).splitlines()[1:]]
    assert [note for note in notes if not note.startswith("- versions.")] == []


def test_a_part_of_its_runs_keeps_the_defaults_that_it_had_and_a_new_one_the_new(tmp_path):
    def barrier_after_resuming(folder):
        with warnings.catch_warnings(action="ignore"):
            alfcore.resume(folder, steps=128)  # which writes the config again
        return alfcore.load_run(folder).algorithm().parts.controller.barrier

    options = {"controller": "ppo", "controller_options": {"unroll_length": 8, "epochs": 1}}
    make = partial(build, algorithms.Agent, **options)
    with building_with(FIRST_EDITION):
        trained(make=make, run_dir=tmp_path / "old")
    trained(make=make, run_dir=tmp_path / "new")
    assert "edition" not in json.loads((tmp_path / "old" / "config.json").read_text())
    assert [barrier_after_resuming(tmp_path / name) for name in ("old", "new")] == [0, 1]
