"""Gymnasium environments in worker processes."""

import contextlib
import functools
import multiprocessing
import os
import socket
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Annotated, Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from alfcore.environments.gym import shared_memory
from alfcore.environments.gym.channel import Channel
from alfcore.environments.gym.drivers import Method
from alfcore.environments.gym.exchange import Exchange
from alfcore.environments.gym.gym_wrapper import DrivenEnvironment
from alfcore.environments.gym.worker import STOP_SIGNAL, Job, Reply, registered_ids, work
from alfcore.environments.traits import GymOptions, common_traits
from alfcore.options import Count, Positive
from alfcore.options.checking import check_option, resolve_options
from alfcore.storage import files

EnvFactory = Callable[[], gymnasium.Env[Any, Any]]

_GRACE_SECONDS = 2.0
_STARTUP_SECONDS = 60.0


class WorkerError(RuntimeError):
    """Raised when an environment in a worker process fails, hangs or dies."""


class ParallelAlfEnvironment(DrivenEnvironment):
    """Gymnasium environments spread over worker processes, which write to shared memory.

    It gives the same trajectories as `AlfGymWrapper` for the same seed. After a failed step or
    reset the workers are gone and the environment is closed.

    Args:
        factories: Each builds one environment, in its worker. Lambdas are fine.
        workers: The number of processes.
        seed: Environment i is seeded with `seed + i`.
        worker_timeout: Seconds that a step, or closing, may take. Starting may take a minute more.
        start_method: The `multiprocessing` start method; by default the platform's.
        options: The fields of `GymOptions`.
    """

    def __init__(
        self,
        factories: Sequence[EnvFactory],
        workers: int = 2,
        seed: int | None = None,
        *,
        worker_timeout: float = 120.0,
        start_method: str | None = None,
        **options: Annotated[Any, GymOptions],
    ) -> None:
        if check_option("workers", workers, Count) > len(factories):
            raise ValueError(f"workers is {workers}, more than the {len(factories)} environments.")
        settings = GymOptions(**resolve_options(GymOptions, options))
        worker_timeout = check_option("worker_timeout", worker_timeout, Positive)
        super().__init__(_Pool(factories, workers, settings, worker_timeout, start_method), seed)
        self.workers = workers


class _Worker(NamedTuple):
    process: BaseProcess
    pipe: Channel
    rows: range

    def __str__(self) -> str:
        rows = self.rows
        return f"The worker of environment{'s' * (len(rows) > 1)} {', '.join(map(str, rows))}"


