from functools import partial

import pytest
import torch
from torch import nn

import alfcore
from alfcore.algorithms import SAC
from alfcore.training import ResumeWarning
from alfcore.training.learning.autocast import WideLayersInBfloat16
from tests.toys import assert_same_weights, build, small_ppo, trained

WIDE = {"hidden_sizes": [512, 512], "batch_size": 16}


@pytest.fixture(autouse=True)
def features(monkeypatch):
    present = {"avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: present, raising=False)
    return present


def test_only_wide_layers_and_convolutions_round_and_all_give_float32():
    layers = nn.Linear(512, 512), nn.Conv1d(512, 2, 1), nn.Linear(512, 2)
    x = torch.full((512, 512), 1 + 2**-10)  # bfloat16 has seven bits after the point
    for layer in layers:
        nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    with WideLayersInBfloat16():
        outputs = [layer(x) for layer in layers]
    assert [output[0, 0].item() for output in outputs] == [512, 512, 512.5]
    assert {output.dtype for output in outputs} == {torch.float32}


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_updates_are_close_to_those_in_float32(compile):
    make = partial(build, SAC, **WIDE, warmup_steps=16, unroll_length=8, optimizer="sgd")
    rounded = trained("Pendulum-v1", make, 48, autocast=True, compile=compile)
    exact = trained("Pendulum-v1", make, 48)
    assert set(rounded.compiled.values()) == {compile}
    losses = [run.metrics["train/loss/critic"] for run in (rounded, exact)]
    assert 0 < abs(losses[0] / losses[1] - 1) < 0.02


def test_a_resumed_run_keeps_it(tmp_path):
    make, options = partial(small_ppo, **WIDE), {"autocast": True, "schedule_steps": 64}
    trained(make=make, steps=32, run_dir=tmp_path, **options)
    with pytest.warns(ResumeWarning, match="steps was 32, and is 64$"):
        resumed = alfcore.resume(tmp_path, 64)
    assert_same_weights(resumed, trained(make=make, steps=64, **options))


def test_a_processor_without_bfloat16_is_warned_of(features):
    features["avx512_bf16"] = False
    with pytest.warns(UserWarning, match="This CPU has no bfloat16 arithmetic"):
        trained(steps=8, autocast=True)
