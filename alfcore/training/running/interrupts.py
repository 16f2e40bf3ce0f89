"""Holding back Ctrl-C, SIGTERM and a hang-up until a run can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """A list that gets the number of the signal, if one comes. A second Ctrl-C ends at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        # Launchers pass signals on, so SIGTERM may come twice, and so may Ctrl-C under torchrun.
        if received and number == signal.SIGINT and "WORLD_SIZE" not in os.environ:
            raise KeyboardInterrupt
        if not received:
            with suppress(OSError):  # the same signal may have ended the reader of a pipe
                os.write(2, b"\nSaving when this iteration ends. Ctrl-C quits without saving.\n")
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Closing the terminal sends SIGHUP, which nohup or a handler of the caller's may have taken.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, note) for number in numbers if is_main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def deliver(number: int) -> None:
    """Act on a signal that was held back: call its handler, and end with an exception."""
    if callable(handler := signal.getsignal(number)):
        handler(number, None)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
