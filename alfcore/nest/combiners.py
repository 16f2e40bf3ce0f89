"""Modules that combine the leaves of a nest into one tensor."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from alfcore.nest.structure import Nest, flatten


class NestConcat(nn.Module):
    """Concatenates the leaves along `dim`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, nest: Nest) -> Tensor:
        leaves = flatten(nest)
        return leaves[0] if len(leaves) == 1 else torch.cat(leaves, self.dim)


class NestSum(nn.Module):
    """Adds the leaves."""

    def forward(self, nest: Nest) -> Any:
        return functools.reduce(operator.add, flatten(nest))


class NestMultiply(nn.Module):
    """Multiplies the leaves."""

    def forward(self, nest: Nest) -> Any:
        return functools.reduce(operator.mul, flatten(nest))
