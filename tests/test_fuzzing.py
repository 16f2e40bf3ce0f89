"""Whatever a file holds, a command ends well or with a message, and never with a traceback."""

import copy
import random
import shutil
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import alfcore
from alfcore import nest, testing
from alfcore.cli import main
from alfcore.cli.config_file import read_config
from alfcore.data import Dataset
from alfcore.nest.structure import children, with_children
from alfcore.options import options_of
from alfcore.storage import UnreadableFileError, files
from alfcore.training import ResumeWarning
from tests.processes import ROOT
from tests.test_formats import FORMAT_1

GONE = object()
ODD = [GONE, None, "x", -1, 0.5, 10**30, [], [[1]], {}, {"x": 1}, torch.ones(1, 3), np.ones(2)]
TRIALS = [60, pytest.param(1500, marks=pytest.mark.full)]


def forged(value, rng):
    """With one part removed or replaced, as a faulty writer might, and the path of that part."""

    def places(node, keys):
        for key, child in list(children(node).items())[:60]:
            yield (*keys, key)
            if key != "attributes":  # which only the environment can judge
                yield from places(child, (*keys, key))

    def change(node, keys):
        items = children(node)
        items[keys[0]] = change(items[keys[0]], keys[1:]) if keys[1:] else copy.copy(odd)
        if odd is GONE and not keys[1:]:
            del items[keys[0]]
        return with_children(node, items)

    keys, odd = rng.choice(list(places(value, ()))), rng.choice(ODD)
    return change(value, keys), (keys, odd)


def damaged(data, rng):
    start, noise = rng.randrange(len(data)), rng.randbytes(rng.choice([1, 8]))
    cut, inserted = data[:start], data[:start] + noise + data[start:]
    return rng.choice([cut, inserted, data[:start] + noise + data[start + len(noise) :]])


def copies(name, tmp_path, count):
    for seed in range(count):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
        yield shutil.copytree(FORMAT_1 / name, tmp_path / name), random.Random(seed)


@pytest.mark.parametrize("count", TRIALS)
def test_a_damaged_run_is_refused_or_goes_on_as_the_whole_one_does(tmp_path, count):
    def resumed(run):
        with warnings.catch_warnings(action="ignore", category=ResumeWarning):
            return dict(alfcore.resume(run, 130).algorithm.state_dict())

    expected, refused = resumed(shutil.copytree(FORMAT_1 / "run", tmp_path / "whole")), 0
    for run, rng in copies("run", tmp_path, count // 2):
        path = rng.choice(sorted(path for path in run.rglob("*.*")))
        path.write_bytes(damaged(path.read_bytes(), rng))
        try:
            weights = resumed(run)
        except ValueError as error:
            assert path.name in str(error), path  # noqa: PT017
            refused += 1
        else:
            testing.assert_nest_close(weights, expected, 0)
    assert 0 < refused < count // 2


@pytest.mark.parametrize("count", TRIALS)
@pytest.mark.slow
def test_a_forged_checkpoint_gives_no_traceback(tmp_path, count):
    statuses = set()
    for run, rng in copies("run", tmp_path, count):
        path = run / "checkpoints" / "latest.safetensors"
        contents, change = forged(files.load(path), rng)
        path.write_bytes(files.dumps(contents))
        print(change)
        statuses.add(main(["eval", str(run), "--episodes", "1"]))
        statuses.add(main(["resume", str(run), "--steps", "130"]))
    assert statuses == {0, 1}


@pytest.mark.parametrize(
    ("path", "odd", "message"),
    [
        ("replay.files", None, "is damaged"),
        ("replay.ring.start", 0.5, "is damaged"),
        ("config.environment", np.ones(2), "its environment must be a dict"),
        ("config.options.batch_size", 10**30, "batch_size must be at most"),
    ],
)
def test_a_forgery_that_would_fail_late_is_refused_at_once(tmp_path, path, odd, message):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    file = run / "checkpoints" / "latest.safetensors"
    file.write_bytes(files.dumps(nest.set_field(files.load(file), path, odd)))
    with pytest.raises(ValueError, match=message):
        alfcore.resume(run, 130)


@pytest.mark.parametrize("count", TRIALS)
def test_a_damaged_dataset_is_refused(tmp_path, count):
    for data, rng in copies("dataset", tmp_path, count):
        path = rng.choice(sorted(data.iterdir()))
        before = path.read_bytes()
        path.write_bytes(after := damaged(before, rng))
        if after != before:
            with pytest.raises(UnreadableFileError, match=path.name):
                Dataset.load(data)


@pytest.mark.parametrize("count", TRIALS)
def test_a_forged_dataset_is_refused_or_has_its_own_steps(tmp_path, count):
    def steps(data):
        return [batch.time_step for batch in data.batches(8, None, shuffle=False)]

    expected, loaded = steps(Dataset.load(FORMAT_1 / "dataset")), 0
    for data, rng in copies("dataset", tmp_path, 3 * count):
        path = data / "dataset.safetensors"
        contents, change = forged(files.load(path), rng)
        if rng.random() < 0.5:  # a change that no kind of value gives away
            contents, change = files.load(path), "a number"
            contents["episodes"].flat[rng.randrange(contents["episodes"].size)] += rng.choice(
                [-2, 2]
            )
            if rng.random() < 0.7:
                contents = files.load(path)
                text = rng.choice(['"int64"', "[2]", '"tuple"', '"arm"'])
                contents["specs"] = contents["specs"].replace(text, rng.choice(["[3]", '"bool"']))
        path.write_bytes(files.dumps(contents))
        print(change)
        try:
            opened = Dataset.load(data)
        except UnreadableFileError:
            continue
        assert len(list(opened.save(tmp_path / f"copy{loaded}"))) == len(opened)
        got, wanted = (nest.flatten(each) for each in (steps(opened), expected))
        assert all(map(torch.equal, got, wanted)), change
        loaded += 1
    assert 0 < loaded < 3 * count


KNOWN = options_of(alfcore.algorithms.PPO) | options_of(alfcore.make_env)
NUMBERS = ["1", "-1", "1e400", "nan", "9" * 400, "0x10", "true", "2020-01-01"]
TEXTS = ['"x"', '"linear:1"', '"linear:a:b"', '"exponential:0:0"', r'"\u0000"']
VALUES = st.sampled_from([*NUMBERS, *TEXTS, "[]", "[[1]]", '["a", 1]', "{a = 1}"])
LINES = st.builds("{} = {}\n".format, st.sampled_from(sorted(KNOWN)), VALUES).map(str.encode)


@given(st.lists(LINES | LINES | st.binary(max_size=8), max_size=3), st.randoms())
@pytest.mark.parametrize("sample", ["", "ppo-mujoco.toml"])
def test_a_config_is_read_or_named_in_the_error(tmp_path, sample, lines, rng):
    start = damaged((ROOT / "configs" / sample).read_bytes(), rng) if sample else b""
    (path := tmp_path / "a.toml").write_bytes(start + b"".join(lines))
    try:
        options = read_config(path, KNOWN | options_of(alfcore.train), [])
    except ValueError as error:
        assert str(error).startswith(f"{path}: ")  # noqa: PT017
    else:
        assert all(name.encode() in path.read_bytes().replace(b"-", b"_") for name in options)
