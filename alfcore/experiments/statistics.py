"""Statistics of few runs on one task or several (Agarwal et al. 2021).

`Scores` hold an array for each task, with a score for each of its runs. Tasks count alike, however
many runs they have.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

Scores: TypeAlias = Sequence[ArrayLike]
Statistic: TypeAlias = Literal["mean", "median", "iqm"]

RESAMPLES = 2000


class Estimate(NamedTuple):
    """A statistic's `value`, and the ends of its 95% interval. With one run, those are NaN."""

    value: float
    low: float
    high: float


def interquartile_mean(scores: Scores) -> float:
    """The mean of the middle half of all runs. A run on the edge of that half counts in part."""
    return float(_interquartile_mean(_checked(scores)))


def estimate(scores: Scores, statistic: Statistic = "iqm") -> Estimate:
    """A statistic, with its interval from resampling the runs of each task apart.

    Args:
        scores: For each task, the score of each run.
        statistic: "mean" is that of the tasks' means, and so is "median" with several tasks. With
            one task it is the median of the runs.

    Examples:
        >>> from alfcore.experiments import estimate
        >>> estimate([[1, 2, 3, 100]], "iqm").value
        2.5
    """
    functions = {"mean": _mean, "median": _median, "iqm": _interquartile_mean}
    if statistic not in functions:
        raise ValueError(f"statistic must be one of {list(functions)}, but got {statistic!r}.")
    return _bootstrap(functions[statistic], _checked(scores))


def probability_of_improvement(scores: Scores, others: Scores) -> Estimate:
    """The chance that a run beats one of the `others` on a random task. A tie counts half."""
    ours, theirs = _checked(scores), _checked(others)
    if len(ours) != len(theirs):
        raise ValueError(f"Both need the same tasks, but have {len(ours)} and {len(theirs)}.")

    def chance(both: list[np.ndarray]) -> np.ndarray:
        pairs = zip(both[: len(ours)], both[len(ours) :], strict=True)
        signs = [np.sign(x[..., None] - y[..., None, :]).mean((-2, -1)) for x, y in pairs]
        return np.asarray((np.mean(signs, 0) + 1) / 2)

    return _bootstrap(chance, [*ours, *theirs])


def performance_profile(scores: Scores, thresholds: ArrayLike) -> np.ndarray:
    """The share of runs above each threshold, and the ends of its interval, `[3, thresholds]`."""
    tasks, levels = _checked(scores), np.asarray(thresholds, float)

    def shares(tasks: list[np.ndarray]) -> np.ndarray:
        return np.asarray(np.mean([(x[..., None] > levels).mean(-2) for x in tasks], 0))

    return np.stack([shares(tasks), *interval(shares, tasks)])


def interval(
    statistic: Callable[[list[np.ndarray]], np.ndarray], tasks: list[np.ndarray]
) -> np.ndarray:
    """The 2.5th and 97.5th percentiles of a statistic of resampled runs, `[2, ...]`.

    Each task is `[runs, ...]`, and the statistic gets it as `[RESAMPLES, runs, ...]`.
    """
    random = np.random.default_rng(0)
    drawn = [runs[random.integers(len(runs), size=(RESAMPLES, len(runs)))] for runs in tasks]
    ends = np.percentile(statistic(drawn), [2.5, 97.5], axis=0)
    return ends if min(map(len, tasks)) > 1 else np.full_like(ends, np.nan)


def _bootstrap(
    statistic: Callable[[list[np.ndarray]], np.ndarray], tasks: list[np.ndarray]
) -> Estimate:
    return Estimate(float(statistic(tasks)), *interval(statistic, tasks).tolist())


def _mean(tasks: list[np.ndarray]) -> np.ndarray:
    return np.asarray(np.mean([runs.mean(-1) for runs in tasks], 0))


def _median(tasks: list[np.ndarray]) -> np.ndarray:
    if len(tasks) == 1:
        return np.asarray(np.median(tasks[0], -1))
    return np.asarray(np.median([runs.mean(-1) for runs in tasks], 0))


def _interquartile_mean(tasks: list[np.ndarray]) -> np.ndarray:
    values = np.concatenate(tasks, -1)
    shares = np.concatenate([np.full(x.shape[-1], 1 / x.shape[-1] / len(tasks)) for x in tasks])
    order = values.argsort(-1)
    ends = shares[order].cumsum(-1)
    inside = ends.clip(0.25, 0.75) - (ends - shares[order]).clip(0.25, 0.75)
    return np.asarray((np.take_along_axis(values, order, -1) * inside).sum(-1) / inside.sum(-1))


def _checked(scores: Scores) -> list[np.ndarray]:
    tasks = [np.asarray(runs, float) for runs in scores]
    if not tasks or any(runs.ndim != 1 or not len(runs) for runs in tasks):
        raise ValueError("scores needs a list of runs' scores for each task, as in [[1.0, 2.0]].")
    if not all(np.isfinite(runs).all() for runs in tasks):
        raise ValueError("scores must be finite.")
    return tasks
