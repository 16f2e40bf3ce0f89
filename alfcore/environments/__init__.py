"""Batched environments that speak tensors, and the adapters that make Gymnasium's into them."""

from alfcore.environments.base import AlfEnvironment
from alfcore.environments.builtin.boards import ConnectFour, TicTacToe
from alfcore.environments.builtin.classic import CartPole, Pendulum
from alfcore.environments.builtin.games import Game, GameEnvironment, OpenSpiel
from alfcore.environments.builtin.harvest import Harvest
from alfcore.environments.builtin.random import RandomAlfEnvironment
from alfcore.environments.factory import make_env
from alfcore.environments.functional import FunctionalEnvironment, Transition
from alfcore.environments.gym.gym_wrapper import AlfGymWrapper
from alfcore.environments.gym.parallel import ParallelAlfEnvironment, WorkerError
from alfcore.environments.gym.to_gym import to_gymnasium
from alfcore.environments.traits import GymOptions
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
    "Harvest",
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
