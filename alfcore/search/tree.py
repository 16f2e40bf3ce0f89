"""A batch of search trees, and the steps that grow them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore.nest import Nest
from alfcore.search.node import Node
from alfcore.search.store import NodeStore


class Leaves(NamedTuple):
    """Where a simulation ends in each tree: a `parent` node and its `edge`, both `[B]` indices."""

    parent: np.ndarray
    edge: np.ndarray


def first_edges(batch: int) -> Leaves:
    """Edge 0 of each root, in new arrays that a kernel can write to."""
    return Leaves(np.zeros(batch, np.int64), np.zeros(batch, np.int64))


class Edge(NamedTuple):
    """The statistics of one edge of one search tree, for inspection.

    `q` is the mean return for the player who takes the edge, and `child` is the number of the node
    that it leads to. Until the edge is visited they are NaN and `None`.
    """

    action: Nest
    prior: float
    visits: int
    q: float
    reward: float
    child: int | None
    terminated: bool


class Tree:
    """A batch of B search trees that grow together, as `mcts` builds them.

    Node 0 is `root`, and simulation n adds node n, up to `simulations`. Returns are discounted by
    `gamma`. The statistics are on the CPU, and the model's states stay on their device.
    """

    def __init__(self, root: Node, simulations: int, gamma: float = 1.0) -> None:
        from alfcore.search import kernels  # numba is slow to import

        if not isinstance(root, Node) or np.ndim(root.prior_logits) != 2:
            raise ValueError(
                f"The root must be a Node with [B, A] prior_logits, not {root!r:.200}."
            )
        self.kernels, self.simulations, self.gamma = kernels, simulations, float(gamma)
        self.device, (batch, width) = root.prior_logits.device, root.prior_logits.shape
        self.nodes = np.zeros((batch, simulations + 1), kernels.NODE)
        self.edges = np.zeros((batch, simulations + 1, width), kernels.EDGE)
        self.noise = np.zeros((batch, width))
        self.plan = np.zeros((0, batch), np.int64)
        """The selection rule's scratch space: `noise` by root edge, and `plan` by simulation."""
        self.size = 0
        self._on_cpu = root.prior_logits.is_cpu
        self.store = NodeStore(root, simulations + 1)
        self.expand(first_edges(batch), root)
        self.extremes = self.nodes["estimate"][:, :1].repeat(2, 1)
        """`[B, 2]`, the lowest and the highest Q seen so far."""

    def inputs(self, leaves: Leaves) -> tuple[Nest, Nest]:
        """Return the states and actions, `[B, ...]`, with which the model expands `leaves`."""
        return self.store.states.read(leaves.parent + self.store.offsets), self.actions(leaves)

    def actions(self, leaves: Leaves) -> Nest:
        """Return the action of each edge in `leaves`, `[B, ...]`."""
        if not self.store.actions.blocks:
            numbers = torch.from_numpy(leaves.edge.copy())
            return numbers if self._on_cpu else numbers.to(self.device)
        return self.store.actions.read(leaves.parent + self.store.offsets, leaves.edge)

    def expand(self, leaves: Leaves, node: Node) -> None:
        """Add the model's output `node` as the child of each edge in `leaves` that has none."""
        if self.size > self.simulations:
            raise ValueError(f"The tree is full: it was made for {self.simulations} simulations.")
        self.store.write(self.size, node)
        predictions = self.store.predictions
        if fault := self.kernels.attach(self.nodes, self.edges, self.size, *leaves, *predictions):
            raise self.kernels.error_for(fault, self.size)
        self.size += 1

    def back_up(self, leaves: Leaves) -> None:
        """Propagate the value of each leaf's child up to the root, updating visits and returns."""
        self.kernels.back_up(self.nodes, self.edges, self.extremes, *leaves, self.gamma)

    def root(self, field: str) -> Tensor:
        """Return the root edges' "prior", "visits" or "total" return, `[B, A]`, on the CPU."""
        return torch.from_numpy(self.edges[field][:, 0].copy())

    def children(self, row: int = 0, node: int = 0) -> list[Edge]:
        """Return the legal edges of node number `node` in tree number `row`."""
        found = []
        for number, (prior, total, reward, visits, child) in enumerate(
            self.edges[row, node].tolist()
        ):
            if prior > 0:
                place = self.store.offsets[row] + node, number
                action = self.store.actions.at(*place) if self.store.actions.blocks else number
                q, ends = total / (visits or np.nan), child and self.nodes[row, child]["terminated"]
                found.append(Edge(action, prior, visits, q, reward, child or None, bool(ends)))
        return found

    def state(self, row: int = 0, node: int = 0) -> Nest:
        """Return the model's state at one node of tree number `row`, without a batch dimension."""
        return self.store.states.at(self.store.offsets[row] + node)
