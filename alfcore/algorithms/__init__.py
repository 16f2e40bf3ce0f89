"""Algorithms: acting and losses as pure steps."""

from alfcore.algorithms.base.actor_critic import (
    ActorCritic,
    ActorCriticState,
    Advantages,
    Estimates,
)
from alfcore.algorithms.base.algorithm import (
    Algorithm,
    NeedsDataError,
    NeedsModelError,
    UnsupportedSpecError,
)
from alfcore.algorithms.base.declared import group_option
from alfcore.algorithms.base.greedy import QLearning
from alfcore.algorithms.base.model_based import build_model, model_fits
from alfcore.algorithms.base.neural import Neural
from alfcore.algorithms.base.off_policy import OffPolicy
from alfcore.algorithms.base.q_actor import Features, QActingState, QActorCritic, QTrainState
from alfcore.algorithms.base.replaying import Replaying, replay_source, replay_windows
from alfcore.algorithms.base.searching import Findings, Searching, follow_rules, signed_discount
from alfcore.algorithms.base.value_based import ValueBased
from alfcore.algorithms.composed.adversarial import AIRL, GAIL, Discriminator
from alfcore.algorithms.composed.agent import Agent
from alfcore.algorithms.composed.diayn import DIAYN
from alfcore.algorithms.composed.end_to_end import end_to_end
from alfcore.algorithms.composed.merlin import Merlin
from alfcore.algorithms.composed.parts import Part, RewardPart
from alfcore.algorithms.composed.vae import VAE, MemoryBasedPredictor
from alfcore.algorithms.multi_agent.independent import MultiAgent
from alfcore.algorithms.multi_agent.mappo import MAPPO
from alfcore.algorithms.multi_agent.mixing import QMIX, VDN
from alfcore.algorithms.naming import Factory, from_factory
from alfcore.algorithms.offline.bc import BC
from alfcore.algorithms.offline.cql import CQL
from alfcore.algorithms.offline.iql import IQL
from alfcore.algorithms.offline.rebrac import ReBRAC
from alfcore.algorithms.offline.rlpd import RLPD
from alfcore.algorithms.planning.alphazero import AlphaZero
from alfcore.algorithms.planning.mbmpo import MBMPO
from alfcore.algorithms.planning.mbpo import MBPO
from alfcore.algorithms.planning.mcts import MCTS
from alfcore.algorithms.planning.mpc import MPC
from alfcore.algorithms.planning.muzero import MuZero
from alfcore.algorithms.policy_gradient.a2c import A2C
from alfcore.algorithms.policy_gradient.impala import IMPALA
from alfcore.algorithms.policy_gradient.ppo import PPO
from alfcore.algorithms.policy_gradient.reps import QREPS, REPS
from alfcore.algorithms.policy_gradient.trpo import TRPO
from alfcore.algorithms.q_learning.ddpg import DDPG, TD3
from alfcore.algorithms.q_learning.dqn import DQN, QTOpt, Rainbow
from alfcore.algorithms.q_learning.monte_carlo import CorrectedMonteCarloQ, MonteCarloQ, SupervisedQ
from alfcore.algorithms.q_learning.normalized import XQC, CrossQ, SimbaV2
from alfcore.algorithms.q_learning.pqn import PQN
from alfcore.algorithms.q_learning.sac import SAC
from alfcore.algorithms.q_learning.td7 import TD7
from alfcore.algorithms.q_learning.tqc import TQC
from alfcore.algorithms.toolkit.agent_group import AgentGroup, GlobalState
from alfcore.algorithms.toolkit.critic import Actor, Critic
from alfcore.algorithms.toolkit.exploration import ActionNoise, EpsilonGreedy
from alfcore.algorithms.toolkit.option_groups import (
    ActionOptimizerOptions,
    ActorOptions,
    AgentOptions,
    BatchOptions,
    BufferOptions,
    CriticOptions,
    ModelOptions,
    ReplayOptions,
    RewardOptions,
    RolloutOptions,
    Rules,
    SoftReturnOptions,
    TargetOptimizerOptions,
    ValueHeadOptions,
    WindowOptions,
)
from alfcore.algorithms.toolkit.protocols import (
    HasActionDistribution,
    HasGamma,
    HasMemory,
    HasValue,
)
from alfcore.algorithms.toolkit.temperature import Temperature
from alfcore.algorithms.toolkit.transitions import Transitions

__all__ = [
    "A2C",
    "AIRL",
    "BC",
    "CQL",
    "DDPG",
    "DIAYN",
    "DQN",
    "GAIL",
    "IMPALA",
    "IQL",
    "MAPPO",
    "MBMPO",
    "MBPO",
    "MCTS",
    "MPC",
    "PPO",
    "PQN",
    "QMIX",
    "QREPS",
    "REPS",
    "RLPD",
    "SAC",
    "TD3",
    "TD7",
    "TQC",
    "TRPO",
    "VAE",
    "VDN",
    "XQC",
    "ActionNoise",
    "ActionOptimizerOptions",
    "Actor",
    "ActorCritic",
    "ActorCriticState",
    "ActorOptions",
    "Advantages",
    "Agent",
    "AgentGroup",
    "AgentOptions",
    "Algorithm",
    "AlphaZero",
    "BatchOptions",
    "BufferOptions",
    "CorrectedMonteCarloQ",
    "Critic",
    "CriticOptions",
    "CrossQ",
    "Discriminator",
    "EpsilonGreedy",
    "Estimates",
    "Factory",
    "Features",
    "Findings",
    "GlobalState",
    "HasActionDistribution",
    "HasGamma",
    "HasMemory",
    "HasValue",
    "MemoryBasedPredictor",
    "Merlin",
    "ModelOptions",
    "MonteCarloQ",
    "MuZero",
    "MultiAgent",
    "NeedsDataError",
    "NeedsModelError",
    "Neural",
    "OffPolicy",
    "Part",
    "QActingState",
    "QActorCritic",
    "QLearning",
    "QTOpt",
    "QTrainState",
    "Rainbow",
    "ReBRAC",
    "ReplayOptions",
    "Replaying",
    "RewardOptions",
    "RewardPart",
    "RolloutOptions",
    "Rules",
    "Searching",
    "SimbaV2",
    "SoftReturnOptions",
    "SupervisedQ",
    "TargetOptimizerOptions",
    "Temperature",
    "Transitions",
    "UnsupportedSpecError",
    "ValueBased",
    "ValueHeadOptions",
    "WindowOptions",
    "build_model",
    "end_to_end",
    "follow_rules",
    "from_factory",
    "group_option",
    "model_fits",
    "replay_source",
    "replay_windows",
    "signed_discount",
]
