"""Families of distributions over one leaf, and functions over nests of them."""

from alfcore.distributions.continuous import (
    Beta,
    Deterministic,
    DiagonalNormal,
    NormalMixture,
    SquashedNormal,
)
from alfcore.distributions.discrete import Bernoulli, Categorical
from alfcore.distributions.nested import (
    compute_entropy,
    compute_kl,
    compute_log_probability,
    epsilon_greedy_sample,
    get_mode,
    rsample_action_distribution,
    sample_action_distribution,
)
from alfcore.distributions.uniform import RandomActions

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Deterministic",
    "DiagonalNormal",
    "NormalMixture",
    "RandomActions",
    "SquashedNormal",
    "compute_entropy",
    "compute_kl",
    "compute_log_probability",
    "epsilon_greedy_sample",
    "get_mode",
    "rsample_action_distribution",
    "sample_action_distribution",
]
