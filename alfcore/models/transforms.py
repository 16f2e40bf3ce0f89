"""Pure, invertible changes to what a model reads and predicts."""

import abc
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from alfcore.networks import Normalizer


class Variables(NamedTuple):
    """The real-valued parts of transitions, each `[..., size]`, as a `Transform` sees them.

    A field that is not known yet is `None`. The `_scale` fields are the standard deviations of
    predictions, and may have more dimensions in front.
    """

    state: Tensor
    action: Tensor
    next_state: Any = None
    reward: Any = None
    next_state_scale: Any = None
    reward_scale: Any = None


class Transform(nn.Module, abc.ABC):
    """The base of invertible changes to what a `WorldModel` reads and predicts."""

    @abc.abstractmethod
    def forward(self, variables: Variables) -> Variables:
        """Map variables from the environment's units to the predictor's, keeping any `None`."""

    @abc.abstractmethod
    def inverse(self, variables: Variables) -> Variables:
        """Map variables from the predictor's units back to the environment's."""

    def fit(self, variables: Variables, valid: Tensor) -> None:
        """Set any statistics from the transitions at which `valid` is true."""


class MeanFunction(Transform):
    """A transform that makes the model predict the residual of the next state.

    Args:
        function: A prior guess `function(state, action)` of the next state, which is subtracted. By
            default it is the state, so the model predicts the change of state.
    """

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.function = function

    def forward(self, variables: Variables) -> Variables:
        return self._shifted(variables, -1)

    def inverse(self, variables: Variables) -> Variables:
        return self._shifted(variables, 1)

    def _shifted(self, variables: Variables, sign: int) -> Variables:
        if variables.next_state is None:
            return variables
        mean = self.function(*variables[:2]) if self.function else variables.state
        return variables._replace(next_state=variables.next_state.add(mean, alpha=sign))


class Standardize(Transform):
    """A transform that gives one field of `Variables`, of width `size`, mean 0 and variance 1.

    It is the identity until it is fitted. An element that does not vary is only shifted.
    """

    def __init__(
        self, field: Literal["state", "action", "next_state", "reward"], size: int
    ) -> None:
        super().__init__()
        if field not in Variables._fields[:4]:
            raise ValueError(f"field must be one of {Variables._fields[:4]}, but got {field!r}.")
        self.field, self.statistics = field, Normalizer(size)

    def forward(self, variables: Variables) -> Variables:
        mean, deviation = self.statistics.mean, self.statistics.deviation
        return self._mapped(variables, lambda x: (x - mean) / deviation, lambda x: x / deviation)

    def inverse(self, variables: Variables) -> Variables:
        mean, deviation = self.statistics.mean, self.statistics.deviation
        return self._mapped(variables, lambda x: x * deviation + mean, lambda x: x * deviation)

    def fit(self, variables: Variables, valid: Tensor) -> None:
        for statistic in (self.statistics.count, self.statistics.mean, self.statistics.variance):
            statistic.zero_()
        self.statistics.update(getattr(variables, self.field), valid)

    def _mapped(self, variables: Variables, *functions: Callable[[Tensor], Tensor]) -> Variables:
        changes: dict[str, Any] = {}
        for name, function in zip([self.field, f"{self.field}_scale"], functions, strict=True):
            if (value := getattr(variables, name, None)) is not None:
                changes[name] = function(value)
        return variables._replace(**changes)


class Chain(Transform):
    """A transform that applies several transforms in order, and inverts them in reverse."""

    def __init__(self, *transforms: Transform) -> None:
        super().__init__()
        self.transforms: Any = nn.ModuleList(transforms)

    def forward(self, variables: Variables) -> Variables:
        for transform in self.transforms:
            variables = transform(variables)
        return variables

    def inverse(self, variables: Variables) -> Variables:
        for transform in reversed(self.transforms):
            variables = transform.inverse(variables)
        return variables

    def fit(self, variables: Variables, valid: Tensor) -> None:
        for transform in self.transforms:
            transform.fit(variables, valid)
            variables = transform(variables)


def usual_transform(state: int, action: int, reward: int) -> Transform:
    """For vectors of these sizes: predict the change of state, and standardise everything."""
    return Chain(
        MeanFunction(),
        Standardize("state", state),
        Standardize("action", action),
        Standardize("next_state", state),
        Standardize("reward", reward),
    )
