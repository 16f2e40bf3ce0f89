"""Tensor operations over every leaf of a nest."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alfcore.nest.structure import Nest, flatten, map_structure, map_structure_with_path, packer


def stack(nests: Sequence[Nest], dim: int = 0) -> Nest:
    """Stack the corresponding tensors of several nests along a new dimension `dim`."""
    return _join(torch.stack, nests, dim)


def unstack(nest: Nest, dim: int = 0) -> list[Nest]:
    """Split each tensor of a nest along `dim` into a list of nests: the inverse of `stack`."""
    pack = packer(nest)
    rows = zip(*(leaf.unbind(dim) for leaf in flatten(nest)), strict=True)
    return [pack(iter(row)) for row in rows]


def concatenate(nests: Sequence[Nest], dim: int = 0) -> Nest:
    """Concatenate the corresponding tensors of several nests along the dimension `dim`."""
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
    """Return a nest that holds `leaf[key]` for each leaf."""
    return map_structure(lambda leaf: leaf[key], nest)


def where(condition: Tensor, if_true: Nest, if_false: Nest) -> Nest:
    """Select from two nests of tensors, as `torch.where` does from two tensors.

    `condition` covers the *leading* dimensions of each leaf, so one of shape `[B]` takes whole rows
    from `if_true` or `if_false`.
    """

    def choose(first: Tensor, second: Tensor) -> Tensor:
        if condition.ndim == first.ndim == second.ndim:
            return torch.where(condition, first, second)
        rank = max(condition.ndim, first.ndim, second.ndim)
        return torch.where(_to_rank(condition, rank), _to_rank(first, rank), _to_rank(second, rank))

    return map_structure(choose, if_true, if_false)


def _to_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(..., *[None] * (rank - tensor.ndim))] if tensor.ndim < rank else tensor


def detach(nest: Nest) -> Nest:
    """Return the nest with each tensor detached from autograd and other leaves unchanged."""
    return map_structure(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, nest)


def to_device(nest: Nest, device: torch.device | str) -> Nest:
    """Return the nest with each tensor moved to `device` and other leaves unchanged."""
    return map_structure(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, nest)


def array_to_tensor(nest: Nest) -> Nest:
    """Return the nest with each numeric numpy array or scalar copied into a tensor."""

    def convert(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc"
        return torch.from_numpy(np.array(leaf, order="C")) if is_numeric else leaf

    return map_structure(convert, nest)


def tensor_to_array(nest: Nest) -> Nest:
    """Return the nest with each tensor as a numpy array, which may share the tensor's memory."""
    return map_structure(lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x, nest)
