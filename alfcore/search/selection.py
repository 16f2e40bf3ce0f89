"""Selection rules: which edge a simulation follows, and which action a finished search picks."""

import abc
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Gamma

from alfcore.options import Count, Fraction, NonNegative, Positive
from alfcore.options.checking import resolve_options
from alfcore.search.tree import Leaves, Tree, first_edges


class Selection(abc.ABC):
    """The base of the rules by which `mcts` descends a tree, which are written as dataclasses."""

    def __post_init__(self) -> None:
        vars(self).update(resolve_options(type(self), vars(self)))

    @abc.abstractmethod
    def explore(self, tree: Tree, *, noisy: bool) -> None:
        """Prepare the roots before the first simulation, with noise drawn from torch if `noisy`."""

    @abc.abstractmethod
    def select(self, tree: Tree) -> Leaves:
        """Descend from the root of every tree, and return the edges at which the descents end."""

    @abc.abstractmethod
    def decide(self, tree: Tree) -> tuple[Tensor, Tensor]:
        """Return each root's best edge, `[B]`, and the improved policy over its edges, `[B, A]`."""


@dataclass(frozen=True)
class PUCT(Selection):
    """The selection rule of AlphaZero and MuZero (Schrittwieser et al. 2020).

    It follows the edge with the highest Q + P sqrt(N) / (n + 1) (c_init + log((N + c_base + 1) /
    c_base)), where P is the prior, and N and n are the visits of the node and the edge. Q is scaled
    to [0, 1]. An unvisited edge takes its node's mean value as Q.

    Args:
        c_init: The weight of the prior against Q.
        c_base: The number of visits over which that weight grows.
        bounds: The lowest and the highest return. By default, the extremes that each tree has seen.
        noise_weight: The share of Dirichlet noise in the root's prior, when exploring.
        noise_alpha: The concentration of that noise.
    """

    c_init: NonNegative = 1.25
    c_base: Positive = 19652.0
    bounds: Sequence[float] | None = None
    noise_weight: Fraction = 0.25
    noise_alpha: Positive = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bounds is not None and not (len(self.bounds) == 2 and np.diff(self.bounds) > 0):
            raise ValueError(f"bounds must be (lowest, highest), but got {self.bounds}.")

    def explore(self, tree: Tree, *, noisy: bool) -> None:
        if noisy:
            prior = tree.edges["prior"][:, 0]
            alpha = torch.full(prior.shape, self.noise_alpha, dtype=torch.float64)
            gammas = Gamma(alpha, torch.ones_like(alpha), False).sample().numpy()
            tree.noise = _normalized(gammas * (prior > 0))
            prior += self.noise_weight * (tree.noise - prior)

    def select(self, tree: Tree) -> Leaves:
        leaves = first_edges(len(tree.nodes))
        tree.kernels.descend_by_puct(tree.nodes, tree.edges, *leaves, *self._settings(tree))
        return leaves

    def decide(self, tree: Tree) -> tuple[Tensor, Tensor]:
        root = tree.edges[:, 0]
        policy = torch.from_numpy(_normalized(root["visits"]))
        return _best_of_most_visited(tree, root["total"]), policy

    def _settings(self, tree: Tree) -> tuple[np.ndarray, float, float]:
        bounds = _repeated(self.bounds, len(tree.nodes)) if self.bounds else tree.extremes
        return bounds, self.c_init, self.c_base


