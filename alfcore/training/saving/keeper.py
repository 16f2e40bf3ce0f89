"""Keeps a run in its directory: its lock, its metrics and its checkpoints."""

import contextlib
import math
import time
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

from alfcore.options import suggest
from alfcore.storage import UnreadableFileError
from alfcore.storage.forms import explaining_misfit
from alfcore.training import reporting
from alfcore.training.ranks import Ranks
from alfcore.training.run import Run
from alfcore.training.saving.config import make_config
from alfcore.training.saving.directory import RunDirectory, Which
from alfcore.training.saving.restoring import checkpoint_of, restore
from alfcore.training.saving.saved import SavedRun


class ResumeWarning(UserWarning):
    """A resumed run differs from the one that was saved, or cannot be quite the same run."""


class Keeper:
    """Entering takes the directory's lock, and settles the `options` that a saved run decides.

    Every rank has one and calls it at the same moments. Only rank 0 writes.
    """

    def __init__(self, options: SimpleNamespace, ranks: Ranks) -> None:
        self._options, self._ranks = options, ranks
        self._directory, self._stack = RunDirectory(options.run_dir), contextlib.ExitStack()
        self._which: Which = "latest" if options.resume in (None, "auto") else options.resume
        # The returns of self-play say nothing of how well it plays.
        evaluates = options.eval_every or (options.env and options.env.players == 2)
        self._best_by = options.best_by or f"{'eval' if evaluates else 'episode'}/return"
        self._best, self._deadline = -math.inf, math.inf
        self._saved: SavedRun | None = None
        self._shelved: set[str] = set()
        """The files of the replay that the latest checkpoint needs."""
        self._writers: list[reporting.Reporter] = [] if ranks.rank else [self._directory.append]

    def __enter__(self) -> Self:
        with self._stack:
            if not self._ranks.rank:
                self._stack.enter_context(self._directory.locked())
            self._ranks.gather(None)  # the others read only what rank 0 has locked
            self._open()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.close()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def attach(self, run: Run) -> reporting.Reporter:
        """Bring the run to its saved state, or else save its start. Returns the reporter."""
        self._run, options = run, self._options
        options.schedule_steps = run.schedule_steps
        self._config = make_config(options, self._ranks.size)
        self._deadline = time.monotonic() + options.checkpoint_seconds
        if self._saved:
            self._take_up(self._saved)
        self._ranks.gather(None)  # all have read before rank 0 writes
        if run.is_done:
            return self._report
        if options.tensorboard and not run.rank:
            writer = reporting.tensorboard_writer(self._directory.path / "tensorboard", run.steps)
            self._writers.append(self._stack.enter_context(writer))
        if not self._saved:
            self._stack.callback(self._clear_if_unused)
            self.save()
        if not run.rank:
            self._directory.rewind(self._which, run.history, keeps_best=self._best > -math.inf)
            self._directory.write_config(self._config)
        return self._report

    def save(self) -> None:
        checkpoint = self._checkpoint()
        if not self._ranks.rank:
            shelf, before = self._directory.shelf, self._shelved
            replay = self._run.learner.save_replay(shelf) if self._options.save_replay else None
            self._directory.save("latest", checkpoint | {"replay": replay})
            self._shelved = _files_of(replay)
            shelf.keep_only(before | self._shelved)
        self._deadline = time.monotonic() + self._options.checkpoint_seconds
        seen = {name for record in self._run.history for name in record}
        if self._run.is_done and self._options.best_by and self._best_by not in seen:
            self._warn(f"No record had best_by={self._best_by!r}. {suggest(self._best_by, seen)}")

    def _open(self) -> None:
        directory, options = self._directory, self._options
        if directory.has_checkpoint and not options.resume:
            raise FileExistsError(
                f"run_dir {directory.name!r} holds a run already. Choose another, or continue "
                f'it with resume="auto" or: alfcore resume {directory.name}'
            )
        if directory.has_checkpoint or options.resume not in (None, "auto"):
            self._saved = SavedRun(directory.load(self._which), repr(directory.name))
            saved = self._saved.config["run"]
            options.schedule_steps = options.schedule_steps or saved["schedule_steps"]
            options.compile = saved["compile"] if options.compile == "auto" else options.compile
        else:
            directory.require_vacant()
        if len(set(self._ranks.gather(self._saved and self._saved.steps))) > 1:
            raise ValueError(
                f"The ranks see different runs in {directory.name}. They must share it."
            )

    def _take_up(self, saved: SavedRun) -> None:
        run = self._run
        with explaining_misfit(repr(self._directory.name)):
            self._shelved = _files_of(saved.contents.get("replay"))
            notes = restore(run, saved, self._config, self._options, self._directory.shelf)
        records = reporting.read_metrics(self._directory.metrics)
        run.history = [record for record in records if record["steps"] <= run.steps]
        with contextlib.suppress(FileNotFoundError, UnreadableFileError), explaining_misfit("best"):
            best = self._directory.load("best")["record"]
            if self._which == "latest" or best["steps"] <= run.steps:  # or it is abandoned too
                self._best = self._score(best)
        if notes:
            lines = "".join(f"\n- {note}" for note in notes)
            self._warn(f"Resuming {self._directory.name} at step {run.steps:,}:{lines}")

    def _checkpoint(self) -> dict[str, Any]:
        return checkpoint_of(self._run, self._config, self._options.callbacks)

    def _report(self, record: Mapping[str, float]) -> None:
        for write in self._writers:
            write(record)
        if self._ranks.gather(self._score(record) > self._best)[0]:
            self._best, checkpoint = self._score(record), self._checkpoint()
            if not self._ranks.rank:
                self._directory.save("best", checkpoint)

    def _score(self, record: Mapping[str, float]) -> float:
        sign = 1 if self._options.best_is == "highest" else -1
        return sign * record.get(self._best_by, -sign * math.inf)

    def _clear_if_unused(self) -> None:
        """A run that fails at once should not block its next attempt."""
        if not self._run.learner.iterations and not self._ranks.rank:
            self._directory.clear()

    def _warn(self, message: str) -> None:
        if not self._ranks.rank:
            warnings.warn(message, ResumeWarning, stacklevel=1)


def _files_of(replay: Mapping[str, Any] | None) -> set[str]:
    return set(replay["files"] if replay else ())
