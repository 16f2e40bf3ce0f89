"""Random streams that leave the caller's own untouched."""

import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

__all__ = ["derive_seed", "seeded"]

_CPU = torch.device("cpu")
_DRAWING_THREADS: list[int] = []
"""The thread of each `drawing_from` block that is open."""


class RandomState:
    """The state of torch's generators for the CPU and for `device`: as it is, or from a seed."""

    def __init__(self, device: torch.device = _CPU, seed: int | None = None) -> None:
        self.device = device
        self._states = {
            each: _current(each)
            if seed is None
            else torch.Generator(each).manual_seed(seed % 2**64).get_state()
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

    def equals(self, other: "RandomState") -> bool:
        return all(torch.equal(state, other._states[each]) for each, state in self._states.items())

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
    thread = threading.get_ident()
    if set(_DRAWING_THREADS) - {thread}:
        warnings.warn(
            "Two threads are using torch's one random generator, so seeds do not fix their "
            "results. Use processes for runs and policies that must repeat.",
            stacklevel=1,
        )
    before = RandomState(stream.device)
    stream.restore()
    _DRAWING_THREADS.append(thread)
    try:
        yield
    finally:
        _DRAWING_THREADS.remove(thread)
        stream.capture()
        before.restore()


def derive_seed(*parts: int) -> int:
    """A seed that depends on all of `parts`, such as an algorithm's seed and a part's number."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def seed_for_rows(seed: int, rows: int) -> int:
    """`seed`, made small enough for simulators that take an int32. Each row adds its number."""
    return seed % (2**31 - rows)


def seed_globals(seed: int | None) -> None:
    """Seed the global generators of Python, numpy and torch."""
    state = _scrambled(seed)
    for seed_one in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed_one(state)


def _scrambled(seed: int | None) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def global_states() -> list[Any]:
    """The states of those three generators, as plain data."""
    return [*_states_of(), torch.get_rng_state()]


def set_global_states(states: list[Any]) -> None:
    _set_states(states[:2])
    torch.set_rng_state(states[2])


def _states_of(python: Any = random, numpy: Any = np.random) -> list[Any]:
    version, words, gauss = python.getstate()
    return [(version, np.array(words), gauss), numpy.get_state()]


def _set_states(states: list[Any]) -> None:
    (version, words, gauss), of_numpy = states
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(of_numpy)


class GlobalGenerators:
    """A private stream of Python's and numpy's global generators, for code that draws from them.

    Inside a `with` block the stream stands in for the caller's, once it has been seeded. A swap
    takes as long as dozens of cheap steps, so a block should span a whole run or evaluation.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._own: list[Any] | None = None
        self._callers: list[Any] | None = None
        """Set aside while the stream stands in."""
        self._depth = 0
        if seed is not None:
            self.seed(seed)

    def seed(self, seed: int) -> None:
        state = _scrambled(seed)
        self.load_state_dict(_states_of(random.Random(state), np.random.RandomState(state)))

    def state_dict(self) -> list[Any] | None:
        return _states_of() if self._callers else self._own

    def load_state_dict(self, states: list[Any]) -> None:
        self._own = states
        self._swap_in()

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._swap_in()

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._swap_out()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Give the caller's generators back for a part of the `with` block."""
        self._swap_out()
        depth, self._depth = self._depth, 0
        try:
            yield
        finally:
            self._depth = depth
            self._swap_in()

    def _swap_in(self) -> None:
        if self._depth and self._own:
            self._callers = self._callers or _states_of()
            _set_states(self._own)

    def _swap_out(self) -> None:
        if self._callers:
            self._own = _states_of()
            _set_states(self._callers)
            self._callers = None
