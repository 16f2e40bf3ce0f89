"""The device and the threads that an algorithm runs on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from alfcore.algorithms import Algorithm
from alfcore.environments import AlfEnvironment, ParallelAlfEnvironment
from alfcore.networks.network import device_of

# Below this many parameters, a second thread costs more than it gains.
_SMALL_NETWORK = 100_000


def available(device: torch.device | str) -> torch.device:
    """The device, once it has been seen to work."""
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun: a GPU for each rank
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        torch.zeros(1, device=device).cpu()  # "meta" holds no values
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"device {str(device)!r} is not available: {reason}") from None
    return torch.device(device)


def move(algorithm: Algorithm, device: torch.device | str | None) -> torch.device:
    """Move the algorithm if a device is given, and return the one that it is on."""
    if device is not None:
        algorithm.to(available(device))
    placed = device_of(algorithm)
    if placed.type == "cuda" and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(placed)  # or NCCL and a bare "cuda" would use GPU 0 on every rank
    return placed


@contextmanager
def using_threads(
    algorithm: Algorithm, env: AlfEnvironment | None, threads: int | None = None
) -> Iterator[None]:
    """Run the block on `threads`, or on as many as suit the work, and restore torch's setting."""
    before = torch.get_num_threads()
    is_small = sum(parameter.numel() for parameter in algorithm.parameters()) < _SMALL_NETWORK
    spare = before - env.workers if isinstance(env, ParallelAlfEnvironment) else before
    torch.set_num_threads(threads or (1 if is_small else max(spare, 1)))
    try:
        yield
    finally:
        torch.set_num_threads(before)
