"""Plain layers with the initialisation that suits reinforcement learning."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, TypeVar

from torch import nn

Activation: TypeAlias = Literal["tanh", "relu", "elu", "silu"] | Callable[[], nn.Module]

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    """`layer` with orthogonal weights and no offset."""
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def mlp(
    input_size: int,
    hidden_sizes: Sequence[int],
    activation: Activation,
    gain: float | None = math.sqrt(2),
) -> nn.Sequential:
    """A multilayer perceptron: linear layers, each followed by the activation.

    Args:
        input_size: The width of the input.
        hidden_sizes: The widths of the layers. The last is the width of the output.
        activation: "tanh", "relu", "elu" or "silu", or a function that builds a module.
        gain: The gain of the orthogonal initial weights. With `None` they start as torch's do.
    """
    if isinstance(activation, str) and activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, not {activation!r}.")
    make_activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise([input_size, *hidden_sizes]):
        linear = nn.Linear(inputs, outputs)
        layers.extend([orthogonal(linear, gain) if gain else linear, make_activation()])
    return layers
