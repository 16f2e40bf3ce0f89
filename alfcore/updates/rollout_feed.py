"""The minibatches that are cut from the latest rollout."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import override

from alfcore.specs import flatten_params, map_params, params_packer
from alfcore.steps import Experience, StepType, valid_mask
from alfcore.steps.experience import require_batch
from alfcore.updates.feeds import Feed, FeedContext, Iteration


class Windows(NamedTuple):
    """N windows of W rows each in a `[T, B]` experience. Both fields are `[W, N]`."""

    places: Tensor
    """`row * B + column`."""
    valid: Tensor

    def cut(self, experience: Experience) -> Experience:
        """The windows as one `[W, N]` experience."""
        flat = self.places.flatten()

        def gather(leaf: Tensor) -> Tensor:  # this beats indexing by rows and columns
            return leaf.flatten(0, 1).index_select(0, flat).view(self.places.shape + leaf.shape[2:])

        batch: Experience = map_params(gather, experience._replace(valid=()))
        return batch._replace(valid=self.valid)

    def share(self, rank: int, size: int) -> "Windows":
        """One of `size` parts of equal shape. Spare slots hold a window that is not valid."""
        count = self.valid.shape[1]
        chosen = rank + size * torch.arange(-(-count // size), device=self.valid.device)
        places, valid = (field[:, chosen % count] for field in self)
        return Windows(places, valid & (chosen < count))


def all_windows(experience: Experience, window: int, bootstrap: bool) -> list[NDArray[Any]]:
    """The places and validity, `[N, W]`, of windows that hold each transition once.

    With `bootstrap`, each has one more row. On so few numbers, numpy is far quicker than torch.
    """
    places, is_trained = _window_grid(*experience.valid.shape, window)
    valid = (valid_mask(experience.time_step.step_type) & experience.valid).numpy(force=True)
    kept = window + bootstrap
    return [places[:, :kept], (valid.take(places) & is_trained)[:, :kept]]


@functools.lru_cache(8)
def _window_grid(height: int, width: int, window: int) -> tuple[NDArray[Any], NDArray[Any]]:
    wanted = torch.arange(0, height - 1, window).repeat_interleave(width)
    # A short last window starts earlier, and skips the rows that the one before has.
    starts = wanted.clamp_max(height - 1 - window)
    rows, columns = starts + torch.arange(window + 1)[:, None], torch.arange(len(starts)) % width
    places = rows * width + columns
    is_trained = valid_mask(torch.full_like(places, StepType.MID), skip=wanted - starts)
    return places.T.contiguous().numpy(), is_trained.T.contiguous().numpy()


class _Minibatch(NamedTuple):
    """The whole rollout and where to cut it, so that cutting is part of the update's graph."""

    rollout: Experience
    windows: Windows

    @property
    def valid(self) -> Tensor:
        return self.windows.valid


Cutter = Callable[[Experience, np.random.Generator], Iterator[Windows]]


class RolloutFeed(Feed):
    """`batches` says how to cut a rollout, and `blocks` says the same for many batches at once."""

    def __init__(self, context: FeedContext, batches: Cutter, blocks: Cutter | None) -> None:
        super().__init__(context)
        self.preprocess = None  # it runs once on each rollout, and not on each minibatch
        self._batches, self._blocks, self._is_checked = batches, blocks, False

    @override
    def batches(self, iteration: Iteration) -> Iterator[_Minibatch]:
        ranks = self.context.ranks
        return (
            _Minibatch(whole, windows.share(ranks.rank, ranks.size) if ranks.size > 1 else windows)
            for whole in self._rollouts(iteration)
            for windows in self._batches(whole, self.context.random)
        )

    @override
    def blocks(self, iteration: Iteration) -> Iterator[_Minibatch] | None:
        if not self._blocks:
            return None
        return (
            _Minibatch(_repeated(whole, len(windows.valid)), windows)
            for whole in self._rollouts(iteration)
            for windows in self._blocks(whole, self.context.random)
        )

    @override
    def prepare(self, batch: _Minibatch) -> Experience:
        return batch.windows.cut(batch.rollout)

    def _rollouts(self, iteration: Iteration) -> list[Experience]:
        return list(map(self._preprocessed, iteration.rollouts))

    def _preprocessed(self, rollout: Experience) -> Experience:
        if preprocess := self.context.preprocess_rollout or self.context.preprocess:
            rollout = preprocess(rollout)
        if not self._is_checked:
            if not isinstance(rollout, Experience):
                raise TypeError(
                    f"Preprocessing must return the Experience, but returned {rollout!r:.100}."
                )
            require_batch(rollout, tuple(rollout.valid.shape), "experience")
            self._is_checked = True
        return rollout


def _repeated(rollout: Experience, count: int) -> Experience:
    """A stack whose rows all are this one rollout, which is not copied."""
    return map_params(lambda leaf: leaf.expand(count, *leaf.shape), rollout)  # type: ignore[no-any-return]


def joined_by_length(rollouts: Sequence[Experience]) -> list[Experience]:
    """Rollouts of one length side by side, so that each minibatch mixes all streams."""
    groups: dict[int, list[Experience]] = {}
    for rollout in rollouts:
        groups.setdefault(len(rollout.valid), []).append(rollout)
    return list(map(side_by_side, groups.values()))


def side_by_side(batches: Sequence[Experience]) -> Experience:
    """`[T, B]` batches of one structure and length as one, with the columns of all."""
    if len(batches) == 1:
        return batches[0]
    leaves = zip(*map(flatten_params, batches), strict=True)
    return params_packer(batches[0])(torch.cat(same, 1) for same in leaves)  # type: ignore[no-any-return]
