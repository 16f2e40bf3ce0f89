"""Function approximators that are built from specs, and memory."""

from alfcore.networks.action_values import ActionValues
from alfcore.networks.actor_critic import (
    ActorDistributionNetwork,
    ActorNetwork,
    CriticNetwork,
    QNetwork,
    ValueNetwork,
)
from alfcore.networks.decoders import LeafDecoders
from alfcore.networks.encoders import CNN, BoardCNN, Embedding, OneHot
from alfcore.networks.encoding import EncodingNetwork, Percept
from alfcore.networks.ensemble import Ensemble
from alfcore.networks.external import ExternalMemory, MemoryWithUsage
from alfcore.networks.heads import (
    ActionHeads,
    BernoulliHead,
    BetaHead,
    CategoricalHead,
    DeterministicHead,
    MixtureHead,
    NormalHead,
    SquashedNormalHead,
)
from alfcore.networks.latents import GaussianLatent
from alfcore.networks.layers import mlp
from alfcore.networks.memories import Memory
from alfcore.networks.network import Network, as_network
from alfcore.networks.normalizers import Normalizer, ObservationNormalizer, RewardNormalizer
from alfcore.networks.recurrent import GRU, LSTM, Core, scan
from alfcore.networks.scalars import ScalarHead
from alfcore.networks.targets import Target, frozen
from alfcore.networks.transformer import Transformer

__all__ = [
    "CNN",
    "GRU",
    "LSTM",
    "ActionHeads",
    "ActionValues",
    "ActorDistributionNetwork",
    "ActorNetwork",
    "BernoulliHead",
    "BetaHead",
    "BoardCNN",
    "CategoricalHead",
    "Core",
    "CriticNetwork",
    "DeterministicHead",
    "Embedding",
    "EncodingNetwork",
    "Ensemble",
    "ExternalMemory",
    "GaussianLatent",
    "LeafDecoders",
    "Memory",
    "MemoryWithUsage",
    "MixtureHead",
    "Network",
    "NormalHead",
    "Normalizer",
    "ObservationNormalizer",
    "OneHot",
    "Percept",
    "QNetwork",
    "RewardNormalizer",
    "ScalarHead",
    "SquashedNormalHead",
    "Target",
    "Transformer",
    "ValueNetwork",
    "as_network",
    "frozen",
    "mlp",
    "scan",
]
