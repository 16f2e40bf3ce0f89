"""How an algorithm trains: phases, their sources, update rules and schedules."""

from alfcore.updates.feeds import Feed, FeedContext, Iteration, Source
from alfcore.updates.phases import Fit, Phase, Update
from alfcore.updates.rules import Objective, Optimize, UpdateRule
from alfcore.updates.schedules import (
    CosineSchedule,
    ExponentialSchedule,
    LinearSchedule,
    Schedule,
    Scheduled,
    set_progress,
)
from alfcore.updates.sources import Imagined, Replay, Rollout
from alfcore.updates.trust_region import TrustRegion

__all__ = [
    "CosineSchedule",
    "ExponentialSchedule",
    "Feed",
    "FeedContext",
    "Fit",
    "Imagined",
    "Iteration",
    "LinearSchedule",
    "Objective",
    "Optimize",
    "Phase",
    "Replay",
    "Rollout",
    "Schedule",
    "Scheduled",
    "Source",
    "TrustRegion",
    "Update",
    "UpdateRule",
    "set_progress",
]
