"""Rules for where a simulation goes, and for what a finished search says."""

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Gamma

from alfcore.options import Count, Fraction, NonNegative, Positive, resolve_options
from alfcore.search.tree import Leaves, Tree


class Selection(abc.ABC):
    """A rule for walking the tree and choosing at its root. Subclass it as a dataclass."""

    def __post_init__(self) -> None:
        vars(self).update(resolve_options(type(self), vars(self)))

    @abc.abstractmethod
    def explore(self, tree: Tree, *, noisy: bool) -> None:
        """Prepare the root, before the first simulation. All noise comes from torch."""

    @abc.abstractmethod
    def select(self, tree: Tree) -> Leaves:
        """Walk down every tree."""

    @abc.abstractmethod
    def decide(self, tree: Tree) -> tuple[Tensor, Tensor]:
        """The best edge of the root, `[B]`, and the improved policy over its edges, `[B, A]`."""


@dataclass(frozen=True)
class PUCT(Selection):
    """Q + P sqrt(N) / (n + 1) (c_init + log((N + c_base + 1) / c_base)).

    As in Schrittwieser et al. (2020), Q is scaled to 0..1. That of an edge with no visit is its
    node's mean value.
    """

    c_init: NonNegative = 1.25
    c_base: Positive = 19652.0
    bounds: Sequence[float] | None = None
    """The lowest and the highest return. By default, those that each tree has seen."""
    noise_weight: Fraction = 0.25
    """The share of Dirichlet noise in the root's prior."""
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
        bounds = _repeated(self.bounds, len(tree.nodes)) if self.bounds else tree.extremes
        settings = bounds, self.c_init, self.c_base
        return Leaves(*tree.kernels.descend_by_puct(tree.nodes, tree.edges, *settings))

    def decide(self, tree: Tree) -> tuple[Tensor, Tensor]:
        root = tree.edges[:, 0]
        policy = torch.from_numpy(_normalized(root["visits"]))
        return _best_of_most_visited(tree, root["total"]), policy


@dataclass(frozen=True)
class Gumbel(Selection):
    """Sequential halving among root edges drawn without replacement (Danihelka et al. 2022).

    It improves on the prior however few the simulations are.
    """

    considered: Count = 16
    """The root's edges that enter the first round."""
    c_visit: NonNegative = 50.0
    c_scale: NonNegative = 0.1
    """Q, scaled to 0..1 within its node, counts (c_visit + most visits) c_scale as a logit."""
    least_range: Positive = 1e-8
    """Q-values that lie closer together than this are not stretched to fill 0..1."""

    def explore(self, tree: Tree, *, noisy: bool) -> None:
        logits = tree.root("prior").log()
        if noisy:
            logits += gumbel_like(logits)
        tree.noise = logits.numpy()
        counts = np.minimum((tree.noise > -np.inf).sum(1), self.considered)
        tree.plan = np.stack([_halving(int(n), tree.simulations) for n in counts], 1)

    def select(self, tree: Tree) -> Leaves:
        if not len(tree.plan):
            self.explore(tree, noisy=False)
        settings = tree.noise, tree.plan[tree.size - 1], self._sigma()
        return Leaves(*tree.kernels.descend_by_gumbel(tree.nodes, tree.edges, *settings))

    def decide(self, tree: Tree) -> tuple[Tensor, Tensor]:
        bonus = tree.kernels.root_bonuses(tree.nodes, tree.edges, self._sigma())
        policy = (tree.root("prior").log() + torch.from_numpy(bonus)).softmax(1).nan_to_num()
        return _best_of_most_visited(tree, tree.noise + bonus), policy

    def _sigma(self) -> tuple[float, float, float]:
        return self.c_visit, self.c_scale, self.least_range


def gumbel_like(logits: Tensor) -> Tensor:
    """Noise with which the largest of float64 `logits` is a draw from their softmax."""
    return -torch.empty_like(logits).exponential_().clamp_min_(1e-300).log_()


@functools.cache
def _halving(count: int, simulations: int) -> np.ndarray:
    """For each simulation, the visits that the edge whose turn it is has had so far."""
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
