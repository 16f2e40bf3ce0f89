import collections
import json

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st

from alfcore.storage import UnreadableFileError, files

KEYS = st.text(max_size=3) | st.sampled_from(["$tuple", "a.b", "__metadata__"]) | st.integers()
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(PLAIN)
def test_plain_data_comes_back_with_its_types(value):
    assert repr(files.loads(files.dumps(value))) == repr(value)


def test_arrays_and_tensors_come_back_whatever_their_layout():
    shared = torch.arange(6.0).reshape(2, 3)
    value = {
        "a.b": shared.T,
        "a": {"b": shared, "c": torch.zeros(0, 2), "d": torch.tensor(True)},
        "__metadata__": torch.ones(2, dtype=torch.bfloat16),
        "arrays": [np.array(2, np.uint64), np.array([[b"S"]]), np.zeros((0, 3)), np.eye(2)[:, 0]],
        "queue": collections.deque([np.float32(0.1), np.bool_(True), {3}], 5),
    }
    assert repr(files.loads(files.dumps(value))) == repr(value)


def test_any_safetensors_reader_opens_the_file(tmp_path):
    files.write(path := tmp_path / "file", files.dumps({"net": {"bias": torch.ones(2)}, "n": 3}))
    with safetensors.safe_open(path, "pt") as file:
        assert file.get_tensor("net.bias").tolist() == [1, 1]
        assert json.loads(file.metadata()["document"])["n"] == 3


def test_what_cannot_be_stored_is_named():
    with pytest.raises(TypeError, match="Cannot store the object at 'a.1'"):
        files.dumps({"a": [1, object()]})


def test_no_cut_or_changed_byte_is_misread():
    value = {"weights": torch.arange(3.0), "steps": 12}
    data = files.dumps(value)
    for position in range(len(data)):
        with pytest.raises(UnreadableFileError, match="cut short"):
            files.loads(data[:position])
        changed = bytearray(data)
        changed[position] ^= 1
        with pytest.raises(UnreadableFileError):
            files.loads(bytes(changed))
