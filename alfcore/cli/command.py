"""Choosing a subcommand, and turning errors into messages."""

import contextlib
import os
import re
import shlex
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium

from alfcore import __version__
from alfcore.cli import experiments, saved, train
from alfcore.options.checking import suggest
from alfcore.storage.forms import is_deliberate
from alfcore.training.saving.references import NeedsCodeError

_COMMANDS = {
    "train": train.main,
    "resume": saved.resume,
    "eval": saved.evaluate,
    "record": saved.record,
    "play": saved.play,
    "plot": saved.plot,
    "compare": experiments.compare,
    "tune": experiments.tune,
    "export": saved.export,
}
_ALLOCATION_FAILURE = re.compile("DefaultCPUAllocator|out of memory|size calculation overflowed")
_LESS_MEMORY = "\nThere is not enough memory. Lower --num-envs, --batch-size or --hidden-sizes."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if os.getcwd() not in sys.path:  # as `python -m` has it, so that "module:factory" is found
        sys.path.insert(0, os.getcwd())
    if name == "--version":
        print(f"alfcore {__version__}")
        return 0
    if name in ("", "-h", "--help"):
        print("usage: alfcore [--version] COMMAND ...\n\ncommands:")
        for known, command in _COMMANDS.items():
            print(f"  {known:8}{command.__doc__}")
        return 0 if name else 2
    try:
        if name not in _COMMANDS:
            raise ValueError(f"There is no command {name!r}. {suggest(name, _COMMANDS)}")
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _COMMANDS[name](rest)
    except NeedsCodeError as error:
        allowed = shlex.join(["alfcore", name, *rest, "--allow-import"])
        remedy = f"If you trust it, run: {allowed}"
        if not error.is_importable:
            remedy = "\n".join(["This needs Python.", *getattr(error, "__notes__", ())])
        _say(f"error: {error}\n{remedy}")
        return 1
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    except Exception as error:
        if "--debug" in rest or not (_explains_itself(error) or _is_out_of_memory(error)):
            raise
        advice = [] if _explains_itself(error) else [_LESS_MEMORY]
        _say("error:", error, *advice, *getattr(error, "__notes__", ()))
        return 1


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say(f"warning: {message}")


def _say(*words: object) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not end the run that warns
        print("alfcore:", *words, file=sys.stderr)


def _is_out_of_memory(error: Exception) -> bool:
    # On the CPU, torch raises a plain RuntimeError.
    is_torchs = isinstance(error, RuntimeError) and _ALLOCATION_FAILURE.search(str(error))
    return bool(is_torchs) or isinstance(error, MemoryError)


def _explains_itself(error: Exception) -> bool:
    """Whether this is a message for the user, and not a fault in code that needs its traceback."""
    is_from_outside = isinstance(error, gymnasium.error.Error | ModuleNotFoundError | OSError)
    return is_from_outside or is_deliberate(error)
