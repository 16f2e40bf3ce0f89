"""One safetensors file holds any plain data with tensors and arrays in it.

Its metadata has the format's `version`, the data as JSON in `document`, and a `sha256` of both that
and the tensors.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from alfcore.nest.structure import require_depth
from alfcore.storage.plain import array_from, from_json, is_plain_array, to_json

VERSION = 2
MAX_HEADER_BYTES = 100_000_000
"""The limit of safetensors itself. The header holds all but the tensors."""
MAX_DOCUMENT_DEPTH = 128
_RENAME_PAUSES = (0.01, 0.1, 0.5, 1.0, 2.0, 4.0)


class UnreadableFileError(ValueError):
    """Raised when a saved file is damaged, or was written by a later version of alfcore."""


def dumps(value: Any) -> bytes:
    tensors: dict[str, Tensor] = {}

    def keep(part: Any, path: str) -> Any:
        name = f"{path}#{len(tensors)}" if path in tensors or path.startswith("_") else path
        if isinstance(part, Tensor):
            tensors[name] = part.detach().to("cpu", copy=True).contiguous()
            return {"$tensor": name}
        if is_plain_array(part):
            tensors[name] = torch.from_numpy(np.frombuffer(part.tobytes(), np.uint8).copy())
            return {"$array": [{"$tensor": name}, part.dtype.str, list(part.shape)]}
        raise TypeError(
            f"Cannot store the {type(part).__name__} at {path!r}. Use numbers, text, arrays and "
            "tensors, in plain dicts, lists and tuples."
        )

    require_depth(value, "The data", MAX_DOCUMENT_DEPTH)
    require_depth(plain := to_json(value, keep), "The data", MAX_DOCUMENT_DEPTH)
    document = json.dumps(plain, allow_nan=False)
    metadata = {"version": str(VERSION), "document": document, "sha256": _digest(document, tensors)}
    try:
        return safetensors.torch.save(tensors, metadata)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"Cannot store the data: {error}. Apart from its arrays and tensors, it must fit in "
            f"{MAX_HEADER_BYTES:,} bytes."
        ) from None


def loads(data: bytes, name: str = "The data") -> Any:
    with _refusing(name):
        metadata = json.loads(data[8 : 8 + _header_size(data)])["__metadata__"]
        if (version := int(metadata["version"])) <= VERSION:
            stored = safetensors.torch.load(data)
            if version < 1 or _digest(metadata["document"], stored) != metadata["sha256"]:
                raise ValueError("its contents do not match their checksum")
            require_depth(document := json.loads(metadata["document"]), "it", MAX_DOCUMENT_DEPTH)
            return from_json(document, lambda *tag: _read(stored, *tag))
    raise UnreadableFileError(
        f"{name} has format {version}, but this alfcore reads up to {VERSION}. Upgrade alfcore."
    )


def load(path: Path) -> Any:
    with path.open("rb") as file, _refusing(str(path)):  # before all of some other file is read
        _header_size(file.read(9))
    return loads(path.read_bytes(), str(path))


def read_at_most(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        if len(data := file.read(limit + 1)) > limit:
            raise ValueError(f"It is larger than the limit of {limit:,} bytes.")
    return data


def write(path: Path, data: bytes, keep_old_as: Path | None = None) -> None:
    """Replace a file, so that a crash at any moment leaves the old one or the new one whole."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with explaining_failure(path), partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            rename(path, keep_old_as)
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can sync a directory
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def rename(source: Path, target: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either file open, so this waits."""
    with explaining_failure(target):
        for pause in _RENAME_PAUSES:
            with contextlib.suppress(PermissionError):
                source.replace(target)
                return
            time.sleep(pause)
        source.replace(target)


@contextlib.contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. What was saved before is unharmed"
        raise OSError(error.errno, message) from None


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        if isinstance(error, RecursionError):
            reason = f"it is nested more than {MAX_DOCUMENT_DEPTH} levels deep"
        raise UnreadableFileError(
            f"{name} is cut short, altered, or no file of alfcore's: {reason:.300}."
        ) from None


def _header_size(data: bytes) -> int:
    if data[8:9] != b"{":
        raise ValueError("it does not start with a header")
    if (size := int.from_bytes(data[:8], "little")) > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    return size


def _read(tensors: dict[str, Tensor], tag: str, content: Any) -> Any:
    if tag == "$tensor":
        return tensors[content].clone()  # torch's own alignment, on which rounding can depend
    if tag == "$array":
        return array_from(content[0].numpy(), *content[1:])
    raise ValueError(f"it has the unknown tag {tag}")


def _digest(document: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(document.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
