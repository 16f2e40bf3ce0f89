"""Planning over a model that is given as a callback."""

from alfcore.search.candidates import AllActions, logits_of_draws, sample_candidates
from alfcore.search.drawing import to_dot, to_text
from alfcore.search.node import Node
from alfcore.search.optimizers import CEM, MPPI, ActionOptimizer, RandomSearch
from alfcore.search.planning import Plan, Planner
from alfcore.search.selection import PUCT, Gumbel, Selection
from alfcore.search.simulation import SearchResult, mcts
from alfcore.search.tree import Edge, Leaves, Tree

__all__ = [
    "CEM",
    "MPPI",
    "PUCT",
    "ActionOptimizer",
    "AllActions",
    "Edge",
    "Gumbel",
    "Leaves",
    "Node",
    "Plan",
    "Planner",
    "RandomSearch",
    "SearchResult",
    "Selection",
    "Tree",
    "logits_of_draws",
    "mcts",
    "sample_candidates",
    "to_dot",
    "to_text",
]
