"""Checks that loaded data has the expected keys and types, which a checksum cannot show."""

import numbers
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import Protocol, runtime_checkable

from alfcore.nest.structure import join_path
from alfcore.storage.files import UnreadableFileError

_KINDS: dict[str, Any] = {
    "a number": numbers.Real,
    "text": str,
    "a dict": Mapping,
    "a list": (list, tuple),
    "a tensor": Tensor,
    "an array": np.ndarray,
}


@runtime_checkable
class Stateful(Protocol):
    """An environment or a callback whose state a checkpoint keeps. It need not inherit this."""

    def state_dict(self) -> Any:
        """All that changes during a run, as plain data, arrays and tensors."""

    def load_state_dict(self, state: Any, /) -> Any:
        """Take up what `state_dict` gave."""


def require_like(value: Any, example: Any, path: str = "", *, same_shapes: bool = False) -> None:
    """Raise a `TypeError` unless `value` has all the keys of `example`, with values of its kinds.

    An example of `None` takes anything. Lists are compared as far as both go.
    """
    for name, kind in _KINDS.items():
        if isinstance(example, kind) and not isinstance(value, kind):
            raise TypeError(f"{path or 'it'} must be {name}, but is {value!r:.40}")
    if same_shapes and isinstance(example, Tensor | np.ndarray) and value.shape != example.shape:
        raise TypeError(f"{path} has shape {tuple(value.shape)}, not {tuple(example.shape)}")
    if isinstance(example, Mapping):
        for key, part in example.items():
            if key not in value:
                raise TypeError(f"it lacks {join_path(path, key)}")
            require_like(value[key], part, join_path(path, key), same_shapes=same_shapes)
    elif isinstance(example, list | tuple):
        for index, pair in enumerate(zip(value, example, strict=False)):
            require_like(pair[0], pair[1], join_path(path, index), same_shapes=same_shapes)


@contextmanager
def explaining_misfit(name: str) -> Iterator[None]:
    """Turn any unexpected error in unpacking a file's contents into an `UnreadableFileError`."""
    try:
        yield
    except (UnreadableFileError, OSError, ImportError, Warning):
        raise
    except Exception as error:
        if is_deliberate(error) and isinstance(error, ValueError):
            raise
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise UnreadableFileError(
            f"{name} is damaged, or does not fit this code: {problem:.300}."
        ) from error


def is_deliberate(error: Exception) -> bool:
    """Whether alfcore raised this as a message for the user."""
    origin = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(origin.filename).is_relative_to(Path(__file__).parents[1])
    return is_ours and (origin.line or "").startswith("raise")
