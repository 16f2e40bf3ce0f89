"""Calling the model in each simulation of a search."""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeAlias, TypeGuard

import numpy as np
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.search.node import Node, predictions_of
from alfcore.search.store import NodeStore
from alfcore.search.tree import Leaves, Tree

Model: TypeAlias = Callable[[Nest, Nest], Node]
"""From `[B, ...]` states and actions to the positions that follow."""

_Pairs: TypeAlias = list[tuple[np.ndarray, np.ndarray]]
"""Arrays of a store, each with a view of the tensor that it is copied to or from."""


class CompiledModel(Protocol):
    """What a search uses of `alfcore.tracing.Compiled`, which lies in a layer above it."""

    def __call__(self, state: Nest, action: Nest, /) -> Node: ...

    def refresh(self) -> None: ...

    def bound(self, state: Nest, action: Nest, /) -> Callable[[], Node]: ...


def is_compiled(model: Model) -> TypeGuard[CompiledModel]:
    return hasattr(model, "bound") and hasattr(model, "refresh")


def expand_each(indices: Iterator[int], tree: Tree, leaves: Leaves, model: Model) -> None:
    """Store the model's output for `leaves` at each of `indices`, which rewrite the leaves."""
    store = tree.store
    is_numpy = tree.device.type == "cpu" and store.states.is_numpy and store.actions.is_numpy
    if is_numpy and is_compiled(model):
        _expand_in_place(indices, tree, leaves, model)
        return
    for index in indices:
        store.write(index, model(*tree.inputs(leaves)))


def _expand_in_place(
    indices: Iterator[int], tree: Tree, leaves: Leaves, model: CompiledModel
) -> None:
    """Rerun the model on one set of tensors, so that a simulation only copies between arrays."""
    store, size = tree.store, tree.simulations + 1
    state, action = tree.inputs(leaves)
    run = model.bound(state, action)
    states = _pairs(store.states.blocks, state)
    actions = _pairs(store.actions.blocks, action) if store.actions.blocks else []
    numbers = None if actions else action.numpy()
    latest, outputs = None, None
    for index in indices:
        places = leaves.parent + store.offsets
        for block, view in states:
            block.take(places, 0, view, "clip")  # the default mode would go through a buffer
        for block, view in actions:
            view[...] = block[places, leaves.edge]
        if numbers is not None:
            numbers[...] = leaves.edge
        node = run()
        if index == 1 or node is not latest:  # while the model runs eagerly, each node is new
            store.write(index, node)
            latest, outputs = node, None
            continue
        outputs = outputs or _outputs(store, node)
        predictions, kept = outputs
        for array, view in predictions:
            array[...] = view
        for block, view in kept:
            block[index::size] = view


def _outputs(store: NodeStore, node: Node) -> tuple[_Pairs, _Pairs]:
    """Views of a node's tensors: those that the kernels read, and those that the store keeps."""
    fields = zip(store.predictions, predictions_of(node), strict=True)
    predictions = [(array, _view(given)) for array, given in fields if isinstance(given, Tensor)]
    kept = _pairs(store.states.blocks + store.actions.blocks, (node.state, node.actions))
    return predictions, kept


def _pairs(blocks: list[np.ndarray], tensors: Nest) -> _Pairs:
    return list(zip(blocks, map(_view, nest.flatten(tensors)), strict=True))


def _view(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)  # on the CPU this only detaches
