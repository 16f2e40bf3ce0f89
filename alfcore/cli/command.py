"""Choosing a subcommand, and turning errors into messages."""

import os
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import gymnasium

from alfcore.cli import train
from alfcore.options import suggest

_COMMANDS = {"train": train.main}
_PACKAGE = Path(__file__).parent.parent


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if os.getcwd() not in sys.path:  # as `python -m` has it, so that "module:factory" is found
        sys.path.insert(0, os.getcwd())
    if name == "--version":
        print(f"alfcore {version('alfcore')}")
        return 0
    if name in ("", "-h", "--help"):
        print("usage: alfcore [--version] COMMAND ...\n\ncommands:")
        for known, command in _COMMANDS.items():
            print(f"  {known:8}{command.__doc__}")
        return 0 if name else 2
    try:
        if name not in _COMMANDS:
            raise ValueError(f"There is no command {name!r}. {suggest(name, _COMMANDS)}")
        return _COMMANDS[name](rest)
    except KeyboardInterrupt:
        print("alfcore: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if "--debug" in rest or not _explains_itself(error):
            raise
        print("alfcore: error:", error, *getattr(error, "__notes__", ()), file=sys.stderr)
        return 1


def _explains_itself(error: Exception) -> bool:
    """Whether this is a message for the user, and not a fault in code that needs its traceback."""
    if isinstance(error, gymnasium.error.Error | ModuleNotFoundError | OSError):
        return True
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return Path(origin.filename).is_relative_to(_PACKAGE) and (origin.line or "").startswith(
        "raise"
    )
