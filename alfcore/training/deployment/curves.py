"""The curves of saved runs, and which of the runs differ only in their seeds."""

import json
import os
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alfcore.options.checking import suggest
from alfcore.storage import files
from alfcore.training.reporting import read_metrics
from alfcore.training.saving.config import as_its_learner, entries
from alfcore.training.saving.directory import RunDirectory

Setup = tuple[tuple[str, str], ...]
"""The entries of a config that make a run another experiment, by their paths."""

_SEEDS = ("options.seed", "environment.seed", "run.seed")
_COMPARED: tuple[str, ...] = ("algorithm", "options.", "assigned.", "environment", "machine.ranks")
_COMPARED += ("run.schedule_steps", "run.data", "run.offline_steps", "run.catch_up_steps")
_COMPARED += ("run.init_from", "run.autocast")
_TASK = ("environment.env", "environment.env_kwargs")


class Curve(NamedTuple):
    xs: np.ndarray
    ys: np.ndarray

    def first_at(self, threshold: float) -> float:
        """Where it first reaches the threshold, or infinity."""
        return float(self.xs[self.ys >= threshold].min(initial=np.inf))


class SavedCurves:
    """The config and the metrics of a run. Its checkpoints are not read.

    Attributes:
        task: Its environment, with the arguments of that.
    """

    def __init__(self, run_dir: str | PathLike[str]) -> None:
        self.name, directory = str(run_dir), RunDirectory(run_dir)
        if not directory.config.exists():
            raise FileNotFoundError(f"There is no run in {self.name!r}.")
        try:
            text = files.read_at_most(directory.config, files.MAX_HEADER_BYTES)
            config = dict(entries(as_its_learner(json.loads(text))))
            self.algorithm, total = config["algorithm"].rpartition(":")[2], int(config["run.steps"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{directory.config} is no config of a run: {error!r}") from None
        self.seeds = tuple(map(config.get, _SEEDS))
        self.setup = {
            k: v for k, v in config.items() if k.startswith(_COMPARED) and k not in _SEEDS
        }
        if parent := self.setup.get("run.init_from"):  # each seed may have its own
            self.setup["run.init_from"] = re.sub(r"seed-\d+", "seed-*", parent)
        source = config.get("environment.env", "")
        self.env = source.rpartition(":")[2]
        # An id is the same with or without its package. A factory needs its module.
        name = self.env if re.search(r"-v\d+$", source) else source
        arguments = {k: v for k, v in self.setup.items() if k.startswith(_TASK[1])}
        given = [
            f"{k.rpartition('.')[2]}={v}" for k, v in arguments.items() if v not in ("None", "")
        ]
        self.task = name + f"({', '.join(given)})" * bool(given)
        self.history = read_metrics(directory.metrics)
        self.metrics = dict.fromkeys(name for record in self.history for name in record)
        self.is_finished = bool(self.history) and self.history[-1]["steps"] >= total

    def require_finite_end(self, metric: str) -> None:
        """An earlier value must not stand in for that of a run which has diverged."""
        values = [record[metric] for record in self.history if metric in record]
        if values and not np.isfinite(values[-1]):
            raise ValueError(f"The last {metric!r} of the run {self.name!r} is {values[-1]}.")

    def curve(self, x: str, metric: str, smooth: int = 1) -> Curve:
        """Each point is the mean of `smooth` records."""
        for name in {x, metric} - self.metrics.keys():
            hint = suggest(name, self.metrics) if self.metrics else "It has no records yet."
            if name == "episode/return" and self.metrics:
                hint = "It has finished no episode. To score a run from data, use eval with --env."
            raise ValueError(f"The run {self.name!r} has no metric {name!r}. {hint}")
        points = np.array(
            [(each.get(x, np.nan), each.get(metric, np.nan)) for each in self.history], float
        )
        xs, ys = points[np.isfinite(points).all(1)].T
        if not len(xs):
            raise ValueError(f"The run {self.name!r} has no finite {metric!r} against {x!r}.")
        window = np.ones(smooth)
        return Curve(
            xs, (np.convolve(ys, window) / np.convolve(np.ones_like(ys), window))[: len(ys)]
        )


def run_directories(paths: Sequence[str | PathLike[str]]) -> list[str | PathLike[str]]:
    """Each path that is a run or holds none, and the runs in the others. None comes twice."""
    found: list[str | PathLike[str]] = []
    for path in paths:
        inside = _runs_in(Path(path).expanduser())
        found += inside or [Path(path)]
    return list({os.path.realpath(run): run for run in found}.values())


def usual_metric(runs: Sequence[SavedCurves]) -> str:
    if all("eval/return" in run.metrics for run in runs):
        return "eval/return"
    names = [name for run in runs for name in run.metrics]
    losses = (name for name in names if "/loss/" in name)  # as after training on data alone
    return "episode/return" if "episode/return" in names else next(losses, "episode/return")


def grouped(runs: Sequence[SavedCurves], across_tasks: bool) -> dict[str, list[SavedCurves]]:
    """The runs that differ only in their seeds, or also in their tasks, under a label each."""
    groups: dict[Setup, list[SavedCurves]] = {}
    for run in runs:
        setup = tuple(
            (k, v) for k, v in run.setup.items() if not (across_tasks and k.startswith(_TASK))
        )
        # A run that repeats a seed differs in something that no config shows, such as its code.
        for place in (str(Path(run.name).parent), run.name):
            if any((x.seeds, x.task) == (run.seeds, run.task) for x in groups.get(setup, ())):
                setup = (*(entry for entry in setup if entry[0] != "run.dir"), ("run.dir", place))
        groups.setdefault(setup, []).append(run)
    titles = {
        setup: first.algorithm if across_tasks else f"{first.algorithm} {first.env}".strip()
        for setup, [first, *_] in groups.items()
    }
    labelled = {}
    for setup, members in groups.items():
        rivals = [dict(other) for other in groups if titles[other] == titles[setup]]
        own = [(k, v) for k, v in setup if any(rival.get(k) != v for rival in rivals)]
        label = ", ".join([titles[setup], *(f"{k.partition('.')[2] or k}={v}" for k, v in own)])
        labelled[f"{label} in {members[0].name}" if label in labelled else label] = members
    return labelled


def aligned(
    curves: Sequence[Curve], most_points: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A grid over the stretch that all curves cover, and their values there, `[curves, points]`."""
    start, end = max(xs[0] for xs, _ in curves), min(xs[-1] for xs, _ in curves)
    grid = np.unique(np.concatenate([xs for xs, _ in curves]).clip(min(start, end), end))
    if most_points and len(grid) > most_points:
        grid = np.linspace(grid[0], grid[-1], most_points)
    return grid, np.array([np.interp(grid, *curve) for curve in curves])


def _runs_in(folder: Path) -> list[Path]:
    if any((folder / name).exists() for name in ("config.json", "metrics.jsonl")):
        return [folder]
    inner = [path for path in folder.glob("*") if path.is_dir() and not path.is_symlink()]
    inner.sort(key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))
    runs = [run for path in inner for run in _runs_in(path)]
    # A run of a grid that has failed at its start leaves only its log.
    return runs or [folder] * (folder / "output.log").exists()
