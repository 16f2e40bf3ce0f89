"""A process that makes runs. It talks to a `jobs.Pool` over its standard input and output."""

import contextlib
import json
import os
import pickle
import signal
import sys
import traceback
import warnings
from pathlib import Path
from typing import IO, Any

import filelock
import gymnasium
import torch

from alfcore.experiments.setting import Setting
from alfcore.storage import files
from alfcore.training import Run, evaluate, train
from alfcore.training.acting.evaluation import EVAL_SEED_OFFSET

RESULT, LOG = "result.json", "output.log"


class Channel:
    """Messages to the process that has started this one, and its answers."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def ask(self, kind: str, content: Any) -> bool:
        """Whether the answer is to stop. If nobody is left to answer, the run saves and ends."""
        try:
            pickle.dump((kind, content), self._outgoing)
            self._outgoing.flush()
            return bool(pickle.load(self._incoming))
        except (OSError, EOFError):
            signal.raise_signal(signal.SIGTERM)
            return False

    def __call__(self, run: Run) -> None:
        if self.ask("record", run.metrics):
            run.stop()

    def warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"warning: {message}", file=sys.stderr)
        self.ask("warning", str(message))


def complete(setting: Setting, folder: Path, channel: Channel) -> None:
    """Start or continue the run, and write its result."""
    callbacks = [*setting.of_run("callbacks"), channel]
    setting = setting.with_options(
        run_dir=folder, resume="auto", progress=False, callbacks=callbacks
    )
    with contextlib.ExitStack() as stack:
        algorithm, env = setting.build(stack)
        run = train(algorithm, env, **setting.run_options)
        result: dict[str, Any] = {"total_steps": run.total_steps, "steps": run.steps}
        if env:
            episodes, seed = setting.of_run("eval_episodes"), setting.of_run("seed")
            result["score"] = evaluate(
                algorithm, env, episodes, seed=seed + EVAL_SEED_OFFSET
            ).mean_return
    files.write(folder / RESULT, json.dumps(result).encode())


def main() -> int:
    """Take one run after another, which spares the later ones the imports. An error ends it."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    channel = Channel(incoming, outgoing)
    warnings.showwarning = channel.warn
    try:
        while incoming.peek(1):
            path, sys.orig_argv[:], folder, threads = pickle.load(incoming)
            sys.path[:] = path or sys.path
            _print_to(folder / LOG)
            torch.set_num_threads(min(threads, torch.get_num_threads()))
            setting, specs = pickle.load(incoming)
            gymnasium.registry.update({spec.id: spec for spec in specs})
            # The worker of an experiment that was killed may still be saving this run.
            with filelock.FileLock(folder / ".worker.lock"):
                complete(setting, folder, channel)
            channel.ask("done", None)
    except Exception as error:
        traceback.print_exc()
        channel.ask("error", f"{type(error).__name__}: {error}")
        return 1
    return 0


def _print_to(log: Path) -> None:
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
