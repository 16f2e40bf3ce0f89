"""From C++ source to a loaded library, through the machine's compiler and a cache."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import filelock

_FLAGS = [
    "-std=c++17",
    "-O2",
    "-shared",
    "-fPIC",
    "-w",
    "-fopenmp-simd",
    "-fwrapv",
    "-fno-strict-aliasing",
]
_FLAGS += ["-fno-math-errno", "-fno-trapping-math", "-fno-exceptions"]
if platform.machine() == "x86_64":
    _FLAGS += ["-march=native", "-mprefer-vector-width=512"]


@functools.cache
def compiler() -> tuple[str, str] | None:
    """The command of a compiler like g++, and what it says of itself and of this processor."""
    for command in [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]:
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return command, _run([command, *_FLAGS, "-dM", "-E", "-x", "c++", "-"], "")
    return None


def start_loading(source: str, flag: str, cache: Path) -> Future[ctypes.CDLL]:
    """Load a library in the background. It is built with this further flag, if it is new."""
    pool = ThreadPoolExecutor(1)
    library = pool.submit(_load, source, flag, cache)
    pool.shutdown(wait=False)
    return library


def _load(source: str, flag: str, cache: Path) -> ctypes.CDLL:
    if not (found := compiler()):
        raise RuntimeError("there is no working C++ compiler")
    command, macros = found
    # g++ shares torch's pool of threads. Another OpenMP would start a pool of its own.
    has_threads = "omp parallel" in source and "__clang__" not in macros
    arguments = [command, *_FLAGS, flag, *["-fopenmp"] * has_threads]
    path = cache / f"{hashlib.sha256(f'{arguments}{macros}{source}'.encode()).hexdigest()}.so"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(path))
    cache.mkdir(parents=True, exist_ok=True)
    # Runs that start side by side want the same library. One builds it, and the others wait.
    with (
        filelock.FileLock(path.with_suffix(".lock")),
        tempfile.TemporaryDirectory(dir=cache) as folder,
    ):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
        _run([*arguments, "-o", str(draft := Path(folder, path.name)), "-x", "c++", "-"], source)
        draft.replace(path)
    return ctypes.CDLL(str(path))


def _run(arguments: list[str], source: str) -> str:
    # Apart from the terminal's signals: after Ctrl-C, a run ends its iteration and saves.
    result = subprocess.run(
        arguments, input=source, capture_output=True, text=True, check=False, process_group=0
    )
    if result.returncode:
        raise subprocess.CalledProcessError(result.returncode, result.stderr or arguments[0])
    return result.stdout
