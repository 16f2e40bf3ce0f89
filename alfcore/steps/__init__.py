"""The records that pass between environments, algorithms and the learner."""

from alfcore.steps.experience import (
    AlgStep,
    Experience,
    LossInfo,
    Masked,
    eager,
    is_eager,
    valid_mask,
)
from alfcore.steps.inner import compiled_form
from alfcore.steps.time_step import (
    StepType,
    TimeStep,
    restart,
    termination,
    time_step_spec,
    transition,
    truncation,
)

__all__ = [
    "AlgStep",
    "Experience",
    "LossInfo",
    "Masked",
    "StepType",
    "TimeStep",
    "compiled_form",
    "eager",
    "is_eager",
    "restart",
    "termination",
    "time_step_spec",
    "transition",
    "truncation",
    "valid_mask",
]
