"""The one store of experience, from which transitions, windows and episodes are all drawn."""

import os
from collections.abc import Mapping
from operator import index
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alfcore import nest
from alfcore.data.datasets.dataset import Dataset
from alfcore.data.replay.stores import Array, FrameStore, Store
from alfcore.nest.fields import is_under, keys_along
from alfcore.nest.structure import join_path
from alfcore.options import Count
from alfcore.options.checking import checked
from alfcore.specs.distribution_spec import distributions_to_params, flatten_params, params_packer
from alfcore.steps import Experience, StepType
from alfcore.storage.shelf import Shelf

_USUAL_STEPS = 1_000_000
_USUAL_BYTES = 2 * 10**9
_PIECE_BYTES = 2**26
_COPIED_ROWS = 256
# Paths in what `_split` gives, whose first part is the time step. Saved layouts hold them.
_STEP_TYPE, _OBSERVATION = "0.step_type", "0.observation"


class Ring:
    """A circular replay buffer in main memory: the latest steps of B environments, a column each.

    It keeps a copy, with its dtypes and nesting, and each observation once. Rows are numbered from
    the first that was ever written. The first `add` settles the layout and allocates.

    Args:
        replay_size: Steps over all columns. By default a million, or as many as fit in 2 GB.
        state_stride: Keep the state of every so many rows, where windows then start. With `None`
            it is not kept, and windows start from zeros.
        frame_stacks: By observation path, the axis along which a leaf stacks its latest frames.
        rings: So many rings share the `replay_size`, and this one keeps its part.
    """

    @checked
    def __init__(
        self,
        replay_size: Count | None = None,
        *,
        state_stride: Count | None = 1,
        frame_stacks: Mapping[str, int] | None = None,
        rings: Count = 1,
    ) -> None:
        self.replay_size, self.state_stride, self._rings = replay_size, state_stride, rings
        self._frame_stacks = dict(frame_stacks or {})
        self.width = self.height = self.stop = 0
        """The columns; the rows that fit; and one more than the newest row."""
        self._first = 0
        self._stores: list[Store] = []
        self._states: list[Store] = []
        self._pieces: list[tuple[int, int, str]] = []

    @property
    def start(self) -> int:
        """The oldest row that is kept."""
        oldest = (store.oldest for store in self._stores)
        return max(self._first, self.stop - self.height, *oldest)

    def __len__(self) -> int:
        """The steps that are kept, over all columns."""
        return (self.stop - self.start) * self.width

    @property
    def nbytes(self) -> int:
        """The bytes of memory that it takes when it is full."""
        return sum(store.nbytes for store in (*self._stores, *self._states))

    def add(self, experience: Experience, *, continues: bool = True) -> bool:
        """Append `[T, B]` rows. The first replaces the newest one, as a collector's calls overlap.

        If it is not that same row, or `continues` is false, the newest row stays and ends its
        episode, as a truncation would, and the first row starts one.

        Returns:
            False if the episodes were cut in that way.
        """
        leaves, states = (_arrays(part) for part in _split(experience))
        if not self._stores:
            self.prepare(experience)
        if (shapes := [leaf.shape[1:] for leaf in (*leaves, *states)]) != self._shapes:
            raise ValueError(f"The ring holds rows of shapes {self._shapes}, but got {shapes}.")
        row, place = max(self.stop - 1, 0), self._paths.index(_STEP_TYPE)
        is_joined = not self.stop or (continues and self._ends_with_first_row_of(leaves))
        if not is_joined:
            self._stores[place].write(row, np.full_like(leaves[place][:1], StepType.LAST))
            row, leaves[place] = row + 1, leaves[place].copy()
            first_types = leaves[place][0]
            first_types[first_types == StepType.MID] = StepType.FIRST  # which resets a memory
        for store, leaf in zip(self._stores, leaves, strict=True):
            if isinstance(store, FrameStore) and not self.stop:
                store.require_stacked(leaf, leaves[place] != StepType.FIRST)
            store.write(row, leaf)
        for store, leaf in zip(self._states, states, strict=False):
            store.write(row, leaf)
        self.stop = row + len(leaves[place])
        return is_joined

    def extend(self, source: "Ring | Dataset") -> None:
        """Append the rows of another ring, or the episodes of a dataset as one column."""
        if isinstance(source, Dataset):
            for episode in source.batches(1, None, shuffle=False):
                self.add(episode._replace(state=()))
            return
        if self.state_stride and source._state_like and source.state_stride != 1:
            raise ValueError("The source lacks some states, so this ring needs state_stride=None.")
        columns = np.arange(source.width)
        for start in range(source.start, source.stop - 1, _COPIED_ROWS):
            rows = np.arange(start, min(start + _COPIED_ROWS + 1, source.stop))[:, None]
            piece = source.read(rows, columns)
            if self.state_stride:
                states = (torch.from_numpy(store.read(rows, columns)) for store in source._states)
                piece = piece._replace(state=source._pack_state(states))
            self.add(piece, continues=start > source.start)

    def read(self, rows: Array, columns: Array) -> Experience:
        """The windows at `rows`, `[W, N]`. Their state is that of the first row, `[1, N]`."""
        leaves = [store.read(rows, columns) for store in self._stores]
        states = [store.read(rows[:1], columns) for store in self._states] or [
            np.zeros((1, len(columns), *like.shape[2:]), like.dtype) for like in self._state_like
        ]
        state = self._pack_state(map(torch.from_numpy, states))
        return Experience(*self._pack(map(torch.from_numpy, leaves)))._replace(state=state)

    def step_types(self, rows: Array, columns: Array) -> Array:
        return self._step_types.read(rows, columns)

    def observed(self, path: str, rows: Array, columns: Array) -> Array:
        """One leaf of the observation."""
        keys_along(self._observation, path)
        return self._stores[self._paths.index(_observation_path(path))].read(rows, columns)

    def prepare(self, like: Experience) -> None:
        """Allocate for rows like these, unless that would not fit in memory."""
        parts, state = _split(like)
        self._pack, self._pack_state = params_packer(parts), params_packer(state)
        self._paths = [path for path, _ in nest.flatten_with_path(distributions_to_params(parts))]
        self._observation = nest.map_structure(lambda _: None, like.time_step.observation)
        self._state_like = [leaf[:1].copy() for leaf in _arrays(state)]
        leaves = _arrays(parts)
        self._shapes = [leaf.shape[1:] for leaf in (*leaves, *self._state_like)]
        self.width, replay_size = leaves[0].shape[1], self.replay_size
        steps = max((replay_size or _USUAL_STEPS) // self._rings, 1)
        self._lay_out(leaves, steps)
        if replay_size is None and self.nbytes * self._rings > _USUAL_BYTES:
            self._lay_out(leaves, steps * _USUAL_BYTES // (self.nbytes * self._rings))
        if (needed := self.nbytes * self._rings) > (memory := _memory()):
            steps, self._stores, self._states = self.height * self.width * self._rings, [], []
            raise MemoryError(
                f"A replay of {steps:,} steps needs {needed / 1e9:,.1f} GB, but this machine has "
                f"{memory / 1e9:,.1f} GB. Lower replay_size, or give frame_stacks or state_stride."
            )
        for store in (*self._stores, *self._states):
            store.allocate()

    def save(self, shelf: Shelf) -> dict[str, Any]:
        """Put the rows that are new since the last call on a shelf. Returns what `load` needs."""
        kept = [piece for piece in self._pieces if piece[1] > self.start]
        kept = kept if all(shelf.has(name) for *_, name in kept) else []
        # A piece's last row was the newest, which may have been replaced since.
        start = kept[-1][1] - 1 if kept else self.start
        rows = max(_PIECE_BYTES * self.height // max(self.nbytes, 1), 1)
        for first in range(start, self.stop, rows):
            stop = min(first + rows, self.stop)
            data = [store.export(first, stop) for store in (*self._stores, *self._states)]
            kept.append((first, stop, shelf.put(data)))
        self._pieces = kept
        return {"layout": self._layout(), "start": self.start, "pieces": kept}

    def load(self, saved: dict[str, Any], shelf: Shelf) -> bool:
        """Fill a prepared ring from a shelf. False if the saved rows have another layout."""
        if saved["layout"] != self._layout():
            return False
        self._first = index(saved["start"])
        self._pieces = [(index(first), index(stop), name) for first, stop, name in saved["pieces"]]
        for store in self._stores:
            store.oldest = self._first
        for first, stop, name in self._pieces:
            self.stop = stop
            for store, data in zip((*self._stores, *self._states), shelf.get(name), strict=True):
                store.restore(first, data)
        return True

    def _ends_with_first_row_of(self, leaves: list[Array]) -> bool:
        """Equal step types alone would let two collectors' rows pass for one episode."""
        newest, columns = np.array([[self.stop - 1]]), np.arange(self.width)
        return all(
            np.array_equal(store.read(newest, columns), leaf[:1], equal_nan=leaf.dtype.kind == "f")
            for path, store, leaf in zip(self._paths, self._stores, leaves, strict=True)
            if path == _STEP_TYPE or is_under(path, _OBSERVATION)
        )

    def _layout(self) -> list[Any]:
        return [self._shapes, self._paths, self.state_stride, self._frame_stacks]

    def _lay_out(self, leaves: list[Array], replay_size: int) -> None:
        self.height = max(replay_size // self.width, 2)
        for path in self._frame_stacks:
            if _observation_path(path) not in self._paths:
                known = [path for path, _ in nest.flatten_with_path(self._observation)]
                raise ValueError(f"frame_stacks names {path!r}, but the leaves are at {known}.")
        axes = {_observation_path(path): axis for path, axis in self._frame_stacks.items()}
        self._stores = [
            FrameStore(leaf, self.height, axes[path], path.removeprefix("0."))
            if path in axes
            else Store(leaf, self.height)
            for path, leaf in zip(self._paths, leaves, strict=True)
        ]
        self._step_types = self._stores[self._paths.index(_STEP_TYPE)]
        if self.state_stride:
            self._states = [
                Store(like, self.height, self.state_stride) for like in self._state_like
            ]


def _split(experience: Experience) -> tuple[tuple[Any, ...], Any]:
    return (experience.time_step, experience.action, experience.rollout_info), experience.state


def _observation_path(path: str) -> str:
    return join_path(_OBSERVATION, path)


def _arrays(values: Any) -> list[Array]:
    return [leaf.numpy(force=True) for leaf in flatten_params(values)]


def _memory() -> float:
    """The bytes of this machine, or of the container that we run in."""
    sizes = [float("inf")]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        if (path := Path("/sys/fs/cgroup", name)).exists() and path.read_text().strip().isdigit():
            sizes.append(int(path.read_text()))
    return min(sizes)
