"""Random streams that leave the caller's own untouched."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_CPU = torch.device("cpu")


class RandomState:
    """The state of torch's generators for the CPU and for `device`: as it is, or from a seed."""

    def __init__(self, device: torch.device = _CPU, seed: int | None = None) -> None:
        self.device = device
        self._states = {
            each: _current(each)
            if seed is None
            else torch.Generator(each).manual_seed(seed).get_state()
            for each in {_CPU, device}
            if each.type != "meta"
        }

    def capture(self) -> None:
        self._states = {device: _current(device) for device in self._states}

    def restore(self) -> None:
        for device, state in self._states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {device.type: state for device, state in self._states.items()}

    def load_state_dict(self, saved: dict[str, torch.Tensor]) -> None:
        self._states = {each: saved.get(each.type, state) for each, state in self._states.items()}


def _current(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


@contextmanager
def seeded(seed: int | None, device: torch.device = _CPU) -> Iterator[None]:
    """Seed torch's generators inside the block, and restore them after it.

    With `seed=None` the block continues the current streams, which are still restored.
    """
    with drawing_from(RandomState(device, seed)):
        yield


@contextmanager
def drawing_from(stream: RandomState) -> Iterator[None]:
    """Let the block draw from `stream`, which moves on, in place of torch's generators."""
    before = RandomState(stream.device)
    stream.restore()
    try:
        yield
    finally:
        stream.capture()
        before.restore()


def derive_seed(*parts: int) -> int:
    """A seed that depends on all of `parts`, and is unrelated to that of any others."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def seed_globals(seed: int | None) -> None:
    """Seed the global generators of Python, numpy and torch."""
    state = int(np.random.SeedSequence(seed).generate_state(1)[0])
    for seed_one in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed_one(state)


def global_states() -> list[Any]:
    """The states of those three generators, as plain data."""
    version, words, gauss = random.getstate()
    return [(version, np.array(words), gauss), np.random.get_state(), torch.get_rng_state()]


def set_global_states(states: list[Any]) -> None:
    (version, words, gauss), of_numpy, of_torch = states
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(of_numpy)
    torch.set_rng_state(of_torch)
