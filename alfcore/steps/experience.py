"""What algorithms take and return."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.specs import flatten_params
from alfcore.steps.time_step import StepType, TimeStep

RECORDED = -1
"""The `env_id` of steps that come from a dataset."""

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(method: Function) -> Function:
    """Mark a step, or a method of an update rule, as one that is never compiled.

    Such a method may branch on tensors' values, as a search does, and gives no `CompileWarning`.
    """
    method.is_eager = True  # type: ignore[attr-defined]
    return method


def is_eager(method: Any) -> bool:
    """Whether a function is marked `@eager`, or is one of its algorithm's `eager_methods`."""
    of_owner = getattr(method.__self__, "eager_methods", ()) if inspect.ismethod(method) else ()
    return getattr(method, "is_eager", False) or (bool(of_owner) and method.__name__ in of_owner)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at a tensor's value, in order to skip work that would change nothing.

    A trace has no values, and a GPU would have to be waited for.
    """
    return type(tensor) is Tensor and tensor.is_cpu and not torch.compiler.is_compiling()


class AlgStep(NamedTuple):
    """The result of an algorithm's step.

    Attributes:
        output: The action. For a part or a `train_step`, whatever it hands on, such as features.
        state: The state for the next step.
        info: From `rollout_step`, what is stored for training. From `train_step`, a `LossInfo`.
    """

    output: Nest = ()
    state: Nest = ()
    info: Nest = ()


@dataclass(frozen=True)
class Masked:
    """A loss or a metric with further axes, such as agents, or one that only some entries have.

    The learner takes its mean over the entries that `mask` keeps, on the valid steps.

    Args:
        values: `[T, B, ...]`. Masked entries have no effect on the mean, whatever they hold.
        mask: True for the entries that count. Its shape is that of `values` or the start of that,
            from `[T, B]` on. By default all count.
    """

    values: Tensor
    mask: Tensor | None = None


class LossInfo(NamedTuple):
    """The `info` of a `train_step`: its losses and metrics by name.

    Attributes:
        losses: Each is `[T, B]`, which the learner averages over the valid steps; a scalar; or
            `Masked`, for further axes. They may be nested in dicts, by part.
        metrics: The same, but they are only logged.
        priority: For prioritised replay, the error of each step, `[T, B]`.

    Examples:
        >>> import torch
        >>> info = LossInfo({"policy": torch.zeros(4, 2)}).with_losses(value=torch.ones(4, 2))
        >>> list(info.losses)
        ['policy', 'value']
    """

    losses: Mapping[str, Nest] = MappingProxyType({})
    metrics: Mapping[str, Nest] = MappingProxyType({})
    priority: Any = ()

    def with_losses(self, **losses: Nest) -> Self:
        """A copy with more losses."""
        return self._replace(losses={**self.losses, **losses})

    def with_metrics(self, **metrics: Nest) -> Self:
        """A copy with more metrics."""
        return self._replace(metrics={**self.metrics, **metrics})


class Experience(NamedTuple):
    """A sequence of steps to train on. Every tensor is `[T, B, ...]`.

    Attributes:
        time_step: What the environment returned. Row t + 1 holds the result of row t's action.
        action: The action chosen on `time_step`, before it was clipped to its bounds.
        rollout_info: The `info` that `rollout_step` returned with the action.
        state: The state that went into that `rollout_step`. In replay it has only row 0.
        valid: True where the action was carried out and its result is known. Only those rows train.
        weight: Multiplies each step's losses, as the importance weights of prioritised replay do.
        extras: Whatever `preprocess_experience` added, or the annotations of a dataset.
    """

    time_step: TimeStep
    action: Nest = ()
    rollout_info: Nest = ()
    state: Nest = ()
    valid: Any = ()
    weight: Any = ()
    extras: Nest = ()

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


def require_batch(value: Nest, outer: tuple[int, ...], name: str) -> None:
    """Refuse a nest unless all its leaves are tensors or distributions with this batch shape."""
    for path, leaf in nest.flatten_with_path(value):
        for part in flatten_params(leaf):
            if not isinstance(part, torch.Tensor) or part.shape[: len(outer)] != outer:
                got = f"shape {tuple(part.shape)}" if isinstance(part, torch.Tensor) else repr(part)
                raise ValueError(
                    f"{join_path(name, path)} must be a tensor whose shape starts with {outer}, "
                    f"but got {got}. An absent value is ()."
                )
