"""The files of a run directory, and the lock on it."""

import itertools
import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import filelock

from alfcore.storage import UnreadableFileError, files
from alfcore.storage.shelf import Shelf
from alfcore.training import reporting
from alfcore.training.saving.config import Config
from alfcore.training.saving.settings import Which

# The workers of a process that was killed hold its lock for the moment that they outlive it.
_LOCK_SECONDS = 1.0
PLAN = "experiment.json"
"""The file that marks the folder of a grid or a study."""


class RunDirectory:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.name, self.path = str(path), Path(path).expanduser().absolute()
        self.config, self.metrics = self.path / "config.json", self.path / "metrics.jsonl"
        self.shelf = Shelf(self.path / "checkpoints" / "replay")

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.safetensors"

    @property
    def has_checkpoint(self) -> bool:
        return self.checkpoint("latest").exists() or self.checkpoint("previous").exists()

    def require_vacant(self) -> None:
        if (self.path / PLAN).exists():
            raise FileExistsError(f"run_dir {self.name!r} holds a grid or a study. Choose another.")
        if any(path.exists() for path in (self.config, self.metrics, self.checkpoint("best"))):
            raise FileExistsError(
                f"run_dir {self.name!r} holds a run already, or files of the same names, but "
                "no checkpoint to resume from. Choose another, or delete it."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the directory, and keep every other run out of it during the block."""
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"run_dir {self.name!r} is a file. Choose a directory.")
        self.checkpoint("latest").parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(_LOCK_SECONDS)
        except filelock.Timeout:
            raise FileExistsError(f"Another run is using run_dir {self.name!r}.") from None
        with lock:
            yield

    def load(self, which: Which) -> Any:
        path, previous = self.checkpoint(which), self.checkpoint("previous")
        # A crash came between two renames, or a copy of the directory is incomplete.
        if which == "latest" and not path.exists() and previous.exists():
            message = f"{path} is missing, so the checkpoint before it is loaded."
            warnings.warn(f"{message} That one has had less training, or none.", stacklevel=1)
            path = previous
        if not path.exists():
            what = f"{which} checkpoint" if self.has_checkpoint else "run"
            raise FileNotFoundError(f"There is no {what} in {self.name!r}.")
        try:
            return files.load(path)
        except UnreadableFileError as error:
            if path != previous and previous.exists():
                error.add_note(
                    "To use the checkpoint before it, pass --checkpoint previous to the command, "
                    'checkpoint="previous" to a function, or resume="previous" to train.'
                )
            raise

    def save(self, name: Literal["latest", "best", "rescued"], checkpoint: Any) -> None:
        previous = self.checkpoint("previous") if name == "latest" else None
        files.write(self.checkpoint(name), files.dumps(checkpoint), previous)
        if name == "latest":
            self.checkpoint("rescued").unlink(missing_ok=True)

    def write_config(self, config: Config) -> None:
        files.write(self.config, f"{json.dumps(config, indent=2)}\n".encode())

    def append(self, record: Mapping[str, float]) -> None:
        with files.explaining_failure(self.metrics), self.metrics.open("a", encoding="utf-8") as f:
            f.write(reporting.json_line(record))

    def rewind(
        self,
        which: Which,
        history: list[dict[str, float]],
        keeps_best: bool,
        replay_files: Collection[str],
    ) -> None:
        """Make `which` the latest checkpoint, and `history` all the metrics. Nothing is lost.

        `replay_files` are those that this checkpoint needs.
        """
        if which != "latest":
            chosen, aside = self.checkpoint(which).read_bytes(), self._new_folder("abandoned")
            files.write(
                aside / self.metrics.name,
                self.metrics.read_bytes() if self.metrics.exists() else b"",
            )
            for name in {"latest", "previous", "best", "rescued"} - {which}:
                if self.checkpoint(name).exists() and not (name == "best" and keeps_best):
                    files.rename(self.checkpoint(name), aside / self.checkpoint(name).name)
            files.write(self.checkpoint("latest"), chosen)
            self.shelf.hand_over(aside / self.shelf.folder.name, keep=replay_files)
        files.write(self.metrics, "".join(map(reporting.json_line, history)).encode())

    def clear(self) -> None:
        """Remove the files of a run that has not got past its start."""
        for path in (self.config, self.metrics, self.checkpoint("latest")):
            path.unlink(missing_ok=True)

    def _new_folder(self, stem: str) -> Path:
        folders = (self.path / f"{stem}-{number}" for number in itertools.count(1))
        (folder := next(folder for folder in folders if not folder.exists())).mkdir()
        return folder
