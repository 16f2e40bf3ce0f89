"""The folder of a grid or a study, and the plan in it from which that can be resumed."""

import contextlib
import json
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import filelock

from alfcore.options import options_of
from alfcore.storage import UnreadableFileError, files
from alfcore.storage.forms import explaining_misfit
from alfcore.training import train
from alfcore.training.saving.config import as_text, differences
from alfcore.training.saving.directory import PLAN, RunDirectory
from alfcore.training.saving.references import NeedsCodeError

Kind = Literal["grid", "study"]
_HARMLESS = (
    "steps schedule_steps progress tensorboard trackers log_every checkpoint_every "
    "checkpoint_seconds save_replay allow_import compile debug device threads rank_timeout "
    "actor_resources actor_timeout"
)
"""The options of `train` that may change from one call to the next."""


def kind_of(path: str | PathLike[str]) -> Kind | None:
    """What the folder holds, if that is an experiment."""
    return _read(path)["kind"] if (RunDirectory(path).path / PLAN).is_file() else None


@contextlib.contextmanager
def holding(path: str | PathLike[str], kind: Kind, plan: dict[str, Any]) -> Iterator[Path]:
    """Lock the folder and write the plan. One that holds another experiment is refused."""
    directory = RunDirectory(path)
    if directory.has_checkpoint:
        raise FileExistsError(f"run_dir {directory.name!r} holds a single run. Choose another.")
    directory.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory.path / ".lock").acquire(1)
    except filelock.Timeout:
        raise FileExistsError(f"Another process is using run_dir {directory.name!r}.") from None
    with lock:
        plan = json.loads(json.dumps({"format": files.VERSION, "kind": kind} | plan))
        earlier = _read(path) if kind_of(path) else plan
        changed, known = differences(earlier, plan), options_of(train)
        for name, (was, now) in changed.items():
            option = name.partition(".run_options.")[2].partition(".")[0]
            # A plan that is older than an option does not list it.
            is_new = was is None and option in known and now == as_text(known[option].default)
            if not (option in _HARMLESS.split() or is_new or name in ("seeds", "trials")):
                raise FileExistsError(
                    f"run_dir {directory.name!r} holds another experiment: its {name} is {was}, "
                    f"and not {now}. Choose another."
                )
        if kind == "grid":  # so that a resume still finishes the earlier ones
            plan["seeds"] = list(dict.fromkeys([*earlier["seeds"], *plan["seeds"]]))
        files.write(directory.path / PLAN, f"{json.dumps(plan, indent=2)}\n".encode())
        yield directory.path


@contextlib.contextmanager
def reading(path: str | PathLike[str], kind: Kind) -> Iterator[dict[str, Any]]:
    """The plan, for a block that rebuilds what it describes."""
    if kind_of(path) != kind:
        raise FileNotFoundError(f"There is no {kind} in {str(path)!r}.")
    try:
        with explaining_misfit(repr(str(path))):
            yield _read(path)
    except NeedsCodeError as error:
        error.args = (f"Cannot resume {str(path)!r}: {error.args[0]}.",)
        error.add_note("Run the program that started it again, which finishes what is unfinished.")
        raise


def _read(path: str | PathLike[str]) -> dict[str, Any]:
    file = RunDirectory(path).path / PLAN
    try:
        plan: dict[str, Any] = json.loads(files.read_at_most(file, files.MAX_HEADER_BYTES))
        if plan["kind"] in ("grid", "study") and plan["format"] <= files.VERSION:
            return plan
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UnreadableFileError(f"{file} is no plan of an experiment: {error!r}") from None
    raise UnreadableFileError(f"{file} is from a later release of alfcore.")
