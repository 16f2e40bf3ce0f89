"""Nested-tensor functional reinforcement learning."""

from alfcore.environments import make_env
from alfcore.steps import (
    AlgStep,
    Experience,
    LossInfo,
    StepType,
    TimeStep,
    eager,
    restart,
    termination,
    time_step_spec,
    transition,
    truncation,
)
from alfcore.training import Policy, evaluate, load_policy, load_run, record, resume, train

__all__ = [
    "AlgStep",
    "Experience",
    "LossInfo",
    "Policy",
    "StepType",
    "TimeStep",
    "eager",
    "evaluate",
    "load_policy",
    "load_run",
    "make_env",
    "record",
    "restart",
    "resume",
    "termination",
    "time_step_spec",
    "train",
    "transition",
    "truncation",
]
