from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
import tree
from hypothesis import given
from hypothesis import strategies as st

from alfcore import nest
from alfcore.testing.strategies import Pair, nests, shapes
from tests.toys import assert_close

numbers = nests(st.integers())
tensors = nests(shapes.map(lambda shape: torch.randn(3, *shape))).filter(nest.flatten)


@given(nests(st.integers() | st.none() | st.text(max_size=2)))
def test_pack_undoes_flatten(value):
    assert repr(nest.pack_sequence_as(value, nest.flatten(value))) == repr(value)


@given(numbers)
def test_maps_agree_with_dm_tree(value):
    expected = tree.map_structure(lambda a, b: a - 2 * b, value, value)
    assert repr(nest.map_structure(lambda a, b: a - 2 * b, value, value)) == repr(expected)
    assert nest.fast_map_structure(lambda a: -a, value) == expected


@given(numbers)
def test_each_path_leads_to_its_leaf_and_sets_only_that(value):
    before = repr(value)
    for position, path in enumerate(
        nest.flatten(nest.map_structure_with_path(lambda p, _: p, value))
    ):
        expected = nest.flatten(value)
        assert nest.get_field(value, path) == expected[position]
        expected[position] = "new"
        assert nest.set_field(value, path, "new") == nest.pack_sequence_as(value, expected)
    assert repr(value) == before


@given(numbers)
def test_up_to_stops_at_the_shallow_leaves(value):
    deep = nest.map_structure(lambda leaf: [leaf, {"a": 1}], value)
    assert nest.flatten_up_to(value, deep) == [[leaf, {"a": 1}] for leaf in nest.flatten(value)]
    assert nest.map_structure_up_to(value, lambda part: part[0], deep) == value
    assert nest.prune_nest_like(deep, value) == deep


@given(numbers.filter(nest.flatten), st.data())
def test_a_mismatch_names_its_path(value, data):
    path, _ = data.draw(st.sampled_from(nest.flatten_with_path(value)))
    with pytest.raises(ValueError, match=f"at '{path}':" if path else "at the top level"):
        nest.map_structure(max, value, nest.set_field(value, path, [1]))


@given(tensors)
def test_stack_unstack_concatenate_and_index_agree(value):
    rows = nest.unstack(value)
    assert_close(nest.stack(rows), value)
    assert_close(rows[1], nest.index(value, 1))
    assert_close(
        nest.concatenate([nest.index(value, slice(1)), nest.index(value, slice(1, 3))]), value
    )


def test_leaves_are_ordered_by_key_and_by_field_and_dicts_pair_by_key():
    assert nest.flatten({"b": Pair(b=2, a=3), "a": None, "c": ()}) == [None, 2, 3]
    assert nest.map_structure(max, OrderedDict(b=1, a=5), {"a": 0, "b": 9}) == OrderedDict(b=9, a=5)
    assert nest.set_field(defaultdict(int, a=1), "a", 2)["other"] == 0
    with pytest.raises(ValueError, match=r"at 'x'.*\['a'\].*\['b'\]"):
        nest.assert_same_structure({"x": {"a": 1}}, {"x": {"b": 1}})
    with pytest.raises(ValueError, match="list of length 1, but got a tuple"):
        nest.assert_same_structure([1], (1,))
    with pytest.raises(ValueError, match="2 leaves, but got 1"):
        nest.pack_sequence_as([1, 2], [1])


def test_paths():
    assert nest.set_field([1, 2], 0, 9) == [9, 2]
    assert nest.get_field({"a.b": {"c": 1}, "a": {"d": 2}}, "a.b.c") == 1
    with pytest.raises(ValueError, match=r"no path 'a.y'.*\['a.x', 'b.0'\]"):
        nest.get_field({"a": {"x": 1}, "b": [2]}, "a.y")


def test_prune():
    assert nest.prune_nest_like([1, 3], [None, 1]) == [None, 3]
    assert nest.prune_nest_like({"a": 1, "b": {"c": 2, "d": 3}}, {"b": {"d": 0}}) == {"b": {"d": 3}}
    assert nest.prune_nest_like(Pair([1, 2], 3), Pair((), 0), value_to_match=()) == Pair((), 3)
    with pytest.raises(ValueError, match="'b.e'"):
        nest.prune_nest_like({"b": {"d": 1}}, {"b": {"e": 0}})


def test_where_chooses_whole_rows():
    chosen = nest.where(
        torch.tensor([True, False]), {"a": torch.ones(2, 2)}, {"a": torch.zeros(2, 2)}
    )
    assert chosen["a"].tolist() == [[1, 1], [0, 0]]
    rows = nest.where(torch.tensor([True, True]), torch.tensor([1, 2]), torch.zeros(2, 2))
    assert rows.tolist() == [[1, 1], [2, 2]]


def test_converters_pass_other_leaves_through():
    value = nest.array_to_tensor([np.arange(3)[::-1], np.float32(2), "text", None])
    assert (value[0].tolist(), value[1].dtype, value[2:]) == (
        [2, 1, 0],
        torch.float32,
        ["text", None],
    )
    assert nest.tensor_to_array([torch.ones(1, requires_grad=True), 5]) == [np.ones(1), 5]
    assert not nest.detach([torch.ones(1, requires_grad=True), 5])[0].requires_grad


def test_combiners():
    assert nest.transform_nest(Pair(1, 2), None, nest.NestSum()) == 3
    assert nest.NestMultiply()({"a": 3, "b": [4]}) == 12
    assert nest.NestConcat()({"b": torch.ones(1, 1), "a": torch.zeros(1, 2)}).tolist() == [
        [0, 0, 1]
    ]
