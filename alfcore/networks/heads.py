"""Projections from features to the distribution of one action leaf.

A head is built as `Head(input_size, spec)` and called as `head(features, mask)`. Heads start out
close to uniform, or centred on the bounds.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from alfcore import distributions, nest
from alfcore.nest import Nest
from alfcore.nest.fields import is_under, keys_along
from alfcore.nest.structure import join_path, packer
from alfcore.networks.layers import orthogonal
from alfcore.specs import ActionMasks, BoundedTensorSpec, TensorSpec
from alfcore.specs.tensor_spec import as_operand
from alfcore.specs.values import require_finite_bounds, require_tensor_specs

_MAX_CHOICES = 2**20
_LOG_SCALE_RANGE = (-20.0, 2.0)


class Projection(nn.Linear):
    """A linear map from features to a tensor of any shape."""

    def __init__(self, input_size: int, shape: tuple[int, ...], gain: float = 0.01) -> None:
        super().__init__(input_size, math.prod(shape))
        orthogonal(self, gain)
        self.shape = shape

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        return output if len(self.shape) == 1 else output.reshape(input.shape[:-1] + self.shape)


def require_choices(spec: TensorSpec, who: str) -> BoundedTensorSpec:
    is_countable = spec.is_discrete and isinstance(spec, BoundedTensorSpec)
    if not is_countable or spec.num_choices > _MAX_CHOICES:  # type: ignore[attr-defined]
        raise ValueError(f"{who} needs integers with up to {_MAX_CHOICES} values, but got {spec}.")
    return spec  # type: ignore[return-value]


def _require_floats(spec: TensorSpec, who: str) -> BoundedTensorSpec:
    if spec.is_discrete:
        raise ValueError(f"{who} needs floats, but got {spec}.")
    is_bounded = isinstance(spec, BoundedTensorSpec)
    return spec if is_bounded else BoundedTensorSpec(spec.shape, spec.dtype, -np.inf, np.inf)  # type: ignore[return-value]


class CategoricalHead(nn.Module):
    """One choice for each element."""

    def __init__(self, input_size: int, spec: TensorSpec) -> None:
        super().__init__()
        self.spec = require_choices(spec, "A categorical head")
        self.logits = Projection(input_size, (*spec.shape, self.spec.num_choices))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> distributions.Categorical:
        return distributions.Categorical(self.logits(features), self.spec, mask)


class BernoulliHead(nn.Module):
    """A 0 or a 1 for each element."""

    def __init__(self, input_size: int, spec: TensorSpec) -> None:
        super().__init__()
        self.spec = require_choices(spec, "A Bernoulli head")
        if np.any(self.spec.minimum != 0) or np.any(self.spec.maximum != 1):
            raise ValueError(f"A Bernoulli head needs bounds 0 and 1, but got {spec}.")
        self.logits = Projection(input_size, spec.shape)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> distributions.Bernoulli:
        logits = self.logits(features)
        if mask is not None:
            only_one = mask[..., 1].float() - mask[..., 0].float()
            logits = torch.where(only_one == 0, logits, 1e9 * only_one)
        return distributions.Bernoulli(logits, self.spec)


class _NormalsHead(nn.Module):
    """Means and learned scales, in units of half the range where there are bounds."""

    center: Tensor
    radius: Tensor

    def __init__(
        self, input_size: int, spec: TensorSpec, shape: tuple[int, ...], initial_scale: float
    ) -> None:
        super().__init__()
        self.spec = _require_floats(spec, "A normal head")
        center, radius = self.spec.center_and_radius()
        for name, value in {"center": center, "radius": np.where(radius > 0, radius, 1)}.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)
        self.loc = Projection(input_size, shape)
        self.log_scale = nn.Parameter(torch.full(shape, math.log(initial_scale)))

    def _loc_and_scale(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.center + self.radius * self.loc(features), self.radius * self.log_scale.exp()


class NormalHead(_NormalsHead):
    """A normal whose scale is the same in every state. Environments clip its draws."""

    def __init__(self, input_size: int, spec: TensorSpec, initial_scale: float = 1.0) -> None:
        super().__init__(input_size, spec, spec.shape, initial_scale)

    def forward(self, features: Tensor, mask: None = None) -> distributions.DiagonalNormal:
        return distributions.DiagonalNormal(*self._loc_and_scale(features), self.spec.ndim)


class MixtureHead(_NormalsHead):
    """A mixture of normals, whose means start spread over the bounds."""

    def __init__(self, input_size: int, spec: TensorSpec, components: int = 3) -> None:
        super().__init__(input_size, spec, (components, *spec.shape), 1 / components)
        self.logits = Projection(input_size, (components,))
        spread = (2 * torch.arange(components) + 1) / components - 1
        self.loc.bias.detach().copy_(spread.repeat_interleave(spec.numel))

    def forward(self, features: Tensor, mask: None = None) -> distributions.NormalMixture:
        return distributions.NormalMixture(self.logits(features), *self._loc_and_scale(features))


class _BoundedHead(nn.Module):
    """Two parameters for each element of a float leaf with finite bounds."""

    def __init__(self, input_size: int, spec: TensorSpec) -> None:
        super().__init__()
        who = type(self).__name__
        self.spec = require_finite_bounds(_require_floats(spec, who), who)
        self.pair = Projection(input_size, (*spec.shape, 2))


class SquashedNormalHead(_BoundedHead):
    """A tanh-squashed normal whose scale depends on the state."""

    def forward(self, features: Tensor, mask: None = None) -> distributions.SquashedNormal:
        loc, log_scale = self.pair(features).unbind(-1)
        return distributions.SquashedNormal(
            loc, log_scale.clamp(*_LOG_SCALE_RANGE).exp(), self.spec
        )


class BetaHead(_BoundedHead):
    """A beta with one peak."""

    def forward(self, features: Tensor, mask: None = None) -> distributions.Beta:
        high, low = (1 + softplus(self.pair(features))).unbind(-1)
        return distributions.Beta(high, low, self.spec)


class DeterministicHead(nn.Module):
    """One value: squashed into the bounds where they are finite, and else clipped."""

    def __init__(self, input_size: int, spec: TensorSpec) -> None:
        super().__init__()
        self.spec = _require_floats(spec, "A deterministic head")
        self.value = Projection(input_size, spec.shape)
        self._center, self._radius = self.spec.center_and_radius()
        self._squashes = self.spec.is_finite

    def forward(self, features: Tensor, mask: None = None) -> distributions.Deterministic:
        unit = self.value(features).tanh() if self._squashes else self.value(features)
        value = as_operand(self._center, unit) + as_operand(self._radius, unit) * unit
        return distributions.Deterministic(self.spec.clip(value), self.spec.ndim)


Head: TypeAlias = Callable[[int, TensorSpec], nn.Module]
Heads: TypeAlias = (
    Literal["normal", "squashed", "beta", "mixture", "deterministic"] | Mapping[str, Head]
)
"""The family of all continuous leaves, or heads by the path of their leaves."""

_CONTINUOUS: dict[str, Head] = {
    "normal": NormalHead,
    "squashed": SquashedNormalHead,
    "beta": BetaHead,
    "mixture": MixtureHead,
    "deterministic": DeterministicHead,
}


class ActionHeads(nn.Module):
    """One head for each action leaf, under the masks of the observation.

    Discrete leaves are categorical and continuous ones normal, unless `heads` says otherwise.
    """

    def __init__(
        self, input_size: int, observation_spec: Nest, action_spec: Nest, heads: Heads = "normal"
    ) -> None:
        super().__init__()
        require_tensor_specs(action_spec, "action_spec")
        if isinstance(heads, str) and heads not in _CONTINUOUS:
            raise ValueError(f"heads must be one of {list(_CONTINUOUS)}, but got {heads!r}.")
        family, by_path = (heads, {}) if isinstance(heads, str) else ("normal", heads)
        for path in by_path:
            keys_along(action_spec, path)
        self.action_spec, self.masks = action_spec, ActionMasks(observation_spec, action_spec)
        self.heads = nn.ModuleList()
        for path, spec in nest.flatten_with_path(action_spec):
            default = CategoricalHead if spec.is_discrete else _CONTINUOUS[family]
            head = next((by_path[root] for root in by_path if is_under(path, root)), default)
            try:
                self.heads.append(head(input_size, spec))
            except ValueError as error:
                raise ValueError(f"{join_path('action', path)}: {error}") from error

    def forward(self, features: Tensor, observation: Nest) -> Any:
        """With `None` for the observation, nothing is masked."""
        masks = [None] * len(self.heads) if observation is None else self.masks(observation)
        pairs = zip(self.heads, masks, strict=True)
        return packer(self.action_spec)(head(features, mask) for head, mask in pairs)
