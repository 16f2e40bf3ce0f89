"""The built-in sources of batches: the latest rollout, the replay buffer, and a model."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from alfcore import nest
from alfcore.data import Hindsight
from alfcore.options import Count, Fraction, NonNegative, Positive, Whole
from alfcore.options.checking import check_fields
from alfcore.steps import Experience, eager, is_eager
from alfcore.updates.feeds import Feed, FeedContext, Source
from alfcore.updates.replay_feed import ReplayFeed
from alfcore.updates.rollout_feed import RolloutFeed, Windows, all_windows

_USUAL_LENGTH = 128
_USUAL_STEPS = 1024
# All sources that draw from one replay buffer must agree on these.
_FILLING = ("warmup_steps", "unroll_length", "replay_size", "state_stride", "frame_stacks")


@dataclass(frozen=True)
class Rollout(Source):
    """The on-policy source: the experience just collected, whole or in shuffled minibatches.

    Args:
        unroll_length: Steps of each environment in an iteration. By default 128, or 1,024 over all
            of them if that is more.
        epochs: Passes over the rollout.
        batch_size: The most transitions in a minibatch. By default an epoch is one batch.
        window: Successive transitions that stay together, and start from their stored state. By
            default all of an environment's do.
        bootstrap: Give each window one more row, which holds the result of its last transition.
    """

    needs_own_length: ClassVar[bool] = True

    unroll_length: Count | None = None
    epochs: Count = 1
    batch_size: Count | None = None
    window: Count | None = None
    bootstrap: bool = True

    def __post_init__(self) -> None:
        check_fields(self)

    @override
    def open(self, context: FeedContext) -> Feed:
        is_usual = type(self).batches is Rollout.batches
        blocks = partial(self._blocks, epochs_at_once=self.epochs) if is_usual else None
        return RolloutFeed(context, self.batches, blocks)

    @override
    def length_for(self, num_envs: int) -> int:
        return self.unroll_length or max(_USUAL_LENGTH, _USUAL_STEPS // num_envs)

    @override
    def updates_per_iteration(self, length: int, num_envs: int) -> float:
        return self.epochs * max(length * num_envs / (self.batch_size or float("inf")), 1)

    @override
    def beside(self, leading: Source) -> Source:
        """If the controller has a replay buffer, the part gets as much training from that."""
        if self.unroll_length:
            return self
        if (replay := leading.replay) is None:
            return dataclasses.replace(self, unroll_length=leading.unroll_length)
        size, window = self.batch_size or replay.batch_size, self.window or replay.window
        burn_in = replay.burn_in if window > 1 else 0
        fields: dict[str, Any] = {"window": window, "burn_in": burn_in}
        return Replay(size, self.epochs / size, data_share=replay.data_share, **fields).beside(
            replay
        )

    def batches(self, experience: Experience, random: np.random.Generator) -> Iterator[Windows]:
        """Each epoch, every valid transition once, in batches of one shape and even size."""
        # An epoch is shuffled only when its turn comes, as a phase may stop before that.
        for epoch in self._blocks(experience, random, epochs_at_once=1):
            yield from map(Windows, epoch.places, epoch.valid)

    def _blocks(
        self, experience: Experience, random: np.random.Generator, epochs_at_once: int
    ) -> Iterator[Windows]:
        """The batches of some epochs at a time, `[K, W, N]`."""
        length, width = len(experience.valid) - 1, experience.valid.shape[1]
        window = min(self.window or length, self.batch_size or length, length)
        places, valid = all_windows(experience, window, self.bootstrap)
        if not len(useful := np.flatnonzero(valid.any(1))):
            return
        slots = -(-length // window) * width
        slots = min(self.batch_size // window, slots) if self.batch_size else slots
        count = -(-len(useful) // slots)
        # Dealt like cards, so that sizes differ by one at most. Spare slots repeat windows.
        deal = np.arange(slots * count).reshape(slots, count).T
        source, is_real = deal % len(useful), (deal < len(useful))[..., None]
        for _ in range(self.epochs // epochs_at_once):
            orders = np.stack([random.permutation(useful) for _ in range(epochs_at_once)])
            chosen = orders.take(source, 1)  # [epochs, count, slots]
            fields = places.take(chosen, 0), valid.take(chosen, 0) & is_real
            each = (torch.from_numpy(np.concatenate(x).swapaxes(1, 2).copy()) for x in fields)
            yield Windows(*(field.to(experience.valid.device) for field in each))


@dataclass(frozen=True, eq=False)
class Replay(Source):
    """The off-policy source: windows from the replay buffer, from the run's dataset, or from both.

    A batch has `window + lookahead` rows. The first `window` are trained on, and a loss may leave
    the others out. An algorithm's phases share one replay buffer.

    Args:
        batch_size: Transitions in a batch. LAST steps inside a window count too.
        updates_per_step: Batches for each transition that is collected.
        warmup_steps: Steps with random legal actions, before the first update.
        unroll_length: Steps of each environment in an iteration. By default 64 over all of them.
        epochs: Updates on each batch that is drawn, which an eager preprocessing sees only once.
        window: The successive rows that are trained on.
        lookahead: The rows after the window, which are only bootstrapped from.
        burn_in: The rows before the window. The learner runs the step on them for its state alone.
        whole_episodes: Let each window be one episode that has ended, padded with its LAST step.
        priorities: Draw by the `priority` of the step's `LossInfo`: in proportion, or by rank.
        priority_alpha: The exponent of the priorities.
        priority_beta: The exponent of the importance weights.
        hindsight: Replays episodes with the goals that they achieved.
        data_share: The share of the windows that come from the dataset. By default half.
        replay_size: The steps that are kept of each stream, as in `data.Ring`.
        state_stride: The recurrent state is stored once in this many steps, or with None never.
        frame_stacks: By observation path, the axis of stacked frames, which are then stored once.
    """

    batch_size: Count = 256
    updates_per_step: Positive = 1.0
    warmup_steps: Whole = 1000
    unroll_length: Count | None = None
    epochs: Count = 1
    window: Count = 1
    lookahead: Count = 1
    burn_in: Whole = 0
    whole_episodes: bool = False
    priorities: Literal["proportional", "rank"] | None = None
    priority_alpha: NonNegative = 0.6
    priority_beta: NonNegative | Tensor = 1.0
    hindsight: Hindsight | None = None
    data_share: Fraction | None = None
    replay_size: Count | None = None
    state_stride: Count | None = 1
    frame_stacks: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    @override
    def open(self, context: FeedContext) -> Feed:
        return ReplayFeed(self, context)

    @property
    @override
    def replay(self) -> "Replay":
        return self

    @override
    def updates_per_iteration(self, length: int, num_envs: int) -> float:
        return self.epochs * self.updates_per_step * length * num_envs

    @override
    def beside(self, leading: Source) -> Source:
        names = _FILLING if leading.replay else ["unroll_length"]
        fields = {name: getattr(leading.replay or leading, name) for name in names}
        return dataclasses.replace(self, **fields)

    @override
    def with_windows(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)


@dataclass(frozen=True, eq=False)
class Imagined(Replay):
    """The model-based source: rollouts in a model that branch off from replayed windows.

    Build it with `branching_from`. Its other fields are those of `Replay`.
    """

    imagine: Callable[[Experience], Experience] = dataclasses.field(kw_only=True)
    real_share: Fraction = 0.0

    @classmethod
    def branching_from(
        cls, replay: Replay, imagine: Callable[[Experience], Experience], real_share: float = 0.0
    ) -> Self:
        """Imagine each batch of a replay.

        Args:
            replay: Draws the real windows.
            imagine: A pure function from those to imagined ones of the same shape, usually by
                `models.imagine`.
            real_share: The share of each batch that stays real.
        """
        fields = {field.name: getattr(replay, field.name) for field in dataclasses.fields(Replay)}
        return cls(**fields, imagine=imagine, real_share=real_share)

    @override
    def preprocessing(self) -> list[Callable[[Experience], Experience]]:
        def imagine(real: Experience) -> Experience:
            imagined, columns = self.imagine(real), real.valid.shape[1]
            is_real = torch.arange(columns, device=real.valid.device) < self.real_share * columns
            fields = [(part.time_step, part.action, part.valid) for part in (real, imagined)]
            steps, action, valid = nest.where(is_real[None], *fields)
            return real._replace(time_step=steps, action=action, valid=valid)

        return [eager(imagine) if is_eager(self.imagine) else imagine]
