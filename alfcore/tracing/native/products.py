"""Which matrix products go to the kernel of `products.h`, and which way round."""

import math
import platform

import torch

from alfcore.tracing.native.schedule import Kernel, Schedule
from alfcore.tracing.native.values import Value

_PADDING = 16
"""The kernel pads the rows of its result to a multiple of this, as it writes whole vectors."""
_THIN = 2
"""With fewer rows or columns than this, a plain loop does better than the kernel's tiles."""
_SMALL, _WORTH_THREADS = 2**15, 2**21
# Beyond this many multiplications torch's BLAS takes over. Apple's has a matrix unit of its own.
_LARGEST = 2**28 if platform.machine() == "x86_64" else 2**18


def suits(left: Value, right: Value) -> bool:
    """Whether the kernel is to multiply `[..., M, K]` by `[..., K, N]`."""
    *_, rows, depth = left.shape
    is_wide = min(rows, right.shape[-1]) >= _THIN and depth > 1
    return left.dtype == torch.float32 and is_wide and 0 < rows * depth * right.shape[-1] < _LARGEST


def is_thin(left: Value, right: Value) -> bool:
    """Whether a plain loop is to."""
    is_small = left.numel * right.shape[-1] <= _SMALL
    return is_small or left.shape[-1] == 1 or min(left.shape[-2], right.shape[-1]) < _THIN


def product(schedule: Schedule, left: Value, right: Value) -> Value:
    left, right = schedule.stored(left), schedule.stored(right)
    flipped = right.viewed(lambda x: x.mT), left.viewed(lambda x: x.mT)
    transposing = left.shape[-2] * right.shape[-1]  # for whatever reads the result
    if _cycles(*flipped) + transposing < _cycles(left, right):
        return _call_kernel(schedule, *flipped).viewed(lambda x: x.mT)
    return _call_kernel(schedule, left, right)


def _padded(columns: int) -> int:
    return math.ceil(columns / _PADDING) * _PADDING


def _cycles(left: Value, right: Value) -> float:
    """About what the kernel takes: to pack the right matrix, and for the vectors' products."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    packs_vectors = right.layout.strides[-1] == 1 and columns >= _PADDING
    packing = depth * columns / (_PADDING if packs_vectors else 1)
    return packing + rows * depth * _padded(columns) / (2 * _PADDING)


def _call_kernel(schedule: Schedule, left: Value, right: Value) -> Value:
    (*batch, rows, depth), columns = left.shape, right.shape[-1]
    result = schedule.blank((*batch, rows, _padded(columns)), torch.float32)
    threads = schedule.threads if left.numel * columns >= _WORTH_THREADS else 1
    form = [math.prod(batch), rows, depth, columns, threads]
    for matrix in (left, right):
        form += [matrix.layout.offset, *(0, *matrix.layout.strides)[-3:]]
    form.append(_padded(columns))
    body = (
        f"static const Index form[] = {{{', '.join(map(str, form))}}};\nproduct(b0, b1, b2, form);"
    )
    schedule.steps.append(Kernel(body, [left.buffer, right.buffer, result.buffer]))
    return result.viewed(lambda x: x[..., :columns])
