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
from alfcore.options import Count, Whole, resolve_options
from alfcore.specs import scale_to_spec
from alfcore.specs.tensor_spec import Device, Dims, as_shape
from alfcore.specs.values import require_finite_bounds

Objective: TypeAlias = Callable[[Nest], Tensor]
"""From K candidates for each problem, `[K, *batch, ...]`, to their values, `[K, *batch]`."""


@dataclass(frozen=True)
class ActionOptimizer(abc.ABC):
    samples: Count = 64
    """The candidates of a round."""
    chunk: Count | None = None
    """The most candidates that the objective gets at a time, which bounds its memory."""

    def __post_init__(self) -> None:
        vars(self).update(resolve_options(type(self), vars(self)))

    @torch.no_grad()
    def __call__(
        self, objective: Objective, spec: Nest, batch_size: Dims, device: Device = None
    ) -> tuple[Nest, Tensor]:
        """The best action that it finds, `[*batch, ...]`, and its value, `[*batch]`."""
        batch, specs = as_shape(batch_size), nest.flatten(spec)
        for path, leaf in nest.flatten_with_path(spec):
            if require_finite_bounds(leaf, f"Optimising {join_path('action', path)}").is_discrete:
                raise ValueError(f"Optimising {join_path('action', path)} needs floats: {leaf}.")

        def actions(points: Tensor) -> Nest:
            parts = zip(points.split([leaf.numel for leaf in specs], -1), specs, strict=True)
            leaves = (part.reshape((*points.shape[:-1], *leaf.shape)) for part, leaf in parts)
            return scale_to_spec(nest.pack_sequence_as(spec, leaves), spec)

        def score(points: Tensor) -> Tensor:
            chunks = points.split(self.chunk or len(points))
            values = torch.cat([objective(actions(chunk)) for chunk in chunks])
            if values.shape != points.shape[:-1]:
                raise ValueError(
                    f"The objective must give one value a candidate, {tuple(points.shape[:-1])}, "
                    f"but gave {tuple(values.shape)}."
                )
            return torch.where(values.isnan(), -torch.inf, values)

        shape = (self.samples, *batch, sum(leaf.numel for leaf in specs))
        point, value = self.maximize(score, 2 * torch.rand(shape, device=device) - 1)
        return actions(point), value

    @abc.abstractmethod
    def maximize(self, score: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        """The best point from -1 to 1 and its score, given the first ones, `[K, *batch, D]`."""


@dataclass(frozen=True)
class RandomSearch(ActionOptimizer):
    """The best of some uniform draws."""

    samples: Count = 16

    def maximize(self, score: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        [point], [value] = _best(points, score(points), 1)
        return point, value


@dataclass(frozen=True)
class CEM(ActionOptimizer):
    """The cross-entropy method (Rubinstein 1999): it draws again from a normal fitted to the best.

    The elites of a round compete in the next, so the result is the best point ever seen.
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


def _best(points: Tensor, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, places = values.topk(count, 0)
    return points.take_along_dim(places[..., None], 0), values
