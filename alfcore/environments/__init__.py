"""Batched environments that speak tensors, and the adapters that make Gymnasium's into them."""

from alfcore.environments.base import AlfEnvironment
from alfcore.environments.exchange import GymOptions
from alfcore.environments.factory import make_env
from alfcore.environments.gym_wrapper import AlfGymWrapper
from alfcore.environments.parallel import ParallelAlfEnvironment, WorkerError
from alfcore.environments.random import RandomAlfEnvironment
from alfcore.environments.spaces import gym_space_from_tensor_spec, tensor_spec_from_gym_space

__all__ = [
    "AlfEnvironment",
    "AlfGymWrapper",
    "GymOptions",
    "ParallelAlfEnvironment",
    "RandomAlfEnvironment",
    "WorkerError",
    "gym_space_from_tensor_spec",
    "make_env",
    "tensor_spec_from_gym_space",
]
