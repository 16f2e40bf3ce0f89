"""A few eager updates of every algorithm, from fixed seeds, as numbers that can be compared.

In formats/, each updates.json holds what a release gave for the cases that were new in it.
"""

from functools import partial
from typing import ClassVar

import torch

import alfcore
from alfcore import algorithms
from alfcore.algorithms import Agent
from alfcore.environments import FunctionalEnvironment, RandomAlfEnvironment, Transition
from alfcore.nest import flatten
from alfcore.search import CEM
from alfcore.specs import (
    Agents,
    BoundedTensorSpec,
    PaddedGraph,
    PaddedSet,
    PointerSpec,
    TensorSpec,
    sample_from_spec,
)

_SEEN = {"a": TensorSpec(3), "b": BoundedTensorSpec((), torch.int64, -1, 2)}
_CHOICE = BoundedTensorSpec((), torch.int64, -1, 2)
_NUMBERS = BoundedTensorSpec(2, torch.float32, [-1, 0], [1, 5])
MIXED = (
    {"seen": _SEEN, "action_mask": {"choice": TensorSpec(4, torch.bool)}},
    {"choice": _CHOICE, "numbers": _NUMBERS},
)
CHOICES = (
    {"seen": _SEEN, "action_mask": TensorSpec(5, torch.bool)},
    BoundedTensorSpec(2, torch.int32, 0, [1, 2]),
)
NUMBERS = _SEEN, _NUMBERS
TEAM = Agents.specs(["red_0", "red_1"], _SEEN, _CHOICE, state=TensorSpec(2))


class Still(FunctionalEnvironment):
    """Rules to plan with, in which larger actions pay more."""

    observation_spec, action_spec = MIXED

    def reset(self, batch_size):
        return sample_from_spec(self.observation_spec, batch_size)

    def step(self, state, action):
        reward = sum(leaf.reshape(len(leaf), -1).float().mean(1) for leaf in flatten(action))
        return Transition(state, reward, torch.zeros_like(reward, dtype=torch.bool))


class Pick(Still):
    """Chooses a node of a graph, beside which it sees a set."""

    observation_spec: ClassVar = {
        "graph": PaddedGraph.spec(TensorSpec(2), TensorSpec(()), nodes=3, edges=4),
        "set": PaddedSet.spec(TensorSpec(1), 2),
    }
    action_spec = PointerSpec("graph", 3)


NETWORK = {"hidden_sizes": [8, 8]}
MEMORY = {"memory": "gru", "memory_size": 4, "sequence_length": 3}
ROLLOUT = NETWORK | {"unroll_length": 8, "epochs": 2, "batch_size": 12}
BATCHES = NETWORK | {"unroll_length": 8, "batch_size": 12, "updates_per_step": 0.2}
REPLAY = BATCHES | {"warmup_steps": 20}
PRIORITIES = {"priorities": "proportional"}
SEARCH = {"simulations": 3, "candidates": 3}
OPTIMIZER = {"action_optimizer": CEM(4, elites=2, refits=1)}
MODEL = {"model_options": {"hidden_sizes": [8], "members": 2, "max_updates": 5}, "fit_every": 30}
MODEL |= {"warmup_steps": 20, "unroll_length": 8}
PART = NETWORK | {"batch_size": 12}
LATENTS = {"latent_size": 4, "memory_size": 4, "memory_rows": 4, "sequence_length": 3}


def _case(name, specs=MIXED, **options):
    return partial(getattr(algorithms, name), **options), specs


def _agent(controller, **parts):
    return partial(Agent, controller=controller[0], **{k: v[0] for k, v in parts.items()}), MIXED


