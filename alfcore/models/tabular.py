"""Markov decision processes as tables, with their exact solutions."""

from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from alfcore.options import Fraction
from alfcore.options.checking import check_option


class Solution(NamedTuple):
    """A policy for a `TabularMDP`, with its exact values.

    Attributes:
        policy: The probability of each action in each state, `[S, A]`.
        values: The policy's value in each state, `[S]`.
        value: The mean of `values` under the initial state distribution.
    """

    policy: Tensor
    values: Tensor
    value: float


class TabularMDP:
    """A Markov decision process with S states and A actions, held as float64 tables.

    Args:
        transitions: Probabilities, `[S, A, S]`. What a row lacks of 1 is that of termination.
        rewards: The expected rewards, `[S, A]`.
        start: The initial state distribution, `[S]`. By default it is uniform.
        gamma: The discount factor, below 1.
    """

    def __init__(
        self, transitions: Any, rewards: Any, start: Any = None, gamma: float = 0.99
    ) -> None:
        self.transitions, self.rewards = _table(transitions), _table(rewards)
        count, self.gamma = len(self.rewards), check_option("gamma", gamma, Fraction)
        self.start = _table(np.full(count, 1 / count) if start is None else start)
        shapes = [tuple(table.shape) for table in (self.transitions, self.rewards, self.start)]
        if self.rewards.ndim != 2 or shapes[::2] != [(*shapes[1], count), (count,)]:
            raise ValueError(f"The tables must be [S, A, S], [S, A] and [S], but are {shapes}.")
        if not ((self.transitions >= 0).all() and (self.transitions.sum(-1) <= 1 + 1e-6).all()):
            raise ValueError("Each row of transitions must hold chances that add up to at most 1.")
        if not ((self.start >= 0).all() and abs(self.start.sum() - 1) <= 1e-6):
            raise ValueError("start must hold chances that add up to 1.")
        if gamma == 1 or not self.rewards.isfinite().all():
            raise ValueError("Exact values need finite rewards, and a gamma below 1.")

    @classmethod
    def from_gymnasium(
        cls, env: str | gymnasium.Env[Any, Any], gamma: float = 0.99
    ) -> "TabularMDP":
        """Read the table `P` of a toy-text environment or id, ignoring any time limit."""
        world: Any = (gymnasium.make(env) if isinstance(env, str) else env).unwrapped
        if not hasattr(world, "P"):
            raise ValueError(f"{env} has no table P of its transitions, as FrozenLake-v1 has.")
        rewards = np.zeros((len(world.P), len(world.P[0])))
        transitions = np.zeros((*rewards.shape, len(rewards)))
        for state, action in np.ndindex(rewards.shape):
            for chance, after, reward, terminated in world.P[state][action]:
                rewards[state, action] += chance * reward
                transitions[state, action, after] += chance * (not terminated)
        return cls(transitions, rewards, getattr(world, "initial_state_distrib", None), gamma)

    def q_values(self, values: Tensor) -> Tensor:
        """Return the action values R + gamma P V, `[S, A]`, for state values V, `[S]`."""
        return self.rewards.add(self.transitions @ values, alpha=self.gamma)

    def td_error(self, values: Tensor) -> Tensor:
        """Return the expected TD errors R + gamma P V - V, `[S, A]`, for state values V, `[S]`."""
        return self.q_values(values) - values[:, None]

    def evaluate(self, policy: Any) -> Solution:
        """Return the exact values of a policy, given as action probabilities `[S, A]`."""
        policy = _table(policy)
        fits = policy.shape == self.rewards.shape and policy.min() >= 0
        if not (fits and (policy.sum(1) - 1).abs().max() <= 1e-5):
            raise ValueError(
                f"A policy must be {tuple(self.rewards.shape)} chances, 1 in each row."
            )
        moves = (policy[..., None] * self.transitions).sum(1)
        system = torch.eye(len(moves)).double() - self.gamma * moves
        values = torch.linalg.solve(system, (policy * self.rewards).sum(1))
        return Solution(policy, values, float(self.start @ values))

    def value_iteration(self, tolerance: float = 1e-10) -> Solution:
        """Return an optimal policy, iterating until the relative change is at most `tolerance`."""
        values, change = torch.zeros_like(self.start), torch.tensor(torch.inf)
        while change > tolerance * values.abs().max():
            better = self.q_values(values).amax(1)
            values, change = better, (better - values).abs().max()
        return self.evaluate(torch.eye(self.rewards.shape[1])[self.q_values(values).argmax(1)])


def _table(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)
