"""How an algorithm trains, as data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from alfcore.nest import Nest
from alfcore.options import Count, check_option
from alfcore.steps import AlgStep, Experience
from alfcore.updates.rules import UpdateRule
from alfcore.updates.sources import Replay, Rollout


@dataclass(frozen=True)
class Update:
    """Which losses train which parameters, by which rule."""

    rule: UpdateRule
    trains: Sequence[nn.Module | Tensor]
    """Modules and single parameters. Frozen parameters are left out."""
    losses: Sequence[str] | None = None
    """Names, or the dotted prefixes of nested ones. By default, all of the step's losses."""


@dataclass(frozen=True)
class Phase:
    """A step that is trained on the batches of a source.

    All `updates` find their direction at the same weights, from one call of `step`.
    """

    step: Callable[[Experience, Nest], AlgStep]
    source: Rollout | Replay
    updates: Sequence[Update]
    preprocess: Callable[[Experience], Experience] | None = None
    """Runs without gradient: once on a rollout, or as a pure step on each replayed batch.

    Marked `@eager`, it stays outside the update's graph and may get several batches side by side.
    """
    after_update: Callable[[], None] | None = None
    every: int = 1
    """The phase runs in one of this many iterations, starting with the first."""
    stop: Callable[[Mapping[str, float]], bool] | None = None
    """Sees each batch's metrics before its update. True ends the phase for this iteration."""
    name: str = ""
    """Stands before the phase's metrics. Needed where there are several phases."""

    def __post_init__(self) -> None:
        check_option("every", self.every, Count)


@dataclass(frozen=True)
class Fit:
    """A procedure that now and then learns from all stored steps at once, as a model does.

    It runs eagerly, before the phases, and keeps no state outside its modules.
    """

    procedure: Callable[[Experience], Mapping[str, float]]
    """From windows to metrics. The windows' `extras` are numbers that they keep from fit to fit."""
    trains: Sequence[nn.Module]
    source: Replay
    """Its `warmup_steps`, `window` and layout count. `batch_size` limits the steps in a fit."""
    every: int = 250
    """Steps between fits."""
    name: str = "model"

    def __post_init__(self) -> None:
        check_option("every", self.every, Count)
