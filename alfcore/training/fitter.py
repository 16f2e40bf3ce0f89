"""Carrying out one `Fit`."""

from typing import Any

import numpy as np
import torch

from alfcore.algorithms import Algorithm
from alfcore.data import Dataset, Ring
from alfcore.networks.network import device_of
from alfcore.networks.weights import Weights
from alfcore.specs.distribution_spec import map_params
from alfcore.steps import Experience, valid_mask
from alfcore.training.annotating import AsIfActed
from alfcore.training.ranks import Ranks
from alfcore.training.replay_feed import side_by_side
from alfcore.updates import Fit


class Fitter:
    """It gets the latest steps of the ring, and as many again from the dataset."""

    def __init__(
        self, algorithm: Algorithm, fit: Fit, ring: Any, data: Dataset | None, ranks: Ranks
    ) -> None:
        self._algorithm, self._fit, self._ranks = algorithm, fit, ranks
        self._ring: Ring = ring
        self._data = data if algorithm.learns_from != "both" else None
        self._count = max(fit.source.batch_size // fit.source.window, 1)
        self.updates, self._wait = 0, fit.source.warmup_steps

    @property
    def is_late(self) -> bool:
        """Whether the first fit is due, but no whole window has been stored yet."""
        return self._wait <= 0 and not self.updates

    def run(self, new: Experience | int) -> dict[str, float]:
        """Fit if that is due, after new experience or a number of offline steps."""
        self._wait -= new if isinstance(new, int) else int(new.valid.sum())
        is_due = self._wait <= 0 or (isinstance(new, int) and not self.updates)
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
        windows: Experience = batches[0] if len(batches) == 1 else side_by_side(*batches)
        numbers = torch.from_numpy(np.concatenate([numbers for _, numbers in parts])).to(device)
        return windows._replace(extras=numbers.expand_as(windows.valid))

    def _replayed(self) -> tuple[Experience, np.ndarray] | None:
        ring, window = self._ring, self._fit.source.window
        first, stop = -(-ring.start // window), (ring.stop - 1) // window
        numbers = np.arange(first * ring.width, stop * ring.width)[-self._count :]
        if not len(numbers):
            return None
        rows = numbers // ring.width * window + np.arange(window + 1)[:, None]
        batch = ring.read(rows, numbers % ring.width)
        valid = valid_mask(batch.time_step.step_type)
        return batch._replace(valid=valid, weight=torch.ones(valid.shape)), numbers

    def _recorded(self) -> tuple[Experience, np.ndarray] | None:
        if not self._data:
            return None
        batch = next(self._data.batches(self._count, self._fit.source.window, seed=0))
        return AsIfActed(self._algorithm, self._data)(batch), -1 - np.arange(batch.valid.shape[1])
