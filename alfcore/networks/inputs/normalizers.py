"""Running normalisers. Calling one reads its statistics; only `update` writes them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.fields import is_under
from alfcore.networks.inputs.encoders import leaf_kind
from alfcore.ops.returns import running_sum
from alfcore.ops.statistics import masked_moments
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.specs.masks import is_for_networks
from alfcore.specs.padded import Padding
from alfcore.specs.tensor_spec import Dims
from alfcore.steps import TimeStep

_OUTLIER, _OUTLIER_COUNTS_AS = 1000.0, 100.0
"""In standard deviations. Were such values to recur, the statistics would still catch up."""
_LARGEST_PIXEL, _LEAST_CONTRAST = 10.0, 0.1
"""Of an image of floats that a network can read as it is."""


class Normalizer(nn.Module):
    """Standardises tensors by the running mean and standard deviation that `update` maintains.

    It starts as the identity, apart from clipping. An element that has not varied is only shifted.

    Args:
        shape: The shape of one value. Each element has its own statistics.
        clip: Outputs are clamped to [-clip, clip].
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    deviation: Tensor

    def __init__(self, shape: Dims = (), clip: float = 10.0) -> None:
        super().__init__()
        self.clip = clip
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", TensorSpec(shape).zeros())
        self.register_buffer("variance", TensorSpec(shape).zeros())
        self.register_buffer("deviation", TensorSpec(shape).ones())

    def forward(self, values: Tensor) -> Tensor:
        """Return `values`, `[..., *shape]`, standardised and clipped."""
        return ((values - self.mean) / self.deviation).clamp(-self.clip, self.clip)

    @torch.no_grad()
    def update(self, values: Tensor, valid: Tensor) -> None:
        """Add `values`, `[*batch, *shape]`, to the statistics, masked by `valid`, `[*batch]`."""
        shift, variance = masked_moments(values - self.mean, valid)
        self.count += valid.sum()
        share = valid.sum() / self.count.clamp_min(1)
        # The variances of two groups merge as in Chan et al. (1979).
        self.variance += share * (variance - self.variance + (1 - share) * shift.square())
        self.mean += share * shift
        deviation = self.variance.sqrt()
        is_rounding = deviation <= 1e-6 * self.mean.abs() + 1e-12
        self.deviation.copy_(torch.where(is_rounding, 1.0, deviation))


class _LeafNormalizer(Normalizer):
    """A normaliser of observations, whose statistics survive a sensor's glitch."""

    @torch.no_grad()
    def update(self, values: Tensor, valid: Tensor) -> None:
        # This quick look spares nearly all batches the medians.
        if values.numel() and ((values - self.mean) / self.deviation).abs().max() > _OUTLIER:
            values = self._with_outliers_moved_in(values, valid)
        super().update(values, valid)

    def _with_outliers_moved_in(self, values: Tensor, valid: Tensor) -> Tensor:
        if not valid.any():
            return values
        center = self.mean if self.count else values[valid].median(0).values
        offsets = values - center
        # What most of a batch does is no outlier. The zero keeps a lone value from being most.
        distances = torch.cat([offsets[valid].abs(), torch.zeros_like(offsets[valid][:1])])
        scale = torch.maximum(self.variance.sqrt(), distances.median(0).values)
        # An element that has never varied has no scale to judge by, and nothing to lose.
        is_outlier = (offsets.abs() > _OUTLIER * scale) & (scale > 0)
        return torch.where(is_outlier, center + offsets.sign() * _OUTLIER_COUNTS_AS * scale, values)


class ImageNormalizer(_LeafNormalizer):
    """Standardises an image of floats only if its first batch is out of scale, as prices are.

    Pictures and boards stay as they are, since statistics for each pixel would make a pattern look
    different in each place.
    """

    is_active: Tensor

    def __init__(self, shape: Dims, clip: float) -> None:
        super().__init__(shape, clip)
        self.register_buffer("is_active", torch.tensor(False))
        self.register_load_state_dict_pre_hook(ImageNormalizer.add_if_absent)  # type: ignore[no-untyped-call]

    def forward(self, values: Tensor) -> Tensor:
        return torch.where(self.is_active, super().forward(values), values)

    @torch.no_grad()
    def update(self, values: Tensor, valid: Tensor) -> None:
        if not self.count and valid.any():
            low, high = map(float, values[valid].aminmax())
            self.is_active.fill_(
                max(-low, high) > _LARGEST_PIXEL or 0 < high - low < _LEAST_CONTRAST
            )
        if self.is_active:
            super().update(values, valid)
        else:
            self.count += valid.sum()

    def add_if_absent(self, weights: dict[str, Any], prefix: str, *_: Any) -> None:
        """Weights that were saved without this module were trained on the raw images."""
        if f"{prefix}count" not in weights:
            inactive = ImageNormalizer(self.mean.shape, self.clip)
            inactive.count += 1
            weights.update(inactive.state_dict(prefix=prefix))


