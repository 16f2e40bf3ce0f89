"""Distributions over float leaves."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.distributions as td
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import softplus

from alfcore.distributions.base import Family, Shape, kl_within
from alfcore.distributions.discrete import Categorical
from alfcore.specs import BoundedTensorSpec
from alfcore.specs.tensor_spec import from_unit, to_unit

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
# A value exactly on a bound has no density, so it is read as lying this far inside.
_MARGIN = 1e-6


class DiagonalNormal(Family, parameters=["loc", "scale"], settings=["event_ndim"]):
    """A multivariate normal distribution with a diagonal covariance.

    Args:
        loc: The mean, `[*batch, *event]`.
        scale: The standard deviation, which broadcasts to `loc`.
        event_ndim: How many trailing dimensions form one sample. `log_prob` sums over them.
    """

    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, event_ndim: int = 1) -> None:
        self.loc, self.event_ndim = loc, event_ndim
        # Shapes of two ranks are not compared, or an export would rule out that size of batch.
        fits = scale.ndim == loc.ndim and scale.shape == loc.shape
        self.scale = scale if fits else scale.expand_as(loc)
        super().__init__(loc.shape, event_ndim)

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def mean(self) -> Tensor:
        return self.loc

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shape = (*sample_shape, *self.loc.shape)
        noise = torch.randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc.addcmul(self.scale, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._sum_event(self._energy(value) + _LOG_SQRT_2PI)

    def entropy(self) -> Tensor:
        return self._sum_event(self.scale.log() + (0.5 + _LOG_SQRT_2PI))

    def _energy(self, value: Tensor) -> Tensor:
        """Each element's negative log-density, up to a constant."""
        distance = (value - self.loc) / self.scale
        return self.scale.log().addcmul(distance, distance, value=0.5)


class _Bounded(Family):
    """A distribution over [-1, 1], stretched to the finite bounds of a spec."""

    has_rsample = True

    def __init__(self, shape: torch.Size, spec: BoundedTensorSpec) -> None:
        self.spec = spec
        self._center, self._radius, self._log_volume = _box(spec)
        super().__init__(shape, spec.ndim)

    @property
    def uniform_log_density(self) -> float:
        """The log-density of the uniform distribution over the same bounds."""
        return -_box(self.spec)[2] - self.spec.numel * math.log(2)

    def _stretch(self, unit: Tensor) -> Tensor:
        return self.spec.clip(from_unit(unit, self._center, self._radius))

    def _shrink(self, value: Tensor) -> Tensor:
        return to_unit(value, self._center, self._radius).clamp(_MARGIN - 1, 1 - _MARGIN)


@functools.lru_cache
def _box(spec: BoundedTensorSpec) -> tuple[NDArray[Any], NDArray[Any], float]:
    """The centre and radius of the bounds, and the logarithm of the product of the radii."""
    center, radius = spec.center_and_radius()
    # An element whose bounds are equal is constant. Any radius will do, as values are clipped.
    radius = np.where(radius > 0, radius, 1)
    return center, radius, float(np.broadcast_to(np.log(radius), spec.shape).sum())


class SquashedNormal(_Bounded, parameters=["loc", "scale"], settings=["spec"]):
    """A diagonal normal passed through tanh and scaled to the bounds of a spec, as in SAC.

    `log_prob` of the tensor last drawn is exact even where tanh has rounded to 1.

    Args:
        loc: The normal's mean before tanh, `[*batch, *spec.shape]`.
        scale: The normal's standard deviation, which broadcasts to `loc`.
        spec: The shape and finite bounds of one sample.
    """

    def __init__(self, loc: Tensor, scale: Tensor, spec: BoundedTensorSpec) -> None:
        self.normal = DiagonalNormal(loc, scale, spec.ndim)
        self.loc, self.scale = self.normal.loc, self.normal.scale
        self._last_draw: tuple[Tensor, Tensor] | None = None
        super().__init__(loc.shape, spec)

    @property
    def mode(self) -> Tensor:
        """The squashed mean, which is the usual greedy action and strictly the median."""
        return self._stretch(self.loc.tanh())

    def with_noise(self, noise: Tensor) -> Tensor:
        """The sample that this standard normal noise gives."""
        return self._stretch(self.loc.addcmul(self.scale, noise).tanh())

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        raw = self.normal.rsample(sample_shape)
        self._last_draw = self._stretch(raw.tanh()), raw
        return self._last_draw[0]

    def log_prob(self, value: Tensor) -> Tensor:
        if self._last_draw is not None and value is self._last_draw[0]:
            raw = self._last_draw[1]
        else:
            raw = self._shrink(value).atanh()
        # The slope of tanh is 1 / cosh^2. All constants are added at once, after the sum.
        half_log_2_cosh = softplus(raw, beta=2).sub(raw, alpha=0.5)
        constant = self.spec.numel * (_LOG_SQRT_2PI + math.log(4)) + self._log_volume
        energy = self.normal._energy(raw).sub(half_log_2_cosh, alpha=4)
        return -constant - self._sum_event(energy)


