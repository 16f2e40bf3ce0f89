"""Algorithms: acting and losses as pure steps."""

from alfcore.algorithms.a2c import A2C
from alfcore.algorithms.actor_critic import ActorCritic
from alfcore.algorithms.algorithm import Algorithm
from alfcore.algorithms.ppo import PPO

__all__ = ["A2C", "PPO", "ActorCritic", "Algorithm"]
