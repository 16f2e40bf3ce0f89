"""Monte Carlo tree search, as a function of a root and a model."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from alfcore.nest import Nest
from alfcore.options import Count, Fraction, NonNegative, check_option
from alfcore.search.selection import PUCT, Selection, gumbel_like
from alfcore.search.tree import Leaves, Node, Tree

Model: TypeAlias = Callable[[Nest, Nest], Node]
"""From `[B, ...]` states and actions to the positions that follow."""


class SearchResult(NamedTuple):
    """What `mcts` chose at each root, and the tree that it grew."""

    action: Nest
    """`[B, ...]`."""
    policy: Tensor
    """`[B, A]`, the improved policy over the root's edges. All 0 for a terminated root."""
    value: Tensor
    """`[B]`, the Q of the best edge."""
    tree: Tree


@torch.no_grad()
def mcts(
    root: Node,
    model: Model,
    simulations: int,
    selection: Selection = PUCT(),  # noqa: B008
    *,
    gamma: float = 1.0,
    explore: bool = False,
    temperature: float = 0.0,
) -> SearchResult:
    """Search B positions at once. Each simulation calls `model` once, for all of them.

    Args:
        root: The positions.
        model: It is never called on a terminated position, unless that is a root.
        simulations: For each tree.
        selection: `PUCT`, `Gumbel`, or a rule of your own.
        gamma: The discount factor.
        explore: Add the rule's noise at the root.
        temperature: Above 0, draw the action in proportion to policy^(1 / temperature).
    """
    temperature = check_option("temperature", temperature, NonNegative)
    simulations = check_option("simulations", simulations, Count)
    tree = Tree(root, simulations, check_option("gamma", gamma, Fraction))
    selection.explore(tree, noisy=explore)
    for _ in range(simulations):
        leaves = selection.select(tree)
        tree.expand(leaves, model(*tree.inputs(leaves)))
        tree.back_up(leaves)
    edge, policy = selection.decide(tree)
    best = tree.edges[np.arange(len(edge)), 0, edge.numpy()]
    value = torch.from_numpy(best["total"] / np.maximum(best["visits"], 1))
    if temperature:
        edge = (policy.log() + temperature * gumbel_like(policy)).argmax(1)
    if isinstance(root.terminated, Tensor):  # it has no edges, but may still have a mask
        logits = root.prior_logits
        if isinstance(root.legal, Tensor):
            logits = logits.masked_fill(~root.legal.bool(), -math.inf)
        edge = torch.where(root.terminated.bool().cpu(), logits.argmax(1).cpu(), edge)
    action = tree.actions(Leaves(np.zeros(len(edge), np.int64), edge.numpy()))
    return SearchResult(action, policy.float().to(tree.device), value.float().to(tree.device), tree)
