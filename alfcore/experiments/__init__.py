"""Many runs: seeds and grids, comparisons, and tuning."""

from alfcore.experiments.comparing import Comparison, Group, compare
from alfcore.experiments.grid import resume_grid, train_grid
from alfcore.experiments.jobs import Outcome
from alfcore.experiments.statistics import (
    Estimate,
    estimate,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
)
from alfcore.experiments.tuning import Study, resume_study, tune

__all__ = [
    "Comparison",
    "Estimate",
    "Group",
    "Outcome",
    "Study",
    "compare",
    "estimate",
    "interquartile_mean",
    "performance_profile",
    "probability_of_improvement",
    "resume_grid",
    "resume_study",
    "train_grid",
    "tune",
]
