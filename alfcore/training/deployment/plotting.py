"""Learning curves of saved runs."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from alfcore.extras import require
from alfcore.options import Count
from alfcore.options.checking import checked
from alfcore.training.deployment.curves import (
    SavedCurves,
    aligned,
    grouped,
    run_directories,
    usual_metric,
)


@checked
def plot(
    run_dirs: Sequence[str | PathLike[str]],
    out: str | PathLike[str] | None = None,
    *,
    metric: str | None = None,
    x: str = "steps",
    smooth: Count = 1,
) -> Any:
    """Plot the learning curves of saved runs, and return the matplotlib figure.

    Runs that differ only in their seeds are one curve: their mean, in a band from the lowest to
    the highest, over the stretch that they all cover.

    Args:
        run_dirs: The directories of runs, or folders that hold runs at any depth.
        out: Save the picture to this file, such as curves.png.
        metric: What to plot. By default eval/return if all runs have it, else episode/return or a
            loss.
        x: The metric along the horizontal axis, such as seconds.
        smooth: Average each point over this many records.
    """
    figure, runs = new_figure(7, 4.2), list(map(SavedCurves, run_directories(run_dirs)))
    if not runs:
        raise ValueError("Name at least one run to plot.")
    axes, metric, lines, labels = figure.add_subplot(), metric or usual_metric(runs), [], []
    for label, members in grouped(runs, across_tasks=False).items():
        grid, values = aligned([run.curve(x, metric, smooth) for run in members])
        lines += axes.plot(grid, values.mean(0), marker="o" * (len(grid) == 1))
        labels.append(label + f" ({len(members)} runs)" * (len(members) > 1))
        if len(members) > 1:
            color = lines[-1].get_color()
            axes.fill_between(grid, values.min(0), values.max(0), color=color, alpha=0.2, lw=0)
    for text in axes.legend(lines, labels, fontsize="small").get_texts():
        text.set_parse_math(False)
    finish_axes(axes, x, metric)
    if out:
        save_figure(figure, out)
    return figure


def new_figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "plot").Figure(
        (width, height), dpi=150, layout="constrained"
    )


def finish_axes(axes: Any, x: str, y: str, title: str = "") -> None:
    """Give them a grid and their names, in which a dollar sign starts no formula."""
    axes.grid(alpha=0.3)
    for text in (axes.set_xlabel(x), axes.set_ylabel(y), axes.set_title(title)):
        text.set_parse_math(False)


def save_figure(figure: Any, out: str | PathLike[str]) -> None:
    formats = [f".{name}" for name in figure.canvas.get_supported_filetypes()]
    if Path(out).suffix.lower() not in formats:
        raise ValueError(f"out must end in one of {', '.join(formats)}, but is {str(out)!r}.")
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out)
