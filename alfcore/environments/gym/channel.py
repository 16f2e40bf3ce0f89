"""One end of the link to a worker, made for a message every few hundred microseconds."""

import contextlib
import os
import pickle
import select
import socket
import time
from typing import Any

# A core that has gone idle takes as long to wake as a cheap step does.
_ALERT_SECONDS = 0.001
_HEADER = 8


class Channel:
    """Sends pickled values. `None` costs least, so it should be the commonest."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self._end, self.close = end, end.close
        self._poller = select.poll() if hasattr(select, "poll") else None  # Windows has none
        if self._poller:
            self._poller.register(end, select.POLLIN)

    def send(self, message: Any) -> None:
        data = b"" if message is None else pickle.dumps(message)
        self._end.sendall(len(data).to_bytes(_HEADER) + data)

    def receive(self) -> Any:
        size = int.from_bytes(self._read(_HEADER))
        return pickle.loads(self._read(size)) if size else None

    def wait(self, seconds: float) -> bool:
        """Whether a message comes within that time, or the other end closes.

        It polls for a moment before it blocks, and yields the core to any process that has work.
        """
        if not self._poller:
            return bool(select.select([self._end], [], [], seconds)[0])
        until = time.perf_counter() + _ALERT_SECONDS
        while time.perf_counter() < until:
            if self._poller.poll(0):
                return True
            os.sched_yield()
        return bool(self._poller.poll(min(1000 * seconds, 2**31 - 1)))

    def hang_up(self) -> None:
        """Tell the other end that no more will come, even if a child process shares this end."""
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)

    def has_hung_up(self, deadline: float) -> bool:
        """Whether the other end hangs up by that time. What it sends until then is dropped."""
        with contextlib.suppress(OSError):
            while self.wait(max(deadline - time.monotonic(), 0)):
                if not self._end.recv(2**20):
                    return True
            return False
        return True

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._end.recv(min(size, 2**20))):
                raise EOFError("The other end has closed.")
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
