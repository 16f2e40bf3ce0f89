"""A kernel's many small launches on a GPU, recorded once and replayed as one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from alfcore import unstable
from alfcore.seeding import seeded
from alfcore.tracing.executable import Kernel


class Recorded:
    """A kernel as a CUDA graph. `written` are the positions of the inputs that it writes to.

    A recording reads and writes fixed addresses, so values are copied in and out around it.
    """

    def __init__(self, kernel: Kernel, written: Sequence[int]) -> None:
        self._kernel, self._written = kernel, written
        self._replay: Callable[[], None] | None = None

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        # Streams and graphs belong to the current GPU, which need not be that of the tensors.
        with torch.cuda.device_of(inputs[0]):
            # A scan's step becomes part of the graph that loops it.
            return self._kernel(inputs) if is_recording() else self._replayed(inputs)

    def _replayed(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        if self._replay is None:
            self._inputs = [tensor.detach().clone() for tensor in inputs]
            with seeded(None, inputs[0].device):
                self._replay, self._outputs = record(lambda: self._kernel(list(self._inputs)))
        _copy(self._inputs, inputs)
        self._replay()
        _copy([inputs[i] for i in self._written], [self._inputs[i] for i in self._written])
        return [output.clone() for output in self._outputs]


def is_recording() -> bool:
    return torch.cuda.is_current_stream_capturing()


def record(run: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """A function that repeats what `run` launches, and the tensors that get its results."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):  # libraries set themselves up and tune on their first calls
            run()
    torch.cuda.current_stream().wait_stream(side)
    # In the default mode, a call from another thread, such as NCCL's watchdog, spoils the capture.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        outputs = run()
    return graph.replay, outputs


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """With one launch for each dtype."""
    for dtype in {target.dtype for target in targets}:
        to, of = ([t for t in side if t.dtype == dtype] for side in (targets, sources))
        unstable.copy_all(to, of)
