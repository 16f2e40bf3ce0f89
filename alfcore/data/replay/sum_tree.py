"""A binary tree of sums in one array: node i has the children 2i and 2i + 1, and the root is 1."""

import numpy as np

from alfcore.data.replay.stores import Array
from alfcore.jit import jit


@jit()
def assign(tree: Array, slots: Array, masses: Array) -> None:
    """Set leaves. Sums are taken afresh, so that no rounding error builds up."""
    for index in range(len(slots)):
        node = len(tree) // 2 + slots[index]
        tree[node] = masses[index]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@jit()
def find(tree: Array, points: Array) -> Array:
    """For each point from 0 to the total, the leaf that covers it. That one's mass is above 0."""
    nodes, rest = np.ones(len(points), np.int64), points.copy()
    while nodes[0] < len(tree) // 2:  # level by level, so that the points' cache misses overlap
        for index in range(len(nodes)):
            left = 2 * nodes[index]
            goes_right = (rest[index] >= tree[left]) & (tree[left + 1] > 0)
            rest[index] -= tree[left] * goes_right
            nodes[index] = left + goes_right
    return nodes - len(tree) // 2
