"""The picture of a comparison: a panel of curves for each task, and the performance profiles."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from alfcore.experiments.statistics import interval, performance_profile
from alfcore.training.deployment.curves import Curve, aligned
from alfcore.training.deployment.plotting import finish_axes, new_figure, save_figure

_COLUMNS, _POINTS = 3, 100


def draw(
    curves: Mapping[str, list[tuple[str, Curve]]],
    scores: Mapping[str, Mapping[str, list[float]]],
    x: str,
    metric: str,
    out: str | PathLike[str],
) -> None:
    """Both are by the label of the group. Each curve comes with its task."""
    tasks = sorted({task for each in scores.values() for task in each})
    columns = min(len(tasks) + 1, _COLUMNS)
    rows = -(-(len(tasks) + 1) // columns)
    figure = new_figure(4.5 * columns, 3.4 * rows + 0.2 * len(scores))
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(len(tasks) + 1)]
    every = [score for each in scores.values() for runs in each.values() for score in runs]
    margin = 0.05 * np.ptp(every) or 1
    thresholds, lines = np.linspace(min(every) - margin, max(every) + margin, _POINTS), []
    for number, label in enumerate(scores):
        for task in scores[label]:
            grid, values = aligned([curve for of, curve in curves[label] if of == task], _POINTS)
            ends = interval(lambda drawn: drawn[0].mean(1), [values])
            _band(panels[tasks.index(task)], grid, [values.mean(0), *ends], number)
        profile = performance_profile(list(scores[label].values()), thresholds)
        lines.append(_band(panels[-1], thresholds, profile, number))
    for panel, task in zip(panels, tasks, strict=False):
        finish_axes(panel, x, metric, task)
    finish_axes(panels[-1], "score", "share of runs above it", "Performance profile")
    legend = figure.legend(lines, list(scores), loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    save_figure(figure, out)


def _band(axes: Any, xs: np.ndarray, middle_and_ends: Any, number: int) -> Any:
    middle, low, high = middle_and_ends
    axes.fill_between(xs, low, high, color=f"C{number}", alpha=0.2, lw=0)
    return axes.plot(xs, middle, f"C{number}", marker="o" * (len(xs) == 1))[0]
