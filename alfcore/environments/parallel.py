"""Gymnasium environments in worker processes."""

import contextlib
import mmap
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
import torch

from alfcore.environments.base import NotResumableError
from alfcore.environments.channel import Channel
from alfcore.environments.drivers import EnvList, require_gym_env
from alfcore.environments.exchange import Exchange, GymOptions, Spaces, common_spaces
from alfcore.environments.gym_wrapper import DrivenEnvironment
from alfcore.options import Count, Positive, check_option, resolve_options
from alfcore.seeding import seed_globals
from alfcore.storage import files

EnvFactory = Callable[[], gymnasium.Env[Any, Any]]

# Asks a worker that hangs where it is. Windows has no signal for that.
_REPORT_SIGNAL = getattr(signal, "SIGUSR1", None)
_GRACE_SECONDS = 2.0
_STARTUP_SECONDS = 60.0


class WorkerError(RuntimeError):
    """An environment in a worker process raised, hung or died."""


class ParallelAlfEnvironment(DrivenEnvironment):
    """Gymnasium environments spread over worker processes, which write to shared memory.

    It gives the same trajectories as `AlfGymWrapper` for the same seed. After any failure the
    workers are gone and the environment is closed.

    Args:
        factories: Each builds one environment, in its worker. Lambdas are fine.
        workers: The number of processes.
        seed: Environment i is seeded with `seed + i`.
        worker_timeout: Seconds that a step may take. Starting a worker may take a minute more.
        start_method: That of `multiprocessing`; by default the platform's.
        options: See `GymOptions`.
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
        # At exit this runs before multiprocessing would wait for the workers.
        self._stop = Finalize(self, _stop, [self._workers], exitpriority=0)
        context: Any = multiprocessing.get_context(start_method)
        try:
            for part in np.array_split(np.arange(len(factories)), count):
                rows = range(part[0], part[-1] + 1)
                ours, theirs = socket.socketpair()
                pickled = cloudpickle.dumps([factories[row] for row in rows])
                process = context.Process(
                    target=_work, args=(theirs, ours, pickled, rows), daemon=True
                )
                process.start()
                theirs.close()
                self._workers.append(_Worker(process, Channel(ours), rows))
            _pin(self._workers)
            replies = self._replies(self._workers, timeout + _STARTUP_SECONDS)
            each = [spaces for reply in replies for spaces in cloudpickle.loads(reply)]
            self._share(common_spaces(each, options), options, len(factories))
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

    def render(self) -> Any:
        return self._call(self._workers[:1], "render")[0]

    def close(self) -> None:
        self._stop()

    def _share(self, spaces: Spaces, options: GymOptions, batch_size: int) -> None:
        """Map one file into every process. It is deleted at once, so no crash can leak it."""
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.TemporaryDirectory("", "alfcore-", in_memory, True) as folder:
            path = Path(folder, "exchange")

            def allocate(size: int) -> Any:
                path.write_bytes(bytes(size))
                return _map(path)

            self.exchange = Exchange(spaces, options, batch_size, allocate)
            self._call(self._workers, options, batch_size, path)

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
        if refusals := [reply for reply in replies if isinstance(reply, NotResumableError)]:
            raise refusals[0]
        return replies

    def _replies(self, workers: Sequence[_Worker], timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        return [_reply(worker, deadline, timeout) for worker in workers]


def _pin(workers: list[_Worker]) -> None:
    """With a worker for each core, keep them apart: the scheduler often pairs such short jobs."""
    with contextlib.suppress(AttributeError, OSError):  # only Linux can
        if len(cores := os.sched_getaffinity(0)) == len(workers):
            for worker, core in zip(workers, cores, strict=True):
                os.sched_setaffinity(worker.process.pid, {core})  # type: ignore[arg-type]


def _reply(worker: _Worker, deadline: float, timeout: float) -> Any:
    process, pipe, _ = worker
    hangs = not pipe.wait(max(deadline - time.monotonic(), 0))
    if hangs and _REPORT_SIGNAL and process.pid:
        os.kill(process.pid, _REPORT_SIGNAL)
    try:
        reply = pipe.receive() if not hangs or pipe.wait(_GRACE_SECONDS) else None
    except (EOFError, OSError):
        process.join(_GRACE_SECONDS)
        raise WorkerError(f"{worker} died with exit code {process.exitcode}.") from None
    failure, result = reply or ("", None)
    if hangs:
        raise WorkerError(
            f"{worker} gave no answer within the worker_timeout of {timeout:g} s. {failure}"
        )
    if failure:
        raise WorkerError(failure)
    return result


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        with contextlib.suppress(OSError):
            worker.pipe.send(("close",))
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))
        worker.process.kill()
        worker.process.join()
        worker.pipe.close()


def _map(path: Path) -> Any:
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _work(
    own_end: socket.socket, parents_end: socket.socket, factories: bytes, rows: range
) -> None:
    """The life of a worker. It ends on request, on an error, or when the parent is gone."""
    parents_end.close()
    pipe = Channel(own_end)
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent may want to save our state first
        signal.signal(number, signal.SIG_IGN)
    if _REPORT_SIGNAL:
        signal.signal(_REPORT_SIGNAL, _raise_timeout)
    torch.set_num_threads(1)
    seed_globals(None)  # forked workers inherit one state, and many environments draw from it
    envs: list[gymnasium.Env[Any, Any]] = []
    driver = None
    try:
        for factory in cloudpickle.loads(factories):
            envs.append(require_gym_env(factory()))
        pipe.send(("", cloudpickle.dumps([Spaces.of(env) for env in envs])))
        while True:
            pipe.wait(0)
            message: tuple[Any, ...] = pipe.receive() or ("step",)
            if message == ("close",):
                break
            result = None
            if driver is None:
                options, batch_size, path = message
                exchange = Exchange(Spaces.of(envs[0]), options, batch_size, lambda _: _map(path))  # noqa: B023
                driver = EnvList(envs, exchange, rows.start)
            else:
                result = _serve(driver, rows, *message)
            pipe.send(None if result is None else ("", result))
    except BaseException:
        row = driver.active_row if driver else rows[min(len(envs), len(rows) - 1)]
        with contextlib.suppress(OSError):
            pipe.send(
                (f"Environment {row} failed in its worker:\n\n{traceback.format_exc()}", None)
            )
    finally:
        for env in envs:
            env.close()


def _serve(driver: EnvList, rows: range, method: str, *arguments: Any) -> Any:
    if method == "reset" and arguments[0] is not None:
        seed_globals(arguments[0] + rows.start)
    try:  # states travel as bytes, as a pipe would move their tensors to shared memory
        if method == "state_dict":
            return files.dumps(driver.state_dict())
        if method == "load_state_dict":
            arguments = (files.loads(*arguments),)
        return getattr(driver, method)(*arguments)
    except NotResumableError as refusal:
        return refusal


def _raise_timeout(*_: Any) -> None:
    raise SystemExit("It was here when the time ran out.")  # which `except Exception` lets through
