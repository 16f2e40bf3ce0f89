"""Modules that combine the leaves of a nest into one tensor."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from alfcore.nest.structure import Nest, flatten


class NestConcat(nn.Module):
    """A module that concatenates the leaves of a nest along the dimension `dim`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, nest: Nest) -> Tensor:
        """Return the leaves, in the order of `flatten`, joined into one tensor."""
        leaves = flatten(nest)
        return leaves[0] if len(leaves) == 1 else torch.cat(leaves, self.dim)


class NestSum(nn.Module):
    """A module that adds the leaves of a nest elementwise."""

    def forward(self, nest: Nest) -> Any:
        """Return the sum of the leaves, whose shapes must broadcast."""
        return functools.reduce(operator.add, flatten(nest))


class NestMultiply(nn.Module):
    """A module that multiplies the leaves of a nest elementwise."""

    def forward(self, nest: Nest) -> Any:
        """Return the product of the leaves, whose shapes must broadcast."""
        return functools.reduce(operator.mul, flatten(nest))
