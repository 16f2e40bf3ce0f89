"""How an algorithm trains, as data."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor, nn

from alfcore.nest import Nest
from alfcore.options import Count
from alfcore.options.checking import check_option
from alfcore.steps import AlgStep, Experience, eager, is_eager
from alfcore.updates.feeds import Source
from alfcore.updates.rules import UpdateRule
from alfcore.updates.sources import Replay

Step: TypeAlias = Callable[[Experience, Nest], AlgStep]
Preprocess: TypeAlias = Callable[[Experience], Experience]


@dataclass(frozen=True)
class Update:
    """Which losses train which parameters, by which rule, and how often.

    Args:
        rule: Turns the loss into a change of the parameters, as `Optimize` does.
        trains: Modules and single parameters. Frozen parameters are left out.
        losses: Names of losses, or the dotted prefixes of nested ones. By default all the step's.
        every: It is made on every so many batches of its phase: with 2, on the second, the fourth
            and so on.
        step: Gives its losses in place of the phase's step. It runs on the same batch, after the
            updates that are listed before this one have changed the weights.
        after_update: Is called right after each time that this update is made.
        without: Losses to leave out. Unlike a list of `losses`, it lets a subclass add more.
    """

    rule: UpdateRule
    trains: Sequence[nn.Module | Tensor]
    losses: Sequence[str] | None = None
    every: int = 1
    step: Step | None = None
    after_update: Callable[[], None] | None = None
    without: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", check_option("every", self.every, Count))


@dataclass(frozen=True)
class Phase:
    """A step that is trained on the batches of a source. An algorithm's phases run one by one.

    Args:
        step: A method like `train_step`, which gives the losses of a batch.
        source: Where the batches come from: a `Rollout`, a `Replay` or your own `Source`.
        updates: They share each batch, in this order. Neighbours with the same `step` find their
            directions at the same weights, from one call of it.
        preprocess: Runs without gradient: once on a rollout, or as a pure step on each replayed
            batch. Marked `@eager`, it stays outside the graph and may get several batches at once.
        after_update: Is called after the updates of each batch.
        every: The phase runs in one of this many iterations, starting with the first.
        stop: Sees each batch's metrics before its update. True ends the phase for this iteration.
        name: Stands before the phase's metrics. Where there are several phases, each needs one.
        view: Turns stored experience into what this phase sees, before all other preprocessing.
            An `Agent` sets it for its parts.
        initial_state: Stands in for the algorithm's `initial_train_state`. It goes with `view`.
    """

    step: Step
    source: Source
    updates: Sequence[Update]
    preprocess: Preprocess | None = None
    after_update: Callable[[], None] | None = None
    every: int = 1
    stop: Callable[[Mapping[str, float]], bool] | None = None
    name: str = ""
    view: Preprocess | None = None
    initial_state: Callable[[Nest, int], Nest] | None = None

    def __post_init__(self) -> None:
        check_option("every", self.every, Count)
        if not isinstance(self.source, Source):
            raise TypeError(
                "The source of a Phase must be a Rollout, a Replay or an instance of your own "
                f"subclass of alfcore.updates.Source, but got {self.source!r:.100}."
            )

    def calls(self) -> list[tuple[Step, list[int]]]:
        """Each call of a step on a batch, in order, with the positions of the updates it serves."""
        steps = [update.step or self.step for update in self.updates]
        runs = itertools.groupby(range(len(steps)), steps.__getitem__)
        return [(step, list(positions)) for step, positions in runs]

    def preprocessing(self) -> Preprocess | None:
        """The view, the source's preprocessing and the phase's own, as one function."""
        return chained(self.view, *self.source.preprocessing(), self.preprocess)


def chained(*functions: Preprocess | None) -> Preprocess | None:
    """The functions that are given, applied one after another. It is eager if one of them is."""
    stages = [function for function in functions if function]
    if len(stages) <= 1:
        return stages[0] if stages else None

    def preprocess_experience(experience: Experience) -> Experience:
        for stage in stages:
            experience = stage(experience)
        return experience

    return eager(preprocess_experience) if any(map(is_eager, stages)) else preprocess_experience


@dataclass(frozen=True)
class Fit:
    """A procedure that now and then learns from all stored steps at once, as a model does.

    It runs eagerly, before the phases, and keeps no state outside its modules.

    Args:
        procedure: Maps windows of experience to metrics. The `extras` of each window are a number
            that it keeps from fit to fit.
        trains: The modules that the procedure changes.
        source: Its `warmup_steps`, `window` and storage count, and `batch_size` limits the steps.
        every: Steps between fits.
        name: Stands before its metrics.
    """

    procedure: Callable[[Experience], Mapping[str, float]]
    trains: Sequence[nn.Module]
    source: Replay
    every: int = 250
    name: str = "model"

    def __post_init__(self) -> None:
        check_option("every", self.every, Count)
