"""The processes of a data-parallel run. With one process, every exchange here is the identity."""

import atexit
import functools
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from alfcore.specs.distribution_spec import flatten_params, params_packer
from alfcore.steps import Experience
from alfcore.storage import files


class LostRankError(RuntimeError):
    """Another process of the run has died, failed or stopped answering."""


def connect(timeout: float) -> None:
    """Join the processes that torchrun has started, unless the caller has set up a group."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()  # Windows has none
        backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
        atexit.register(_disconnect)


def is_first_rank() -> bool:
    """Whether this process speaks for the run. It knows that before it has joined the others."""
    return not int(os.environ.get("RANK", 0))


def _disconnect() -> None:
    if dist.is_initialized():
        # gloo's threads may need the GIL to free their last tensors, and abort once Python ends.
        time.sleep(0.2)
        dist.destroy_process_group()


class Ranks:
    """The default process group of `torch.distributed`, if there is one."""

    def __init__(self, *, alone: bool = False) -> None:
        is_group = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_group else (0, 1)
        self._backends = dist.get_backend_config() if is_group else ""

    def gather(self, value: Any) -> list[Any]:
        """Each rank's plain data."""
        if self.size == 1:
            return [value]
        data = torch.frombuffer(bytearray(files.dumps(value)), dtype=torch.uint8)
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)]))]
        parts = self._all_gather(torch.nn.functional.pad(data, (0, max(sizes) - len(data))))
        return [files.loads(p[:n].numpy().tobytes()) for p, n in zip(parts, sizes, strict=True)]

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """The maximum of each entry over the ranks."""
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(list(map(int, numbers)))
        self._call(dist.all_reduce, values, dist.ReduceOp.MAX)
        return values.tolist()

    def join(self, experience: Experience) -> Experience:
        """All ranks' `[T, B]` experience side by side."""
        if self.size == 1:
            return experience
        joined = self.side_by_side(flatten_params(experience))
        return params_packer(experience)(iter(joined))  # type: ignore[no-any-return]

    def side_by_side(self, tensors: list[Tensor]) -> list[Tensor]:
        """All ranks' tensors, joined along their second dimension."""
        if self.size == 1:
            return tensors
        each = [_unpack(data, tensors) for data in self._all_gather(_pack(tensors))]
        return [torch.cat(same, 1) for same in zip(*each, strict=True)]

    def mean(self, tensors: Sequence[Tensor], weight: Tensor) -> list[Tensor]:
        """The mean of each tensor over the ranks, in which this one has `weight`."""
        flat = torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_ones(1)])
        self._call(dist.all_reduce, flat.mul_(weight))
        parts = (flat[:-1] / flat[-1].clamp_min(1)).split([tensor.numel() for tensor in tensors])
        return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite tensors with those of rank 0."""
        if self.size > 1 and tensors:
            self._call(dist.broadcast, data := _pack(tensors), 0)
            for tensor, first in zip(tensors, _unpack(data, tensors), strict=True):
                tensor.detach().copy_(first)

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self._call(dist.all_gather, parts, tensor)
        return parts

    def _call(self, collective: Callable[..., Any], *arguments: Any) -> None:
        device = next(each.device for each in arguments if isinstance(each, Tensor))
        try:
            is_served = f"{device.type}:" in self._backends
            collective(*arguments, group=None if is_served else _gloo_beside(dist.group.WORLD))
        except RuntimeError as error:
            raise LostRankError(
                f"Rank {self.rank} has lost another rank, which died, failed or gave no answer "
                f"within rank_timeout: {str(error).strip()[:300]}"
            ) from None


@functools.lru_cache(maxsize=1)
def _gloo_beside(world: Any) -> Any:
    """A group of the same ranks, for a caller's `init_process_group("nccl")`, which has no CPU."""
    return dist.new_group(backend="gloo")


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors of any dtypes as one run of bytes, so that one exchange carries them all."""
    return torch.cat([t.detach().flatten().contiguous().view(torch.uint8) for t in tensors])


def _unpack(data: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = data.split([tensor.nbytes for tensor in like])
    return [part.clone().view(t.dtype).view(t.shape) for part, t in zip(parts, like, strict=True)]
