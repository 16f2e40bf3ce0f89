"""Input at a limit of docs/formats.md is taken, and input past it is refused by name."""

import functools

import pytest
from gymnasium import spaces

import alfcore
from alfcore.algorithms import PPO
from alfcore.cli.config_file import read_config
from alfcore.options import options_of
from alfcore.specs import TensorSpec, spec_from_json, spec_to_json
from alfcore.storage import UnreadableFileError, files
from tests.toys import Echo, trained


def nested(leaf, depth, wrap=lambda inner: {"a": inner}):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), leaf)


def deep_env(depth):
    space = nested(spaces.Box(0, 1, (1,)), depth, lambda inner: spaces.Dict(a=inner))
    return lambda: Echo(space, spaces.Discrete(2))


def test_the_deepest_nest_trains_and_loads(tmp_path):
    trained(deep_env(32), run_dir=tmp_path)
    assert alfcore.load_policy(tmp_path)(nested([0.5], 32)) in (0, 1)


@pytest.mark.parametrize("depth", [33, 5000])
def test_a_deeper_one_is_refused_wherever_it_enters(depth):
    with pytest.raises(ValueError, match="observation_spec .*32 levels"):
        PPO(nested(TensorSpec(1), depth), TensorSpec(1))
    with pytest.raises(ValueError, match="32 levels"):
        alfcore.make_env(deep_env(33))


def test_what_holds_itself_is_refused():
    (loop := []).append(loop)
    for store in (files.dumps, spec_to_json):
        with pytest.raises(ValueError, match="levels deep"):
            store(loop)


def test_a_spec_that_would_exhaust_the_parser_is_refused():
    with pytest.raises(ValueError, match=r"levels deep|RecursionError"):
        spec_from_json('{"version": 1, "spec": ' + "[" * 100_000)


def test_a_header_past_the_limit_is_refused_before_it_is_read(tmp_path):
    (path := tmp_path / "file").write_bytes((10**8 + 1).to_bytes(8, "little") + b"{")
    with pytest.raises(UnreadableFileError, match="the limit is 100,000,000"):
        files.load(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 1_000_001, "limit of 1,000,000 bytes"),
        ("a." * 400_000 + "a = 1", "32 levels"),
        ("a = " + "[" * 400_000, "32 levels"),
        ("a = " + "[" * 33 + "]" * 33, "32 levels"),
    ],
    ids=["size", "key", "unclosed", "list"],
)
def test_a_config_past_a_limit_is_refused(tmp_path, text, message):
    (path := tmp_path / "a.toml").write_text("steps = 5\n".ljust(1_000_000, "#"))
    assert read_config(path, options_of(alfcore.train), []) == {"steps": 5}
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        read_config(path, {}, [])
