"""One block of memory for all the buffers that live only during a call."""

from collections.abc import Container

import torch

from alfcore.tracing.native.schedule import Schedule
from alfcore.tracing.native.values import Buffer

_CACHE_LINE = 64


class Arena:
    """Lays out the buffers that are not `elsewhere`. Each takes a dead one's place if it can."""

    def __init__(self, schedule: Schedule, elsewhere: Container[Buffer]) -> None:
        blocks: dict[Buffer, tuple[int, int]] = {}
        free: list[tuple[int, int]] = []  # pairs of a size and an offset
        last_steps, size = schedule.last_steps(), 0
        for number, step in enumerate(schedule.steps):
            own = [buffer for buffer in dict.fromkeys(step.buffers) if buffer not in elsewhere]
            for buffer in (buffer for buffer in own if buffer not in blocks):
                needed = -(-buffer.nbytes // _CACHE_LINE) * _CACHE_LINE
                # The latest to be freed is the likeliest to be in the processor's cache.
                if fitting := [block for block in free[::-1] if needed <= block[0] <= 4 * needed]:
                    blocks[buffer] = min(fitting, key=lambda block: block[0])
                    free.remove(blocks[buffer])
                else:
                    blocks[buffer], size = (needed, size), size + needed
            free += [blocks[buffer] for buffer in own if last_steps[buffer] == number]
        self.offsets = {buffer: offset for buffer, (_, offset) in blocks.items()}
        self.memory = torch.empty(size, dtype=torch.uint8)
