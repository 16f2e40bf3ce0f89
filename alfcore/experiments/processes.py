"""The handle of a worker process, on this machine or on a node of a Ray cluster."""

import contextlib
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from alfcore.training.distributed.cluster import Cluster

Message = tuple[str, Any]
"""Its kind, and its content."""

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_PROGRAM = "from alfcore.experiments.worker import main; raise SystemExit(main())"


class LocalProcess:
    """It prints to `log` until its first run begins."""

    def __init__(self, log: Path) -> None:
        if not log.parent.is_dir():
            raise FileNotFoundError(f"This node has no {log.parent}. All must share the run_dir.")
        with log.open("ab") as file:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
            # Apart from the terminal's signals, so that Ctrl-C reaches it only by `send_signal`.
            self._process: Any = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM], **pipes, start_new_session=True
            )

    def exchange(self, sent: bytes, awaits_reply: bool) -> Message | None:
        """Send something, and return the process's next message; or None if it has ended."""
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            self._process.stdin.write(sent)
            self._process.stdin.flush()
            if awaits_reply:
                return pickle.load(self._process.stdout)  # type: ignore[no-any-return]
        return None

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def close(self) -> str:
        """Let it end, and say how it has."""
        with contextlib.suppress(BrokenPipeError), self._process:  # which closes its pipes
            pass
        return f"Its process ended with status {self._process.wait()}."


class RemoteProcess:
    """A `LocalProcess` of whichever node has a CPU to spare."""

    def __init__(self, cluster: Cluster, log: Path) -> None:
        self._ray = cluster.ray
        # A signal must get through while an exchange waits.
        self._handle = cluster.start(LocalProcess, {"CPU": 1}, log, max_concurrency=2)

    def exchange(self, sent: bytes, awaits_reply: bool) -> Message | None:
        with contextlib.suppress(self._ray.exceptions.RayError):  # `close` reports it
            return self._ray.get(self._handle.exchange.remote(sent, awaits_reply))  # type: ignore[no-any-return]
        return None

    def send_signal(self, number: int) -> None:
        self._ray.kill(self._handle) if number == KILL else self._handle.send_signal.remote(number)

    def close(self) -> str:
        try:
            return str(self._ray.get(self._handle.close.remote()))
        except self._ray.exceptions.RayError as error:
            return f"Its process or its node is lost. {error}"
        finally:
            self._ray.kill(self._handle)
