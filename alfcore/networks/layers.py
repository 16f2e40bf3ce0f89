"""Plain layers with the initialisation that suits reinforcement learning."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from alfcore.networks.network import is_intercepted

Activation: TypeAlias = Literal["tanh", "relu", "elu", "silu"] | Callable[[], nn.Module]

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
_FUNCTIONS: dict[type, tuple[Any, set[str]]] = {
    nn.Linear: (linear, {"weight", "bias"}),
    nn.ReLU: (torch.relu, set()),
    nn.Tanh: (torch.tanh, set()),
}
"""What these layers compute, and the parameters which that takes."""
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    """`layer` with orthogonal weights and no offset."""
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def activation_maker(activation: Activation) -> Callable[[], nn.Module]:
    if isinstance(activation, str) and activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, not {activation!r}.")
    return _ACTIVATIONS[activation] if isinstance(activation, str) else activation


class Noisy(nn.Module):
    """A linear layer with learned noise on its weights (Fortunato et al. 2018), in train mode.

    The noise is the paper's factorised kind, but each row of a batch draws its own.

    Args:
        layer: It holds the means of the weights, and is all that eval mode uses.
        initial_noise: Each deviation starts at this, divided by the root of the input's width.
    """

    def __init__(self, layer: nn.Linear, initial_noise: float = 0.5) -> None:
        super().__init__()
        self.mean, self.deviation = layer, nn.Linear(layer.in_features, layer.out_features)
        for parameter in self.deviation.parameters():
            nn.init.constant_(parameter, initial_noise / math.sqrt(layer.in_features))

    def forward(self, inputs: Tensor) -> Any:
        outputs = self.mean(inputs)
        if not self.training:
            return outputs
        return outputs + self.deviation(inputs * _root_noise(inputs)) * _root_noise(outputs)


def _root_noise(like: Tensor) -> Tensor:
    noise = torch.randn_like(like)
    return noise.sign() * noise.abs().sqrt()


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
    make_activation, layers = activation_maker(activation), nn.Sequential()
    for inputs, outputs in itertools.pairwise([input_size, *hidden_sizes]):
        layer = nn.Linear(inputs, outputs)
        layers.extend([orthogonal(layer, gain) if gain else layer, make_activation()])
    return layers


def run_layers(layers: Iterable[nn.Module], features: Tensor) -> Any:
    """Pass features through layers in turn, as `nn.Sequential` does.

    Calling a small layer costs as much as its arithmetic, so the commonest are applied directly.
    """
    for layer in layers:
        function, names = _FUNCTIONS.get(type(layer), (None, None))
        if function is None or layer._parameters.keys() != names or is_intercepted(layer):
            features = layer(features)
        else:
            features = function(features, **layer._parameters)
    return features
