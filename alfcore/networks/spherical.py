"""Layers whose weights, and blocks whose features, are kept at length 1."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_CONSTANT_INPUT = 3.0  # as in SimbaV2


class UnitLinear(nn.Linear):
    """A linear layer without bias, in which each unit's incoming weights have length 1.

    The learner restores that length after every update. Weights can then neither grow nor fade, so
    a step of the optimizer turns them as far late in a run as early on (Lyle et al. 2024).

    Args:
        input_size: The width of the input.
        output_size: The number of units.
    """

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__(input_size, output_size, bias=False)
        nn.init.orthogonal_(self.weight)
        self.project()

    @torch.no_grad()
    def project(self) -> None:
        """Scale each unit's weights back to length 1."""
        self.weight.copy_(unit_length(self.weight))


class AppendConstant(nn.Module):
    """Adds one constant feature to an input, and so stands in for a bias.

    Without it, normalising after layers that have no bias would lose the input's size: a policy
    could not tell a small error from a large one, and would swing around its goal.
    """

    def __init__(self, value: float = 1.0) -> None:
        super().__init__()
        self.value = value

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([inputs, torch.full_like(inputs[..., :1], self.value)], -1)


class Gain(nn.Module):
    """A learned factor for each feature.

    It is stored at `stored_size`, which sets how far a step of Adam moves it, relative to its size.
    """

    def __init__(self, features: int, initial: float, stored_size: float | None = None) -> None:
        super().__init__()
        stored_size = stored_size or initial
        self.weight = nn.Parameter(torch.full((features,), stored_size))
        self.factor = initial / stored_size

    def forward(self, features: Tensor) -> Tensor:
        return features * (self.weight * self.factor)


class OntoSphere(nn.Module):
    """Embeds any input as `width` features of length 1."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        self.lift = AppendConstant(_CONSTANT_INPUT)
        self.linear = UnitLinear(input_size + 1, width)
        self.gain = Gain(width, math.sqrt(2 / width))

    def forward(self, inputs: Tensor) -> Tensor:
        return unit_length(self.gain(self.linear(unit_length(self.lift(inputs)))))


class SphericalBlock(nn.Module):
    """Moves features of length 1 towards the result of two layers, by a learned share of each."""

    def __init__(self, width: int, inner: int, activation: nn.Module, share: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            UnitLinear(width, inner),
            Gain(inner, math.sqrt(2 / inner)),
            activation,
            UnitLinear(inner, width),
        )
        self.share = Gain(width, share, stored_size=1 / math.sqrt(width))

    def forward(self, features: Tensor) -> Any:
        return unit_length(features + self.share(unit_length(self.layers(features)) - features))


def unit_length(vectors: Tensor) -> Tensor:
    """Each vector along the last dimension, divided by its length."""
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-16).rsqrt()
