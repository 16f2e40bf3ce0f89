"""A module's tensors as a flat list, so that its methods become functions of them."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def parts_of(module: nn.Module) -> list[nn.Module]:
    """`module.modules()`, several times faster, for code that runs in each eager update."""
    parts = {id(module): module}
    _add_descendants(module, parts)
    return list(parts.values())


def _add_descendants(module: nn.Module, parts: dict[int, nn.Module]) -> None:
    for child in module._modules.values():
        if child is not None and (key := id(child)) not in parts:
            parts[key] = child
            if child._modules:
                _add_descendants(child, parts)


class Weights:
    """A flat view of a module's parameters and buffers, which can be swapped for other tensors.

    Unlike `torch.func.functional_call`, it serves any method of the module, and reading it costs
    next to nothing. A tensor that several layers share counts once.

    Args:
        module: The module, with all its submodules.
        only: Restrict the view to these tensors of the module, in this order.
    """

    def __init__(self, module: nn.Module, only: Sequence[Tensor] | None = None) -> None:
        places: dict[int, list[tuple[dict[str, Any], str]]] = {id(t): [] for t in only or ()}
        for layer in parts_of(module):
            for table in (layer._parameters, layer._buffers):
                for name, tensor in table.items():
                    if tensor is not None and (only is None or id(tensor) in places):
                        places.setdefault(id(tensor), []).append((table, name))
        self._places = list(places.values())
        self._tables = [shared[0][0] for shared in self._places]
        self._names = [shared[0][1] for shared in self._places]

    def read(self) -> list[Tensor]:
        """Return the tensors that the module holds now, always in the same order."""
        return list(map(operator.getitem, self._tables, self._names))

    @contextmanager
    def replaced(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Make the module use `tensors`, in the order of `read`, inside a `with` block."""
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
