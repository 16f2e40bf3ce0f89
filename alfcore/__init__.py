"""Nested-tensor functional reinforcement learning."""

from importlib.metadata import version as _version

from alfcore import _moved
from alfcore.environments import make_env
from alfcore.steps import (
    AlgStep,
    Experience,
    LossInfo,
    Masked,
    StepType,
    TimeStep,
    eager,
    restart,
    termination,
    time_step_spec,
    transition,
    truncation,
)
from alfcore.training import (
    Policy,
    auto,
    evaluate,
    export,
    load_policy,
    load_run,
    play,
    plot,
    record,
    resume,
    train,
)

_moved.restore_attributes()

__version__ = _version("alfcore")

__all__ = [
    "AlgStep",
    "Experience",
    "LossInfo",
    "Masked",
    "Policy",
    "StepType",
    "TimeStep",
    "auto",
    "eager",
    "evaluate",
    "export",
    "load_policy",
    "load_run",
    "make_env",
    "play",
    "plot",
    "record",
    "restart",
    "resume",
    "termination",
    "time_step_spec",
    "train",
    "transition",
    "truncation",
]
