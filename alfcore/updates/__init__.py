"""How an algorithm trains: phases, their sources, update rules and schedules."""

from alfcore.updates.phases import Phase, Update
from alfcore.updates.rules import Objective, Optimize, UpdateRule, eager
from alfcore.updates.schedules import (
    CosineSchedule,
    ExponentialSchedule,
    LinearSchedule,
    Schedule,
    Scheduled,
    set_progress,
)
from alfcore.updates.sources import Rollout

__all__ = [
    "CosineSchedule",
    "ExponentialSchedule",
    "LinearSchedule",
    "Objective",
    "Optimize",
    "Phase",
    "Rollout",
    "Schedule",
    "Scheduled",
    "Update",
    "UpdateRule",
    "eager",
    "set_progress",
]
