"""Machines unlike this one, emulated."""

import tomllib
from pathlib import Path
from unittest import mock

import numba
import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement
from torch.utils._python_dispatch import TorchDispatchMode

from alfcore.jit import jit
from alfcore.networks.weights import Weights
from alfcore.tracing.audit import rehearse
from alfcore.training import ranks, resources
from tests.pretend_gpu import pretend_gpu
from tests.toys import small_ppo, trained

ROOT = Path(__file__).parents[2]


class LikeApplesGpu(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert func is not torch.ops.aten.take.default
        assert not (getattr(result, "is_meta", False) and result.dtype == torch.float64)
        return result


@pytest.mark.parametrize("memory", [None, "gru"])
def test_an_update_and_an_audit_need_neither_take_nor_float64(memory):
    with pretend_gpu() as device, LikeApplesGpu():
        run = trained(make=lambda env: small_ppo(env, memory=memory), steps=8, device=device)
        with torch.no_grad():
            [result], _ = rehearse(lambda: torch.ones(1, device=device), (), Weights(run.algorithm))
    assert result.tolist() == [1]


def test_cuda_without_nccl_connects_with_gloo(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", start := mock.Mock())
    ranks.connect(1)
    assert start.call_args.args == ("gloo",)


def test_a_group_without_a_cpu_backend_still_exchanges_plain_data():
    dist.init_process_group("cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        [mean] = ranks.Ranks().mean([torch.tensor([3.0])], torch.tensor(2.0))
    finally:
        dist.destroy_process_group()
    assert mean.tolist() == [3]


def test_each_rank_makes_its_gpu_the_current_one(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(resources, "device_of", lambda _: torch.device("cuda:1"))
    monkeypatch.setattr(torch.cuda, "set_device", choose := mock.Mock())
    resources.move(torch.nn.Identity(), None)
    choose.assert_called_once_with(torch.device("cuda:1"))


def test_loops_compile_where_no_cache_can_be_written():
    exec("def double(x): return 2 * x", scope := {})  # with no file, it has no place for a cache
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(scope["double"])
    assert jit()(scope["double"])(4) == 8


def test_requirements_have_lower_bounds_that_the_pinned_versions_meet():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if "==" in line)
    wanted = map(Requirement, project["dependencies"] + project["optional-dependencies"]["minari"])
    for each in wanted:
        assert each.specifier or each.name in ("numba", "numpy", "pillow")
        assert pinned[each.name] in each.specifier
