"""Runs side by side, in worker processes, so that one cannot take the others down."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from alfcore import nest
from alfcore.experiments.setting import Setting
from alfcore.experiments.worker import LOG, RESULT
from alfcore.training import reporting
from alfcore.training.running import interrupts

_PROGRAM = "from alfcore.experiments.worker import main; raise SystemExit(main())"


@dataclass(frozen=True)
class Outcome:
    """How one run of an experiment has ended.

    Attributes:
        run_dir: Its directory, which also holds all that it printed, in output.log.
        steps: The steps that it has taken.
        score: The mean return of its closing evaluation. None if it failed, or had no environment.
        error: Why it failed, or None.
    """

    run_dir: Path
    steps: int = 0
    score: float | None = None
    error: str | None = None


class Job(NamedTuple):
    setting: Setting
    folder: Path
    should_stop: Callable[[Mapping[str, float]], bool] = lambda _: False
    """It sees each record of the run."""
    finish: Callable[[Outcome], Any] = lambda _: None

    def earlier_outcome(self) -> Outcome | None:
        """That of the run in the folder, if it is finished."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            result = json.loads((self.folder / RESULT).read_bytes())
            if result["total_steps"] >= self.setting.of_run("steps"):
                return Outcome(self.folder, result["steps"], result.get("score"))
        return None


class Pool:
    """Runs jobs on the cores that there are. All callbacks are called one at a time."""

    def __init__(self, size: int | None, report: reporting.Reporter) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._size, self._report = size or cores or 1, report
        self._threads = max((cores or 1) // self._size, 1)
        self._lock, self._is_ending = threading.RLock(), False
        self._processes: dict[subprocess.Popen[bytes], int | None] = {}
        """Those that are running, each with the signal that it has been sent."""
        self._idle: list[subprocess.Popen[bytes]] = []
        self._steps: dict[Path, float] = {}
        self._warnings: set[str] = set()

    def run(self, jobs: Iterable[Job]) -> list[Outcome]:
        """The outcomes, in the order of `jobs`, each of which is taken only once a core is free."""
        numbered, outcomes = enumerate(jobs), dict[int, Outcome]()

        def work() -> None:
            while True:
                with self._lock:
                    if self._is_ending or (taken := next(numbered, None)) is None:
                        return
                number, job = taken
                outcome = job.earlier_outcome() or self._run_in_process(job)
                with self._lock:
                    if not (outcome.error and self._is_ending):
                        outcomes[number] = outcome
                        self._progress(job, {"steps": job.setting.of_run("steps")})
                        job.finish(outcome)

        with interrupts.deferred_signals() as signals, ThreadPoolExecutor(self._size) as threads:
            workers = [threads.submit(work) for _ in range(self._size)]
            try:
                while wait(workers, 0.1).not_done:
                    if signals or any(each.done() and each.exception() for each in workers):
                        self._end(signal.SIGTERM)
            except BaseException:  # a second Ctrl-C
                self._end(getattr(signal, "SIGKILL", signal.SIGTERM))
                raise
        if signals:
            interrupts.deliver(signals[0])
        for each in workers:
            each.result()
        return [outcomes[number] for number in sorted(outcomes)]

    def _end(self, number: int) -> None:
        with self._lock:
            self._is_ending = True
            for process, last_signal in self._processes.items():
                if last_signal != number:  # a repeat could cut its cleaning up short
                    process.send_signal(number)
                    self._processes[process] = number

    def _run_in_process(self, job: Job) -> Outcome:
        start = pickle.dumps((sys.path, sys.orig_argv, job.folder, self._threads))
        # The caller's script may have registered the environment's id.
        ids = [source for source in nest.flatten(job.setting.env) if isinstance(source, str)]
        specs = [gymnasium.registry[name] for name in ids if name in gymnasium.registry]
        start += cloudpickle.dumps((job.setting, specs))
        job.folder.mkdir(parents=True, exist_ok=True)
        process, kind, error = self._free_worker(job.folder / LOG), None, None
        incoming: Any = process.stdout
        outgoing: Any = process.stdin
        try:
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
                answer = start
                while outgoing.write(answer):
                    outgoing.flush()
                    if kind == "done":
                        break
                    kind, content = pickle.load(incoming)
                    error = content if kind == "error" else error
                    answer = pickle.dumps(self._answer(job, kind, content))
        finally:
            if kind == "done":
                self._idle.append(process)
            else:
                self._dismiss(process)
        status = f"Its process ended with status {process.returncode}."
        failure = Outcome(job.folder, int(self._steps.get(job.folder, 0)), error=error or status)
        return job.earlier_outcome() or failure

    def _free_worker(self, log: Path) -> subprocess.Popen[bytes]:
        with self._lock, log.open("ab") as file:
            if self._idle:
                return self._idle.pop()
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
            # Apart from the terminal's signals, so that Ctrl-C reaches it only through `_end`.
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM], **pipes, start_new_session=True
            )
            self._processes[process] = None
            return process

    def _dismiss(self, process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(BrokenPipeError), process:  # which closes its pipes
            pass
        process.wait()
        with self._lock:
            del self._processes[process]

    def close(self) -> None:
        with ThreadPoolExecutor(self._size) as threads:  # as each takes a while to end
            list(threads.map(self._dismiss, self._idle))
        self._idle.clear()

    def _answer(self, job: Job, kind: str, content: Any) -> bool:
        with self._lock:
            if kind == "warning" and content not in self._warnings:
                self._warnings.add(content)
                warnings.warn(f"{job.folder}: {content}", stacklevel=1)
            if kind == "record":
                self._progress(job, content)
                return job.should_stop(content)
        return False

    def _progress(self, job: Job, record: Mapping[str, float]) -> None:
        self._steps[job.folder] = min(record["steps"], job.setting.of_run("steps"))
        self._report({"steps": sum(self._steps.values())})


@contextlib.contextmanager
def pool_for(total_steps: int, size: int | None, shows_progress: bool) -> Iterator[Pool]:
    silent = contextlib.nullcontext(lambda _: None)
    display = reporting.progress_display(total_steps) if shows_progress else silent
    with display as report, contextlib.closing(Pool(size, report)) as pool:
        yield pool
