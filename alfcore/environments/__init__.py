"""Batched environments that speak tensors, and the adapters that make Gymnasium's into them."""

from alfcore.environments.base import AlfEnvironment
from alfcore.environments.boards import ConnectFour, TicTacToe
from alfcore.environments.classic import CartPole, Pendulum
from alfcore.environments.exchange import GymOptions
from alfcore.environments.factory import make_env
from alfcore.environments.functional import FunctionalEnvironment, Transition
from alfcore.environments.games import Game, GameEnvironment, OpenSpiel
from alfcore.environments.gym_wrapper import AlfGymWrapper
from alfcore.environments.parallel import ParallelAlfEnvironment, WorkerError
from alfcore.environments.random import RandomAlfEnvironment
from alfcore.environments.to_gym import to_gymnasium
from alfcore.specs.spaces import gym_space_from_tensor_spec, tensor_spec_from_gym_space

__all__ = [
    "AlfEnvironment",
    "AlfGymWrapper",
    "CartPole",
    "ConnectFour",
    "FunctionalEnvironment",
    "Game",
    "GameEnvironment",
    "GymOptions",
    "OpenSpiel",
    "ParallelAlfEnvironment",
    "Pendulum",
    "RandomAlfEnvironment",
    "TicTacToe",
    "Transition",
    "WorkerError",
    "gym_space_from_tensor_spec",
    "make_env",
    "tensor_spec_from_gym_space",
    "to_gymnasium",
]
