"""The backbone of a network: the layers between its encoders and its head."""

import abc
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from alfcore.networks.layers import Activation, activation_maker, mlp, run_layers
from alfcore.networks.network import mode
from alfcore.networks.spherical import AppendConstant, Gain, OntoSphere, SphericalBlock, UnitLinear
from alfcore.options import Count, Named
from alfcore.options.checking import check_fields

# As in CrossQ and XQC. With torch's 0.1, acting would follow the noise of single batches.
_BATCH_NORM_MOMENTUM = 0.01


@dataclass(frozen=True)
class BuiltInBackbone(abc.ABC):
    """A backbone that takes the sizes and the activation that it lacks from the algorithm."""

    hidden_sizes: Sequence[Count] | None = None
    activation: Activation | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    def __call__(
        self,
        input_size: int,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: Activation = "relu",
        gain: float | None = None,
    ) -> nn.Sequential:
        """Build the layers. `hidden_sizes` and `activation` stand in for those that are not set."""
        sizes = hidden_sizes if self.hidden_sizes is None else self.hidden_sizes
        return self._layers(input_size, sizes, self.activation or activation, gain)

    @abc.abstractmethod
    def _layers(
        self, input_size: int, sizes: Sequence[int], activation: Activation, gain: float | None
    ) -> nn.Sequential: ...


@dataclass(frozen=True)
class MLP(BuiltInBackbone):
    """A backbone of linear layers, each followed by an optional normalisation and the activation.

    Args:
        hidden_sizes: The widths of the layers. By default they are the algorithm's.
        activation: By default it is the algorithm's.
        norm: "layer" for LayerNorm, or "batch" for BatchNorm, which also normalises the input.
        unit_weights: Keep each unit's incoming weights at length 1, with `UnitLinear` layers.
            These have no bias, so without BatchNorm the input gets a constant feature.

    Examples:
        >>> [type(layer).__name__ for layer in MLP([32], norm="layer")(input_size=4)]
        ['Linear', 'LayerNorm', 'ReLU']
    """

    norm: Literal["layer", "batch"] | None = None
    unit_weights: bool = False

    def _layers(
        self, input_size: int, sizes: Sequence[int], activation: Activation, gain: float | None
    ) -> nn.Sequential:
        layers = nn.Sequential()
        if self.norm == "batch":
            layers.append(self._norm(input_size))
        elif self.unit_weights and sizes:
            layers.append(AppendConstant())
            input_size += 1
        for inputs, outputs in itertools.pairwise([input_size, *sizes]):
            linear, nonlinearity = mlp(inputs, [outputs], activation, gain)
            linear = UnitLinear(inputs, outputs) if self.unit_weights else linear
            layers.extend([linear, *([self._norm(outputs)] if self.norm else []), nonlinearity])
        return layers

    def _norm(self, size: int) -> nn.Module:
        if self.norm == "layer":
            return nn.LayerNorm(size)
        return nn.BatchNorm1d(size, momentum=_BATCH_NORM_MOMENTUM)


@dataclass(frozen=True)
class Residual(BuiltInBackbone):
    """A backbone of residual blocks, each of which starts with LayerNorm (Lee et al. 2025, SimBa).

    Args:
        hidden_sizes: One block for each entry, of that width. By default they are the algorithm's.
        activation: By default it is the algorithm's.
        expansion: Inside a block, the features are this many times as wide.
    """

    expansion: Count = 4

    def _layers(
        self, input_size: int, sizes: Sequence[int], activation: Activation, gain: float | None
    ) -> nn.Sequential:
        layers, width = nn.Sequential(), None
        for size in sizes:
            if size != width:
                layers.append(nn.Linear(width or input_size, size))
            inner = self.expansion * size
            widened = mlp(size, [inner], activation, gain)
            layers.append(_ResidualBlock(nn.LayerNorm(size), *widened, nn.Linear(inner, size)))
            width = size
        return layers.append(nn.LayerNorm(width or input_size))


