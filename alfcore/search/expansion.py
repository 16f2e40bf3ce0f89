"""Calling the model in each simulation of a search."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.search.node import Node
from alfcore.search.tree import Leaves, Tree

Model: TypeAlias = Callable[[Nest, Nest], Node]
"""From `[B, ...]` states and actions to the positions that follow."""


def expand_each(indices: Iterator[int], tree: Tree, leaves: Leaves, model: Model) -> None:
    """Store the model's output for `leaves` at each of `indices`, which rewrite the leaves."""
    store = tree.store
    is_numpy = tree.device.type == "cpu" and store.states.is_numpy and store.actions.is_numpy
    if is_numpy and hasattr(model, "bound"):  # as `alfcore.tracing.Compiled` has
        _expand_in_place(indices, tree, leaves, model.bound)
        return
    for index in indices:
        store.write(index, model(*tree.inputs(leaves)))


def _expand_in_place(
    indices: Iterator[int], tree: Tree, leaves: Leaves, bind: Callable[..., Callable[[], Node]]
) -> None:
    """Rerun the model on one set of tensors, so that later simulations only copy between arrays."""
    store, first, size = tree.store, next(indices), tree.simulations + 1
    state, action = tree.inputs(leaves)
    run = bind(state, action)
    store.write(first, node := run())

    states = _pairs(store.states.blocks, state)
    actions = _pairs(store.actions.blocks, action) if store.actions.blocks else []
    numbers = None if actions else action.numpy()
    kept = _pairs(store.states.blocks + store.actions.blocks, (node.state, node.actions))
    fields = zip(store.predictions, node[1:7], strict=True)
    predictions = [(array, given.numpy()) for array, given in fields if isinstance(given, Tensor)]
    for index in indices:
        places = leaves.parent + store.offsets
        for block, given in states:
            block.take(places, 0, given, "clip")  # the default mode would go through a buffer
        for block, given in actions:
            given[...] = block[places, leaves.edge]
        if numbers is not None:
            numbers[...] = leaves.edge
        run()
        for array, given in predictions:
            array[...] = given
        for block, given in kept:
            block[index::size] = given


def _pairs(blocks: list[np.ndarray], tensors: Nest) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each of a store's blocks, with a view of the tensor that it is copied to or from."""
    return list(zip(blocks, map(Tensor.numpy, nest.flatten(tensors)), strict=True))
