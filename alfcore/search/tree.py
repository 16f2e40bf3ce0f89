"""A batch of search trees, and the steps that grow them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path, packer


class Node(NamedTuple):
    """What a model says of B positions, each with A edges to choose from."""

    state: Nest
    """Any nest of `[B, ...]`. The model gets it back, with an action."""
    prior_logits: Tensor
    """`[B, A]`. An edge whose prior is 0 is never taken."""
    value: Tensor
    """`[B]`, for the player to move."""
    reward: Any = ()
    """`[B]`, of the move that led here, for the player who made it. By default 0."""
    legal: Any = ()
    """`[B, A]`, True where an edge may be taken. By default all may."""
    terminated: Any = ()
    """`[B]`. Such a position is worth 0, and has no edges."""
    player: Any = ()
    """`[B]`, who is to move. Values change sign where it changes."""
    actions: Nest = ()
    """The action of each edge, a nest of `[B, A, ...]`. By default it is the edge's number."""


class Leaves(NamedTuple):
    """For each tree, the edge at which a simulation ends: its child is new, or terminated."""

    parent: np.ndarray
    edge: np.ndarray


class Edge(NamedTuple):
    """One edge of one tree, for inspection."""

    action: Nest
    prior: float
    visits: int
    q: float
    """The mean return for the player who takes it. NaN until it is visited."""
    reward: float
    child: int | None
    terminated: bool


class Tree:
    """B trees that grow together. Node 0 is the root, and node n is that of simulation n.

    The statistics are on the CPU, and the model's states stay on their device.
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
        """These two are the selection rule's: one number for each root edge, and for each step."""
        self.size = 0
        self._rows = np.arange(batch)
        # The reward, legal, terminated and player of a node that leaves them out.
        self._absent = (
            np.zeros(batch, np.float32),
            np.ones((batch, width), bool),
            np.zeros(batch, bool),
            np.zeros(batch, np.int64),
        )
        self._example = {"state": root.state, "actions": root.actions}
        self._has_players = isinstance(root.player, Tensor)
        self._check(root, "root")
        self._states, self._actions = (
            _Store(part, simulations + 1) for part in (root.state, root.actions)
        )
        self.expand(Leaves(*np.zeros((2, batch), np.int64)), root)
        self.extremes = self.nodes["estimate"][:, :1].repeat(2, 1)
        """`[B, 2]`, the lowest and the highest Q seen so far."""

    def inputs(self, leaves: Leaves) -> tuple[Nest, Nest]:
        """The state and the action to call the model with, `[B, ...]`."""
        places = leaves.parent * len(self._rows) + self._rows
        return self._states.read(self._tensor(places)), self.actions(leaves)

    def actions(self, leaves: Leaves) -> Nest:
        """The action of each of these edges."""
        if not self._actions.leaves:
            return self._tensor(leaves.edge.copy())
        places = leaves.parent * len(self._rows) + self._rows
        return self._actions.read((self._tensor(places), self._tensor(leaves.edge)))

    def expand(self, leaves: Leaves, node: Node) -> None:
        """Write the model's answer into the next node of every tree, below the leaves."""
        if self.size > self.simulations:
            raise ValueError(f"The tree is full: it was made for {self.simulations} simulations.")
        if self.size == 1:
            self._check(node, "model's node")
        reward, legal, terminated, player = (
            given.numpy(force=True) if isinstance(given, Tensor) else absent
            for given, absent in zip(node[3:7], self._absent, strict=True)
        )
        logits, value = node.prior_logits.numpy(force=True), node.value.numpy(force=True)
        said = logits, legal, value, reward, terminated, player
        fault = self.kernels.attach(self.nodes, self.edges, self.size, *leaves, *said)
        if fault >= 0:
            row, kind = divmod(fault, len(self.kernels.FAULTS))
            where = f"node {self.size}" if self.size else "the root"
            raise ValueError(f"In tree {row}, {where} has {self.kernels.FAULTS[kind]}.")
        self._states.write(self.size, node.state)
        self._actions.write(self.size, node.actions)
        self.size += 1

    def back_up(self, leaves: Leaves) -> None:
        """Add the return through each leaf's child to all edges above it."""
        self.kernels.back_up(self.nodes, self.edges, self.extremes, *leaves, self.gamma)

    def root(self, field: str) -> Tensor:
        """The "prior", "visits" or "total" return of the root's edges, `[B, A]`, on the CPU."""
        return torch.from_numpy(self.edges[field][:, 0].copy())

    def children(self, row: int = 0, node: int = 0) -> list[Edge]:
        """The edges of one node that may be taken."""
        found = []
        for number, (prior, total, reward, visits, child) in enumerate(
            self.edges[row, node].tolist()
        ):
            if prior > 0:
                place = node * len(self._rows) + row, number
                action = self._actions.read(place) if self._actions.leaves else number
                q, ends = total / (visits or np.nan), child and self.nodes[row, child]["terminated"]
                found.append(Edge(action, prior, visits, q, reward, child or None, bool(ends)))
        return found

    def state(self, row: int = 0, node: int = 0) -> Nest:
        """The model's state at one node, without a batch dimension."""
        return self._states.read((node * len(self._rows) + row,))

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    def _check(self, node: Node, name: str) -> None:
        """The kernels check no index, and a copy would broadcast in silence."""
        if not isinstance(node, Node):
            raise TypeError(f"The model must return a Node, but returned {node!r:.200}.")
        if isinstance(node.player, Tensor) != self._has_players:
            raise ValueError(
                "Give player both in the root and in the model's nodes, or in neither."
            )
        kept, wide = {"state": node.state, "actions": node.actions}, self.noise.shape
        nest.assert_same_structure(self._example, kept)
        like = dict(nest.flatten_with_path(self._example))
        for path, leaf in nest.flatten_with_path(node):
            shape: Any = wide if path.startswith(("prior_logits", "legal", "actions")) else wide[:1]
            shape += tuple(np.shape(like[path])[len(shape) :]) if path in like else ()
            if not isinstance(leaf, Tensor) or leaf.shape != shape:
                got = f"has shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else "is none"
                raise ValueError(
                    f"The {join_path(name, path)} must be a tensor of shape {shape}, but {got}."
                )
            if path in like and leaf.dtype != like[path].dtype:
                raise ValueError(
                    f"The {join_path(name, path)} is {leaf.dtype}, but the root's is "
                    f"{like[path].dtype}."
                )


class _Store:
    """One nest of `[B, ...]` for each node, as `[N * B, ...]`."""

    def __init__(self, example: Nest, size: int) -> None:
        blocks = [leaf.new_zeros(size, *leaf.shape) for leaf in nest.flatten(example)]
        self.leaves = [block.flatten(0, 1) for block in blocks]
        self._slots, self._pack = [block.unbind() for block in blocks], packer(example)

    def write(self, index: int, values: Nest) -> None:
        if self._slots:
            for slots, leaf in zip(self._slots, nest.flatten(values), strict=True):
                slots[index].copy_(leaf.detach() if leaf.requires_grad else leaf)

    def read(self, places: Tensor | tuple[Any, ...]) -> Nest:
        if isinstance(places, Tensor):  # far faster than indexing
            return self._pack(leaf.index_select(0, places) for leaf in self.leaves)
        return self._pack(leaf[places] for leaf in self.leaves)
