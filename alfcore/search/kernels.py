"""The loops over search trees. `nodes` is `[B, N]` of `NODE`, and `edges` `[B, N, A]` of `EDGE`."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from alfcore.jit import jit

Array: TypeAlias = Any
Sigma: TypeAlias = tuple[float, float, float]
"""`c_visit`, `c_scale` and `least_range` of `Gumbel`."""
Growth: TypeAlias = tuple[Array, Array, Array, Array, Array, tuple[Array, ...], float, Array]
"""`nodes`, `edges`, `extremes`, `parents`, `chosen`, the store's `predictions`, `gamma`, and two
integers that get the fault and the index of the latest node."""

NODE = np.dtype(
    [
        ("estimate", "f8"),  # the model's value, for the player to move
        ("total", "f8"),  # the estimate plus the return of each simulation through the node
        ("visits", "i4"),
        ("player", "i4"),
        ("parent", "i4"),
        ("edge", "i4"),  # of the parent
        ("terminated", "?"),
    ],
    align=True,
)
EDGE = np.dtype(
    [
        ("prior", "f8"),  # 0 where the edge must not be taken
        ("total", "f8"),  # of the returns, for the player who takes the edge
        ("reward", "f8"),
        ("visits", "i4"),
        ("child", "i4"),  # 0 until there is one
    ]
)
FAULTS = ("a value or reward that is not finite", "NaN or +inf prior_logits", "no legal action")


def error_for(fault: int, index: int) -> ValueError:
    """The error for what `attach` returned on node `index`."""
    row, kind = divmod(fault - 1, len(FAULTS))
    where = f"node {index}" if index else "the root"
    return ValueError(f"In tree {row}, {where} has {FAULTS[kind]}.")


@jit()
def simulate_by_puct(growth: Growth, bounds: Array, c_init: float, c_base: float) -> Iterator[int]:
    """All simulations of a search, up to a faulty node.

    After each descent it yields the index of the node that the model must now predict. A generator
    takes its arguments only once, and taking them costs more than a simulation of one tree does.
    """
    nodes, edges, _, parents, chosen = growth[:5]
    for index in range(1, nodes.shape[1]):
        descend_by_puct(nodes, edges, parents, chosen, bounds, c_init, c_base)
        yield index
        if not _grow(growth, index):
            return


@jit()
def simulate_by_gumbel(growth: Growth, noise: Array, plan: Array, sigma: Sigma) -> Iterator[int]:
    """As `simulate_by_puct`."""
    nodes, edges, _, parents, chosen = growth[:5]
    for index in range(1, nodes.shape[1]):
        descend_by_gumbel(nodes, edges, parents, chosen, noise, plan[index - 1], sigma)
        yield index
        if not _grow(growth, index):
            return


@jit()
def _grow(growth: Growth, index: int) -> bool:
    """Attach the predicted node and back its value up. Returns whether the node was sound."""
    nodes, edges, extremes, parents, chosen, predictions, gamma, outcome = growth
    fault = attach(nodes, edges, index, parents, chosen, *predictions)
    back_up(nodes, edges, extremes, parents, chosen, gamma)
    outcome[0], outcome[1] = fault, index
    return not fault


@jit()
def attach(
    nodes: Array,
    edges: Array,
    index: int,
    parents: Array,
    chosen: Array,
    logits: Array,
    value: Array,
    reward: Array,
    legal: Array,
    terminated: Array,
    player: Array,
) -> int:
    """Make node `index` the child of each chosen edge that has none.

    Returns 0, or `tree * len(FAULTS) + fault`, where faults count from 1.
    """
    for b in range(len(nodes)):
        edge, node = edges[b, parents[b], chosen[b]], nodes[b, index]
        if index and (edge.child or nodes[b, 0].terminated):
            continue
        node.estimate = node.total = 0.0 if terminated[b] else value[b]
        node.visits, node.player, node.terminated = index == 0, player[b], terminated[b]
        if index:
            node.parent, node.edge = parents[b], chosen[b]
            node.total, edge.child, edge.reward = 0.0, index, reward[b]
        if not math.isfinite(node.estimate + edge.reward):
            return b * len(FAULTS) + 1
        fault = 0 if terminated[b] else _set_priors(edges[b, index], logits[b], legal[b])
        if fault:
            return b * len(FAULTS) + fault
    return 0


@jit()
def _set_priors(edges: Array, logits: Array, legal: Array) -> int:
    highest, total = -math.inf, 0.0
    for a in range(len(edges)):
        if legal[a]:
            if not logits[a] < math.inf:
                return 2
            highest = max(highest, logits[a])
    if highest == -math.inf:
        return 3
    for a in range(len(edges)):
        edges[a].prior = math.exp(logits[a] - highest) if legal[a] else 0.0
        total += edges[a].prior
    for a in range(len(edges)):
        edges[a].prior /= total
    return 0


@jit()
def back_up(
    nodes: Array, edges: Array, extremes: Array, parents: Array, chosen: Array, gamma: float
) -> None:
    for b in range(len(nodes)):
        index = edges[b, parents[b], chosen[b]].child
        if not index:
            continue
        node = nodes[b, index]
        value = node.estimate
        node.total += value
        node.visits += 1
        while index:
            parent, edge = nodes[b, node.parent], edges[b, node.parent, node.edge]
            value = edge.reward + gamma * (value if node.player == parent.player else -value)
            edge.total += value
            edge.visits += 1
            parent.total += value
            parent.visits += 1
            extremes[b, 0] = min(extremes[b, 0], edge.total / edge.visits)
            extremes[b, 1] = max(extremes[b, 1], edge.total / edge.visits)
            index, node = node.parent, parent


@jit()
def descend_by_puct(
    nodes: Array,
    edges: Array,
    parents: Array,
    chosen: Array,
    bounds: Array,
    c_init: float,
    c_base: float,
) -> None:
    """Write the node and the edge at which each descent ends to `parents` and `chosen`."""
    for b in range(len(nodes)):
        scale = 1 / max(bounds[b, 1] - bounds[b, 0], 1e-8)
        parents[b] = chosen[b] = index = 0
        while not nodes[b, index].terminated:
            node, best = nodes[b, index], -math.inf
            weight = math.sqrt(node.visits) * (c_init + math.log1p((node.visits + 1) / c_base))
            for a, edge in enumerate(edges[b, index]):
                q = edge.total / edge.visits if edge.visits else node.total / node.visits
                q = min(max((q - bounds[b, 0]) * scale, 0.0), 1.0)
                score = q + weight * edge.prior / (edge.visits + 1)
                if edge.prior > 0 and score > best:
                    best, chosen[b] = score, a
            parents[b], index = index, edges[b, index, chosen[b]].child
            if not index:
                break


@jit()
def descend_by_gumbel(
    nodes: Array,
    edges: Array,
    parents: Array,
    chosen: Array,
    noise: Array,
    due: Array,
    sigma: Sigma,
) -> None:
    """As `descend_by_puct`. At the root, the choice is among the edges with `due[b]` visits."""
    bonus = np.empty(edges.shape[2])
    for b in range(len(nodes)):
        parents[b] = chosen[b] = index = 0
        while not nodes[b, index].terminated:
            node, own, best = nodes[b, index], edges[b, index], -math.inf
            _set_bonus(bonus, node, own, sigma)
            if index:
                _improve(bonus, own)
            for a, edge in enumerate(own):
                if edge.prior > 0 and (index or edge.visits == due[b]):
                    score = bonus[a] + (-edge.visits / node.visits if index else noise[b, a])
                    if score > best:
                        best, chosen[b] = score, a
            parents[b], index = index, own[chosen[b]].child
            if not index:
                break


@jit()
def root_bonuses(nodes: Array, edges: Array, sigma: Sigma) -> Array:
    bonuses = np.zeros((len(nodes), edges.shape[2]))
    for b in range(len(nodes)):
        _set_bonus(bonuses[b], nodes[b, 0], edges[b, 0], sigma)
    return bonuses


@jit(inline="always")
def _set_bonus(bonus: Array, node: Any, edges: Array, sigma: Sigma) -> None:
    """sigma(completed Q) of Danihelka et al. (2022), less its maximum."""
    c_visit, c_scale, least_range = sigma
    most, mass, weighted = 0, 1e-300, 0.0
    for a, edge in enumerate(edges):
        if edge.visits:
            bonus[a] = edge.total / edge.visits
            most, mass = max(most, edge.visits), mass + edge.prior
            weighted += edge.prior * bonus[a]
    mixed = (node.estimate + (node.visits - 1) * weighted / mass) / max(node.visits, 1)
    low = high = mixed
    for a, edge in enumerate(edges):
        bonus[a] = bonus[a] if edge.visits else mixed
        low, high = min(low, bonus[a]), max(high, bonus[a])
    scale = (c_visit + most) * c_scale / max(high - low, least_range)
    for a in range(len(edges)):
        bonus[a] = (bonus[a] - high) * scale


@jit(inline="always")
def _improve(bonus: Array, edges: Array) -> None:
    """Turn the bonuses into softmax(log prior + bonus)."""
    total = 1e-300
    for a, edge in enumerate(edges):
        bonus[a] = edge.prior * math.exp(bonus[a])
        total += bonus[a]
    for a in range(len(edges)):
        bonus[a] /= total
