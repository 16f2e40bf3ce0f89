"""Choices of device, threads and compilation. They go by the planned work, never by a clock."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from alfcore.algorithms import Algorithm
from alfcore.environments import AlfEnvironment, ParallelAlfEnvironment
from alfcore.networks import Core
from alfcore.networks.network import device_of
from alfcore.search import Planner
from alfcore.updates import Replay, Rollout

# Below this many parameters, a second thread costs more than it gains.
_SMALL_NETWORK = 100_000

# What compiling costs, and what it saves on each call, in seconds on a two-core machine.
_COMPILING = 20.0
_SAVED_ACTING = 0.0002
_SAVED_UPDATING = 0.002
_SAVED_PLANNING = 0.002
_SAVED_RECURRING = 0.0003


def move(algorithm: Algorithm, device: torch.device | str | None) -> torch.device:
    """Move the algorithm if a device is given, and return the one that it is on."""
    if device is not None:
        if str(device) == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun: a GPU for each rank
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).partition("\n")[0][:200]
            raise ValueError(f"device {str(device)!r} is not available: {reason}") from None
        algorithm.to(device)
    return device_of(algorithm)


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


def sources_of(algorithm: Algorithm) -> list[Rollout | Replay]:
    return [*(phase.source for phase in algorithm.phases()), *(f.source for f in algorithm.fits())]


def unroll_length(algorithm: Algorithm, num_envs: int) -> int:
    """The steps of each environment in an iteration."""
    sources = sources_of(algorithm) or [Replay()]  # with nothing to learn, short ones do
    # Replay does as well with any length, so it gives way to a phase that trains on the rollout.
    deciding = [source for source in sources if isinstance(source, Rollout)] or sources
    lengths = {source.length_for(num_envs) for source in deciding}
    if len(lengths) != 1:
        raise ValueError(f"The phases must ask for one rollout length, but ask for {lengths}.")
    return lengths.pop()


def is_worth_compiling(algorithm: Algorithm, num_envs: int, steps: int) -> bool:
    """Whether a run of this size saves more time than compiling takes."""
    length = unroll_length(algorithm, num_envs)
    cores = sum(isinstance(module, Core) for module in algorithm.modules())
    planned = sum(module.horizon for module in algorithm.modules() if isinstance(module, Planner))
    saved = length * (_SAVED_ACTING + planned * _SAVED_PLANNING)
    for phase in algorithm.phases():
        source = phase.source
        each = _SAVED_UPDATING + _SAVED_RECURRING * cores * (source.window or length)
        saved += source.updates_per_iteration(length, num_envs) * each / phase.every
    return saved * steps / (length * num_envs) > _COMPILING * (2 if cores else 1)
