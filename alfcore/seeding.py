"""Random streams that leave the caller's own untouched."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CPU = torch.device("cpu")


class RandomState:
    """The state of torch's generators for the CPU and for `device`: as it is, or from a seed."""

    def __init__(self, device: torch.device = _CPU, seed: int | None = None) -> None:
        self._states = {
            each: _current(each)
            if seed is None
            else torch.Generator(each).manual_seed(seed).get_state()
            for each in {_CPU, device}
            if each.type != "meta"
        }

    def restore(self) -> None:
        for device, state in self._states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def _current(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


@contextmanager
def seeded(seed: int | None, device: torch.device = _CPU) -> Iterator[None]:
    """Seed torch's generators inside the block, and restore them after it.

    With `seed=None` the block continues the current streams, which are still restored.
    """
    before = RandomState(device)
    RandomState(device, seed).restore()
    try:
        yield
    finally:
        before.restore()
