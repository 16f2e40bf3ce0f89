"""Return, target and loss maths on plain tensors."""

from alfcore.ops.policy import clipped_surrogate_loss, probability_ratio
from alfcore.ops.returns import (
    discounted_return,
    generalized_advantage,
    n_step_return,
    n_step_transitions,
    running_sum,
    scalar_reward,
    soft_return,
    td_lambda_return,
    vtrace,
)
from alfcore.ops.statistics import masked_mean, standardize
from alfcore.ops.values import categorical_projection, huber_loss, quantile_huber_loss, two_hot

__all__ = [
    "categorical_projection",
    "clipped_surrogate_loss",
    "discounted_return",
    "generalized_advantage",
    "huber_loss",
    "masked_mean",
    "n_step_return",
    "n_step_transitions",
    "probability_ratio",
    "quantile_huber_loss",
    "running_sum",
    "scalar_reward",
    "soft_return",
    "standardize",
    "td_lambda_return",
    "two_hot",
    "vtrace",
]
