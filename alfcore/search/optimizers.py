"""Maximising a function of continuous actions by drawing candidates, for B problems at once."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.options import Count, Positive, Whole
from alfcore.options.checking import resolve_options
from alfcore.specs import scale_to_spec
from alfcore.specs.tensor_spec import Device, Dims, as_shape
from alfcore.specs.values import require_finite_bounds

Objective: TypeAlias = Callable[[Nest], Tensor]
"""From K candidates for each problem, `[K, *batch, ...]`, to their values, `[K, *batch]`."""


@dataclass(frozen=True)
class ActionOptimizer(abc.ABC):
    """The base of sampling optimisers, which maximise a function of continuous actions.

    A subclass is a frozen dataclass that defines `maximize`.

    Args:
        samples: The number of candidates in each round.
        chunk: The most candidates that the objective gets in one call, which bounds its memory.
    """

    samples: Count = 64
    chunk: Count | None = None

    def __post_init__(self) -> None:
        vars(self).update(resolve_options(type(self), vars(self)))

    @torch.no_grad()
    def __call__(
        self, objective: Objective, spec: Nest, batch_size: Dims, device: Device = None
    ) -> tuple[Nest, Tensor]:
        """Return the best action found, `[*batch, ...]`, and its value, `[*batch]`.

        Args:
            objective: Maps K candidate actions, a nest of `[K, *batch, ...]`, to `[K, *batch]`.
            spec: The action's specs, all floats with finite bounds.
            batch_size: The batch dimensions. Each row is a separate problem.
            device: Where the candidates are created.
        """
        batch, specs = as_shape(batch_size), nest.flatten(spec)
        for path, leaf in nest.flatten_with_path(spec):
            if require_finite_bounds(leaf, f"Optimising {join_path('action', path)}").is_discrete:
                raise ValueError(f"Optimising {join_path('action', path)} needs floats: {leaf}.")

        def actions(points: Tensor) -> Nest:
            parts = zip(points.split([leaf.numel for leaf in specs], -1), specs, strict=True)
            leaves = (part.reshape((*points.shape[:-1], *leaf.shape)) for part, leaf in parts)
            return scale_to_spec(nest.pack_sequence_as(spec, leaves), spec)

        shape = (self.samples, *batch, sum(leaf.numel for leaf in specs))
        point, value = self.search(
            lambda x: objective(actions(x)), 2 * torch.rand(shape, device=device) - 1
        )
        return actions(point), value

    def search(self, objective: Objective, points: Tensor) -> tuple[Tensor, Tensor]:
        """Run `maximize` from `points`, calling `objective` in chunks and ranking NaN last."""

        def score(points: Tensor) -> Tensor:
            values = torch.cat(list(map(objective, points.split(self.chunk or len(points)))))
            if values.shape != points.shape[:-1]:
                raise ValueError(
                    f"The objective must give one value a candidate, {tuple(points.shape[:-1])}, "
                    f"but gave {tuple(values.shape)}."
                )
            return torch.where(values.isnan(), -torch.inf, values)

        return self.maximize(score, points)

    @abc.abstractmethod
    def maximize(self, score: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the best point in [-1, 1], `[*batch, D]`, and its score, `[*batch]`.

        `points` are the first candidates, `[K, *batch, D]`. `score` maps those to `[K, *batch]`.
        """


@dataclass(frozen=True)
class RandomSearch(ActionOptimizer):
    """Random search: scores `samples` uniform candidates, `chunk` at a time, and keeps the best."""

    samples: Count = 16

    def maximize(self, score: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        [point], [value] = _best(points, score(points), 1)
        return point, value


@dataclass(frozen=True)
class CEM(ActionOptimizer):
    """The cross-entropy method (Rubinstein 1999), which resamples around the best candidates.

    The elites of a round compete in the next, so the result is the best point ever seen.

    Args:
        samples: The number of candidates in each round.
        chunk: The most candidates that the objective gets in one call.
        elites: How many of the best candidates the next round's normal distribution is fitted to.
        refits: The number of rounds after the first.
        covariance: The form of that normal's covariance.

    Examples:
        >>> import torch
        >>> from alfcore.search import CEM
        >>> from alfcore.specs import BoundedTensorSpec
        >>> _ = torch.manual_seed(0)
        >>> action, value = CEM()(lambda x: -(x - 0.3).abs(), BoundedTensorSpec(()), batch_size=1)
        >>> round(action.item(), 2)
        0.3
    """

    elites: Count = 6
    refits: Whole = 2
    covariance: Literal["diagonal", "full"] = "diagonal"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.elites > self.samples:
            raise ValueError(f"{self.samples} samples cannot hold {self.elites} elites.")

    def maximize(self, score: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        elites, values = _best(points, score(points), self.elites)
        for _ in range(self.refits):
            mean = elites.mean(0)
            spread = (elites - mean) / self.elites**0.5
            if self.covariance == "full":  # a random mix of the deviations has their covariance
                mix = torch.randn((self.samples, *values.shape), device=points.device)
                noise = (mix[..., None] * spread).sum(1)
            else:
                noise = torch.randn_like(points) * spread.square().sum(0).sqrt()
            points = (mean + noise).clamp(-1, 1)
            pooled = torch.cat([elites, points]), torch.cat([values, score(points)])
            elites, values = _best(*pooled, self.elites)
        return elites[0], values[0]


@dataclass(frozen=True)
class MPPI(ActionOptimizer):
    """Model predictive path integral control (Williams et al. 2017): a value-weighted mean.

    Args:
        samples: The number of candidates in each round.
        chunk: The most candidates that the objective gets in one call.
        refits: The number of rounds after the first.
        temperature: The weights are softmax(value / temperature), with standardised values.
        noise: The standard deviation of new candidates around the mean, in half ranges.
    """

    refits: Whole = 2
    temperature: Positive = 0.2
    noise: Positive = 0.3

    def maximize(self, score: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        mean = self._mean(points, score(points))
        for _ in range(self.refits):
            points = (mean + self.noise * torch.randn_like(points)).clamp(-1, 1)
            mean = self._mean(points, score(points))
        return mean, score(mean[None])[0]

    def _mean(self, points: Tensor, values: Tensor) -> Tensor:
        is_finite = values.isfinite()
        gaps = torch.where(is_finite, values - values.amax(0), 0.0)
        spread = (gaps - gaps.mean(0)).square().mean(0).sqrt() + 1e-12
        logits = torch.where(is_finite, gaps / (self.temperature * spread), -1e9)
        return (logits.softmax(0)[..., None] * points).sum(0).clamp(-1, 1)


def _best(points: Tensor, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, places = values.topk(count, 0)
    # take_along_dim would fix the size of the batch in an export.
    return points.gather(0, places[..., None].expand(count, *points.shape[1:])), values
