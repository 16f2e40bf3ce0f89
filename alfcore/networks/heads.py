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
from alfcore.networks.pointers import Keyed, PointerHead, require_keyed
from alfcore.specs import ActionMasks, BoundedTensorSpec, PointerSpec, TensorSpec
from alfcore.specs.tensor_spec import from_unit
from alfcore.specs.values import require_finite_bounds, require_tensor_specs

_MAX_CHOICES = 2**20
_LOG_SCALE_RANGE = (-20.0, 2.0)


class Projection(nn.Linear):
    """A linear layer from `[..., input_size]` to `[..., *shape]`, initialised orthogonally.

    Args:
        input_size: The number of features.
        shape: The shape of one output.
        gain: The scale of the initial weights. The small default starts outputs near 0.
    """

    def __init__(self, input_size: int, shape: tuple[int, ...], gain: float = 0.01) -> None:
        super().__init__(input_size, math.prod(shape))
        orthogonal(self, gain)
        self.shape = shape

    def forward(self, input: Tensor) -> Tensor:
        """Map features, `[..., input_size]`, to `[..., *shape]`."""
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
    """Maps `input_size` features to a categorical policy over the discrete action `spec`."""

    def __init__(self, input_size: int, spec: TensorSpec) -> None:
        super().__init__()
        self.spec = require_choices(spec, "A categorical head")
        self.logits = Projection(input_size, (*spec.shape, self.spec.num_choices))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> distributions.Categorical:
        """Return the distribution, allowing only `mask`, `[..., *spec.shape, num_choices]`."""
        return distributions.Categorical(self.logits(features), self.spec, mask)


class BernoulliHead(nn.Module):
    """Maps `input_size` features to a Bernoulli policy over a `spec` with bounds 0 and 1."""

    def __init__(self, input_size: int, spec: TensorSpec) -> None:
        super().__init__()
        self.spec = require_choices(spec, "A Bernoulli head")
        if np.any(self.spec.minimum != 0) or np.any(self.spec.maximum != 1):
            raise ValueError(f"A Bernoulli head needs bounds 0 and 1, but got {spec}.")
        self.logits = Projection(input_size, spec.shape)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> distributions.Bernoulli:
        """Return the distribution, allowing only the values in `mask`, `[..., *spec.shape, 2]`."""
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
    """Maps `input_size` features to a normal policy over the continuous action `spec`.

    The standard deviation is learned, but is the same in every state. It starts at `initial_scale`,
    in units of half the range if there are bounds. Environments clip the samples to the bounds.
    """

    def __init__(self, input_size: int, spec: TensorSpec, initial_scale: float = 1.0) -> None:
        super().__init__(input_size, spec, spec.shape, initial_scale)

    def forward(self, features: Tensor, mask: None = None) -> distributions.DiagonalNormal:
        """Return the distribution for features `[..., input_size]`."""
        return distributions.DiagonalNormal(*self._loc_and_scale(features), self.spec.ndim)


class MixtureHead(_NormalsHead):
    """Maps `input_size` features to a mixture of `components` normals over the action `spec`.

    The means start spread over the bounds. The standard deviations are the same in every state.
    """

    def __init__(self, input_size: int, spec: TensorSpec, components: int = 3) -> None:
        super().__init__(input_size, spec, (components, *spec.shape), 1 / components)
        self.logits = Projection(input_size, (components,))
        spread = (2 * torch.arange(components) + 1) / components - 1
        self.loc.bias.detach().copy_(spread.repeat_interleave(spec.numel))

    def forward(self, features: Tensor, mask: None = None) -> distributions.NormalMixture:
        """Return the distribution for features `[..., input_size]`."""
        return distributions.NormalMixture(self.logits(features), *self._loc_and_scale(features))


class _BoundedHead(nn.Module):
    """Two parameters for each element of a float leaf with finite bounds."""

    def __init__(self, input_size: int, spec: TensorSpec) -> None:
        super().__init__()
        who = type(self).__name__
        self.spec = require_finite_bounds(_require_floats(spec, who), who)
        self.pair = Projection(input_size, (*spec.shape, 2))


class SquashedNormalHead(_BoundedHead):
    """Maps `input_size` features to a tanh-squashed normal policy within the bounds of `spec`.

    Both the mean and the standard deviation depend on the features, as in SAC.
    """

    def forward(self, features: Tensor, mask: None = None) -> distributions.SquashedNormal:
        """Return the distribution for features `[..., input_size]`."""
        loc, log_scale = self.pair(features).unbind(-1)
        return distributions.SquashedNormal(
            loc, log_scale.clamp(*_LOG_SCALE_RANGE).exp(), self.spec
        )


class BetaHead(_BoundedHead):
    """Maps `input_size` features to a unimodal beta policy within the finite bounds of `spec`."""

    def forward(self, features: Tensor, mask: None = None) -> distributions.Beta:
        """Return the distribution for features `[..., input_size]`."""
        high, low = (1 + softplus(self.pair(features))).unbind(-1)
        return distributions.Beta(high, low, self.spec)


class DeterministicHead(nn.Module):
    """Maps `input_size` features to a deterministic policy over the continuous action `spec`.

    The action is squashed with tanh if all bounds are finite, and is otherwise clipped.
    """

    def __init__(self, input_size: int, spec: TensorSpec) -> None:
        super().__init__()
        self.spec = _require_floats(spec, "A deterministic head")
        self.value = Projection(input_size, spec.shape)
        self._squashes = self.spec.is_finite

    def forward(self, features: Tensor, mask: None = None) -> distributions.Deterministic:
        """Return the distribution for features `[..., input_size]`."""
        unit = self.value(features).tanh() if self._squashes else self.value(features)
        value = from_unit(unit, *self.spec.center_and_radius())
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
    """Maps features to a nest of action distributions, with one head for each action leaf.

    Args:
        input_size: The number of features.
        observation_spec: The observation's specs, in which the action masks are found.
        action_spec: The action's specs. By default, discrete leaves get a `CategoricalHead`. A
            `PointerSpec` gets a pointer head, and the features must then be `Keyed`.
        heads: The family for all continuous leaves, or a mapping from leaf paths to head classes,
            each called as `head(input_size, spec)`. Continuous leaves that it omits are normal.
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
        self._points = [isinstance(spec, PointerSpec) for spec in nest.flatten(action_spec)]
        self._is_keyed = any(self._points)
        for path, spec in nest.flatten_with_path(action_spec):
            discrete: Any = PointerHead if isinstance(spec, PointerSpec) else CategoricalHead
            default = discrete if spec.is_discrete else _CONTINUOUS[family]
            head = next((by_path[root] for root in by_path if is_under(path, root)), default)
            try:
                self.heads.append(head(input_size, spec))
            except ValueError as error:
                raise ValueError(f"{join_path('action', path)}: {error}") from error

    def forward(self, features: Tensor | Keyed, observation: Nest) -> Any:
        """Return the distributions under the masks of `observation`, or unmasked for `None`."""
        masks = [None] * len(self.heads) if observation is None else self.masks(observation)
        pairs = zip(self.heads, masks, strict=True)
        if not self._is_keyed:
            return packer(self.action_spec)(head(features, mask) for head, mask in pairs)
        features, each = require_keyed(features, "ActionHeads")
        keys = iter(each)
        return packer(self.action_spec)(
            head(features, mask, next(keys)) if points else head(features, mask)
            for (head, mask), points in zip(pairs, self._points, strict=True)
        )
