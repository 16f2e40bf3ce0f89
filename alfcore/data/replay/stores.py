"""How a ring keeps one leaf. Rows are numbered from the first that was ever written."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Room for the whole stacks that start episodes, as a share of the rows.
_SPARE_FRAMES = 0.06


class Store:
    """The latest `height` rows of a `[T, B, ...]` leaf, or every `stride`-th of them."""

    def __init__(self, like: Array, height: int, stride: int = 1) -> None:
        self._stride, self._shape = stride, (-(-height // stride), *like.shape[1:])
        self._dtype = like.dtype
        self.nbytes = self._shape[0] * like[0].nbytes
        self.oldest = 0
        """No row before this one can be read, even if the ring still has room for it."""

    @staticmethod
    def over(array: Array) -> "Store":
        """One column, whose `[T, ...]` rows exist already, as in a file."""
        store = Store(array[:1, None], len(array))
        store.array = array[:, None]
        return store

    def allocate(self) -> None:
        self.array: Array = np.zeros(self._shape, self._dtype)

    def write(self, start: int, values: Array) -> None:
        rows = np.arange(start + -start % self._stride, start + len(values), self._stride)
        self.array[self._slots(rows)] = values[rows - start]

    def read(self, rows: Array, columns: Array) -> Array:
        flat = self.array.reshape(self._shape[0] * self._shape[1], *self._shape[2:])
        return flat.take(self._slots(rows) * self._shape[1] + columns, 0)  # type: ignore[no-any-return]

    def export(self, start: int, stop: int) -> Any:
        """Those rows as plain data, for `restore`."""
        return self.array[self._slots(np.arange(start + -start % self._stride, stop, self._stride))]

    def restore(self, start: int, saved: Any) -> None:
        self.array[(-(-start // self._stride) + np.arange(len(saved))) % len(self.array)] = saved

    def _slots(self, rows: Array) -> Array:
        return (rows if self._stride == 1 else rows // self._stride) % len(self.array)


class FrameStore(Store):
    """A leaf that stacks the latest frames along `axis`. Each frame is kept once.

    Every column has a ring of frames, and a row holds the number of its newest frame. A stack that
    is not the one before it shifted by a frame, as at an episode's start, adds all its frames.
    """

    def __init__(self, like: Array, height: int, axis: int, name: str) -> None:
        if axis not in range(2 - like.ndim, like.ndim - 2):
            raise ValueError(
                f"{name} has shape {like.shape[2:]}, and so no axis {axis!r} to stack."
            )
        super().__init__(np.zeros(like.shape[:2], np.int64), height)
        self._axis, self._name = axis % (like.ndim - 2), name
        stack = np.moveaxis(like, 2 + self._axis, 2)[0, 0]
        self._depth, self._room = len(stack), int(height * (1 + _SPARE_FRAMES)) + 2 * len(stack)
        self._frames_like = (like.shape[1], self._room, *stack.shape[1:]), like.dtype
        self.nbytes += like.shape[1] * self._room * stack[0].nbytes

    def allocate(self) -> None:
        super().allocate()
        self._frames = np.zeros(*self._frames_like)

    def write(self, start: int, values: Array) -> None:
        columns, stacks = np.arange(values.shape[1]), np.moveaxis(values, 2 + self._axis, 2)
        for row, stack in enumerate(stacks, start):
            ends, shifts = np.full(len(columns), -1), np.zeros(len(columns), bool)
            if row:
                ends = self.array[(row - 1) % len(self.array)].copy()
                kept = self._stacks(ends, columns)[:, 1:]
                shifts = (kept == stack[:, :-1]).reshape(len(columns), -1).all(1)
            for column, is_shifted in enumerate(shifts.tolist()):
                new = stack[column, -1:] if is_shifted else stack[column]
                self._frames[column, (ends[column] + 1 + np.arange(len(new))) % self._room] = new
                ends[column] += len(new)
            self.array[row % len(self.array)] = ends
            self._forget(row)

    def require_stacked(self, values: Array, continues: Array) -> None:
        """Refuse `[T, B]` values that do not shift along the axis where an episode `continues`."""
        stacks = np.moveaxis(values, 2 + self._axis, 2)
        if (stacks[:-1, :, 1:][continues[1:]] != stacks[1:, :, :-1][continues[1:]]).any():
            raise ValueError(
                f"{self._name} is no stack of frames along axis {self._axis}, oldest first: a step "
                "does not repeat the newer frames of the step before."
            )

    def read(self, rows: Array, columns: Array) -> Array:
        ends = super().read(rows, columns)
        stacks = self._stacks(ends, np.broadcast_to(columns, ends.shape))
        return np.ascontiguousarray(np.moveaxis(stacks, ends.ndim, ends.ndim + self._axis))

    def export(self, start: int, stop: int) -> Any:
        ends = super().export(start, stop)
        spans = (np.arange(first - self._depth + 1, last + 1) for first, last in ends[[0, -1]].T)
        return ends, [self._frames[column, span % self._room] for column, span in enumerate(spans)]

    def restore(self, start: int, saved: Any) -> None:
        ends, each = saved
        super().restore(start, ends)
        for column, frames in enumerate(each):
            numbers = ends[-1, column] + np.arange(1 - len(frames), 1)
            self._frames[column, numbers % self._room] = frames
        self._forget(start + len(ends) - 1)

    def _stacks(self, ends: Array, columns: Array) -> Array:
        numbers = ends[..., None] + np.arange(1 - self._depth, 1)
        return self._frames[columns[..., None], numbers % self._room]

    def _forget(self, newest: int) -> None:
        """Move `oldest` past the rows whose frames have been overwritten."""
        height = len(self.array)
        self.oldest = max(self.oldest, newest + 1 - height)
        lost = self.array[newest % height] - self._room
        while (
            self.oldest < newest and (self.array[self.oldest % height] - self._depth < lost).any()
        ):
            self.oldest += 1
