"""Environments that the benchmarks build themselves."""

import gymnasium
from gymnasium.wrappers import TransformObservation


def showing(name: str, entries: slice) -> gymnasium.Env:
    """An environment with part of its observation hidden."""
    env = gymnasium.make(name)
    low, high = env.observation_space.low[entries], env.observation_space.high[entries]
    return TransformObservation(env, lambda full: full[entries], gymnasium.spaces.Box(low, high))


def cartpole_without_velocities() -> gymnasium.Env:
    return showing("CartPole-v1", slice(0, 4, 2))


def pendulum_without_velocity() -> gymnasium.Env:
    return showing("Pendulum-v1", slice(2))


def minatar(game: str) -> gymnasium.Env:
    """With all six actions, and the package's sticky actions of 0.1."""
    from minatar.gym import BaseEnv  # GPL, so only the benchmarks use it

    return BaseEnv(game)
