"""Carrying out one `Fit`."""

from typing import Any

import numpy as np
import torch

from alfcore.algorithms import Algorithm
from alfcore.data import Dataset, Ring
from alfcore.data.replay.buffer import ReplayBuffer
from alfcore.networks.network import device_of
from alfcore.networks.weights import Weights
from alfcore.specs.distribution_spec import map_params
from alfcore.steps import Experience, valid_mask
from alfcore.training.learning.annotating import AsIfActed
from alfcore.training.ranks import Ranks
from alfcore.updates import Fit, Iteration
from alfcore.updates.replay_feed import with_recorded
from alfcore.updates.rollout_feed import side_by_side

_NUMBERS_OF_A_STREAM = 2**40


class Fitter:
    """Gives a `Fit` the latest steps of the replay buffer, and as many again from the dataset."""

    def __init__(
        self, algorithm: Algorithm, fit: Fit, buffer: Any, data: Dataset | None, ranks: Ranks
    ) -> None:
        self._algorithm, self._fit, self._ranks = algorithm, fit, ranks
        self._buffer: ReplayBuffer = buffer
        self._data = data
        self._count = max(fit.source.batch_size // fit.source.window, 1)
        self.name = fit.name
        self.updates, self._wait = 0, fit.source.warmup_steps

    @property
    def is_late(self) -> bool:
        """Whether the first fit is due, but no whole window has been stored yet."""
        return self._wait <= 0 and not self.updates

    def run(self, iteration: Iteration) -> dict[str, float]:
        """Fit if that is due, and return the metrics."""
        self._wait -= iteration.new_steps
        is_due = self._wait <= 0 or (iteration.is_offline and not self.updates)
        if not is_due or (windows := self._windows()) is None:
            return {}
        metrics = self._fit.procedure(windows)
        for module in self._fit.trains:
            self._ranks.copy_from_first(Weights(module).read())
        self.updates, self._wait = self.updates + 1, self._fit.every
        return {f"{self._fit.name}/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, int]:
        return {"updates": self.updates, "wait": self._wait}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.updates, self._wait = state["updates"], state["wait"]

    def wait_again(self) -> None:
        """Repeat the wait for experience, as the ring has been lost."""
        self._wait = max(self._wait, self._fit.source.warmup_steps)

    def _windows(self) -> Experience | None:
        parts = [part for part in (self._replayed(), self._recorded()) if part]
        if not any(batch.valid.any() for batch, _ in parts):
            return None
        device = device_of(self._algorithm)
        batches = map_params(lambda leaf: leaf.to(device), [batch for batch, _ in parts])
        windows: Experience = batches[0] if len(batches) == 1 else with_recorded(*batches)
        numbers = torch.from_numpy(np.concatenate([numbers for _, numbers in parts])).to(device)
        return windows._replace(extras=numbers.expand_as(windows.valid))

    def _replayed(self) -> tuple[Experience, np.ndarray] | None:
        """The latest windows of each stream, and a number for each that no other window has."""
        rings, batches, numbers = list(self._buffer.rings.values()), [], []
        count = max(self._count // max(sum(bool(ring.stop) for ring in rings), 1), 1)
        for index, ring in enumerate(rings):
            if len(own := self._window_numbers(ring)[-count:]):
                batches.append(self._read(ring, own))
                numbers.append(own + index * _NUMBERS_OF_A_STREAM)
        return (side_by_side(batches), np.concatenate(numbers)) if batches else None

    def _window_numbers(self, ring: Ring) -> np.ndarray:
        window = self._fit.source.window
        first, stop = -(-ring.start // window), (ring.stop - 1) // window
        return np.arange(first * ring.width, stop * ring.width)

    def _read(self, ring: Ring, numbers: np.ndarray) -> Experience:
        window = self._fit.source.window
        rows = numbers // ring.width * window + np.arange(window + 1)[:, None]
        batch = ring.read(rows, numbers % ring.width)
        valid = valid_mask(batch.time_step.step_type)
        return batch._replace(valid=valid, weight=torch.ones(valid.shape))

    def _recorded(self) -> tuple[Experience, np.ndarray] | None:
        if not self._data:
            return None
        batch = next(self._data.batches(self._count, self._fit.source.window, seed=0))
        return AsIfActed(self._algorithm, self._data)(batch), -1 - np.arange(batch.valid.shape[1])
