"""What runs inside a worker process."""

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import threading
import time
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import torch

from alfcore.environments.base import NotResumableError, handling_state
from alfcore.environments.gym import shared_memory
from alfcore.environments.gym.channel import Channel
from alfcore.environments.gym.drivers import (
    EnvList,
    close_all,
    require_gym_env,
    require_separate_objects,
)
from alfcore.environments.gym.exchange import Exchange
from alfcore.environments.traits import Spaces, Traits
from alfcore.seeding import seed_globals
from alfcore.storage import files

STOP_SIGNAL = getattr(signal, "SIGUSR1", None)
"""Makes a worker that hangs say where it is, and close. Windows has no signal for that."""
_WATCH_SECONDS = 0.5


class Job(NamedTuple):
    """What a worker starts from."""

    factories: bytes
    rows: range
    ids: list[bytes]
    """From `registered_ids`."""
    timeout: float


class Reply(NamedTuple):
    """A worker's answer. For one that is empty it sends `None`."""

    result: Any = None
    failure: str = ""
    warnings: Sequence[tuple[Any, ...]] = ()
    """Each as the first arguments of `warnings.warn_explicit`."""


def registered_ids() -> list[bytes]:
    """Gymnasium's registry, which a process that is not forked would have to fill again."""
    pickled = []
    for spec in gymnasium.registry.values():
        with contextlib.suppress(Exception):  # one that cannot travel is missed only if it is used
            pickled.append(cloudpickle.dumps(spec))
    return pickled


def work(own_end: socket.socket, parents_end: socket.socket, job: Job) -> None:
    """The main loop of a worker. It ends on request, on an error, or when the parent is gone."""
    parents_end.close()
    pipe, rows = Channel(own_end), job.rows
    _set_signals(pipe)
    threading.Thread(target=_watch_parent, args=[job.timeout], daemon=True).start()
    said = _collect_warnings()
    torch.set_num_threads(1)
    seed_globals(None)  # forked workers inherit one state, and many environments draw from it
    envs: list[gymnasium.Env[Any, Any]] = []
    driver = None
    try:
        _register(job.ids)
        for factory in cloudpickle.loads(job.factories):
            envs.append(require_gym_env(factory()))
        require_separate_objects(envs)
        result = cloudpickle.dumps([Traits.of(env) for env in envs])
        while True:
            pipe.send(Reply(result, "", said) if said or result is not None else None)
            said.clear()
            pipe.wait(0)
            message: tuple[Any, ...] = pipe.receive() or ("step",)
            if message == ("close",):
                break
            if driver is None:
                options, batch_size, name = message
                allocate = functools.partial(shared_memory.attach, name)
                exchange = Exchange(Spaces.of(envs[0]), options, batch_size, allocate)
                driver, result = EnvList(envs, exchange, rows.start), None
            else:
                result = _serve(driver, rows, *message)
    except BaseException:
        _ignore_stop_signal()
        row = driver.active_row if driver else rows[min(len(envs), len(rows) - 1)]
        failure = f"Environment {row} failed in its worker:\n\n{traceback.format_exc()}"
        with contextlib.suppress(OSError):
            pipe.send(Reply(failure=failure))
    finally:
        _ignore_stop_signal()
        pipe.hang_up()
        close_all(envs)


def _serve(driver: EnvList, rows: range, method: str, *arguments: Any) -> Any:
    if method == "reset" and arguments[0] is not None:
        seed_globals(arguments[0] + rows.start)
    if method in ("call", "set_attr"):
        return _serve_user(driver, method, *arguments)
    try:  # states travel as bytes, as a pipe would move their tensors to shared memory
        if method == "state_dict":
            with handling_state("saving"):
                return files.dumps(driver.state_dict())
        if method == "load_state_dict":
            with handling_state("restoring"):
                return driver.load_state_dict(files.loads(*arguments))
        return getattr(driver, method)(*arguments)
    except NotResumableError as refusal:
        return refusal


def _serve_user(driver: EnvList, method: str, arguments: bytes) -> bytes | Exception:
    """An error goes to the caller and leaves the worker running, as it would in one process."""
    try:
        pickled: bytes = cloudpickle.dumps(getattr(driver, method)(*cloudpickle.loads(arguments)))
    except Exception as error:
        plain: Exception = _built_in(type(error))(str(error))
        where = f"Raised in the worker of environment {driver.active_row}:"
        plain.add_note(f"{where}\n\n{traceback.format_exc()}")
        return plain
    return pickled


def _built_in(kind: type) -> type:
    """The nearest built-in base of an error or a warning. The parent may not import the class."""
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _register(ids: list[bytes]) -> None:
    if ids:  # a package that is imported later registers its ids again
        warnings.filterwarnings("ignore", ".*Overriding environment")
    for pickled in ids:
        # Loading imports packages that may never be used here, such as one that misses a display.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            spec = cloudpickle.loads(pickled)
            gymnasium.registry[spec.id] = spec


def _collect_warnings() -> list[tuple[Any, ...]]:
    """A list that takes in this process's warnings, so that the parent can raise them."""
    said: list[tuple[Any, ...]] = []

    def keep(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        said.append((str(message), _built_in(category), filename, lineno))

    warnings.showwarning = keep  # type: ignore[assignment]
    return said


def _set_signals(pipe: Channel) -> None:
    """Outlast a signal to the whole group, as the parent may want to save our state first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A simulator would inherit SIG_IGN, and its environment could then not terminate it.
    signal.signal(signal.SIGTERM, _do_nothing)
    if STOP_SIGNAL:
        signal.siginterrupt(signal.SIGTERM, False)
        signal.signal(STOP_SIGNAL, _raise_timeout)
        os.register_at_fork(after_in_child=functools.partial(_leave_worker, pipe))


def _leave_worker(pipe: Channel) -> None:
    """In a process that an environment forks."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    pipe.close()  # or the worker's death would go unnoticed


def _ignore_stop_signal() -> None:
    if STOP_SIGNAL:
        signal.signal(STOP_SIGNAL, _do_nothing)


def _watch_parent(timeout: float) -> None:
    """End this process once the parent is gone, even if an environment hangs."""
    parent, first_parent = multiprocessing.parent_process(), os.getppid()
    # Forked siblings keep the parent's end of every pipe open, so `is_alive` is not enough.
    while parent and parent.is_alive() and os.getppid() == first_parent:
        time.sleep(_WATCH_SECONDS)
    if STOP_SIGNAL:
        signal.pthread_kill(threading.main_thread().ident or 0, STOP_SIGNAL)
    time.sleep(timeout)
    os._exit(1)


def _do_nothing(*_: Any) -> None:
    pass


def _raise_timeout(*_: Any) -> None:
    raise SystemExit("It was here when the time ran out.")  # which `except Exception` lets through
