"""Which command has made a run, and from which commit."""

import contextlib
import shlex
import subprocess
import sys

_DESCRIBE = "git describe --always --dirty --abbrev=40 --exclude=*"


def origin() -> dict[str, str]:
    """The commit is that of the working directory, and ends in -dirty if files have changed."""
    found = {"command": shlex.join(sys.orig_argv)}
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # no git, or no repository
        result = subprocess.run(
            _DESCRIBE.split(), capture_output=True, text=True, timeout=5, check=True
        )
        found["commit"] = result.stdout.strip()
    return found