class ObservationNormalizer(nn.Module):
    """Standardises the numeric leaves of observations, each by its own running statistics.

    Bytes, flags, categories and masks pass through. So does an image of floats, unless its first
    batch has a value above 10 in size, or spans less than 0.1. A value that lies more than 1,000
    standard deviations out enters the statistics as if it lay 100 out. The items of a set or a
    graph share their statistics, which the padding does not enter.

    Args:
        spec: The nest of specs of one observation.
        clip: Standardised values are clamped to [-clip, clip].
        raw_images: Paths under which images always pass through.
    """

    def __init__(self, spec: Nest, clip: float = 10.0, *, raw_images: Sequence[str] = ()) -> None:
        super().__init__()
        self.leaves, self.images = nn.ModuleList(), nn.ModuleList()
        self.positions: list[int] = []
        self._image_positions: list[int] = []
        padding, paths = Padding(spec), [path for path, _ in nest.flatten_with_path(spec)]
        self._masks = padding.masks
        for position, (path, leaf) in enumerate(zip(paths, padding.unpadded_specs(), strict=True)):
            is_unread = isinstance(spec, Mapping) and not is_for_networks(path)
            if is_unread or position in padding.structure:
                continue
            if leaf_kind(leaf) == "quantity":
                self.positions.append(position)
                self.leaves.append(_LeafNormalizer(leaf.shape, clip))
            elif _may_be_out_of_scale(leaf) and not any(is_under(path, raw) for raw in raw_images):
                self._image_positions.append(position)
                self.images.append(ImageNormalizer(leaf.shape, clip))
        self.output_spec = self._map(spec, lambda _, leaf: TensorSpec(leaf.shape))

    def forward(self, observation: Nest) -> Any:
        """Return the observation with its numeric leaves standardised."""
        return self._map(observation, lambda normalizer, leaf: normalizer(leaf))

    def update(self, observation: Nest, valid: Tensor) -> None:
        """Add observations, `[*batch, ...]`, to the statistics, masked by `valid`, `[*batch]`."""
        flat = nest.flatten(observation)
        for position, normalizer in self._normalizers():
            if position in self._masks:
                real = flat[self._masks[position]] & valid.unsqueeze(-1)
                normalizer.update(flat[position][real], real[real])
            else:
                normalizer.update(flat[position], valid)

    def _normalizers(self) -> Iterator[tuple[int, Any]]:
        yield from zip(self.positions, self.leaves, strict=True)
        yield from zip(self._image_positions, self.images, strict=True)

    def _map(self, observation: Nest, func: Any) -> Nest:
        flat = nest.flatten(observation)
        for position, normalizer in self._normalizers():
            flat[position] = func(normalizer, flat[position])
        return nest.pack_sequence_as(observation, flat)


def _may_be_out_of_scale(spec: TensorSpec) -> bool:
    """Whether a leaf is an image of floats whose bounds do not show it to be a scaled picture."""
    if leaf_kind(spec) != "image" or not spec.is_continuous:
        return False
    if not isinstance(spec, BoundedTensorSpec):
        return True
    return bool(np.max(spec.maximum) > 1 or np.min(spec.minimum) < -1)


class RewardNormalizer(nn.Module):
    """Divides rewards by the standard deviation of their discounted sum (Engstrom et al. 2020).

    That keeps values near unit scale. The running sum, `[B]`, is discounted by `gamma`, and is
    state that the caller carries through `accumulate`. Scaled rewards are clamped to +/- `clip`.
    """

    state_spec = TensorSpec(())

    def __init__(self, gamma: float, clip: float = 10.0) -> None:
        super().__init__()
        self.gamma, self.returns = gamma, Normalizer((), clip)

    def forward(self, reward: Tensor) -> Tensor:
        """Return `reward` scaled and clipped."""
        return (reward / self.returns.deviation).clamp(-self.returns.clip, self.returns.clip)

    def accumulate(self, time_step: TimeStep, state: Tensor) -> Tensor:
        """Return the running sum `state`, `[B]`, advanced by one step with a scalar reward."""
        return torch.where(time_step.is_first(), 0.0, self.gamma * state + time_step.reward)

    def update(self, time_step: TimeStep, state: Tensor, valid: Tensor) -> None:
        """Add the valid transitions of `[T, B]` steps, given the running sum before them, `[B]`."""
        kept = self.gamma * ~time_step.is_first()
        rewards = torch.where(time_step.is_first(), 0.0, time_step.reward)
        sums = running_sum(torch.cat([state[None], rewards]), torch.cat([0 * kept[:1], kept]))
        self.returns.update(sums[2:], valid[:-1])
