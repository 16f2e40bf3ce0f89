"""The minibatches that are cut from the latest rollout."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from alfcore.specs import flatten_params, map_params, params_packer
from alfcore.steps import Experience, valid_mask
from alfcore.steps.experience import require_batch
from alfcore.updates.feeds import Feed, FeedContext, Iteration

if TYPE_CHECKING:
    from alfcore.updates.sources import Rollout


class Windows(NamedTuple):
    """N windows of W rows each in a `[T, B]` experience. Both fields are `[W, N]`."""

    places: Tensor
    """`row * B + column`."""
    valid: Tensor

    def cut(self, experience: Experience) -> Experience:
        """The windows as one `[W, N]` experience."""
        flat = self.places.flatten()
        is_one_row = experience.valid.shape[0] == self.places.shape[0] == 1

        def gather(leaf: Tensor) -> Tensor:  # both ways beat indexing by rows and columns
            if is_one_row:
                return leaf.gather(1, self.places) if leaf.ndim == 2 else leaf.index_select(1, flat)
            return leaf.flatten(0, 1).index_select(0, flat).view(self.places.shape + leaf.shape[2:])

        batch: Experience = map_params(gather, experience._replace(valid=()))
        return batch._replace(valid=self.valid)

    def share(self, rank: int, size: int) -> "Windows":
        """One of `size` parts of equal shape. Spare slots hold a window that is not valid."""
        count = self.valid.shape[1]
        chosen = rank + size * torch.arange(-(-count // size), device=self.valid.device)
        places, valid = (field[:, chosen % count] for field in self)
        return Windows(places, valid & (chosen < count))


def all_windows(experience: Experience, window: int, bootstrap: bool) -> Windows:
    """Windows that hold each transition once. With `bootstrap`, each has one more row."""
    (height, width), device = experience.valid.shape, experience.valid.device
    wanted = torch.arange(0, height - 1, window, device=device).repeat_interleave(width)
    # A short last window starts earlier, and skips the rows that the one before has.
    starts = wanted.clamp_max(height - 1 - window)
    rows = starts + torch.arange(window + 1, device=device)[:, None]
    places = rows * width + torch.arange(len(starts), device=device) % width
    valid = valid_mask(experience.time_step.step_type.flatten()[places], skip=wanted - starts)
    valid &= experience.valid.flatten()[places]
    kept = slice(None) if bootstrap else slice(window)
    return Windows(places[kept], valid[kept])


class _Minibatch(NamedTuple):
    """The whole rollout and where to cut it, so that cutting is part of the update's graph."""

    rollout: Experience
    windows: Windows

    @property
    def valid(self) -> Tensor:
        return self.windows.valid


class RolloutFeed(Feed):
    def __init__(self, source: "Rollout", context: FeedContext) -> None:
        super().__init__(context)
        self.preprocess = None  # it runs once on each rollout, and not on each minibatch
        self._source, self._is_checked = source, False

    @override
    def batches(self, iteration: Iteration) -> Iterator[_Minibatch]:
        rollouts = list(map(self._preprocessed, _joined_by_length(iteration.rollouts)))
        ranks = self.context.ranks
        return (
            _Minibatch(row, windows.share(ranks.rank, ranks.size) if ranks.size > 1 else windows)
            for rollout, row in zip(rollouts, map(_as_one_row, rollouts), strict=True)
            for windows in self._source.batches(rollout, self.context.random)
        )

    @override
    def prepare(self, batch: _Minibatch) -> Experience:
        return batch.windows.cut(batch.rollout)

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


def _as_one_row(rollout: Experience) -> Experience:
    """`[1, T * B]`, from which one operator cuts single steps. Apple's GPUs lack `take`."""
    size = rollout.valid.numel()
    row: Experience = map_params(lambda leaf: leaf.reshape(1, size, *leaf.shape[2:]), rollout)
    return row


def _joined_by_length(rollouts: Sequence[Experience]) -> list[Experience]:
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
