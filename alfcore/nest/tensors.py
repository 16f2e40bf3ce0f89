"""Tensor operations over every leaf of a nest."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alfcore.nest.structure import Nest, flatten, map_structure, map_structure_with_path, packer


def stack(nests: Sequence[Nest], dim: int = 0) -> Nest:
    """Stack nests of one structure along a new dimension."""
    return _join(torch.stack, nests, dim)


def unstack(nest: Nest, dim: int = 0) -> list[Nest]:
    """The inverse of `stack`."""
    pack = packer(nest)
    rows = zip(*(leaf.unbind(dim) for leaf in flatten(nest)), strict=True)
    return [pack(iter(row)) for row in rows]


def concatenate(nests: Sequence[Nest], dim: int = 0) -> Nest:
    """Join nests of one structure along an existing dimension."""
    return _join(torch.cat, nests, dim)


def _join(join: Callable[..., Tensor], nests: Sequence[Nest], dim: int) -> Nest:
    def join_leaves(path: str, *leaves: Tensor) -> Tensor:
        try:
            return join(leaves, dim)
        except (RuntimeError, TypeError) as error:
            error.add_note(f"Raised for the leaf at {path!r}.")
            raise

    return map_structure_with_path(join_leaves, *nests)


def index(nest: Nest, key: Any) -> Nest:
    """`leaf[key]` for each leaf."""
    return map_structure(lambda leaf: leaf[key], nest)


def where(condition: Tensor, if_true: Nest, if_false: Nest) -> Nest:
    """Choose between two nests. `condition` covers the *leading* dimensions of each leaf."""

    def choose(first: Tensor, second: Tensor) -> Tensor:
        rank = max(condition.ndim, first.ndim, second.ndim)
        return torch.where(_to_rank(condition, rank), _to_rank(first, rank), _to_rank(second, rank))

    return map_structure(choose, if_true, if_false)


def _to_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(..., *[None] * (rank - tensor.ndim))] if tensor.ndim < rank else tensor


def detach(nest: Nest) -> Nest:
    """Cut each tensor off from its gradient. Other leaves pass through."""
    return map_structure(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, nest)


def to_device(nest: Nest, device: torch.device | str) -> Nest:
    """Move each tensor. Other leaves pass through."""
    return map_structure(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, nest)


def array_to_tensor(nest: Nest) -> Nest:
    """Copy each numpy array and scalar into a tensor. Other leaves pass through."""

    def convert(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc"
        return torch.from_numpy(np.array(leaf, order="C")) if is_numeric else leaf

    return map_structure(convert, nest)


def tensor_to_array(nest: Nest) -> Nest:
    """Each tensor as a numpy array, which may share its memory. Other leaves pass through."""
    return map_structure(lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x, nest)
