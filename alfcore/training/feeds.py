"""What turns a phase's source into its batches, for this rank."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore.data import Ring, Sampler
from alfcore.data.sampler import Draw
from alfcore.specs.distribution_spec import flatten_params, map_params, params_packer
from alfcore.steps import Experience
from alfcore.steps.experience import is_eager
from alfcore.training.checks import require_batch
from alfcore.training.ranks import Ranks
from alfcore.updates import Phase, Replay, Rollout
from alfcore.updates.sources import Windows

# Uniform batches are read several at a time, which costs little more than one, up to this size.
_READ_BYTES = 2**23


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


class ReplayFeed:
    def __init__(self, phase: Phase, source: Replay, ranks: Ranks, ring: Ring) -> None:
        self._source, self._ranks = source, ranks
        # An eager one runs apart, so that the update can still be compiled.
        self._first = phase.preprocess if is_eager(phase.preprocess) else None
        self.preprocess = None if self._first else phase.preprocess
        self.burn_in, self.trained_rows = source.burn_in, source.window
        self.wants_priorities = source.priorities is not None
        self.sampler = Sampler(
            ring,
            source.window,
            burn_in=source.burn_in,
            lookahead=source.lookahead,
            whole_episodes=source.whole_episodes,
            priorities=source.priorities,
            alpha=source.priority_alpha,
        )
        # Rounded up, so that every rank's share has one shape.
        self._share = -(-max(source.batch_size // source.window, 1) // ranks.size)
        self._owed, self._waited = 0.0, 0

    def batches(self, experience: Experience, random: np.random.Generator) -> Iterator[Batch]:
        source, ring, new = self._source, self.sampler.ring, int(experience.valid.sum())
        waiting = min(max(source.warmup - self._waited, 0), new)
        self._waited += waiting
        self._owed += (new - waiting) * source.updates_per_step
        count, self._owed = int(self._owed + 1e-9), self._owed - int(self._owed + 1e-9)
        rows = source.burn_in + source.window + source.lookahead
        size = ring.nbytes // (ring.height * ring.width) * rows * self._share
        together = 1 if self.wants_priorities else max(_READ_BYTES // size, 1)
        for done in range(0, count, together):
            yield from self._read(min(together, count - done), random, experience.valid.device)

    def prepare(self, batch: Batch) -> Experience:
        return self.preprocess(batch.experience) if self.preprocess else batch.experience

    def report(self, priorities: Tensor) -> None:
        """New priorities for the windows of the latest batch."""
        joined = self._ranks.side_by_side([priorities[None]])[0][0].numpy(force=True)
        draw, valid = self._latest
        judged = valid.any(0).numpy()  # a new goal can leave a window without a valid step
        self.sampler.update(Draw(*(field[judged] for field in draw)), joined[judged])

    def state_dict(self) -> Any:
        return {"owed": self._owed, "waited": self._waited}

    def load_state_dict(self, state: Any) -> None:
        self._owed, self._waited = state["owed"], state["waited"]

    def wait_again(self) -> None:
        """Repeat the wait for data, as the ring has been lost."""
        self._waited = 0

    def _read(self, count: int, random: np.random.Generator, device: torch.device) -> list[Batch]:
        source, ranks, own = self._source, self._ranks, count * self._share
        draw = self.sampler.draw(own * ranks.size, random, float(source.priority_beta))
        if draw is None:
            return []
        batch = self.sampler.read(draw)
        if source.hindsight:
            batch = source.hindsight.relabel(batch, self.sampler, draw, random)
        self._latest = draw, batch.valid
        if ranks.size > 1:
            batch = map_params(lambda leaf: leaf.chunk(ranks.size, 1)[ranks.rank], batch)
        if self._first:
            batch = self._first(map_params(lambda leaf: leaf.to(device), batch))
        # [W, count * N] -> count contiguous batches of [W, N]
        each = (
            leaf.unflatten(1, (count, self._share)).transpose(0, 1).contiguous().to(device).unbind()
            for leaf in flatten_params(batch)
        )
        pack = params_packer(batch)
        return [Batch(pack(iter(leaves))) for leaves in zip(*each, strict=True)]


def require_experience(experience: Experience) -> None:
    if not isinstance(experience, Experience):
        raise TypeError(
            f"Preprocessing must return the Experience, but returned {experience!r:.100}."
        )
    require_batch(experience, tuple(experience.valid.shape), "experience")
