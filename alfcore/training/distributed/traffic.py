"""Metrics of what actors send, how old it is, and who waits for whom."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from alfcore.training.distributed.actor import Unroll


class Traffic:
    """Totals since the last `take`."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = defaultdict(float)
        self._since = time.perf_counter()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """The learner waits for unrolls in the block."""
        start = time.perf_counter()
        yield
        self._totals["learner_wait"] += time.perf_counter() - start

    def note(self, unrolls: Sequence[Unroll], version: int, steps: int) -> None:
        """Count the unrolls that the learner has taken at a version, and their valid steps."""
        totals = self._totals
        totals["steps"] += steps
        for unroll in unrolls:
            totals["unrolls"] += 1
            totals["lag"] += version - unroll.version
            totals["max_lag"] = max(totals["max_lag"], version - unroll.version)
            totals["bytes"] += sum(leaf.nbytes for leaf in unroll.leaves)
            totals["busy"] += unroll.busy_seconds
            totals["idle"] += unroll.idle_seconds

    def take(self) -> dict[str, float]:
        totals, seconds = self._totals, time.perf_counter() - self._since
        self._totals, self._since = defaultdict(float), time.perf_counter()
        if not totals["unrolls"]:
            return {}
        return {
            "lag": totals["lag"] / totals["unrolls"],
            "max_lag": totals["max_lag"],
            "learner_wait": totals["learner_wait"] / seconds,
            "actor_wait": totals["idle"] / (totals["idle"] + totals["busy"]),
            "bytes_per_step": totals["bytes"] / max(totals["steps"], 1),
        }
