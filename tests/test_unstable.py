import re
from pathlib import Path

import pytest
import torch
from torch import nn

import alfcore
from alfcore import unstable
from alfcore.training import CompileWarning
from tests.toys import assert_same_weights, trained

PRIVATE = re.compile(r"\btorch(\.\w+)*(\.| import (\w+, )*)_[a-zA-Z]|torch\.fx\.experimental")


def test_no_other_module_names_what_is_private_in_torch():
    files = Path(alfcore.__file__).parent.rglob("*.py")
    assert [file.name for file in files if PRIVATE.search(file.read_text())] == ["unstable.py"]


@pytest.mark.compiles
def test_a_torch_whose_tracer_has_moved_trains_eagerly(monkeypatch):
    monkeypatch.delattr("torch.fx.experimental.proxy_tensor.make_fx")
    with pytest.warns(CompileWarning, match="could not be compiled"):
        run = trained(compile=True)
    assert_same_weights(run, trained())


def test_a_torch_whose_hooks_have_moved_is_taken_to_have_some(monkeypatch):
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(layer.parameters())
    assert (unstable.has_hooks(layer), unstable.has_step_hooks(optimizer)) == (False, False)
    monkeypatch.delattr("torch.nn.modules.module._has_any_global_hook")
    del optimizer._optimizer_step_pre_hooks
    assert (unstable.has_hooks(layer), unstable.has_step_hooks(optimizer)) == (True, True)
