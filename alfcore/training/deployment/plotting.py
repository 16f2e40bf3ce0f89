"""Learning curves of saved runs."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from alfcore.extras import require
from alfcore.options import Count, checked, suggest
from alfcore.storage import files
from alfcore.training.reporting import read_metrics
from alfcore.training.saving.config import entries
from alfcore.training.saving.directory import RunDirectory

_SEEDS = ("options.seed", "environment.seed", "run.seed")
_COMPARED = (
    "algorithm",
    "options.",
    "assigned.",
    "environment",
    "run.schedule_steps",
    "machine.ranks",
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
        run_dirs: The directories of the runs.
        out: Save the picture to this file, such as curves.png.
        metric: What to plot. By default eval/return if all runs have it, else episode/return or a
            loss.
        x: The metric along the horizontal axis, such as seconds.
        smooth: Average each point over this many records.
    """
    figure = require("matplotlib.figure", "plot").Figure((7, 4.2), dpi=150, layout="constrained")
    groups: dict[tuple[tuple[str, str], ...], list[Any]] = {}
    seen = set()
    histories = {run: read_metrics(RunDirectory(run).metrics) for run in run_dirs}
    if metric is None:
        evaluated = (any("eval/return" in r for r in history) for history in histories.values())
        metric = "eval/return" if all(evaluated) else "episode/return"
        names = [name for history in histories.values() for record in history for name in record]
        if metric not in names:  # as after training on data alone
            metric = next((name for name in names if "/loss/" in name), metric)
    for run, history in histories.items():
        setup, seeds = _setup(run)
        if (setup, seeds) in seen:  # so it differs in something that no config shows
            setup += (("run.dir", str(run)),)
        seen.add((setup, seeds))
        groups.setdefault(setup, []).append(_curve(run, history, x, metric, smooth))
    if not groups:
        raise ValueError("Name at least one run to plot.")
    axes, lines, labels = figure.add_subplot(), [], []
    for setup, curves in groups.items():
        start, end = max(xs[0] for xs, _ in curves), min(xs[-1] for xs, _ in curves)
        grid = np.unique(np.concatenate([xs for xs, _ in curves]).clip(min(start, end), end))
        values = np.array([np.interp(grid, *curve) for curve in curves])
        lines += axes.plot(grid, values.mean(0), marker="o" * (len(grid) == 1))
        labels.append(_label(setup, list(groups), len(curves)))
        if len(curves) > 1:
            color = lines[-1].get_color()
            axes.fill_between(grid, values.min(0), values.max(0), color=color, alpha=0.2, lw=0)
    axes.grid(alpha=0.3)
    legend = axes.legend(lines, labels, fontsize="small")
    for text in (axes.set_xlabel(x), axes.set_ylabel(metric), *legend.get_texts()):
        text.set_parse_math(False)
    if out:
        formats = [f".{name}" for name in figure.canvas.get_supported_filetypes()]
        if Path(out).suffix.lower() not in formats:
            raise ValueError(f"out must end in one of {', '.join(formats)}, but is {str(out)!r}.")
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out)
    return figure


def _setup(run: str | PathLike[str]) -> tuple[tuple[tuple[str, str], ...], str]:
    """The entries of a run's config that make it another experiment, and its seeds."""
    path = RunDirectory(run).config
    if not path.exists():
        raise FileNotFoundError(f"There is no run in {str(run)!r}.")
    try:
        config = dict(entries(json.loads(files.read_at_most(path, files.MAX_HEADER_BYTES))))
        seeds = f"{config['run.seed']} {list(map(config.get, _SEEDS))}"
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is no config of a run: {error!r}") from None
    paths = [path for path in config if path.startswith(_COMPARED) and path not in _SEEDS]
    return tuple((path, config[path]) for path in paths), seeds


def _curve(run: Any, history: list[dict[str, float]], x: str, metric: str, smooth: int) -> Any:
    known = {name for record in history for name in record}
    for name in {x, metric} - known:
        hint = suggest(name, known) if known else "It has no records yet."
        raise ValueError(f"The run {str(run)!r} has no metric {name!r}. {hint}")
    points = np.array([(record.get(x, np.nan), record.get(metric, np.nan)) for record in history])
    xs, ys = points[np.isfinite(points).all(1)].T
    if not len(xs):
        raise ValueError(f"The run {str(run)!r} has no finite {metric!r} against {x!r}.")
    window = np.ones(smooth)
    return xs, (np.convolve(ys, window) / np.convolve(np.ones_like(ys), window))[: len(ys)]


def _label(setup: Any, all_setups: list[Any], count: int) -> str:
    """The algorithm, the environment, and what tells this setup from others of those two."""

    def title(entries: Any) -> str:
        known = dict(entries)
        names = known["algorithm"], known.get("environment.env", "")
        return " ".join(name.rpartition(":")[2] for name in names).strip()

    rivals = [dict(other) for other in all_setups if title(other) == title(setup)]
    distinct = [
        f"{path.partition('.')[2]}={value}"
        for path, value in setup
        if any(rival.get(path) != value for rival in rivals)
    ]
    return ", ".join([title(setup), *distinct]) + (f" ({count} runs)" if count > 1 else "")