class _Pool:
    """A `Driver` that hands each call on to the workers."""

    def __init__(
        self,
        factories: Sequence[EnvFactory],
        count: int,
        options: GymOptions,
        timeout: float,
        start_method: str | None,
    ) -> None:
        self._timeout = timeout
        self._workers: list[_Worker] = []
        self._warned: set[str] = set()
        # At exit this runs before multiprocessing would wait for the workers.
        self._stop = Finalize(self, _stop, [self._workers, timeout], exitpriority=0)
        context: Any = multiprocessing.get_context(start_method)
        ids = [] if context.get_start_method() == "fork" else registered_ids()
        try:
            for part in np.array_split(np.arange(len(factories)), count):
                rows = range(part[0], part[-1] + 1)
                ours, theirs = socket.socketpair()
                pickled = cloudpickle.dumps([factories[row] for row in rows])
                job = Job(pickled, rows, ids, timeout)
                # No daemon, as that may start no process of its own. It watches us instead.
                process = context.Process(target=work, args=(theirs, ours, job), daemon=False)
                process.start()
                theirs.close()
                self._workers.append(_Worker(process, Channel(ours), rows))
            _pin(self._workers)
            replies = self._replies(self._workers, timeout + _STARTUP_SECONDS)
            each = [traits for reply in replies for traits in cloudpickle.loads(reply)]
            self.traits = common_traits(each, options)
            self._share(options, len(factories))
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int | None) -> None:
        self._call(self._workers, "reset", seed)

    def step(self) -> None:
        self._call(self._workers)

    def state_dict(self) -> dict[str, Any]:
        parts = list(map(files.loads, self._call(self._workers, "state_dict")))
        return {name: {k: v for part in parts for k, v in part[name].items()} for name in parts[0]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._call(self._workers, "load_state_dict", files.dumps(state))

    def render(self, count: int) -> Sequence[Any]:
        drawing = [worker for worker in self._workers if worker.rows.start < count]
        return [frame for part in self._call(drawing, "render", count) for frame in part][:count]

    def call(self, count: int, method: Method, args: Any, kwargs: Any) -> Sequence[Any]:
        asked = [worker for worker in self._workers if worker.rows.start < count]
        parts = self._call(asked, "call", cloudpickle.dumps((count, method, args, kwargs)))
        return [result for part in parts for result in cloudpickle.loads(part)]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._call(self._workers, "set_attr", cloudpickle.dumps((name, values)))

    def simulators(self) -> Sequence[Any]:
        return []

    def close(self) -> None:
        self._stop()

    def _share(self, options: GymOptions, batch_size: int) -> None:
        with shared_memory.new_name() as name:
            allocate = functools.partial(shared_memory.attach, name)
            self.exchange = Exchange(self.traits.spaces, options, batch_size, allocate)
            self._call(self._workers, options, batch_size, name)

    def _call(self, workers: Sequence[_Worker], *message: Any) -> list[Any]:
        """Each worker's reply to a method and its arguments. No message at all asks for a step."""
        if not self._stop.still_active():
            raise RuntimeError("The environment is closed.")
        try:
            for worker in workers:
                with contextlib.suppress(OSError):  # a dead worker is reported below
                    worker.pipe.send(message or None)
            replies = self._replies(workers, self._timeout)
        except BaseException:  # Ctrl-C too: replies would be out of step from here on
            self.close()
            raise
        if refusals := [reply for reply in replies if isinstance(reply, Exception)]:
            raise refusals[0]
        return replies

    def _replies(self, workers: Sequence[_Worker], timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        replies = [_reply(worker, deadline, timeout) for worker in workers]
        for reply in filter(None, replies):
            for text, *details in reply.warnings:
                if text not in self._warned:  # every worker tends to have the same to say
                    self._warned.add(text)
                    warnings.warn_explicit(text, *details)
        return [reply and reply.result for reply in replies]


def _pin(workers: list[_Worker]) -> None:
    """With a worker for each core, keep them apart: the scheduler often pairs such short jobs."""
    with contextlib.suppress(AttributeError, OSError):  # only Linux can
        if len(cores := os.sched_getaffinity(0)) == len(workers):
            for worker, core in zip(workers, cores, strict=True):
                os.sched_setaffinity(worker.process.pid, {core})  # type: ignore[arg-type]


def _reply(worker: _Worker, deadline: float, timeout: float) -> Reply | None:
    process, pipe, _ = worker
    hangs = not pipe.wait(max(deadline - time.monotonic(), 0))
    if hangs:
        _interrupt(worker)
    try:
        reply: Reply | None = pipe.receive() if not hangs or pipe.wait(_GRACE_SECONDS) else None
    except (EOFError, OSError):
        process.join(_GRACE_SECONDS)
        raise WorkerError(f"{worker} died with exit code {process.exitcode}.") from None
    failure = reply.failure if reply else ""
    if hangs:
        raise WorkerError(
            f"{worker} gave no answer within the worker_timeout of {timeout:g} s. {failure}"
        )
    if failure:
        raise WorkerError(failure)
    return reply


def _interrupt(worker: _Worker) -> None:
    if STOP_SIGNAL and worker.process.pid and worker.process.is_alive():
        os.kill(worker.process.pid, STOP_SIGNAL)


def _still_busy(workers: list[_Worker]) -> list[_Worker]:
    """Those that have not begun to close within the grace period."""
    deadline = time.monotonic() + _GRACE_SECONDS
    return [worker for worker in workers if not worker.pipe.has_hung_up(deadline)]


def _stop(workers: list[_Worker], timeout: float) -> None:
    """Give the environments `timeout` to close, and kill the workers that are left."""
    try:
        for worker in workers:
            with contextlib.suppress(OSError):
                worker.pipe.send(("close",))
        for worker in (busy := _still_busy(workers)):
            _interrupt(worker)
        stuck, deadline = _still_busy(busy), time.monotonic() + timeout
        for worker in workers:
            if worker not in stuck:
                worker.process.join(max(deadline - time.monotonic(), 0))
            if worker.process.is_alive():
                why = "It is stuck in a call." if worker in stuck else "Raise worker_timeout."
                warnings.warn(f"{worker} is killed before close has ended. {why}", stacklevel=1)
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()
            worker.pipe.close()
