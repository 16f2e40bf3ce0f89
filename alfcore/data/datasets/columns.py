"""Nests of arrays that grow on disk, one raw file a leaf, and are then mapped into memory."""

import contextlib
import hashlib
import math
import os
import tempfile
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import torch

from alfcore import nest
from alfcore.data.replay.stores import Array
from alfcore.nest import Nest
from alfcore.specs import TensorSpec, spec_from_json, spec_to_json
from alfcore.specs.tensor_spec import numpy_dtype
from alfcore.storage import UnreadableFileError
from alfcore.storage.files import explaining_failure


class Columns(NamedTuple):
    arrays: Nest
    """Each is `[rows, ...]`, and read-only."""
    digests: list[str]

    def description(self) -> dict[str, Any]:
        """What `read_columns` needs."""
        layout = nest.map_structure(_spec_of, self.arrays)
        return {"layout": spec_to_json(layout), "sha256": self.digests}


class ColumnWriter:
    """Writes `0.bin`, `1.bin` and so on in a folder; without one, files that vanish after use.

    The first rows settle the structure, shapes and dtypes. An error inside the block removes all.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._rows = folder, 0
        self._place = folder or Path(tempfile.gettempdir())
        self._layout: Nest = None
        self._files: list[IO[bytes]] = []
        self._digests: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        for file in self._files:
            # `finish` has flushed what is kept. After a failed write, closing fails again.
            with contextlib.suppress(OSError):
                file.close()
            if kind and self._folder:
                os.unlink(file.name)

    def append(self, rows: Nest) -> None:
        if self._layout is None:
            with explaining_failure(self._place):
                self._open(nest.map_structure(_spec_of, rows))
        nest.assert_same_structure(self._layout, rows)
        pairs = zip(nest.flatten_with_path(rows), nest.flatten(self._layout), strict=True)
        arrays = [_like(spec, leaf, path) for (path, leaf), spec in pairs]
        with explaining_failure(self._place):
            for array, file, digest in zip(arrays, self._files, self._digests, strict=True):
                file.write(data := array.tobytes())
                digest.update(data)
        self._rows += len(arrays[0]) if arrays else 0

    def finish(self) -> Columns:
        with explaining_failure(self._place):
            for file in self._files:
                file.flush()
                if self._folder:
                    os.fsync(file.fileno())
        pairs = zip(self._files, nest.flatten(self._layout), strict=True)
        arrays = [_mapped(file, spec, self._rows) for file, spec in pairs]
        digests = [digest.hexdigest() for digest in self._digests]
        return Columns(nest.pack_sequence_as(self._layout, arrays), digests)

    def _open(self, layout: Nest) -> None:
        self._layout = layout
        for number, _ in enumerate(nest.flatten(layout)):
            path = self._folder and self._folder / f"{number}.bin"
            self._files.append(path.open("x+b") if path else tempfile.TemporaryFile())  # noqa: SIM115
            self._digests.append(hashlib.sha256())


def read_columns(folder: Path, description: dict[str, Any], rows: int, verify: bool) -> Columns:
    layout, arrays = spec_from_json(description["layout"]), []
    leaves = zip(nest.flatten_with_path(layout), description["sha256"], strict=True)
    for number, ((name, spec), digest) in enumerate(leaves):
        path, size = folder / f"{number}.bin", rows * spec.numel * spec.dtype.itemsize
        if not path.is_file() or path.stat().st_size != size:
            raise UnreadableFileError(f"{path} must hold {size:,} bytes of {name}, but does not.")
        with path.open("rb") as file:
            if verify and hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise UnreadableFileError(f"{path}, which holds {name}, has been altered.")
            arrays.append(_mapped(file, spec, rows))
    return Columns(nest.pack_sequence_as(layout, arrays), description["sha256"])


def _spec_of(array: Array) -> TensorSpec:
    return TensorSpec(array.shape[1:], torch.from_numpy(np.empty(0, array.dtype)).dtype)


def _like(spec: TensorSpec, array: Array, name: str) -> Array:
    dtype = numpy_dtype(spec.dtype)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False)
    is_kept = cast is array or np.array_equal(cast, array, equal_nan=True)
    if array.shape[1:] != spec.shape or not is_kept:
        raise ValueError(
            f"{name} has {array.dtype} rows of shape {array.shape[1:]}, but the first episode's "
            f"are {dtype} of shape {spec.shape}"
        )
    return cast


def _mapped(file: IO[bytes], spec: TensorSpec, rows: int) -> Array:
    shape, dtype = (rows, *spec.shape), numpy_dtype(spec.dtype)
    if not math.prod(shape):
        return np.zeros(shape, dtype)
    return np.asarray(np.memmap(file, dtype, "r", shape=shape))