@dataclass(frozen=True)
class Gumbel(Selection):
    """The selection rule of Gumbel MuZero, for few simulations (Danihelka et al. 2022).

    It samples root edges without replacement, and narrows them down by sequential halving.

    Args:
        considered: How many of the root's edges enter the first round.
        c_visit: Q, scaled to [0, 1] within its node, is added to the prior logit with the weight
            (c_visit + the visits of the most visited edge) * c_scale.
        c_scale: The other factor of that weight.
        least_range: Q-values that lie closer together than this are not stretched to fill [0, 1].
    """

    considered: Count = 16
    c_visit: NonNegative = 50.0
    c_scale: NonNegative = 0.1
    least_range: Positive = 1e-8

    def explore(self, tree: Tree, *, noisy: bool) -> None:
        logits = tree.root("prior").log()
        if noisy:
            logits += gumbel_like(logits)
        tree.noise = logits.numpy()
        counts = np.minimum((tree.noise > -np.inf).sum(1), self.considered)
        tree.plan = _halvings(int(counts.max(initial=0)), tree.simulations).take(counts, 1)

    def select(self, tree: Tree) -> Leaves:
        if not len(tree.plan):
            self.explore(tree, noisy=False)
        settings = tree.noise, tree.plan[tree.size - 1], self._sigma()
        leaves = first_edges(len(tree.nodes))
        tree.kernels.descend_by_gumbel(tree.nodes, tree.edges, *leaves, *settings)
        return leaves

    def decide(self, tree: Tree) -> tuple[Tensor, Tensor]:
        bonus = tree.kernels.root_bonuses(tree.nodes, tree.edges, self._sigma())
        policy = (tree.root("prior").log() + torch.from_numpy(bonus)).softmax(1).nan_to_num()
        return _best_of_most_visited(tree, tree.noise + bonus), policy

    def _sigma(self) -> tuple[float, float, float]:
        return self.c_visit, self.c_scale, self.least_range


def fused_simulations(rule: PUCT | Gumbel, tree: Tree, leaves: Leaves) -> Iterator[int]:
    """The rule's `select` and the tree's `expand` and `back_up`, as one kernel for a whole search.

    For each simulation it rewrites `leaves` and yields a node's index, at which the caller must
    write the model's output to `tree.store`.
    """
    kernels, outcome = tree.kernels, np.zeros(2, np.int64)
    arrays = tree.nodes, tree.edges, tree.extremes, *leaves
    growth: Any = *arrays, tree.store.predictions, tree.gamma, outcome
    if isinstance(rule, PUCT):
        indices = kernels.simulate_by_puct(growth, *rule._settings(tree))
    else:
        indices = kernels.simulate_by_gumbel(growth, tree.noise, tree.plan, rule._sigma())
    try:
        yield from indices
    finally:  # if the model raises: numba frees a generator's arrays only when it reaches its end
        list(indices)
    fault, index = outcome.tolist()
    if fault:
        raise kernels.error_for(fault, index)
    tree.size = index + 1


def gumbel_like(logits: Tensor) -> Tensor:
    """Noise with which the largest of float64 `logits` is a draw from their softmax."""
    return -torch.empty_like(logits).exponential_().clamp_min_(1e-300).log_()


@functools.lru_cache(64)
def _halvings(most: int, simulations: int) -> np.ndarray:
    """`[simulations, most + 1]`, whose column n is the `_halving` of n edges."""
    return np.stack([_halving(count, simulations) for count in range(most + 1)], 1)


@functools.cache
def _halving(count: int, simulations: int) -> np.ndarray:
    """For each simulation, the visit count that a root edge must have to be chosen."""
    rounds, visits = max(math.ceil(math.log2(max(count, 1))), 1), 0
    due: list[int] = []
    while len(due) < simulations:
        for _ in range(max(simulations // (rounds * max(count, 1)), 1)):
            due += [visits] * max(count, 1)
            visits += 1
        count = max(count // 2, min(count, 2))
    return np.array(due[:simulations])


@functools.lru_cache(16)
def _repeated(row: tuple[float, ...], count: int) -> np.ndarray:
    return np.array([row] * count)


def _best_of_most_visited(tree: Tree, scores: np.ndarray) -> Tensor:
    visits = tree.edges["visits"][:, 0]
    is_most = visits == visits.max(1, keepdims=True)
    return torch.from_numpy(np.where(is_most, scores, -math.inf).argmax(1))


def _normalized(weights: np.ndarray) -> np.ndarray:
    totals = weights.sum(1, keepdims=True)
    return np.asarray(weights / (totals + (totals == 0)))  # a terminated root has none