class Beta(_Bounded, parameters=["concentration1", "concentration0"], settings=["spec"]):
    """Independent beta distributions, scaled to the bounds of a spec.

    Args:
        concentration1: Alpha, `[*batch, *spec.shape]`, which pulls towards the maximum.
        concentration0: Beta, of the same shape, which pulls towards the minimum.
        spec: The shape and finite bounds of one sample.
    """

    def __init__(
        self, concentration1: Tensor, concentration0: Tensor, spec: BoundedTensorSpec
    ) -> None:
        self.concentration1, self.concentration0 = concentration1, concentration0
        self.standard = td.Beta(concentration1, concentration0, validate_args=False)
        super().__init__(concentration1.shape, spec)
        self._log_volume += spec.numel * math.log(2)

    @property
    def mode(self) -> Tensor:
        """The peak of the density, or the mean where it is flat or peaks at both ends."""
        high, low = (self.concentration1 - 1).relu(), (self.concentration0 - 1).relu()
        peak = torch.where(high + low > 0, high / (high + low).clamp_min(1e-12), self.standard.mean)
        return self._stretch(2 * peak - 1)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._stretch(2 * self.standard.rsample(torch.Size(sample_shape)) - 1)

    def log_prob(self, value: Tensor) -> Tensor:
        standard = (self._shrink(value) + 1) / 2
        return self._sum_event(self.standard.log_prob(standard)) - self._log_volume

    def entropy(self) -> Tensor:
        return self._sum_event(self.standard.entropy()) + self._log_volume


class NormalMixture(Family, parameters=["logits", "loc", "scale"]):
    """A mixture of K diagonal normal distributions, which has no `rsample`.

    Args:
        logits: The unnormalised log-weights of the components, `[*batch, K]`.
        loc: The components' means, `[*batch, K, *event]`.
        scale: The components' standard deviations, which broadcast to `loc`.
    """

    def __init__(self, logits: Tensor, loc: Tensor, scale: Tensor) -> None:
        self.components = DiagonalNormal(loc, scale, loc.ndim - logits.ndim)
        self.logits, self.loc, self.scale = logits, loc, self.components.scale
        self._axis = -self.components.event_ndim - 1
        super().__init__(logits.shape[:-1] + loc.shape[logits.ndim :], self.components.event_ndim)

    @property
    def mode(self) -> Tensor:
        """The mean of the component with the highest peak."""
        peaks = self.logits + self.components.log_prob(self.loc)
        return self._pick(self.loc, peaks.argmax(-1))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        choice = Categorical(self.logits).sample(sample_shape)
        return self._pick(self.components.rsample(sample_shape).detach(), choice)

    def log_prob(self, value: Tensor) -> Tensor:
        each = self.components.log_prob(value.unsqueeze(self._axis))
        return (each + self.logits.log_softmax(-1)).logsumexp(-1)

    def _pick(self, values: Tensor, choice: Tensor) -> Tensor:
        index = choice.reshape(*choice.shape, *[1] * -self._axis)
        index = index.expand(*choice.shape, 1, *self.event_shape)
        return values.gather(self._axis, index).squeeze(self._axis)


class Deterministic(Family, parameters=["value"], settings=["event_ndim"]):
    """A distribution with all its mass on `value`, whose last `event_ndim` axes are one sample."""

    has_rsample = True

    def __init__(self, value: Tensor, event_ndim: int = 1) -> None:
        self.value, self.event_ndim = value, event_ndim
        super().__init__(value.shape, event_ndim)

    @property
    def mode(self) -> Tensor:
        return self.value

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.value.expand((*sample_shape, *self.value.shape)).clone()

    def log_prob(self, value: Tensor) -> Tensor:
        return self._sum_event(torch.where(value == self.value, 0.0, -math.inf))

    def entropy(self) -> Tensor:
        return torch.zeros(self.batch_shape, device=self.value.device)


@kl_within(DiagonalNormal)
def _normal_kl(p: DiagonalNormal, q: DiagonalNormal) -> Tensor:
    ratio, distance = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return p._sum_event((ratio.square() + distance.square() - 1) / 2 - ratio.log())


@kl_within(SquashedNormal)
def _squashed_kl(p: SquashedNormal, q: SquashedNormal) -> Tensor:
    if p.spec != q.spec:
        raise NotImplementedError
    return _normal_kl(p.normal, q.normal)


@kl_within(Beta)
def _beta_kl(p: Beta, q: Beta) -> Tensor:
    if p.spec != q.spec:
        raise NotImplementedError
    return p._sum_event(td.kl_divergence(p.standard, q.standard))
