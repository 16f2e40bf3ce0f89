"""What a model tells a tree search about a position, and the check of its form."""

from typing import Any, NamedTuple

from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path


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


def predictions_of(node: Node) -> tuple[Any, ...]:
    """The fields that the tree's kernels read."""
    return node.prior_logits, node.value, node.reward, node.legal, node.terminated, node.player


def check_node(node: Node, root: Node, name: str) -> None:
    """Check a node's shapes against the root's, as a copy into the tree would broadcast."""
    if not isinstance(node, Node):
        raise TypeError(f"The model must return a Node, but returned {node!r:.200}.")
    if isinstance(node.player, Tensor) != isinstance(root.player, Tensor):
        raise ValueError("Give player both in the root and in the model's nodes, or in neither.")
    by_edge = tuple(root.prior_logits.shape)
    for field, part, example in zip(Node._fields, node, root, strict=True):
        is_kept = field in ("state", "actions")
        if is_kept and part is not example:
            nest.assert_same_structure({field: example}, {field: part})
        lead = by_edge if field in ("prior_logits", "legal", "actions") else by_edge[:1]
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
