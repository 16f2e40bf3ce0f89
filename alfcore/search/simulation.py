"""Monte Carlo tree search, as a function of a root and a model."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore.nest import Nest
from alfcore.options import Count, Fraction, NonNegative
from alfcore.options.checking import check_option
from alfcore.search.expansion import Model, expand_each, is_compiled
from alfcore.search.node import Node
from alfcore.search.selection import PUCT, Gumbel, Selection, fused_simulations, gumbel_like
from alfcore.search.tree import Leaves, Tree, first_edges


class SearchResult(NamedTuple):
    """What `mcts` chose at each root, and the trees that it grew.

    Attributes:
        action: The chosen action, `[B, ...]`.
        policy: The improved policy over the root's edges, `[B, A]`. All 0 for a terminated root.
        value: The Q-value of the best edge, `[B]`.
        tree: The search trees, for inspection.
    """

    action: Nest
    policy: Tensor
    value: Tensor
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
    """Run Monte Carlo tree search from B positions at once, and return a `SearchResult`.

    Args:
        root: The positions to search from.
        model: Maps states and actions, `[B, ...]`, to the `Node` that follows. It is called once in
            each simulation, and never on a terminated position unless that is a root. For a
            small model, `alfcore.training.compile_model` makes the search several times faster.
        simulations: The number of simulations in each tree.
        selection: `PUCT`, `Gumbel`, or your own `Selection`.
        gamma: The discount factor.
        explore: Add the selection rule's noise at the root.
        temperature: Above 0, draw the action in proportion to policy^(1 / temperature).

    Examples:
        >>> import torch
        >>> from alfcore.search import Node, mcts
        >>> root = Node(state=torch.zeros(1), prior_logits=torch.zeros(1, 3), value=torch.zeros(1))
        >>> def model(state, action):  # only action 2 is rewarded
        ...     return root._replace(reward=(action == 2).float(), terminated=torch.tensor([True]))
        >>> mcts(root, model, simulations=16).action
        tensor([2])
    """
    temperature = check_option("temperature", temperature, NonNegative)
    simulations = check_option("simulations", simulations, Count)
    tree = Tree(root, simulations, check_option("gamma", gamma, Fraction))
    selection.explore(tree, noisy=explore)
    _simulate(tree, model, selection)
    edge, policy = selection.decide(tree)
    best = tree.edges[np.arange(len(edge)), 0, edge.numpy()]
    value = torch.from_numpy(best["total"] / np.maximum(best["visits"], 1))
    if temperature:
        edge = (policy.log() + temperature * gumbel_like(policy)).argmax(1)
    if isinstance(root.terminated, Tensor):  # a terminated root has no edges, but may have a mask
        logits = root.prior_logits
        if isinstance(root.legal, Tensor):
            logits = logits.masked_fill(~root.legal.bool(), -math.inf)
        edge = torch.where(root.terminated.bool().cpu(), logits.argmax(1).cpu(), edge)
    action = tree.actions(Leaves(np.zeros(len(edge), np.int64), edge.numpy()))
    return SearchResult(action, policy.float().to(tree.device), value.float().to(tree.device), tree)


def _simulate(tree: Tree, model: Model, selection: Selection) -> None:
    if is_compiled(model):
        model.refresh()  # its weights may have changed since its last search
    if type(selection) is PUCT or type(selection) is Gumbel:  # a subclass may select otherwise
        leaves = first_edges(len(tree.nodes))
        expand_each(fused_simulations(selection, tree, leaves), tree, leaves, model)
        return
    for _ in range(tree.simulations):
        leaves = selection.select(tree)
        tree.expand(leaves, model(*tree.inputs(leaves)))
        tree.back_up(leaves)
