"""Return, target and loss maths on plain tensors."""

from alfcore.ops.policy import clipped_surrogate_loss, probability_ratio
from alfcore.ops.returns import (
    discounted_return,
    generalized_advantage,
    n_step_return,
    n_step_transitions,
    scalar_reward,
    soft_return,
    td_lambda_return,
)
from alfcore.ops.statistics import masked_mean, standardize

__all__ = [
    "clipped_surrogate_loss",
    "discounted_return",
    "generalized_advantage",
    "masked_mean",
    "n_step_return",
    "n_step_transitions",
    "probability_ratio",
    "scalar_reward",
    "soft_return",
    "standardize",
    "td_lambda_return",
]
