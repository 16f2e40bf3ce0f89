"""Encoders of one leaf, and the choice among them that its spec implies."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from alfcore.nest import Nest
from alfcore.networks.layers import orthogonal
from alfcore.networks.network import Network, Stateless
from alfcore.specs import BoundedTensorSpec, TensorSpec

_MAX_ONE_HOT = 1024
_MAX_EMBEDDED = 65_536
_EMBEDDING_SIZE = 32
_MIN_IMAGE_SIDE = 5
_MIN_GREY_IMAGE_SIDE = 16
MAX_BOARD_SIDE = 19
"""The longest side of an image that counts as a grid of cells, and not as a picture."""


def leaf_kind(spec: TensorSpec) -> Literal["image", "scaled", "category", "quantity"]:
    """What a leaf holds. "scaled" is bits, or bytes that networks see as 0 to 1."""
    if image_axes(spec):
        return "image"
    if is_bytes(spec) or spec.dtype == torch.bool:
        return "scaled"
    if not (spec.is_discrete and isinstance(spec, BoundedTensorSpec)):
        return "quantity"
    if spec.ndim and np.all(spec.minimum == 0) and np.all(spec.maximum == 1):
        return "scaled"
    return "category" if spec.numel * spec.num_choices <= _MAX_EMBEDDED else "quantity"


def is_bytes(spec: TensorSpec) -> bool:
    """Whether a leaf is uint8 and uses the whole range, as pixels do."""
    uses_range = not isinstance(spec, BoundedTensorSpec) or bool(np.all(spec.maximum == 255))
    return spec.dtype == torch.uint8 and uses_range


def image_axes(spec: TensorSpec) -> tuple[int, ...]:
    """An image's axes in the order (channel axes, height, width); `()` for any other leaf.

    Channels are at whichever end is smaller. Four axes are a stack of colour frames.
    """
    shape = spec.shape
    if spec.ndim == 2:
        return (0, 1) if spec.dtype == torch.uint8 and min(shape) >= _MIN_GREY_IMAGE_SIDE else ()
    if spec.ndim not in (3, 4):
        return ()
    axes = tuple(range(spec.ndim))
    if shape[-1] < shape[-3]:
        axes = (*axes[:-3], axes[-1], *axes[-3:-1])
    return axes if min(shape[axis] for axis in axes[-2:]) >= _MIN_IMAGE_SIDE else ()


def default_encoder(spec: TensorSpec) -> Network:
    """A CNN for an image, one-hot or an embedding for categories, and else the flat values."""
    kind = leaf_kind(spec)
    if kind == "image":
        is_board = not is_bytes(spec) and max(_layout(spec)[1][1:]) <= MAX_BOARD_SIDE
        return Stateless((BoardCNN if is_board else CNN)(spec), TensorSpec(spec.shape))
    if kind == "category" and isinstance(spec, BoundedTensorSpec):
        return OneHot(spec) if spec.numel * spec.num_choices <= _MAX_ONE_HOT else Embedding(spec)
    return Flatten(spec)


class Flatten(Network):
    """The values of a leaf as one float vector."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec, TensorSpec(spec.numel))

    def forward(
        self, inputs: Tensor, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        return flatten_leaf(inputs, self.input_spec.ndim).float(), ()


def flatten_leaf(values: Tensor, ndim: int) -> Tensor:
    """`values` with its last `ndim` dimensions as one."""
    if ndim == 1:
        return values
    return values.flatten(-ndim) if ndim else values.unsqueeze(-1)


class OneHot(Network):
    """Encodes each element of a discrete `spec` as one-hot, giving `[..., numel * num_choices]`."""

    values: Tensor

    def __init__(self, spec: BoundedTensorSpec) -> None:
        super().__init__(spec, TensorSpec(spec.numel * spec.num_choices))
        values = torch.tensor(spec.minimum).long()[..., None] + torch.arange(spec.num_choices)
        self.register_buffer("values", values, persistent=False)

    def forward(
        self, inputs: Tensor, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        return (inputs.unsqueeze(-1) == self.values).flatten(-self.input_spec.ndim - 1).float(), ()


class Embedding(Network):
    """Encodes each element of a discrete `spec` as a learned vector: `[..., numel * size]`."""

    offsets: Tensor

    def __init__(self, spec: BoundedTensorSpec, size: int = _EMBEDDING_SIZE) -> None:
        super().__init__(spec, TensorSpec(spec.numel * size))
        self.table = nn.Embedding(spec.numel * spec.num_choices, size)
        starts = torch.arange(spec.numel).reshape(spec.shape) * spec.num_choices
        self.register_buffer(
            "offsets", starts - torch.tensor(spec.minimum).long(), persistent=False
        )

    def forward(
        self, inputs: Tensor, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        return self.table(inputs + self.offsets).flatten(-self.input_spec.ndim - 1), ()


class CNN(nn.Module):
    """A convolutional encoder of images, with ReLU activations and a final linear layer.

    Images of 36 pixels a side or more get the layers of Mnih et al. (2015); smaller ones get two
    layers of 3 x 3 kernels.

    Args:
        spec: The spec of one image, with its channels first or last.
        size: The number of features. By default 512, or 128 for the smaller images.
    """

    def __init__(self, spec: TensorSpec, size: int | None = None) -> None:
        super().__init__()
        self.axes, self.shape = _layout(spec)
        channels, height, width = self.shape
        is_large, stride = min(height, width) >= 36, 2 if min(height, width) >= 16 else 1
        plan = (
            [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if is_large else [(16, 3, stride), (32, 3, stride)]
        )
        self.layers = nn.Sequential()
        for filters, kernel, stride in plan:
            self.layers.extend(
                [orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU()]
            )
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
            channels = filters
        linear = nn.Linear(channels * height * width, size or (512 if is_large else 128))
        self.layers.extend([nn.Flatten(), orthogonal(linear), nn.ReLU()])

    def forward(self, images: Tensor) -> Any:
        """Map images, `[N, *spec.shape]`, to features, `[N, size]`."""
        planes = images.permute(self.axes).reshape(-1, *self.shape).float()
        # In this layout the CPU's convolutions need no reordering, and train far faster.
        return self.layers(planes.contiguous(memory_format=torch.channels_last))


class BoardCNN(nn.Module):
    """A convolutional encoder of boards and small grids of `spec`, with channels first or last.

    One layer of `filters` 5 x 5 kernels is pooled over each row, each column and the whole board,
    so that a pattern learned in one place is recognised in all. Two features of each cell stay
    unpooled.
    """

    def __init__(self, spec: TensorSpec, filters: int = 64) -> None:
        super().__init__()
        self.axes, self.shape = _layout(spec)
        self.patterns = nn.Conv2d(self.shape[0], filters, 5, padding=2)
        self.mix = nn.Linear(filters, 18)

    def forward(self, boards: Tensor) -> Tensor:
        """Map boards, `[N, *spec.shape]`, to features, `[N, features]`."""
        planes = boards.permute(self.axes).reshape(-1, *self.shape).float()
        found = self.patterns(planes.contiguous(memory_format=torch.channels_last)).relu()
        shared, local = self.mix(found.permute(0, 2, 3, 1)).relu().split([16, 2], -1)
        parts = shared.amax(1), shared.amax(2), shared.mean((1, 2)), local
        return torch.cat([part.flatten(1) for part in parts], 1)


class PatchEncoder(nn.Module):
    """A cheap encoder of small images and grids of `spec`, with channels first or last.

    Each 3 x 3 patch passes through one linear layer of `filters` units, LayerNorm and ReLU, as in
    PQN (Gallici et al. 2025). Nothing is pooled, so the features keep their places.
    """

    def __init__(self, spec: TensorSpec, filters: int = 16) -> None:
        super().__init__()
        self.axes, self.shape = _layout(spec)
        linear = orthogonal(nn.Linear(9 * self.shape[0], filters))
        self.layers = nn.Sequential(linear, nn.LayerNorm(filters), nn.ReLU())

    def forward(self, images: Tensor) -> Any:
        """Map images, `[N, *spec.shape]`, to features, `[N, (height - 2) (width - 2) filters]`."""
        cells = images.permute(self.axes).reshape(-1, *self.shape).permute(0, 2, 3, 1).float()
        # As a matrix product it compiles with the layers after it, which a convolution does not.
        rows, columns = (side - 2 for side in self.shape[1:])
        shifted = [cells[:, y : y + rows, x : x + columns] for y in range(3) for x in range(3)]
        return self.layers(torch.cat(shifted, -1)).flatten(1)


def _layout(spec: TensorSpec) -> tuple[tuple[int, ...], tuple[int, int, int]]:
    """How to permute a batch of images, and their (channels, height, width)."""
    axes = image_axes(spec)
    if not axes:
        raise ValueError(f"A CNN needs an image of {_MIN_IMAGE_SIDE} or more a side, not {spec}.")
    height, width = (spec.shape[axis] for axis in axes[-2:])
    return (0, *(axis + 1 for axis in axes)), (spec.numel // (height * width), height, width)
