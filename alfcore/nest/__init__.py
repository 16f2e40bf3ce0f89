"""Nests: dicts, lists, tuples and named tuples of leaves, ordered as dm-tree orders them."""

from alfcore.nest.combiners import NestConcat, NestMultiply, NestSum
from alfcore.nest.fields import get_field, prune_nest_like, set_field, transform_nest
from alfcore.nest.structure import (
    Nest,
    assert_same_structure,
    fast_map_structure,
    flatten,
    flatten_up_to,
    flatten_with_path,
    is_nested,
    map_structure,
    map_structure_up_to,
    map_structure_with_path,
    pack_sequence_as,
)
from alfcore.nest.tensors import (
    array_to_tensor,
    concatenate,
    detach,
    index,
    stack,
    tensor_to_array,
    to_device,
    unstack,
    where,
)

__all__ = [
    "Nest",
    "NestConcat",
    "NestMultiply",
    "NestSum",
    "array_to_tensor",
    "assert_same_structure",
    "concatenate",
    "detach",
    "fast_map_structure",
    "flatten",
    "flatten_up_to",
    "flatten_with_path",
    "get_field",
    "index",
    "is_nested",
    "map_structure",
    "map_structure_up_to",
    "map_structure_with_path",
    "pack_sequence_as",
    "prune_nest_like",
    "set_field",
    "stack",
    "tensor_to_array",
    "to_device",
    "transform_nest",
    "unstack",
    "where",
]
