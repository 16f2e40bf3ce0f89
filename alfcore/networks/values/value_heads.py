"""How a critic represents a return: as a number, a histogram or quantiles."""

import abc
import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import huber_loss
from typing_extensions import override

from alfcore import ops
from alfcore.options import Count, Named, Positive, Range
from alfcore.options.checking import check_fields


@dataclass(frozen=True)
class ValueHead(abc.ABC):
    """Gives meaning to a critic's outputs: their mean, their Bellman target and their loss.

    A head has no weights. It says how many outputs the critic's last layer has for each value:
    `outputs` below is `[..., *shape]`, and rewards, discounts and results are `[...]`.
    """

    is_linear: ClassVar[bool] = True
    """Whether `mean` is linear in the outputs. If not, a subclass also defines `mix`."""

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the outputs for one value: `()`, or one dimension."""

    @abc.abstractmethod
    def mean(self, outputs: Tensor) -> Tensor:
        """The expected return."""

    @abc.abstractmethod
    def target(
        self, reward: Tensor, discount: Tensor, next_outputs: Tensor, bonus: Tensor | None = None
    ) -> Tensor:
        """The target for `loss` when the return is reward + discount (next return + bonus)."""

    @abc.abstractmethod
    def target_for(self, returns: Tensor) -> Tensor:
        """The target for `loss` when the return is a known number."""

    @abc.abstractmethod
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """How far the outputs are from the target. Their leading dimensions broadcast."""

    def priority(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The error that prioritised replay goes by. By default it is the loss."""
        return self.loss(outputs, target)

    def metrics(self, target: Tensor) -> dict[str, Tensor]:
        """What to log about the target. By default nothing."""
        return {}

    def mix(self, outputs: Tensor, chances: Tensor) -> Tensor:
        """The outputs for a draw among J returns, `[..., J, *shape]`, with `chances`, `[..., J]`.

        Only a head that is not linear is asked. Linear outputs are averaged.
        """
        raise NotImplementedError(f"{type(self).__name__} is not linear, so it must define mix.")


@dataclass(frozen=True)
class ScalarValue(ValueHead):
    """The expected return as one number, fitted by half its squared error. This is the default.

    Args:
        huber_delta: If given, errors beyond this size count linearly.
    """

    huber_delta: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.huber_delta is not None and not self.huber_delta > 0:
            raise ValueError(f"huber_delta must be above 0, but got {self.huber_delta}.")

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return ()

    @override
    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    @override
    def target(
        self, reward: Tensor, discount: Tensor, next_outputs: Tensor, bonus: Tensor | None = None
    ) -> Tensor:
        return reward + discount * (next_outputs if bonus is None else next_outputs + bonus)

    @override
    def target_for(self, returns: Tensor) -> Tensor:
        return returns

    @override
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        delta = self.huber_delta or math.inf
        if delta < math.inf and (outputs.shape, outputs.dtype) == (target.shape, target.dtype):
            return huber_loss(outputs, target, reduction="none", delta=delta)  # one operation
        return ops.huber_loss(outputs - target, delta)

    @override
    def priority(self, outputs: Tensor, target: Tensor) -> Tensor:
        return (outputs - target).abs()


@dataclass(frozen=True)
class CategoricalValue(ValueHead):
    """The return as logits over evenly spaced atoms, as in C51 (Bellemare et al. 2017).

    Returns outside the range are clipped. The metric `target_at_limits` is the probability that
    the targets put on the two end atoms: if it is large, widen the range.

    Args:
        low: The lowest return.
        high: The highest return.
        atoms: How many values the return can take.
    """

    is_linear: ClassVar[bool] = False

    low: Annotated[float, Range(-math.inf)] = -100.0
    high: Annotated[float, Range(-math.inf)] = 100.0
    atoms: Annotated[int, Range(2)] = 101

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low >= self.high:
            raise ValueError(f"low must be below high, but they are {self.low} and {self.high}.")

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return (self.atoms,)

    @override
    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self._support(outputs)).sum(-1)

    @override
    def target(
        self, reward: Tensor, discount: Tensor, next_outputs: Tensor, bonus: Tensor | None = None
    ) -> Tensor:
        returns = _backed_up(reward, discount, self._support(next_outputs), bonus)
        chances = next_outputs.softmax(-1)
        return ops.categorical_projection(returns, chances, self.low, self.high, self.atoms)

    @override
    def target_for(self, returns: Tensor) -> Tensor:
        return ops.two_hot(returns, self.low, self.high, self.atoms)

    @override
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return -(target * outputs.log_softmax(-1)).sum(-1)

    @override
    def metrics(self, target: Tensor) -> dict[str, Tensor]:
        return {"target_at_limits": target[..., 0] + target[..., -1]}

    @override
    def mix(self, outputs: Tensor, chances: Tensor) -> Tensor:
        return (chances.unsqueeze(-1) * outputs.softmax(-1)).sum(-2).clamp_min(1e-30).log()

    def _support(self, like: Tensor) -> Tensor:
        gap = (self.high - self.low) / (self.atoms - 1)
        return self.low + gap * torch.arange(self.atoms, device=like.device)


@dataclass(frozen=True)
class QuantileValue(ValueHead):
    """The return as evenly spaced quantiles, as in QR-DQN (Dabney et al. 2018). It needs no range.

    Args:
        quantiles: How many there are. The cost of the loss grows with their square.
        huber_delta: Errors below this size count by their square.
    """

    quantiles: Count = 16
    huber_delta: Positive = 1.0

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return (self.quantiles,)

    @override
    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    @override
    def target(
        self, reward: Tensor, discount: Tensor, next_outputs: Tensor, bonus: Tensor | None = None
    ) -> Tensor:
        return _backed_up(reward, discount, next_outputs, bonus)

    @override
    def target_for(self, returns: Tensor) -> Tensor:
        return returns.unsqueeze(-1)

    @override
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return ops.quantile_huber_loss(outputs, target, self.huber_delta)


def _backed_up(reward: Tensor, discount: Tensor, returns: Tensor, bonus: Tensor | None) -> Tensor:
    """reward + discount (return + bonus), for each of the `[..., N]` next returns."""
    if bonus is not None:
        returns = returns + bonus.unsqueeze(-1)
    return reward.unsqueeze(-1) + discount.unsqueeze(-1) * returns


NamedValueHead: TypeAlias = Annotated[
    ValueHead, Named(scalar=ScalarValue, categorical=CategoricalValue, quantile=QuantileValue)
]
