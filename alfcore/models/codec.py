"""A nest of values as the two vectors that models work on."""

from typing import Any

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.distributions import Categorical, DiagonalNormal
from alfcore.nest import Nest
from alfcore.networks.inputs.encoders import OneHot, flatten_leaf, is_bytes
from alfcore.networks.network import batch_dims
from alfcore.specs import BoundedTensorSpec, TensorSpec

_MOST_INDICATORS = 4096


class Codec(nn.Module):
    """Categories become one-hot bits, and all other leaves reals."""

    def __init__(self, spec: Nest) -> None:
        super().__init__()
        self.spec, self._specs = spec, nest.flatten(spec)
        self._categories = list(map(_as_category, self._specs))
        self.one_hots: Any = nn.ModuleList(OneHot(spec) for spec in self._categories if spec)
        pairs = zip(self._specs, self._categories, strict=True)
        self._real_sizes = [spec.numel for spec, category in pairs if not category]
        self._bit_sizes = [spec.numel * spec.num_choices for spec in self._categories if spec]
        self.reals, self.bits = sum(self._real_sizes), sum(self._bit_sizes)

    def forward(self, value: Nest) -> tuple[Tensor, Tensor]:
        """`[..., reals]` and `[..., bits]`."""
        leaves, one_hots = nest.flatten(value), iter(self.one_hots)
        nothing = torch.zeros((*batch_dims(value, self.spec), 0), device=leaves[0].device)
        reals, bits = [], []
        for leaf, spec, category in zip(leaves, self._specs, self._categories, strict=True):
            if category:
                bits.append(next(one_hots)(leaf.long())[0])
            else:
                reals.append(flatten_leaf(leaf, spec.ndim).float())
        return _joined(reals or [nothing]), _joined(bits or [nothing])

    def split(self, vector: Tensor) -> list[Tensor]:
        """The reals and the bits of one vector that holds both."""
        return list(vector.split([self.reals, self.bits], -1))

    def unpack(self, reals: Tensor, bits: Tensor) -> Nest:
        """The vectors as a nest of floats, in which a category is `[..., *shape, num_choices]`."""
        of_reals = iter(reals.split(self._real_sizes, -1))
        of_bits = iter(bits.split(self._bit_sizes, -1))
        leaves = [
            next(of_bits).unflatten(-1, (*spec.shape, -1))
            if category
            else next(of_reals).reshape((*reals.shape[:-1], *spec.shape))
            for spec, category in zip(self._specs, self._categories, strict=True)
        ]
        return nest.pack_sequence_as(self.spec, leaves)

    def decode(self, reals: Tensor, chances: Tensor, *, draws: bool) -> Nest:
        """Values inside the spec. A category is its likeliest, or drawn by its bits' chances."""

        def value(spec: TensorSpec, leaf: Tensor) -> Tensor:
            if _as_category(spec):
                options = distribution_of(spec, leaf, leaf)
                return (options.sample() if draws else options.mode).to(spec.dtype)
            return _clipped(spec, leaf if spec.is_continuous else leaf.round()).to(spec.dtype)

        return nest.map_structure(value, self.spec, self.unpack(reals, chances))


def distribution_of(spec: TensorSpec, mean: Tensor, scale: Tensor) -> Categorical | DiagonalNormal:
    """The distribution of one leaf, from the mean and scale that `Codec.unpack` gives for it."""
    if category := _as_category(spec):
        return Categorical(mean.clamp_min(1e-12).log(), category)
    return DiagonalNormal(_clipped(spec, mean), scale, spec.ndim)


def _clipped(spec: TensorSpec, leaf: Tensor) -> Tensor:
    return spec.clip(leaf.clamp(0, 255) if spec.dtype == torch.uint8 else leaf)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _as_category(spec: TensorSpec) -> BoundedTensorSpec | None:
    if spec.dtype == torch.bool:
        return BoundedTensorSpec(spec.shape, torch.int64, 0, 1)
    if not (spec.is_discrete and isinstance(spec, BoundedTensorSpec)) or is_bytes(spec):
        return None
    return spec if spec.numel * spec.num_choices <= _MOST_INDICATORS else None
