"""Pictures of one search tree. They show the edges that were visited, the most visited first."""

import json
from collections.abc import Iterator

import numpy as np

from alfcore import nest
from alfcore.search.tree import Edge, Tree


def to_text(tree: Tree, row: int = 0, depth: int = 2) -> str:
    """Return the visited edges of tree number `row` as indented lines, `depth` levels deep."""
    return "\n".join("  " * level + _label(edge) for level, _, edge in _walk(tree, row, depth))


def to_dot(tree: Tree, row: int = 0, depth: int = 2) -> str:
    """Return the visited edges of tree number `row` as Graphviz source, `depth` levels deep."""
    lines = ["digraph {", "  node [shape=box]", '  0 [label="root"]']
    for _, parent, edge in _walk(tree, row, depth):
        lines += [f"  {edge.child} [label={json.dumps(_label(edge), ensure_ascii=False)}]"]
        lines += [f"  {parent} -> {edge.child}"]
    return "\n".join([*lines, "}"])


def _walk(
    tree: Tree, row: int, depth: int, node: int = 0, level: int = 0
) -> Iterator[tuple[int, int, Edge]]:
    if level < depth:
        for edge in sorted(tree.children(row, node), key=lambda edge: -edge.visits):
            if edge.child:
                yield level, node, edge
                yield from _walk(tree, row, depth, edge.child, level + 1)


def _label(edge: Edge) -> str:
    arrays = nest.map_structure(np.asarray, nest.tensor_to_array(edge.action))
    action = nest.map_structure(
        lambda leaf: (leaf.astype(float).round(2) if leaf.dtype.kind == "f" else leaf).tolist(),
        arrays,
    )
    figures = f"visits {edge.visits}, Q {edge.q:.3g}, prior {edge.prior:.2g}"
    return f"{action}: {figures}{', ends' * edge.terminated}"
