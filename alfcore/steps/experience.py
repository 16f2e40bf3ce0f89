"""What algorithms take and return."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from alfcore.nest import Nest
from alfcore.steps.time_step import StepType, TimeStep

RECORDED = -1
"""The `env_id` of steps that come from a dataset."""

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(method: Function) -> Function:
    """Mark a step, or a method of an update rule, as one that is never traced."""
    method.is_eager = True  # type: ignore[attr-defined]
    return method


def is_eager(method: Any) -> bool:
    return getattr(method, "is_eager", False)


class AlgStep(NamedTuple):
    """The result of a step: its output (the action), the next state, and anything else."""

    output: Nest = ()
    state: Nest = ()
    info: Nest = ()


class LossInfo(NamedTuple):
    """The `info` of a `train_step`.

    Losses and metrics are named, and may be nested by part. Each is `[T, B]`, which the learner
    averages over the valid steps, or a scalar.
    """

    losses: Mapping[str, Nest] = MappingProxyType({})
    metrics: Mapping[str, Nest] = MappingProxyType({})
    priority: Any = ()

    def with_losses(self, **losses: Nest) -> Self:
        """A copy with more losses."""
        return self._replace(losses={**self.losses, **losses})


class Experience(NamedTuple):
    """A sequence to train on. Every tensor is `[T, B, ...]`."""

    time_step: TimeStep
    action: Nest = ()
    """The action chosen on `time_step`, before it was clipped to its bounds."""
    rollout_info: Nest = ()
    """The `info` that `rollout_step` returned with the action."""
    state: Nest = ()
    """The state that went *into* that `rollout_step`."""
    valid: Any = ()
    """True where the action was carried out and its result is known. Other steps train nothing."""
    weight: Any = ()
    """Multiplies each step's losses."""
    extras: Nest = ()
    """Whatever `preprocess_experience` added, or the annotations of a dataset."""

    def is_recorded(self) -> Tensor:
        """True for the steps that come from a dataset, and not from the algorithm's own acting."""
        return self.time_step.env_id == RECORDED  # type: ignore[no-any-return]


def valid_mask(step_type: Tensor, skip: Tensor | None = None) -> Tensor:
    """Which rows of a `[T, B]` sequence start a transition to train on.

    A LAST step does not, nor does the final row, nor do the first `skip[b]` rows of column b.
    """
    rows = torch.arange(len(step_type), device=step_type.device)
    rows = rows.reshape(-1, *[1] * (step_type.ndim - 1))
    valid = (step_type != StepType.LAST) & (rows < len(step_type) - 1)
    return valid if skip is None else valid & (rows >= skip)
