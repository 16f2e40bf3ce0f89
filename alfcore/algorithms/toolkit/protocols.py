"""What an algorithm may offer beyond its steps. It need not inherit from these to offer it."""

from torch import Tensor
from typing_extensions import Protocol, runtime_checkable

from alfcore.nest import Nest
from alfcore.steps import TimeStep


@runtime_checkable
class HasValue(Protocol):
    """An algorithm that estimates returns, which `annotate` stores and `check_learns` checks."""

    def value(self, time_step: TimeStep, state: Nest) -> Tensor:
        """The return that the algorithm expects from a step, `[B]`."""


@runtime_checkable
class HasActionDistribution(Protocol):
    """An algorithm whose policy is a distribution, which AIRL needs of its controller."""

    def action_distribution(self, time_step: TimeStep, state: Nest) -> tuple[Nest, Nest]:
        """The nest of distributions for a step or a sequence, and the next state."""


@runtime_checkable
class HasGamma(Protocol):
    """An algorithm with a discount factor, `gamma`, which reward parts and probes adopt."""

    gamma: float


@runtime_checkable
class HasMemory(Protocol):
    """An algorithm with a `memory` option. If that is set, `check_algorithm` probes its recall."""

    memory: object
