"""Keeps a run in its directory: takes it up from there, and writes its metrics and checkpoints."""

import contextlib
import math
import time
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

from alfcore.environments.base import NotResumableError
from alfcore.options import suggest
from alfcore.seeding import derive_seed
from alfcore.storage import UnreadableFileError
from alfcore.training import reporting
from alfcore.training.ranks import Ranks
from alfcore.training.run import Run
from alfcore.training.saving.config import differences, make_config
from alfcore.training.saving.directory import RunDirectory, Which
from alfcore.training.saving.references import NeedsCodeError, describe, rebuild
from alfcore.training.saving.saved import SavedRun
from alfcore.updates.schedules import dials_of

# Changing these leaves the weights as they would have been.
_HARMLESS = ("run.progress", "environment.seed", "environment.timeout", "specs.")
_SAME_EPISODES = ("environment.workers", "environment.start_method")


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
        self._best_by = options.best_by or f"{'eval' if options.eval_every else 'episode'}/return"
        self._best, self._deadline = -math.inf, math.inf
        self._saved: SavedRun | None = None
        self._replay: dict[str, Any] | None = None
        """What the latest checkpoint says of the replay."""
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
        options.horizon = run.horizon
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
            shelf, before = self._directory.shelf, self._replay
            self._replay = (
                self._run.learner.save_replay(shelf) if self._options.save_replay else None
            )
            self._directory.save("latest", checkpoint | {"replay": self._replay})
            shelf.keep_only({name for r in (before, self._replay) if r for name in r["files"]})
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
            options.horizon = options.horizon or saved["horizon"]
            options.compile = saved["compile"] if options.compile == "auto" else options.compile
        else:
            directory.require_vacant()
        if len(set(self._ranks.gather(self._saved and self._saved.steps))) > 1:
            raise ValueError(
                f"The ranks see different runs in {directory.name}. They must share it."
            )

    def _take_up(self, saved: SavedRun) -> None:
        run, state = self._run, saved.contents["state"]
        saved.agent(run.algorithm)
        changed = differences(saved.config, self._config)
        changed = {path: pair for path, pair in changed.items() if not path.startswith(_HARMLESS)}
        notes = [f"{path} was {was}, and is {now}" for path, (was, now) in changed.items()]
        # What a callback has ended stays ended, until the call asks for something else.
        run.is_stopped = (
            saved.contents["is_stopped"] and not {"run.steps", "run.callbacks"} & changed.keys()
        )
        if saved.steps < run.total_steps and not run.is_stopped:
            notes += self._continue_episodes(state["ranks"], list(changed))
        run.load_state_dict(state)
        self._replay = saved.contents.get("replay")
        if run.learner.ring is not None and run.steps and not run.is_done:
            notes += self._restore_replay()
        notes += self._restore_callbacks_work(saved.contents, list(changed))
        records = reporting.read_metrics(self._directory.metrics)
        run.history = [record for record in records if record["steps"] <= run.steps]
        if not run.is_done and run.total_steps > run.horizon:
            dials = dials_of(run.algorithm).items()
            ends = [f"{name} at {d.setting(1.0):g}" for name, d in dials if callable(d.setting)]
            notes += [
                f"schedules end at step {run.horizon:,} and then hold {', '.join(ends)}; to "
                f"stretch them, give horizon={run.total_steps} or --horizon {run.total_steps}"
            ] * bool(ends)
        with contextlib.suppress(FileNotFoundError, UnreadableFileError):
            best = self._directory.load("best")["record"]
            if self._which == "latest" or best["steps"] <= run.steps:  # or it is abandoned too
                self._best = self._score(best)
        if notes:
            lines = "".join(f"\n- {note}" for note in notes)
            self._warn(f"Resuming {self._directory.name} at step {run.steps:,}:{lines}")

    def _continue_episodes(self, states: list[Any], changed: list[str]) -> list[str]:
        run, obstacle = self._run, None
        try:
            if len(states) != self._ranks.size:
                raise NotResumableError("the number of ranks has changed")
            is_known = "environment" not in changed  # or one of the two has no recipe
            for path in changed:
                if is_known and path.startswith("environment.") and path not in _SAME_EPISODES:
                    raise NotResumableError(f"{path} has changed")
            run.collector.load_state_dict(states[run.rank]["collector"])
        except NotResumableError as error:
            obstacle = str(error)
            run.collector.env.seed(derive_seed(self._options.seed, run.rank, self._saved.steps))  # type: ignore[union-attr]
            run.collector.restart()
        obstacles = dict.fromkeys(filter(None, self._ranks.gather(obstacle)))
        return [f"new episodes start, so it is not exactly the same run: {o}" for o in obstacles]

    def _restore_replay(self) -> list[str]:
        run, replay = self._run, self._replay if self._options.save_replay else None
        try:
            if run.learner.load_replay(replay, self._directory.shelf, run.collector.example()):
                return []
        except (UnreadableFileError, FileNotFoundError) as error:
            error.add_note(
                "To go on without the replay, give save_replay=False or --no-save-replay."
            )
            raise
        why = "its rows have changed" if replay else "it was left out"
        return [f"the replay starts empty, as {why}; updates wait for it to fill"]

    def _restore_callbacks_work(self, contents: dict[str, Any], changed: list[str]) -> list[str]:
        """Their own state, and the scheduled options that they have assigned."""
        notes, callbacks, dials = [], self._stateful_callbacks(), dials_of(self._run.algorithm)
        for name, state in contents["callbacks"].items():
            if name in callbacks:
                callbacks[name].load_state_dict(state)
            else:
                notes.append(f"no callback takes up the saved state of {name}")
        for name, setting in contents["assigned"].items():
            try:
                if f"options.{name}" not in changed:
                    dials[name].setting, dials[name].is_reassigned = rebuild(setting, False), True
            except NeedsCodeError:
                notes.append(f"{name} was assigned a function, which is not restored")
        return notes

    def _stateful_callbacks(self) -> dict[str, Any]:
        """By class, and by number among those of their class."""
        stateful = [
            callback for callback in self._options.callbacks if hasattr(callback, "state_dict")
        ]
        kinds = [type(callback).__name__ for callback in stateful]
        return {f"{kind} {kinds[: i + 1].count(kind)}": stateful[i] for i, kind in enumerate(kinds)}

    def _checkpoint(self) -> dict[str, Any]:
        run, dials = self._run, dials_of(self._run.algorithm)
        return {
            "config": self._config,
            "state": run.state_dict(),
            "is_stopped": run.is_stopped,
            "record": run.metrics if run.history else {},
            "assigned": {n: describe(d.setting) for n, d in dials.items() if d.is_reassigned},
            "callbacks": {n: c.state_dict() for n, c in self._stateful_callbacks().items()},
        }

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
