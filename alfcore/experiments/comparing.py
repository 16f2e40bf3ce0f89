"""Comparing saved runs: which setup is better, and how sure that is."""

import csv
import io
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from typing import Any, Literal

import numpy as np

from alfcore.experiments import drawing
from alfcore.experiments.statistics import Estimate, estimate, probability_of_improvement
from alfcore.options.checking import checked, suggest
from alfcore.training.deployment.curves import (
    Curve,
    SavedCurves,
    grouped,
    run_directories,
    usual_metric,
)

ENOUGH_SEEDS = 5
_FINAL_SHARE = 0.1
_STATISTICS = ("mean", "median", "iqm")


@dataclass(frozen=True)
class Group:
    """The runs of one setup, which differ only in their seeds and their tasks.

    Attributes:
        label: The algorithm, and the options that tell it from the other groups.
        run_dirs: The directories of its runs.
        scores: By task, the score of each run.
        mean: That of the scores, as an `Estimate`. `median` and `iqm` are alike.
        beats: By the label of each other group, the probability of improvement over it.
        reached: How many runs have reached the threshold.
        steps: The median of the steps that took, if most have. `minutes` is the same for the time.
    """

    label: str
    run_dirs: list[str]
    scores: dict[str, list[float]]
    mean: Estimate
    median: Estimate
    iqm: Estimate
    beats: dict[str, Estimate]
    reached: int | None
    steps: float | None
    minutes: float | None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. As text it is a table.

    Attributes:
        metric: What was compared.
        groups: A `Group` for each setup, with the highest interquartile mean first.
        notes: What a reader should know, such as that there are too few seeds.
        left_out: By directory, why a run could not be used.
    """

    metric: str
    groups: list[Group]
    notes: list[str]
    left_out: dict[str, str]

    def to_json(self) -> str:
        """All fields. Each estimate is an object, and what is unknown is null."""

        def plain(value: Any) -> Any:
            if isinstance(value, Estimate | dict):
                entries = value._asdict() if isinstance(value, Estimate) else value
                return {key: plain(item) for key, item in entries.items()}
            if isinstance(value, list):
                return list(map(plain, value))
            return None if isinstance(value, float) and math.isnan(value) else value

        return json.dumps(plain(asdict(self)))

    def to_csv(self) -> str:
        """A row for each group. A label that a spreadsheet would compute gets a leading quote."""
        rows = []
        for group in self.groups:
            quote = "'" * group.label.lstrip().startswith(("=", "+", "-", "@"))
            row: dict[str, Any] = {"group": quote + group.label, "runs": len(group.run_dirs)}
            estimates = {name: getattr(group, name) for name in _STATISTICS}
            estimates["first_beats_it"] = self._beaten_by_first(group)
            for name, numbers in estimates.items():
                columns = name, f"{name}_low", f"{name}_high"
                row |= zip(columns, (None if math.isnan(x) else x for x in numbers), strict=True)
            rows.append(row | {n: getattr(group, n) for n in ("reached", "steps", "minutes")})
        writer = csv.DictWriter(text := io.StringIO(), rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def __str__(self) -> str:
        rows = []
        for group in self.groups:
            row = {self.metric: _printable(group.label), "runs": str(len(group.run_dirs))}
            row |= {name: _with_interval(getattr(group, name), ".4g") for name in _STATISTICS}
            if len(self.groups) > 1:
                row["first beats it"] = _with_interval(self._beaten_by_first(group), ".0%")
            if group.reached is not None:
                row["reached"] = str(group.reached)
                row["steps"] = "" if group.steps is None else f"{group.steps:,.0f}"
                row["minutes"] = "" if group.minutes is None else f"{group.minutes:.3g}"
            rows.append(row)
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([*lines, *map(_printable, self.notes)])

    def _beaten_by_first(self, group: Group) -> Estimate:
        return self.groups[0].beats.get(group.label, Estimate(math.nan, math.nan, math.nan))


@checked
def compare(
    run_dirs: Sequence[str | PathLike[str]],
    out: str | PathLike[str] | None = None,
    *,
    metric: str | None = None,
    threshold: float | None = None,
    normalize: Mapping[str, Any] | None = None,
    x: Literal["steps", "seconds"] = "steps",
) -> Comparison:
    """Group runs by what differs in their configs, and say how their scores compare.

    A run's score is its last evaluation, or else the mean of the last tenth of its records.
    Intervals are 95% ones, from a bootstrap over the runs of each task. A run that cannot be read
    is left out, with a warning.

    Args:
        run_dirs: The directories of runs, or folders that hold runs at any depth.
        out: Draw the curves and the performance profiles in this file, such as comparison.png.
        metric: What to compare. By default eval/return if all runs have it, else episode/return.
        threshold: Also report the steps and minutes until the metric first reaches this.
        normalize: For each task, the two scores that become 0 and 1, as in CartPole-v1=[22,500].
            The threshold is then in those units too.
        x: The horizontal axis of the curves.
    """
    runs, left_out = [], dict[str, str]()
    for path in run_directories(run_dirs):
        try:
            runs.append(SavedCurves(path))
        except (ValueError, OSError) as error:
            left_out[str(path)] = str(error)
    if metric is None:  # a loss, which plot would take, ranks nothing
        evaluated = usual_metric([run for run in runs if run.history]) == "eval/return"
        metric = "eval/return" if evaluated else "episode/return"
    curves = {}
    for run in runs:
        try:
            run.require_finite_end(metric)
            curves[run] = {axis: run.curve(axis, metric) for axis in ("steps", "seconds")}
        except ValueError as error:
            left_out[run.name] = str(error)
    if not curves:
        raise ValueError(next(iter(left_out.values()), "Name at least one run to compare."))
    for name, reason in left_out.items():
        warnings.warn(f"{name} is left out. {reason}", stacklevel=3)
    for run, by_axis in curves.items():
        low, high = _range_of(run.task, normalize)
        curves[run] = {a: Curve(xs, (ys - low) / (high - low)) for a, (xs, ys) in by_axis.items()}

    members = grouped(list(curves), across_tasks=True)
    scores = {label: _by_task(each, curves, metric) for label, each in members.items()}
    groups = [_group(label, members[label], scores, curves, threshold) for label in members]
    groups.sort(key=lambda group: -group.iqm.value)
    if out:
        shown = {label: [(run.task, curves[run][x]) for run in members[label]] for label in members}
        drawing.draw(shown, scores, x, metric, out)
    return Comparison(metric, groups, list(_notes(groups, list(curves), normalize)), left_out)


def _range_of(task: str, normalize: Mapping[str, Any] | None) -> tuple[float, float]:
    if not normalize:
        return 0.0, 1.0
    if task not in normalize:
        raise ValueError(f"normalize has no scores for {task!r}. {suggest(task, normalize)}")
    match normalize[task]:
        case [int() | float() as low, int() | float() as high] if 0 < abs(high - low) < math.inf:
            return low, high
    raise ValueError(f"normalize needs two different scores for {task}, not {normalize[task]!r}.")


def _by_task(runs: list[SavedCurves], curves: Any, metric: str) -> dict[str, list[float]]:
    scores: dict[str, list[float]] = {}
    for run in runs:
        steps, values = curves[run]["steps"]
        final = (
            values[-1:]
            if metric.startswith("eval/")
            else values[steps >= (1 - _FINAL_SHARE) * steps[-1]]
        )
        scores.setdefault(run.task, []).append(float(final.mean()))
    return dict(sorted(scores.items()))


def _group(
    label: str, runs: list[SavedCurves], scores: Any, curves: Any, threshold: float | None
) -> Group:
    own, beats = scores[label], {}
    for other, theirs in scores.items():
        if other != label and (shared := [task for task in own if task in theirs]):
            beats[other] = probability_of_improvement(
                *([x[t] for t in shared] for x in (own, theirs))
            )
    reached = steps = minutes = None
    if threshold is not None:
        times = {
            axis: [curves[run][axis].first_at(threshold) for run in runs]
            for axis in ("steps", "seconds")
        }
        reached = int(np.isfinite(times["steps"]).sum())
        if 2 * reached > len(runs):
            steps, minutes = (
                float(np.median(times["steps"])),
                float(np.median(times["seconds"])) / 60,
            )
    mean, median, iqm = (estimate(list(own.values()), name) for name in _STATISTICS)  # type: ignore[arg-type]
    names = [run.name for run in runs]
    return Group(label, names, own, mean, median, iqm, beats, reached, steps, minutes)


def _notes(groups: list[Group], runs: list[SavedCurves], normalize: Any) -> Any:
    fewest = min(len(scores) for group in groups for scores in group.scores.values())
    if fewest < ENOUGH_SEEDS:
        yield (
            f"Too few seeds to tell: a task has only {fewest}, and with fewer than {ENOUGH_SEEDS} "
            "the intervals are far too narrow."
        )
    elif len(groups) > 1 and (chance := groups[0].beats.get(groups[1].label)) and chance.low <= 0.5:
        yield "These seeds do not show that the first is better than the second."
    if len({tuple(group.scores) for group in groups}) > 1:
        yield "The groups have different tasks, so only the chances of beating compare them."
    if any(len(group.scores) > 1 for group in groups) and not normalize:
        yield "The scores of several tasks are pooled as they are. Give normalize to scale them."
    if short := [run.name for run in runs if not run.is_finished]:
        yield f"Stopped before their total, and scored where they stand: {', '.join(short)}."


def _with_interval(numbers: Estimate, form: str) -> str:
    value, low, high = (format(x, form) for x in numbers)
    if math.isnan(numbers.value):
        return ""
    return value if math.isnan(numbers.low) else f"{value} [{low}, {high}]"


def _printable(text: str) -> str:
    """A name must not move a terminal's cursor."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
