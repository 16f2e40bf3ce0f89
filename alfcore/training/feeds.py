"""The batches of a phase for this rank, and those that are cut from a rollout."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from alfcore.steps import Experience
from alfcore.training.checks import require_batch
from alfcore.training.ranks import Ranks
from alfcore.updates import Phase, Rollout
from alfcore.updates.sources import Windows


class Batch(NamedTuple):
    """What an update's graph takes."""

    experience: Experience
    windows: Windows | tuple[()] = ()
    """Where to cut the experience, unless it is cut already."""

    @property
    def valid(self) -> Tensor:
        return (self.windows or self.experience).valid


class RolloutFeed:
    burn_in, trained_rows, wants_priorities = 0, None, False

    def __init__(self, phase: Phase, source: Rollout, ranks: Ranks) -> None:
        self._preprocess, self._source, self._ranks = phase.preprocess, source, ranks
        self._is_checked = False

    def batches(self, experience: Experience, random: np.random.Generator) -> Iterator[Batch]:
        if self._preprocess:
            experience = self._preprocess(experience)
        if not self._is_checked:
            require_experience(experience)
            self._is_checked = True
        ranks = self._ranks
        return (
            Batch(experience, windows.share(ranks.rank, ranks.size) if ranks.size > 1 else windows)
            for windows in self._source.batches(experience, random)
        )

    def prepare(self, batch: Batch) -> Experience:
        """The part of the work that goes into the update's graph."""
        return batch.windows.cut(batch.experience)  # type: ignore[union-attr]

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:
        pass


def require_experience(experience: Experience) -> None:
    if not isinstance(experience, Experience):
        raise TypeError(
            f"Preprocessing must return the Experience, but returned {experience!r:.100}."
        )
    require_batch(experience, tuple(experience.valid.shape), "experience")
