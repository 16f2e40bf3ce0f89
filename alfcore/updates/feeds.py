"""The protocol of a source of batches: a `Source` describes it, and its `Feed` keeps its state."""

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Protocol

from alfcore.data import Dataset
from alfcore.data.replay.buffer import ReplayBuffer
from alfcore.environments import AlfEnvironment
from alfcore.steps import Experience

if TYPE_CHECKING:
    from alfcore.updates.sources import Replay

_STEPS_BETWEEN_UPDATES = 64


class RankGroup(Protocol):
    """The processes among which a feed may split each batch."""

    rank: int
    size: int

    def side_by_side(self, tensors: list[Tensor]) -> list[Tensor]:
        """All ranks' tensors, joined along their second dimension."""


@dataclass(frozen=True)
class FeedContext:
    """What the learner lends to a `Feed`.

    Attributes:
        preprocess: The phase's preprocessing, if it has any.
        random: Draw from this generator alone, so that a resumed run draws the same.
        device: Where the batches must be.
        ranks: The processes of the run. Each observes the experience of all.
        replay_buffer: The learner's, if any of its sources has a `replay`.
        dataset: The run's, if it has one.
        as_if_acted: Gives windows of the dataset the state and the info of the algorithm.
        data_share: The share of a batch that comes from the dataset, unless the source says.
        env: The environment that is trained in, if the learner has been told.
        preprocess_rollout: `preprocess` as a graph of its own, for a feed that calls it apart from
            the updates. It is None in an eager run, and where that may run the user's code.
    """

    preprocess: Callable[[Experience], Experience] | None
    random: np.random.Generator
    device: torch.device
    ranks: RankGroup
    replay_buffer: ReplayBuffer | None
    dataset: Dataset | None
    as_if_acted: Callable[[Experience], Experience] | None
    data_share: float
    env: AlfEnvironment | None = None
    preprocess_rollout: Callable[[Experience], Experience] | None = None


class Iteration(NamedTuple):
    """What a `Feed` is told when the learner asks it for batches.

    Attributes:
        steps: The steps whose updates are due. Usually they are the `new_steps`.
        rollouts: What has been observed since the last iteration, joined where lengths are equal.
        new_steps: The valid transitions in those rollouts. Offline it equals `steps`.
        is_offline: Whether this iteration learns from the dataset alone.
    """

    steps: int
    rollouts: Sequence[Experience]
    new_steps: int
    is_offline: bool = False


class Feed(abc.ABC):
    """The working state of a `Source` in one learner: what it has stored, and its counters.

    A subclass defines `batches`. If it keeps experience, it also defines `observe`, and
    `state_dict` and `load_state_dict` so that runs resume exactly.

    Args:
        context: What the learner lends it.

    Attributes:
        preprocess: Is applied to each batch, inside the update's graph.
        trained_rows: If given, only so many rows after the burn-in are valid, and a loss may leave
            the others out.
        wants_priorities: Whether the learner is to call `report`.
    """

    trained_rows: int | None = None
    wants_priorities = False

    def __init__(self, context: FeedContext) -> None:
        self.context, self.preprocess = context, context.preprocess

    def observe(self, experience: Experience, stream: str) -> None:  # noqa: B027
        """Take in a `[T, B]` rollout. Its first row repeats the last of that stream's previous."""

    @abc.abstractmethod
    def batches(self, iteration: Iteration) -> Iterable[Any]:
        """The batches of an iteration, each an `Experience` with `valid` and `weight`.

        Give them one shape, so that they can share a compiled graph.
        """

    def blocks(self, iteration: Iteration) -> Iterable[Any] | None:
        """The same batches several at a time, with each tensor stacked as `[K, ...]`; or None.

        A compiled update goes through a block with next to no Python. The learner asks for blocks
        only where it will train on every batch.
        """
        return None

    def prepare(self, batch: Any) -> Experience:
        """Turn a batch into what the step trains on. This is traced, so it must be pure."""
        return self.preprocess(batch) if self.preprocess else batch

    def report(self, priorities: Tensor) -> None:  # noqa: B027
        """Take the new priority of each column of the latest batch, `[B]`."""

    def wait_again(self) -> None:  # noqa: B027
        """Repeat the warm-up, as a run has been resumed without its replay buffer."""

    def state_dict(self) -> Any:
        """All that changes during a run, as plain data and tensors."""
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027
        """Take up what `state_dict` gave."""


class Source(abc.ABC):
    """Where a `Phase` gets its batches. It is a description, usually a frozen dataclass.

    A subclass defines `open`, and may override the attributes below as fields.

    Attributes:
        unroll_length: Steps of each environment in an iteration. None means 64 over all of them.
        warmup_steps: Steps that are collected with random actions first.
        window: The rows of a batch that are trained on, if that is fixed.
        lookahead: The rows after those, which are only bootstrapped from.
        burn_in: The rows before those, which only warm up the recurrent state.
        needs_own_length: Whether the `unroll_length` of sources without this gives way to its own.
    """

    needs_own_length: ClassVar[bool] = False

    unroll_length: int | None = None
    warmup_steps: int = 0
    window: int | None = None
    lookahead: int = 1
    burn_in: int = 0

    @abc.abstractmethod
    def open(self, context: FeedContext) -> Feed:
        """A new feed of this source. Each learner calls this once."""

    @property
    def replay(self) -> "Replay | None":
        """How it draws from the learner's replay buffer and dataset, or None if it does not."""
        return None

    def preprocessing(self) -> list[Callable[[Experience], Experience]]:
        """Pure functions that its batches pass through, before the phase's own preprocessing."""
        return []

    def length_for(self, num_envs: int) -> int:
        """The steps of each environment in an iteration."""
        return self.unroll_length or max(_STEPS_BETWEEN_UPDATES // num_envs, 1)

    def updates_per_iteration(self, length: int, num_envs: int) -> float:
        """About how many batches an iteration has. `compile="auto"` goes by this."""
        return 1.0

    def beside(self, leading: "Source") -> "Source":
        """This source for a part of an `Agent`, whose controller trains on `leading`."""
        return self

    def with_windows(self, **fields: Any) -> Self:
        """This source with the `window` and `burn_in` that a memory needs, if it can give them."""
        return self
