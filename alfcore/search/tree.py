"""A batch of search trees, and the steps that grow them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path, packer


class Node(NamedTuple):
    """A model's output for B positions in a tree search, each with A edges to choose from.

    Attributes:
        state: Any nest of `[B, ...]`. The search passes it back to the model with an action.
        prior_logits: The policy's logits, `[B, A]`. An edge whose prior is 0 is never taken.
        value: The estimated value for the player to move, `[B]`.
        reward: The reward of the move that led here, for its player, `[B]`. By default 0.
        legal: True where an edge may be taken, `[B, A]`. By default all may.
        terminated: True where the episode is over, `[B]`. Such a position has value 0 and no edges.
        player: Who is to move, `[B]`. Values change sign where the player changes.
        actions: The action of each edge, a nest of `[B, A, ...]`. By default, the edge's number.
    """

    state: Nest
    prior_logits: Tensor
    value: Tensor
    reward: Any = ()
    legal: Any = ()
    terminated: Any = ()
    player: Any = ()
    actions: Nest = ()


class Leaves(NamedTuple):
    """Where a simulation ends in each tree: a `parent` node and its `edge`, both `[B]` indices."""

    parent: np.ndarray
    edge: np.ndarray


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
        self._offsets = np.arange(batch) * (simulations + 1)
        # The fields of a node from prior_logits to player, where it may leave them out.
        self._absent = (
            None,
            None,
            np.zeros(batch, np.float32),
            np.ones((batch, width), bool),
            np.zeros(batch, bool),
            np.zeros(batch, np.int64),
        )
        self._root = root
        self._check(root, "root")
        self._states, self._actions = (
            _Store(part, simulations + 1) for part in (root.state, root.actions)
        )
        self.expand(Leaves(*np.zeros((2, batch), np.int64)), root)
        self.extremes = self.nodes["estimate"][:, :1].repeat(2, 1)
        """`[B, 2]`, the lowest and the highest Q seen so far."""

    def inputs(self, leaves: Leaves) -> tuple[Nest, Nest]:
        """Return the states and actions, `[B, ...]`, with which the model expands `leaves`."""
        return self._states.read(self._tensor(leaves.parent + self._offsets)), self.actions(leaves)

    def actions(self, leaves: Leaves) -> Nest:
        """Return the action of each edge in `leaves`, `[B, ...]`."""
        if not self._actions.leaves:
            return self._tensor(leaves.edge.copy())
        places = leaves.parent + self._offsets
        return self._actions.read((self._tensor(places), self._tensor(leaves.edge)))

    def expand(self, leaves: Leaves, node: Node) -> None:
        """Add the model's output `node` as the child of each edge in `leaves` that has none."""
        if self.size > self.simulations:
            raise ValueError(f"The tree is full: it was made for {self.simulations} simulations.")
        if self.size == 1:
            self._check(node, "model's node")
        said = [
            given.numpy(force=True) if absent is None or isinstance(given, Tensor) else absent
            for given, absent in zip(node[1:7], self._absent, strict=True)
        ]
        fault = self.kernels.attach(self.nodes, self.edges, self.size, *leaves, *said)
        if fault >= 0:
            row, kind = divmod(fault, len(self.kernels.FAULTS))
            where = f"node {self.size}" if self.size else "the root"
            raise ValueError(f"In tree {row}, {where} has {self.kernels.FAULTS[kind]}.")
        self._states.write(self.size, node.state)
        self._actions.write(self.size, node.actions)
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
                place = self._offsets[row] + node, number
                action = self._actions.read(place) if self._actions.leaves else number
                q, ends = total / (visits or np.nan), child and self.nodes[row, child]["terminated"]
                found.append(Edge(action, prior, visits, q, reward, child or None, bool(ends)))
        return found

    def state(self, row: int = 0, node: int = 0) -> Nest:
        """Return the model's state at one node of tree number `row`, without a batch dimension."""
        return self._states.read((self._offsets[row] + node,))

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._on_cpu else tensor.to(self.device)

    def _check(self, node: Node, name: str) -> None:
        """Check a node's shapes, as the kernels check no index and a copy would broadcast."""
        if not isinstance(node, Node):
            raise TypeError(f"The model must return a Node, but returned {node!r:.200}.")
        if isinstance(node.player, Tensor) != isinstance(self._root.player, Tensor):
            raise ValueError(
                "Give player both in the root and in the model's nodes, or in neither."
            )
        for field, part, example in zip(Node._fields, node, self._root, strict=True):
            is_kept = field in ("state", "actions")
            if is_kept and part is not example:
                nest.assert_same_structure({field: example}, {field: part})
            lead = self.noise.shape[: 2 if field in ("prior_logits", "legal", "actions") else 1]
            likes = nest.flatten(example) if is_kept else ()
            for index, leaf in enumerate(nest.flatten(part)):
                like = likes[index] if is_kept else None
                if fault := _fault(leaf, lead, like):
                    path = join_path(name, field, nest.flatten_with_path(part)[index][0])
                    raise ValueError(f"The {path} {fault}.")


def _fault(leaf: Any, lead: tuple[int, ...], like: Any) -> str | None:
    """How a leaf differs from a tensor whose shape is `lead`, and then that of the root's."""
    shape = lead + tuple(getattr(like, "shape", ())[len(lead) :])
    if not isinstance(leaf, Tensor) or leaf.shape != shape:
        got = f"has shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else "is none"
        return f"must be a tensor of shape {shape}, but {got}"
    if like is not None and leaf.dtype != like.dtype:
        return f"is {leaf.dtype}, but the root's is {like.dtype}"
    return None


class _Store:
    """One nest of `[B, ...]` for each node, as `[B * N, ...]`."""

    def __init__(self, example: Nest, size: int) -> None:
        blocks = [x.new_zeros(len(x), size, *x.shape[1:]) for x in nest.flatten(example)]
        self.leaves = [block.flatten(0, 1) for block in blocks]
        self._slots, self._pack = [block.unbind(1) for block in blocks], packer(example)

    def write(self, index: int, values: Nest) -> None:
        if self._slots:
            leaves = (values,) if isinstance(values, Tensor) else nest.flatten(values)
            for slots, leaf in zip(self._slots, leaves, strict=True):
                slots[index].copy_(leaf.detach() if leaf.requires_grad else leaf)

    def read(self, places: Tensor | tuple[Any, ...]) -> Nest:
        if isinstance(places, Tensor):  # far faster than indexing
            return self._pack(iter([leaf.index_select(0, places) for leaf in self.leaves]))
        return self._pack(leaf[places] for leaf in self.leaves)
