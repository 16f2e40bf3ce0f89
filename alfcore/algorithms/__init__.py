"""Algorithms: acting and losses as pure steps."""

from alfcore.algorithms.a2c import A2C
from alfcore.algorithms.actor_critic import ActorCritic
from alfcore.algorithms.adversarial import AIRL, GAIL
from alfcore.algorithms.agent import Agent
from alfcore.algorithms.algorithm import (
    Algorithm,
    NeedsDataError,
    NeedsModelError,
    UnsupportedSpecError,
)
from alfcore.algorithms.alphazero import AlphaZero
from alfcore.algorithms.bc import BC
from alfcore.algorithms.ddpg import DDPG, TD3
from alfcore.algorithms.diayn import DIAYN
from alfcore.algorithms.dqn import DQN, QTOpt
from alfcore.algorithms.iql import IQL
from alfcore.algorithms.mbmpo import MBMPO
from alfcore.algorithms.mbpo import MBPO
from alfcore.algorithms.mcts import MCTS
from alfcore.algorithms.merlin import Merlin
from alfcore.algorithms.monte_carlo import CorrectedMonteCarloQ, MonteCarloQ, SupervisedQ
from alfcore.algorithms.mpc import MPC
from alfcore.algorithms.muzero import MuZero
from alfcore.algorithms.neural import Neural
from alfcore.algorithms.off_policy import OffPolicy, Transitions
from alfcore.algorithms.parts import Part, RewardPart
from alfcore.algorithms.ppo import PPO
from alfcore.algorithms.reps import QREPS, REPS
from alfcore.algorithms.sac import SAC
from alfcore.algorithms.trpo import TRPO
from alfcore.algorithms.vae import VAE, MemoryBasedPredictor

__all__ = [
    "A2C",
    "AIRL",
    "BC",
    "DDPG",
    "DIAYN",
    "DQN",
    "GAIL",
    "IQL",
    "MBMPO",
    "MBPO",
    "MCTS",
    "MPC",
    "PPO",
    "QREPS",
    "REPS",
    "SAC",
    "TD3",
    "TRPO",
    "VAE",
    "ActorCritic",
    "Agent",
    "Algorithm",
    "AlphaZero",
    "CorrectedMonteCarloQ",
    "MemoryBasedPredictor",
    "Merlin",
    "MonteCarloQ",
    "MuZero",
    "NeedsDataError",
    "NeedsModelError",
    "Neural",
    "OffPolicy",
    "Part",
    "QTOpt",
    "RewardPart",
    "SupervisedQ",
    "Transitions",
    "UnsupportedSpecError",
]
