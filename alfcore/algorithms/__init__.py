"""Algorithms: acting and losses as pure steps."""

from alfcore.algorithms.a2c import A2C
from alfcore.algorithms.actor_critic import ActorCritic
from alfcore.algorithms.algorithm import Algorithm, UnsupportedSpecError
from alfcore.algorithms.ddpg import DDPG, TD3
from alfcore.algorithms.dqn import DQN
from alfcore.algorithms.off_policy import OffPolicy
from alfcore.algorithms.ppo import PPO
from alfcore.algorithms.sac import SAC
from alfcore.algorithms.trpo import TRPO

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "TRPO",
    "ActorCritic",
    "Algorithm",
    "OffPolicy",
    "UnsupportedSpecError",
]
