"""Where a search keeps the model's outputs.

With few trees, a call of torch costs more than the work that it does. So tensors on the CPU are
read and written through numpy's views of them, which is several times faster.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import packer
from alfcore.search.node import Node, check_node, predictions_of

# For each field of a node from prior_logits to player: the kernels' dtype, and the default.
_DTYPES = np.float64, np.float64, np.float64, np.bool_, np.bool_, np.int64
_DEFAULTS = np.nan, np.nan, 0.0, True, False, 0


class NodeStore:
    """The states and the edges' actions of `size` nodes in each of B trees, on their device.

    Attributes:
        predictions: The latest node's fields from `prior_logits` to `player`, for the kernels.
        offsets: `[B]`. Node n of tree b is at the place `offsets[b] + n` of `states` and `actions`.
    """

    def __init__(self, root: Node, size: int) -> None:
        check_node(root, root, "root")
        batch, width = root.prior_logits.shape
        by_edge, by_tree = (batch, width), (batch,)
        shapes = by_edge, by_tree, by_tree, by_edge, by_tree, by_tree
        forms = zip(shapes, _DTYPES, strict=True)
        self.predictions: tuple[np.ndarray, ...] = tuple(np.zeros(*form) for form in forms)
        self.states, self.actions = NestStore(root.state, size), NestStore(root.actions, size)
        self.offsets, self._root = np.arange(batch) * size, root

    def write(self, index: int, node: Node) -> None:
        """Set node `index` of every tree. The model's first node is checked, and stands for all."""
        if index == 1:
            check_node(node, self._root, "model's node")
        fields = zip(self.predictions, predictions_of(node), _DEFAULTS, strict=True)
        for array, given, default in fields:
            array[...] = given.numpy(force=True) if isinstance(given, Tensor) else default
        self.states.write(index, node.state)
        if self.actions.blocks:
            self.actions.write(index, node.actions)


class NestStore:
    """A nest of `[B, ...]` for each of N nodes.

    Attributes:
        blocks: For each leaf, `[B * N, ...]`. They are arrays if it `is_numpy`, and else tensors.
    """

    def __init__(self, example: Nest, size: int) -> None:
        leaves = nest.flatten(example)
        self._size, self._pack = size, packer(example)
        self._tensors = [leaf.new_zeros(len(leaf) * size, *leaf.shape[1:]) for leaf in leaves]
        self.is_numpy = all(map(fits_numpy, leaves))
        self.blocks: list[Any] = [x.numpy() if self.is_numpy else x for x in self._tensors]

    def write(self, index: int, values: Nest) -> None:
        leaves = (values,) if isinstance(values, Tensor) else nest.flatten(values)
        for block, leaf in zip(self.blocks, leaves, strict=True):
            block[index :: self._size] = leaf.numpy(force=True) if self.is_numpy else leaf.detach()

    def read(self, places: np.ndarray, edges: np.ndarray | None = None) -> Nest:
        """Copies of the entries at `places`, `[B]`. With `edges`, of one column of each entry."""
        if not self.is_numpy:
            given = [places] if edges is None else [places, edges]
            return self.at(*(torch.from_numpy(x).to(self.blocks[0].device) for x in given))
        arrays = [x.take(places, 0) if edges is None else x[places, edges] for x in self.blocks]
        return self._pack(map(torch.from_numpy, arrays))

    def at(self, *index: Any) -> Nest:
        return self._pack(tensor[index] for tensor in self._tensors)


def fits_numpy(tensor: Tensor) -> bool:
    """Whether numpy can view the tensor. Of the floats below 32 bits, it lacks most."""
    return tensor.is_cpu and (tensor.itemsize >= 4 or not tensor.is_floating_point())
