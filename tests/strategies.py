"""Hypothesis strategies for nests, specs and Gymnasium spaces."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import strategies as st

from alfcore.specs import BoundedTensorSpec, TensorSpec


class Pair(NamedTuple):
    b: Any
    a: Any


keys = st.sampled_from(["b", "a", "z", "left", "x1"])
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


def nests(leaves):
    def containers(items):
        lists = st.lists(items, max_size=3)
        return (
            lists | lists.map(tuple) | st.dictionaries(keys, items) | st.builds(Pair, items, items)
        )

    return st.recursive(leaves, containers, max_leaves=8)


@st.composite
def bounds(draw, shape, lows, widths):
    shape = draw(st.sampled_from([(), shape]))
    size = int(np.prod(shape))
    low, width = (
        np.reshape(draw(st.lists(s, min_size=size, max_size=size)), shape) for s in (lows, widths)
    )
    with np.errstate(invalid="ignore"):
        return low, np.where(np.isinf(low), width, low + width)


FLOAT_LOWS = st.sampled_from([-np.inf, -1.0, -0.1, 0.0, 1000.3])
FLOAT_WIDTHS = st.sampled_from([0.0, 0.2, 7.0, np.inf])


@st.composite
def specs(draw):
    shape = draw(shapes)
    dtype = draw(
        st.sampled_from(
            [torch.float32, torch.float64, torch.int64, torch.int8, torch.uint8, torch.bool]
        )
    )
    if draw(st.booleans()):
        return TensorSpec(shape, dtype)
    if dtype.is_floating_point:
        return BoundedTensorSpec(shape, dtype, *draw(bounds(shape, FLOAT_LOWS, FLOAT_WIDTHS)))
    if dtype == torch.bool:
        return BoundedTensorSpec(shape, dtype)
    lows = st.integers(-3 if dtype.is_signed else 0, 3)
    return BoundedTensorSpec(shape, dtype, *draw(bounds(shape, lows, st.integers(0, 5))))


@st.composite
def leaf_spaces(draw):
    shape, kind = draw(shapes), draw(st.integers(0, 4))
    if kind == 0:
        return spaces.Discrete(draw(st.integers(1, 5)), start=draw(st.integers(-2, 2)))
    if kind == 1:
        return spaces.MultiBinary(shape or 2)
    shape = shape or ((2,) if kind == 2 else ())
    if kind == 4:
        dtype = draw(st.sampled_from([np.float32, np.float64]))
        low, high = draw(bounds(shape, FLOAT_LOWS, FLOAT_WIDTHS.filter(bool)))
        return spaces.Box(*(np.full(shape, b, dtype) for b in (low, high)), shape, dtype)
    low, high = (
        np.full(shape, b) for b in draw(bounds(shape, st.integers(0, 3), st.integers(0, 4)))
    )
    if kind == 2:
        return spaces.MultiDiscrete(high - low + 1, start=low - 2)
    dtype = draw(st.sampled_from([np.uint8, np.int32]))
    return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype)


def _space_containers(items):
    pairs = st.dictionaries(keys, items, min_size=1, max_size=3).map(lambda d: list(d.items()))
    return pairs.map(spaces.Dict) | st.lists(items, min_size=1, max_size=3).map(spaces.Tuple)


gym_spaces = st.recursive(leaf_spaces(), _space_containers, max_leaves=4)