_SAC, _PPO = _case("SAC", **REPLAY), _case("PPO", **ROLLOUT)
_MBPO = _case("MBPO", **REPLAY | MODEL, imagined_steps=2)
_DIAYN, _VAE = _case("DIAYN", **PART, skills=3), _case("VAE", **PART, latent_size=4)
_PREDICTOR = _case("MemoryBasedPredictor", **PART | LATENTS)
_META = NETWORK | MODEL | {"rollouts": 2, "imagined_steps": 3, "epochs": 2, "updates_per_step": 0.1}
CASES = {
    "a2c": _case("A2C", **NETWORK),
    "ppo": _PPO,
    "ppo-memory": _case("PPO", **ROLLOUT | MEMORY, kl_weight=0.5),
    "ppo-shared": _case("PPO", **ROLLOUT, share_features=True, heads="beta"),
    "trpo": _case("TRPO", **ROLLOUT, solver_iterations=2),
    "reps": _case("REPS", **ROLLOUT, eta=2),
    "qreps": _case("QREPS", **ROLLOUT | MEMORY, eta=2),
    "merlin": _case("Merlin", **ROLLOUT | LATENTS),
    "dqn": _case("DQN", CHOICES, **REPLAY),
    "dqn-memory": _case("DQN", CHOICES, **REPLAY | MEMORY | PRIORITIES, huber_delta=0.5),
    "dqn-plain": _case("DQN", CHOICES, **REPLAY, double_q=False, dueling=False, target_every=2),
    "qtopt": _case("QTOpt", **REPLAY | OPTIMIZER),
    "montecarloq": _case("MonteCarloQ", **REPLAY | OPTIMIZER, memory="gru", memory_size=4),
    "correctedmontecarloq": _case("CorrectedMonteCarloQ", **REPLAY | OPTIMIZER),
    "supervisedq": _case("SupervisedQ", **REPLAY | OPTIMIZER),
    "sac": _SAC,
    "sac-memory": _case("SAC", **REPLAY | MEMORY | PRIORITIES, n_step=2, max_grad_norm=0.1),
    "sac-data": _case("SAC", NUMBERS, **REPLAY, data_share=0.25),
    "ddpg": _case("DDPG", NUMBERS, **REPLAY, noise_correlation=0.5),
    "td3": _case("TD3", NUMBERS, **REPLAY | MEMORY | PRIORITIES),
    "bc": _case("BC", **BATCHES),
    "bc-memory": _case("BC", **BATCHES | MEMORY),
    "iql": _case("IQL", **REPLAY | MEMORY),
    "mcts": _case("MCTS", **SEARCH, model=Still, playout_steps=1),
    "alphazero": _case("AlphaZero", **REPLAY | SEARCH, model=Still),
    "muzero": _case("MuZero", **REPLAY | SEARCH, latent_size=4, imagined_steps=2, n_step=2),
    "mpc": _case("MPC", **MODEL | OPTIMIZER, horizon=2),
    "mbpo": _MBPO,
    "mbpo-memory": _case("MBPO", **REPLAY | MODEL | MEMORY),
    "mbmpo": _case("MBMPO", **_META),
    "mbmpo-memory": _case("MBMPO", **_META, memory="gru", memory_size=4),
    "agent": _agent(_SAC, representation=_PREDICTOR, reward=_DIAYN),
    "agent-ppo": _agent(_PPO, representation=_VAE, reward=_DIAYN),
    "agent-mbpo": _agent(_MBPO, representation=_VAE),
    "agent-bc": _agent(_case("BC", **BATCHES), representation=_PREDICTOR),
    "gail": _agent(_PPO, reward=_case("GAIL", **PART)),
    "airl": _agent(_case("SAC", **REPLAY | MEMORY), reward=_case("AIRL", **PART)),
    "ppo-barrier": _case("PPO", **ROLLOUT, normalize_values=True, desired_kl=0.01),
    "impala": _case("IMPALA", **NETWORK, unroll_length=8),
    "pqn": _case("PQN", CHOICES, **ROLLOUT),
    "rainbow": _case("Rainbow", CHOICES, **REPLAY),
    "simbav2": _case("SimbaV2", **REPLAY),
    "xqc": _case("XQC", **REPLAY),
    # A bias before BatchNorm has only rounding errors for a gradient, which Adam would follow.
    "crossq": _case("CrossQ", NUMBERS, **REPLAY, optimizer=torch.optim.SGD),
    "tqc": _case("TQC", **REPLAY),
    "td7": _case("TD7", NUMBERS, **REPLAY, embedding_size=4),
    "cql": _case("CQL", **REPLAY),
    "rebrac": _case("ReBRAC", NUMBERS, **REPLAY),
    "rlpd-data": _case("RLPD", NUMBERS, **REPLAY),
    "mappo": _case("MAPPO", TEAM, **ROLLOUT),
    "vdn": _case("VDN", TEAM, **REPLAY),
    "qmix": _case("QMIX", TEAM, **REPLAY, mixer_size=4),
}


def _noise(specs, seed):
    return RandomAlfEnvironment(
        *specs, batch_size=3, seed=seed, end_probability=0.1, max_episode_steps=7
    )


def trained(name):
    make, specs = CASES[name]
    algorithm, data = make(*specs), None
    if algorithm.learns_from != "environment" or name.endswith("-data"):
        data = alfcore.record(algorithms.PPO(*specs, **NETWORK), _noise(specs, 1), 6, explore=True)
    options = {"data": data, "compile": False, "progress": False, "threads": 1}
    return alfcore.train(algorithm, _noise(specs, 0), 60, **options)


def summary(run):
    """Its counts and mean losses, and for each weight one number that depends on all entries."""
    metrics = {name: value for name, value in run.metrics.items() if "second" not in name}
    weights = {
        name: float(weight.double().flatten() @ torch.arange(weight.numel()).double().cos())
        for name, weight in run.algorithm.state_dict().items()
    }
    return {"metrics": metrics, "weights": weights}
