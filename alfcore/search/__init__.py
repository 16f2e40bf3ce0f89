"""Planning over a model that is given as a callback."""

from alfcore.search.candidates import AllActions, sample_candidates
from alfcore.search.drawing import to_dot, to_text
from alfcore.search.optimizers import CEM, ActionOptimizer, RandomSearch
from alfcore.search.selection import PUCT, Gumbel, Selection
from alfcore.search.simulation import Model, SearchResult, mcts
from alfcore.search.tree import Edge, Leaves, Node, Tree

__all__ = [
    "CEM",
    "PUCT",
    "ActionOptimizer",
    "AllActions",
    "Edge",
    "Gumbel",
    "Leaves",
    "Model",
    "Node",
    "RandomSearch",
    "SearchResult",
    "Selection",
    "Tree",
    "mcts",
    "sample_candidates",
    "to_dot",
    "to_text",
]