class _ResidualBlock(nn.Sequential):
    def forward(self, input: Tensor) -> Any:
        return input + super().forward(input)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Spherical(BuiltInBackbone):
    """A backbone of residual blocks whose features and weights have length 1 (Lee et al. 2025).

    It is that of SimbaV2. Its output is scaled up to a mean square of about 1, as heads expect.

    Args:
        hidden_sizes: One block for each entry, of that width. By default they are the algorithm's.
        activation: By default it is the algorithm's.
        expansion: Inside a block, the features are this many times as wide.
    """

    expansion: Count = 4

    def _layers(
        self, input_size: int, sizes: Sequence[int], activation: Activation, gain: float | None
    ) -> nn.Sequential:
        layers, width, share = nn.Sequential(), None, 1 / (len(sizes) + 1)
        for size in sizes:
            if size != width:
                layers.append(OntoSphere(width or input_size, size))
            nonlinearity = activation_maker(activation)()
            layers.append(SphericalBlock(size, self.expansion * size, nonlinearity, share))
            width = size
        return layers.append(Gain(width, math.sqrt(width), stored_size=1.0)) if width else layers


Backbone: TypeAlias = Annotated[
    Callable[[int], nn.Module], Named(mlp=MLP, residual=Residual, spherical=Spherical)
]
"""A function of `input_size` that builds a module from `[N, input_size]` to `[N, features]`."""


class Layers(nn.Sequential):
    """A backbone that has been built. It takes any batch dimensions, and its layers see one."""

    output_size: int

    def forward(self, input: Tensor) -> Any:
        if not self._modules:
            return input
        if input.ndim == 2:
            return run_layers(self, input)
        return run_layers(self, input.flatten(0, -2)).unflatten(0, input.shape[:-1])


def build_backbone(
    input_size: int,
    hidden_sizes: Sequence[int] = (64, 64),
    activation: Activation = "relu",
    backbone: Backbone | None = None,
    gain: float | None = math.sqrt(2),
) -> Layers:
    """Build a backbone, as a module from `[..., input_size]` to `[..., module.output_size]`.

    Args:
        input_size: The width of the features that go in.
        hidden_sizes: The widths of the layers, unless `backbone` has its own.
        activation: What follows each layer, unless `backbone` has its own.
        backbone: A built-in one, or your own function of `input_size`. By default `MLP()`.
        gain: The gain of a built-in backbone's orthogonal weights. `None` is torch's own start.
    """
    if isinstance(backbone, nn.Module):
        raise ValueError(
            f"backbone must be a function that builds a module from its input size, but got a "
            f"{type(backbone).__name__} that is built already. Each network needs one of its own."
        )
    if BuiltInBackbone in getattr(backbone, "__mro__", ()):
        name = getattr(backbone, "__name__", "")
        raise ValueError(f"backbone={name} is a class. Pass {name}().")
    backbone = MLP() if backbone is None else backbone
    module: nn.Module
    if isinstance(backbone, BuiltInBackbone):
        module = backbone(input_size, hidden_sizes, activation, gain)
    else:
        module = backbone(input_size)
    if not isinstance(module, nn.Module):
        raise ValueError(f"backbone must return a torch.nn.Module, but returned {module!r:.100}.")
    layers = Layers(*module) if type(module) is nn.Sequential else Layers(module)
    layers.output_size = _output_size(layers, input_size)
    return layers


def _output_size(layers: nn.Module, input_size: int) -> int:
    try:
        with torch.no_grad(), mode(layers, training=False):
            output = layers(torch.zeros(2, input_size))
    except Exception as error:
        error.add_note(f"Raised by the backbone on an input of shape (2, {input_size}).")
        raise
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 2:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"A backbone must map [N, {input_size}] to [N, features], but for N = 2 it gave {got}."
        )
    return output.shape[1]
