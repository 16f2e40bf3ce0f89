"""Options that change over a run. Steps read them as tensors, so that no trace freezes them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, overload

import torch
from torch import Tensor, nn

from alfcore.networks.weights import parts_of
from alfcore.options import NonNegative
from alfcore.options.checking import check_option
from alfcore.options.declared import Option

Schedule: TypeAlias = Callable[[float], float]
"""A value as a function of the share of the run that is done, from 0 to 1."""

_CHECKED_POINTS = 100


@dataclass(frozen=True)
class Ramp:
    start: float
    end: float = 0.0
    until: float = 1.0
    """The share of the run after which the value stays at `end`."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_option(name, value, float)
        if not 0 < self.until <= 1:
            raise ValueError(f"until is a share of the run, above 0 and up to 1, not {self.until}.")

    def _share(self, progress: float) -> float:
        return min(progress / self.until, 1.0)


class LinearSchedule(Ramp):
    """A value that changes linearly over a run, for an option such as a learning rate.

    Args:
        start: The value at the start of the run.
        end: The final value.
        until: The fraction of the run after which the value stays at `end`.

    Examples:
        >>> from alfcore.updates import LinearSchedule
        >>> schedule = LinearSchedule(1.0, 0.0, until=0.5)
        >>> schedule(0.0), schedule(0.25), schedule(0.9)
        (1.0, 0.5, 0.0)
    """

    def __call__(self, progress: float) -> float:
        """Return the value when the fraction `progress` of the run is done."""
        share = self._share(progress)
        return (1 - share) * self.start + share * self.end


class CosineSchedule(Ramp):
    """Cosine annealing from `start` to `end`, over the first fraction `until` of a run."""

    def __call__(self, progress: float) -> float:
        """Return the value when the fraction `progress` of the run is done."""
        share = (1 - math.cos(math.pi * self._share(progress))) / 2
        return (1 - share) * self.start + share * self.end


class ExponentialSchedule(Ramp):
    """Geometric change from `start` to `end`, both above 0, over the fraction `until` of a run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.start, self.end) <= 0:
            raise ValueError(
                f"An exponential schedule needs start and end above 0, but got {self}."
            )

    def __call__(self, progress: float) -> float:
        """Return the value when the fraction `progress` of the run is done."""
        return self.start * math.pow(self.end / self.start, self._share(progress))


SCHEDULES: dict[str, type[Ramp]] = {
    "linear": LinearSchedule,
    "cosine": CosineSchedule,
    "exponential": ExponentialSchedule,
}
"""By their names in a flag or a config file."""


class Dial(nn.Module):
    """The current value of a scheduled option, in a buffer."""

    value: Tensor

    def __init__(self, name: str, accepts: Any) -> None:
        super().__init__()
        self._name, self._accepts, self._progress = name, accepts, 0.0
        self.setting: float | Schedule = 0.0
        self.is_reassigned = False
        self._checked: Any = object()
        self.register_buffer("value", torch.zeros(()))

    def set(self, setting: float | Schedule) -> None:
        self.setting = setting
        self.turn(self._progress)

    def assign(self, setting: float | Schedule) -> None:
        """Replace the setting that the option was built with."""
        self.set(setting)
        self.is_reassigned = True

    def require_valid_until(self, last: float) -> None:
        """Refuse now a schedule that would leave the option's range during the run."""
        if callable(self.setting):
            for point in range(1, _CHECKED_POINTS + 1):
                progress = last * point / _CHECKED_POINTS
                name = f"{self._name} at {progress:.0%} of its schedule"
                check_option(name, self.setting(progress), self._accepts)

    def turn(self, progress: float) -> None:
        value = self.setting(progress) if callable(self.setting) else self.setting
        if value is not self._checked:  # a constant comes here in every iteration
            self._checked = check_option(self._name, value, self._accepts)
        self.value.fill_(self._checked)
        self._progress = progress


class Scheduled:
    """Declares an algorithm's option that takes a number or a schedule, and is read as a tensor.

    Write `clip: Scheduled = Scheduled(0.2)` in the class. The option may be assigned during a run.

    Args:
        default: A number, or a function of the fraction of the run that is done.
        accepts: The annotation that every value is checked against.
    """

    def __init__(self, default: float | Schedule, accepts: Any = NonNegative) -> None:
        self.accepts = accepts
        self.option = Option(accepts | Callable[[float], float], default)

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._dial = name, f"{name}_dial"

    @overload
    def __get__(self, module: None, owner: type) -> Self: ...
    @overload
    def __get__(self, module: nn.Module, owner: type) -> Tensor: ...
    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if module is None:
            return self
        # Acting reads options at every step, and a module's attributes are slow to find.
        dial = module._modules.get(self._dial) or getattr(module, self._dial)
        return dial._buffers["value"]

    def __set__(self, module: nn.Module, setting: "float | Tensor | Schedule | Scheduled") -> None:
        if hasattr(module, self._dial):
            getattr(module, self._dial).is_reassigned = True
        else:
            module.add_module(self._dial, Dial(self._name, self.accepts))
        given = setting.item() if isinstance(setting, Tensor) else setting  # as `rate *= 0.5` gives
        getattr(module, self._dial).set(check_option(self._name, given, self.option.annotation))


def set_progress(module: nn.Module, progress: float) -> None:
    """Set each scheduled option in `module` and its submodules for `progress`, from 0 to 1."""
    for part in parts_of(module):
        if isinstance(part, Dial):
            part.turn(progress)


def dials_of(module: nn.Module) -> dict[str, Dial]:
    """The scheduled options of a module and its parts, by dotted name."""
    parts = module.named_modules()
    return {name.removesuffix("_dial"): part for name, part in parts if isinstance(part, Dial)}
