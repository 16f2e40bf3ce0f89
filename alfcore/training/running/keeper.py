"""Keeps a run in its directory: its lock, its metrics and its checkpoints."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from alfcore.options.checking import suggest
from alfcore.storage import UnreadableFileError
from alfcore.storage.forms import explaining_misfit
from alfcore.training import reporting, trackers
from alfcore.training.ranks import Ranks
from alfcore.training.running.restoring import checkpoint_of, restore, weights_of
from alfcore.training.running.run import Run
from alfcore.training.saving.config import entries, make_config
from alfcore.training.saving.directory import RunDirectory
from alfcore.training.saving.saved import SavedRun
from alfcore.training.saving.settings import TrainConfig, Which


class ResumeWarning(UserWarning):
    """Warns that a resumed run differs from the one that was saved, and says how."""


class Checkpointer:
    """Writes a run's directory. Entering it takes the lock, and reads any run that is saved there.

    Every rank has one and calls it at the same moments. Only rank 0 writes.

    The weights come first: nothing else that cannot be written keeps them from being saved, and an
    error that ends the run leaves them in a file of their own.
    """

    def __init__(self, options: TrainConfig, ranks: Ranks) -> None:
        self._options, self._ranks = options, ranks
        self._directory, self._stack = RunDirectory(options.run_dir or ""), contextlib.ExitStack()
        self._which: Which = "latest" if options.resume in (None, "auto") else options.resume
        # The returns of self-play say nothing of how well it plays.
        evaluates = options.eval_every or (options.env and options.env.players == 2)
        self._best_by = options.best_by or f"{'eval' if evaluates else 'episode'}/return"
        self._best, self._deadline = -math.inf, math.inf
        self._saved: SavedRun | None = None
        self._shelved: set[str] = set()
        """The files of the replay that the latest checkpoint needs."""
        self._writers: list[reporting.Reporter] = [] if ranks.rank else [self._log]
        self._log_error: OSError | None = None
        self._checkpointed: float = math.inf
        """The steps of the latest checkpoint, once the run is under way."""

    def __enter__(self) -> Self:
        with self._stack:
            if not self._ranks.rank:
                self._stack.enter_context(self._directory.locked())
            self._ranks.gather(None)  # the others read only what rank 0 has locked
            self._open()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        with self._stack:
            # A second Ctrl-C asks to quit without saving.
            if error and not isinstance(error, KeyboardInterrupt) and not self._ranks.rank:
                self._rescue(error)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def is_behind(self) -> bool:
        """Whether the run has taken steps since its latest checkpoint."""
        return self._run.steps > self._checkpointed

    @property
    def saved_steps(self) -> int:
        """The steps of the run that was in the directory."""
        return self._saved.steps if self._saved else 0

    def with_saved_choices(self, options: TrainConfig) -> TrainConfig:
        """The options, with those that they leave open taken from the saved run."""
        saved = self._saved.config["run"] if self._saved else {}
        wait = saved.get("catch_up_steps")
        options.require_same_start(is_new=not saved, has_parent=wait is not None)
        if not saved:
            return options
        compile = saved["compile"] if options.compile == "auto" else options.compile
        schedule_steps = options.schedule_steps or saved["schedule_steps"]
        if wait is not None and not (options.init_from or self.saved_steps):
            raise ValueError("The run had not yet taken over its parent's policy. Give init_from.")
        wait = wait if options.catch_up_steps is None else options.catch_up_steps
        return replace(options, compile=compile, schedule_steps=schedule_steps, catch_up_steps=wait)

    def attach(self, run: Run, options: TrainConfig, parent: str | None) -> reporting.Reporter:
        """Bring the run to its saved state, or else save its start. Returns the reporter."""
        self._run, self._options = run, options
        parent = parent or (self._saved.config.get("parent") if self._saved else None)
        self._config = make_config(options, run.learner.data, self._ranks.size, parent)
        self._deadline = time.monotonic() + options.checkpoint_seconds
        if self._saved:
            self._take_up(self._saved)
            self._config["origin"] = self._saved.config.get("origin", {})
        self._ranks.gather(None)  # all have read before rank 0 writes
        if run.is_done:
            return self._report
        if not run.rank:
            self._writers += map(self._stack.enter_context, self._trackers())
        if not self._saved:
            self._stack.callback(self._clear_if_unused)
            self.save()
        if not run.rank:
            keeps_best = self._best > -math.inf
            self._directory.rewind(self._which, run.history, keeps_best, self._shelved)
            self._directory.write_config(self._config)
        self._checkpointed = run.steps
        return self._report

    def save(self) -> None:
        checkpoint = self._checkpoint()
        if not self._ranks.rank:
            self._save_latest(checkpoint)
        if self._log_error:
            self._log_error.add_note(f"The run is saved at step {self._run.steps:,}.")
            raise self._log_error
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
        else:
            directory.require_vacant()
        if len(set(self._ranks.gather(self._saved and self._saved.steps))) > 1:
            raise ValueError(
                f"The ranks see different runs in {directory.name}. They must share it."
            )

    def _trackers(self) -> Iterator[contextlib.AbstractContextManager[reporting.Reporter]]:
        names, path = self._options.trackers, self._directory.path
        settings = {k: v for k, v in entries(self._config) if not k.startswith("specs.")}
        if self._options.tensorboard or "tensorboard" in names:
            yield reporting.tensorboard_writer(path / "tensorboard", self._run.steps)
        if "mlflow" in names:
            yield trackers.mlflow_writer(path, settings)
        if "wandb" in names:
            yield trackers.wandb_writer(path, settings)

    def _take_up(self, saved: SavedRun) -> None:
        run = self._run
        with explaining_misfit(repr(self._directory.name)):
            self._shelved = _files_of(saved.contents.get("replay"))
            notes = restore(run, saved, self._config, self._options, self._directory.shelf)
            notes += self._read_history(saved)
        with contextlib.suppress(FileNotFoundError, UnreadableFileError), explaining_misfit("best"):
            best = self._directory.load("best")["record"]
            if self._which == "latest" or best["steps"] <= run.steps:  # or it is abandoned too
                self._best = self._score(best)
        if notes:
            lines = "".join(f"\n- {note}" for note in notes)
            self._warn(f"Resuming {self._directory.name} at step {run.steps:,}:{lines}")

    def _read_history(self, saved: SavedRun) -> list[str]:
        """Give the run its records, and say if some are missing."""
        path, last = self._directory.metrics, saved.contents["record"]
        history = [each for each in reporting.read_metrics(path) if each["steps"] <= saved.steps]
        lacks_last = bool(last) and not (history and history[-1]["steps"] >= last["steps"])
        # Older checkpoints do not count their records.
        is_short = len(history) < saved.contents.get("records", 0) or lacks_last
        self._run.history = [*history, last] if lacks_last else history
        if not is_short or len(self._run.history) == saved.contents.get("records"):
            return []
        return [f"{path.name} holds only {len(history)} of its records, so the curves have a gap"]

    def _save_latest(self, checkpoint: dict[str, Any]) -> None:
        shelf, before = self._directory.shelf, self._shelved
        buffer = self._run.learner.replay_buffer if self._options.save_replay else None
        try:
            replay = buffer.save(shelf) if buffer else None
            self._directory.save("latest", checkpoint | {"replay": replay})
        except OSError as error:
            if not buffer:
                raise
            shelf.keep_only(before)  # its new files may have filled the disk
            self._directory.save("latest", checkpoint | {"replay": (replay := None)})
            message = "The checkpoint is saved without the replay, which a resume would refill."
            warnings.warn(f"{message} {error.strerror}.", stacklevel=1)
        self._shelved, self._checkpointed = _files_of(replay), self._run.steps
        shelf.keep_only(before | self._shelved)

    def _rescue(self, error: BaseException) -> None:
        """Keep the weights alone. The rest may be halfway through an iteration."""
        if self._checkpointed == math.inf or not self._run.learner.iterations:
            return
        is_sound = all(weight.isfinite().all() for weight in self._run.algorithm.parameters())
        if self.is_behind and is_sound:
            with contextlib.suppress(OSError):  # which would hide the first error
                self._directory.save("rescued", weights_of(self._run, self._config))
                path = self._directory.checkpoint("rescued")
                error.add_note(f"The weights of step {self._run.steps:,} are saved in {path}.")

    def _log(self, record: Mapping[str, float]) -> None:
        try:
            self._directory.append(record)
        except OSError as error:  # it ends the run, but a checkpoint falls due first
            self._log_error, self._deadline = error, -math.inf

    def _checkpoint(self) -> dict[str, Any]:
        return checkpoint_of(self._run, self._config, self._options.callbacks)

    def _report(self, record: Mapping[str, float]) -> None:
        for write in self._writers:
            write(record)
        if self._ranks.gather(self._score(record) > self._best)[0]:
            self._best, checkpoint = self._score(record), self._checkpoint()
            try:
                if not self._ranks.rank:
                    self._directory.save("best", checkpoint)
            except OSError as error:
                warnings.warn(f"{error.strerror}, and training goes on.", stacklevel=1)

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
