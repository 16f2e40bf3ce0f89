"""Where a phase gets its batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore.data import Hindsight
from alfcore.options import Count, Fraction, NonNegative, Positive, Whole, resolve_options
from alfcore.specs.distribution_spec import map_params
from alfcore.steps import Experience, valid_mask

_USUAL_LENGTH = 128
_USUAL_STEPS = 1024
_STEPS_BETWEEN_REPLAYS = 64


class Windows(NamedTuple):
    """N windows of W rows each in a `[T, B]` experience. Both fields are `[W, N]`."""

    places: Tensor
    """`row * B + column`."""
    valid: Tensor

    def cut(self, experience: Experience) -> Experience:
        """The windows as one `[W, N]` experience."""
        flat = self.places.flatten()

        def gather(leaf: Tensor) -> Tensor:  # both ways beat indexing by rows and columns
            if leaf.ndim == 2:
                return leaf.take(self.places)
            return leaf.flatten(0, 1).index_select(0, flat).view(self.places.shape + leaf.shape[2:])

        batch: Experience = map_params(gather, experience._replace(valid=()))
        return batch._replace(valid=self.valid)

    def share(self, rank: int, size: int) -> "Windows":
        """One of `size` parts of equal shape. Spare slots hold a window that is not valid."""
        count = self.valid.shape[1]
        chosen = rank + size * torch.arange(-(-count // size), device=self.valid.device)
        places, valid = (field[:, chosen % count] for field in self)
        return Windows(places, valid & (chosen < count))


@dataclass(frozen=True)
class Rollout:
    """The experience just collected: whole, or in shuffled minibatches of windows."""

    unroll_length: Count | None = None
    """Steps of each environment in an iteration. By default 128, or 1,024 over all if more."""
    epochs: Count = 1
    batch_size: Count | None = None
    """The most transitions in a minibatch. By default an epoch is one batch."""
    window: Count | None = None
    """Successive transitions that stay together, starting from their stored state. Default: all."""
    bootstrap: bool = True
    """Give each window one more row, which holds the result of its last transition."""

    def __post_init__(self) -> None:
        vars(self).update(resolve_options(Rollout, vars(self)))

    def length_for(self, num_envs: int) -> int:
        return self.unroll_length or max(_USUAL_LENGTH, _USUAL_STEPS // num_envs)

    def updates_per_iteration(self, length: int, num_envs: int) -> float:
        return self.epochs * max(length * num_envs / (self.batch_size or float("inf")), 1)

    def batches(self, experience: Experience, random: np.random.Generator) -> Iterator[Windows]:
        """Each epoch, every valid transition once, in batches of one shape and even size."""
        length, width = len(experience.valid) - 1, experience.valid.shape[1]
        window = min(self.window or length, self.batch_size or length, length)
        windows = self._all_windows(experience, window)
        useful = windows.valid.any(0).nonzero()[:, 0]
        if not len(useful):
            return
        slots = -(-length // window) * width
        slots = min(self.batch_size // window, slots) if self.batch_size else slots
        count = -(-len(useful) // slots)
        # Dealt like cards, so that sizes differ by one at most. Spare slots repeat windows.
        deal = torch.arange(slots * count, device=useful.device).reshape(slots, count).T
        source, is_real = deal % len(useful), deal < len(useful)
        for _ in range(self.epochs):
            chosen = useful[torch.from_numpy(random.permutation(len(useful)))][source]
            places, valid = windows.places[:, chosen], windows.valid[:, chosen] & is_real
            yield from map(Windows, places.unbind(1), valid.unbind(1))

    def _all_windows(self, experience: Experience, window: int) -> Windows:
        (height, width), device = experience.valid.shape, experience.valid.device
        wanted = torch.arange(0, height - 1, window, device=device).repeat_interleave(width)
        # A short last window starts earlier, and skips the rows that the one before has.
        starts = wanted.clamp_max(height - 1 - window)
        rows = starts + torch.arange(window + 1, device=device)[:, None]
        places = rows * width + torch.arange(len(starts), device=device) % width
        valid = valid_mask(experience.time_step.step_type.flatten()[places], skip=wanted - starts)
        valid &= experience.valid.flatten()[places]
        return Windows(places[: window + self.bootstrap], valid[: window + self.bootstrap])


@dataclass(frozen=True, eq=False)
class Replay:
    """Windows drawn from all recent experience, from the run's dataset, or from both.

    An algorithm's phases share one ring. A batch has `window + lookahead` rows. The first `window`
    are trained on, and a loss may leave the others out. `data.Ring` and `data.Sampler` say more
    about the options.
    """

    batch_size: Count = 256
    """Transitions in a batch. LAST steps inside a window count too."""
    updates_per_step: Positive = 1.0
    warmup_steps: Whole = 1000
    """Steps with random legal actions, before the first update."""
    unroll_length: Count | None = None
    """Steps of each environment in an iteration. By default 64 over all."""
    epochs: Count = 1
    """Updates on each batch that is drawn, which an eager preprocessing sees only once."""
    window: Count = 1
    lookahead: Count = 1
    burn_in: Whole = 0
    """Rows before the window. The learner runs the step on them, only for its state."""
    whole_episodes: bool = False
    priorities: Literal["proportional", "rank"] | None = None
    """Draw by the `priority` of the step's `LossInfo`."""
    priority_alpha: NonNegative = 0.6
    priority_beta: NonNegative | Tensor = 1.0
    hindsight: Hindsight | None = None
    data_share: Fraction | None = None
    """The windows that come from the dataset. By default half, if the run has one."""
    replay_size: Count | None = None
    state_stride: Count | None = 1
    frame_stacks: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        vars(self).update(resolve_options(Replay, vars(self)))

    def length_for(self, num_envs: int) -> int:
        return self.unroll_length or max(_STEPS_BETWEEN_REPLAYS // num_envs, 1)

    def updates_per_iteration(self, length: int, num_envs: int) -> float:
        return self.epochs * self.updates_per_step * length * num_envs
