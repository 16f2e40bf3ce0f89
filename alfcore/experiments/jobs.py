"""Runs side by side, in worker processes, so that one cannot take the others down."""

import contextlib
import json
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from alfcore.environments.naming import registered_specs
from alfcore.experiments.processes import KILL, LocalProcess, RemoteProcess
from alfcore.experiments.setting import Setting
from alfcore.experiments.worker import LOG, RESULT
from alfcore.training import reporting
from alfcore.training.distributed.cluster import Cluster, connected
from alfcore.training.running import interrupts

Process = LocalProcess | RemoteProcess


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

    def __init__(
        self, size: int | None, report: reporting.Reporter, cluster: Cluster | None = None
    ) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._size, self._report, self._cluster = size or cores or 1, report, cluster
        self._threads = 1 if cluster else max((cores or 1) // self._size, 1)
        self._lock, self._is_ending = threading.RLock(), False
        self._processes: dict[Process, int | None] = {}
        """Those that are running, each with the signal that it has been sent."""
        self._idle: list[Process] = []
        self._steps: dict[Path, float] = {}
        self._warnings: set[str] = set()

    def run(self, jobs: Iterable[Job]) -> list[Outcome]:
        """The outcomes, in the order of `jobs`, each of which is taken only once a core is free."""
        numbered, outcomes = enumerate(jobs), dict[int, Outcome]()

        def work() -> None:
            while True:
                with self._lock:
                    if self._is_ending or (taken := next(numbered, None)) is None:
                        break
                number, job = taken
                outcome = job.earlier_outcome() or self._run_in_process(job)
                with self._lock:
                    if not (outcome.error and self._is_ending):
                        outcomes[number] = outcome
                        self._progress(job, {"steps": job.setting.of_run("steps")})
                        job.finish(outcome)
            if self._cluster:  # another job may be waiting for the CPU of an idle process
                self.close()

        with interrupts.deferred_signals() as signals, ThreadPoolExecutor(self._size) as threads:
            workers = [threads.submit(work) for _ in range(self._size)]
            try:
                while wait(workers, 0.1).not_done:
                    if signals or any(each.done() and each.exception() for each in workers):
                        self._end(signal.SIGTERM)
            except BaseException:  # a second Ctrl-C
                self._end(KILL)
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
        setting, cluster = job.setting, self._cluster
        if cluster and setting.of_run("actors"):
            setting = setting.with_options(ray_address=cluster.address)
        # On a node, Ray has put the user's modules on the path.
        sent = pickle.dumps(
            (None if cluster else sys.path, sys.orig_argv, job.folder, self._threads)
        )
        sent += cloudpickle.dumps((setting, registered_specs(setting.env)))
        job.folder.mkdir(parents=True, exist_ok=True)
        process, kind, error = self._free_worker(job.folder / LOG), None, None
        try:
            while message := process.exchange(sent, awaits_reply=kind != "done"):
                kind, content = message
                error = content if kind == "error" else error
                sent = pickle.dumps(self._answer(job, kind, content))
        finally:
            if kind == "done":
                with self._lock:
                    self._idle.append(process)
            else:
                status = self._dismiss(process)
                error = error or status
        steps = int(self._steps.get(job.folder, 0))
        return job.earlier_outcome() or Outcome(
            job.folder, steps, error=error or "It has no result."
        )

    def _free_worker(self, log: Path) -> Process:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            process = RemoteProcess(self._cluster, log) if self._cluster else LocalProcess(log)
            self._processes[process] = None
            return process

    def _dismiss(self, process: Process) -> str:
        status = process.close()
        with self._lock:
            del self._processes[process]
        return status

    def close(self) -> None:
        """End the idle processes."""
        with self._lock:
            idle, self._idle = self._idle, []
        with ThreadPoolExecutor(self._size) as threads:  # as each takes a while to end
            list(threads.map(self._dismiss, idle))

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
def pool_for(
    settings: Sequence[Setting], total_steps: int, size: int | None, ray_address: str | None
) -> Iterator[Pool]:
    """A pool for jobs like `settings`: on this machine, or on the cluster at `ray_address`."""
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(connected(ray_address)) if ray_address else None
        size = _size_on(cluster, settings, size) if cluster else size
        report: reporting.Reporter = lambda _: None  # noqa: E731
        if all(setting.of_run("progress") for setting in settings):
            report = stack.enter_context(reporting.progress_display(total_steps))
        yield stack.enter_context(contextlib.closing(Pool(size, report, cluster)))


def _size_on(cluster: Cluster, settings: Sequence[Setting], wanted: int | None) -> int:
    """How many runs go at once on a cluster."""
    room = max(int(cluster.ray.cluster_resources().get("CPU", 0) // max(map(_cpus, settings))), 1)
    if not wanted:
        return room
    # Runs that hold a CPU each could leave none for their actors.
    return min(wanted, room) if any(setting.of_run("actors") for setting in settings) else wanted


def _cpus(setting: Setting) -> float:
    """What a run takes of a cluster, with its actors."""
    of_each = (setting.of_run("actor_resources") or {}).get("CPU", 1)
    return float(1 + setting.of_run("actors") * of_each)
