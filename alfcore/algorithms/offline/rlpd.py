"""Reinforcement learning with prior data (Ball et al. 2023). It differs from SAC in settings."""

from collections.abc import Sequence

from alfcore.algorithms.q_learning.sac import SAC
from alfcore.networks import MLP, Backbone
from alfcore.options import Count, Positive, Rate


class RLPD(SAC):
    """SAC for an environment and a dataset together, each of which gives half of every batch.

    LayerNorm in the critic bounds the values of actions that the data lacks. It is off-policy, and
    takes continuous, discrete and mixed actions with finite bounds.
    """

    hidden_sizes: Sequence[Count] = (128, 128)
    critic_backbone: Backbone | None = MLP(norm="layer")
    batch_size: Count = 128
    updates_per_step: Positive | None = 4.0
    actor_delay: Count = 2
    target_rate: Rate | None = 0.01
