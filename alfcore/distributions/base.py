"""The base class of this package's distributions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution, register_kl

from alfcore.specs import register_distribution

Shape: TypeAlias = Sequence[int]
Divergence = TypeVar("Divergence", bound=Callable[[Any, Any], Tensor])


class Family(Distribution):
    """A distribution over one whole leaf: `log_prob` and `entropy` have the batch shape.

    Constructors do no validation and next to no arithmetic, because acting builds one each step.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init_subclass__(
        cls, parameters: Sequence[str] = (), settings: Sequence[str] = ()
    ) -> None:
        if parameters:
            register_distribution(cls, parameters, settings)

    def __init__(self, shape: torch.Size, event_ndim: int) -> None:
        split = len(shape) - event_ndim
        super().__init__(shape[:split], shape[split:], validate_args=False)

    def _sum_event(self, values: Tensor) -> Tensor:
        rank = len(self.event_shape)
        return values.sum(tuple(range(-rank, 0))) if rank else values

    def __repr__(self) -> str:
        shapes = f"batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)}"
        return f"{type(self).__name__}({shapes})"


def kl_within(family: type[Family]) -> Callable[[Divergence], Divergence]:
    """Register the KL divergence between two distributions of one family."""
    return register_kl(family, family)  # type: ignore[no-any-return]
