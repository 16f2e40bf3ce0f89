from alfcore.algorithms import DQN
from alfcore.networks import QuantileValue


class QRDQN(DQN):
    """DQN that learns quantiles of each action's return (Dabney et al. 2018)."""

    value_head = QuantileValue(quantiles=16)
