"""Function approximators that are built from specs, and memory."""

from alfcore.networks.actor_critic import (
    ActorDistributionNetwork,
    ActorNetwork,
    CriticNetwork,
    QNetwork,
    ValueNetwork,
)
from alfcore.networks.backbones import MLP, Backbone, Residual, Spherical, build_backbone
from alfcore.networks.decoders import Decoders, LeafDecoders
from alfcore.networks.ensemble import Ensemble
from alfcore.networks.heads import (
    ActionHeads,
    BernoulliHead,
    BetaHead,
    CategoricalHead,
    DeterministicHead,
    Heads,
    MixtureHead,
    NormalHead,
    Projection,
    SquashedNormalHead,
)
from alfcore.networks.inputs.encoders import CNN, BoardCNN, Embedding, OneHot, PatchEncoder
from alfcore.networks.inputs.encoding import Encoders, EncodingNetwork, LeafEncoders, Percept
from alfcore.networks.inputs.normalizers import Normalizer, ObservationNormalizer, RewardNormalizer
from alfcore.networks.inputs.sets import GraphEncoder, SetEncoder
from alfcore.networks.latents import Belief, Evidence, GaussianLatent, LatentMemory
from alfcore.networks.layers import Activation, Noisy, mlp
from alfcore.networks.memory.external import ExternalMemory, MemoryWithUsage, Reader
from alfcore.networks.memory.memories import Memory
from alfcore.networks.memory.recurrent import GRU, LSTM, Core, scan
from alfcore.networks.memory.transformer import Transformer
from alfcore.networks.network import Network, as_network, mode, train_mode_for
from alfcore.networks.pointers import Keyed, without_keys
from alfcore.networks.spherical import UnitLinear
from alfcore.networks.values.action_values import ActionValues
from alfcore.networks.values.scalars import ScalarHead
from alfcore.networks.values.scales import PopArt, ReturnScale
from alfcore.networks.values.targets import Target, frozen
from alfcore.networks.values.value_heads import (
    CategoricalValue,
    NamedValueHead,
    QuantileValue,
    ScalarValue,
    ValueHead,
)
from alfcore.networks.weights import Weights

__all__ = [
    "CNN",
    "GRU",
    "LSTM",
    "MLP",
    "ActionHeads",
    "ActionValues",
    "Activation",
    "ActorDistributionNetwork",
    "ActorNetwork",
    "Backbone",
    "Belief",
    "BernoulliHead",
    "BetaHead",
    "BoardCNN",
    "CategoricalHead",
    "CategoricalValue",
    "Core",
    "CriticNetwork",
    "Decoders",
    "DeterministicHead",
    "Embedding",
    "Encoders",
    "EncodingNetwork",
    "Ensemble",
    "Evidence",
    "ExternalMemory",
    "GaussianLatent",
    "GraphEncoder",
    "Heads",
    "Keyed",
    "LatentMemory",
    "LeafDecoders",
    "LeafEncoders",
    "Memory",
    "MemoryWithUsage",
    "MixtureHead",
    "NamedValueHead",
    "Network",
    "Noisy",
    "NormalHead",
    "Normalizer",
    "ObservationNormalizer",
    "OneHot",
    "PatchEncoder",
    "Percept",
    "PopArt",
    "Projection",
    "QNetwork",
    "QuantileValue",
    "Reader",
    "Residual",
    "ReturnScale",
    "RewardNormalizer",
    "ScalarHead",
    "ScalarValue",
    "SetEncoder",
    "Spherical",
    "SquashedNormalHead",
    "Target",
    "Transformer",
    "UnitLinear",
    "ValueHead",
    "ValueNetwork",
    "Weights",
    "as_network",
    "build_backbone",
    "frozen",
    "mlp",
    "mode",
    "scan",
    "train_mode_for",
    "without_keys",
]
