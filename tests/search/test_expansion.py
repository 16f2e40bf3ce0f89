"""The quick ways through a search, against its public steps."""

import contextlib
import gc
import math
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from alfcore.search import PUCT, Gumbel, Leaves, Node, Tree, mcts
from alfcore.seeding import seeded
from alfcore.training import CompileWarning, compile_model

both_rules = pytest.mark.parametrize("rule", [PUCT(), Gumbel()], ids=["puct", "gumbel"])


class Maze(nn.Module):
    """Tables over 40 places, with every field of a node. Looking them up rounds nothing."""

    def __init__(self, lists_actions=False):
        super().__init__()
        self.lists_actions = lists_actions
        with seeded(0):
            self.register_buffer("table", torch.randn(40, 10))

    def node(self, place):
        row = self.table[place]
        state = {"place": place, "seen": (row[:, :2],)}
        legal = (row[:, 5:8] > -1) | (torch.arange(3) == 0)
        facts = row[:, 3], row[:, 4], legal, row[:, 8] > 1.5, (row[:, 9] > 0).long()
        actions = {"stride": place[:, None] % 5 + torch.arange(3)} if self.lists_actions else ()
        return Node(state, row[:, :3], *facts, actions)

    def forward(self, state, action):
        stride = action["stride"] if self.lists_actions else action
        return self.node((3 * state["place"] + stride + (state["seen"][0][:, 1] > 0)) % 40)


def assert_as_by_steps(maze, model, rule, simulations=25):
    root = maze.node(torch.arange(12))
    with seeded(0):
        tree = mcts(root, model, simulations, rule, gamma=0.9, explore=True).tree
    with seeded(0):
        expected = Tree(root, simulations, 0.9)
        rule.explore(expected, noisy=True)
    for _ in range(simulations):
        leaves = rule.select(expected)
        expected.expand(leaves, maze(*expected.inputs(leaves)))
        expected.back_up(leaves)
    assert tree.size == expected.size
    assert np.array_equal(tree.nodes, expected.nodes)
    assert np.array_equal(tree.edges, expected.edges)
    for node in range(tree.size):
        torch.testing.assert_close(tree.state(5, node), expected.state(5, node))


@both_rules
@pytest.mark.parametrize("lists_actions", [False, True])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_it_grows_the_trees_of_the_public_steps(rule, lists_actions, compiled):
    maze = Maze(lists_actions)
    assert_as_by_steps(maze, compile_model(maze, maze) if compiled else maze, rule)


@pytest.mark.compiles
def test_a_compiled_model_runs_no_python_and_follows_its_weights(monkeypatch):
    maze = Maze()
    model = compile_model(maze, maze)
    assert_as_by_steps(maze, model, PUCT())
    maze.table.neg_()
    assert_as_by_steps(maze, model, PUCT())
    maze.table = maze.table.flip(0)
    assert_as_by_steps(maze, model, PUCT())
    root = maze.node(torch.arange(12))
    monkeypatch.setattr(torch, "arange", None)
    mcts(root, model, 3)


@pytest.mark.compiles
def test_a_model_whose_python_value_has_changed_runs_eagerly():
    maze, settings = Maze(), {"scale": 1.0}

    def scaled(state, action):
        node = maze(state, action)
        return node._replace(reward=settings["scale"] * node.reward)

    model, root = compile_model(scaled), maze.node(torch.arange(12))
    mcts(root, model, 5)
    settings["scale"] = -3.0
    with pytest.warns(CompileWarning, match="scale"):
        found = mcts(root, model, 9)
    assert np.array_equal(found.tree.edges, mcts(root, scaled, 9).tree.edges)


def counting(faulty_depth=-1, dtype=torch.int64):
    """A root and a model with one edge, whose state and reward are the depth."""

    def at(depth):
        value = torch.where(depth == faulty_depth, math.nan, 0.0)
        return Node(depth, torch.zeros(len(depth), 1), value, depth.float())

    return at(torch.zeros(2, dtype=dtype)), lambda depth, _: at(depth + 1)


@pytest.mark.parametrize("simulations", [4, 6])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_a_late_fault_is_named(simulations, compiled):
    root, model = counting(faulty_depth=4)
    with pytest.raises(ValueError, match="In tree 0, node 4 has a value"):
        mcts(root, compile_model(model) if compiled else model, simulations)


def test_a_state_may_have_a_dtype_that_numpy_lacks():
    tree = mcts(*counting(dtype=torch.bfloat16), 3).tree
    assert [tree.state(1, node).item() for node in range(4)] == [0, 1, 2, 3]


def test_a_field_that_a_node_leaves_out_is_not_that_of_the_node_before():
    root, model = counting()
    result = mcts(root, lambda s, a: model(s, a)._replace(reward=()) if s[0] else model(s, a), 3)
    assert result.value.tolist() == [1, 1]


def test_a_subclass_selects_in_its_own_way():
    @dataclass(frozen=True)
    class AlwaysLast(PUCT):
        def select(self, tree):
            return Leaves(np.zeros(1, np.int64), np.full(1, 2))

    root = Node((), torch.zeros(1, 3), torch.zeros(1))
    assert mcts(root, lambda *_: root, 5, AlwaysLast()).tree.root("visits").tolist() == [[0, 0, 5]]


@both_rules
@pytest.mark.parametrize(("raises_at", "faulty_depth"), [(-1, -1), (2, -1), (-1, 2)])
def test_the_kernel_lets_go_of_a_tree(rule, raises_at, faulty_depth, monkeypatch):
    arrays, explore = [], type(rule).explore

    def watching(self, tree, noisy):
        explore(self, tree, noisy=noisy)
        arrays.extend(map(weakref.ref, [tree.nodes, tree.edges, *tree.store.predictions]))

    monkeypatch.setattr(type(rule), "explore", watching)
    root, model = counting(faulty_depth)
    with contextlib.suppress(ZeroDivisionError, ValueError):
        mcts(root, lambda s, a: 1 / 0 if s[0] == raises_at else model(s, a), 5, rule)
    gc.collect()
    assert [array() is None for array in arrays] == [True] * 8
