"""A module's tensors as a flat list, so that its methods become functions of them."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class Weights:
    """The places in a module that hold its parameters and buffers.

    Unlike `torch.func.functional_call`, this serves any method, and reading it costs next to
    nothing. A tensor that several layers share counts once.
    """

    def __init__(self, module: nn.Module, only: Sequence[Tensor] | None = None) -> None:
        places: dict[int, list[tuple[dict[str, Any], str]]] = {id(t): [] for t in only or ()}
        for layer in module.modules():
            for table in (layer._parameters, layer._buffers):
                for name, tensor in table.items():
                    if tensor is not None and (only is None or id(tensor) in places):
                        places.setdefault(id(tensor), []).append((table, name))
        self._places = list(places.values())
        self._tables = [shared[0][0] for shared in self._places]
        self._names = [shared[0][1] for shared in self._places]

    def read(self) -> list[Tensor]:
        """The tensors that the module holds now."""
        return list(map(operator.getitem, self._tables, self._names))

    @contextmanager
    def replaced(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Let the module hold `tensors` inside the block."""
        originals = self.read()
        self._write(tensors)
        try:
            yield
        finally:
            self._write(originals)

    def _write(self, tensors: Sequence[Tensor]) -> None:
        for shared, tensor in zip(self._places, tensors, strict=True):
            for table, name in shared:
                table[name] = tensor
