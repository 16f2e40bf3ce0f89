"""Hypothesis strategies for specs, their values, and Gymnasium spaces."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from alfcore import nest
from alfcore.extras import require
from alfcore.nest import Nest
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.specs.padded import with_random_sizes
from alfcore.specs.tensor_spec import Dims

st = require("hypothesis.strategies", "testing")

__all__ = ["gym_spaces", "nests", "shapes", "tensor_specs", "values"]

_KEYS = st.sampled_from(["b", "a", "z", "left", "x1"])
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int8, torch.uint8, torch.bool)
_FLOAT_LOWS = st.sampled_from([-np.inf, -1.0, -0.1, 0.0, 1000.3])
_FLOAT_WIDTHS = st.sampled_from([0.0, 0.2, 7.0, np.inf])


class Pair(NamedTuple):
    b: Any
    a: Any


def nests(leaves: Any, max_leaves: int = 8) -> Any:
    """Return a Hypothesis strategy for nests of up to `max_leaves` draws from `leaves`.

    The nests are dicts, lists, tuples and named tuples, including empty ones and bare leaves.
    """

    def containers(items: Any) -> Any:
        lists = st.lists(items, max_size=3)
        return (
            lists | lists.map(tuple) | st.dictionaries(_KEYS, items) | st.builds(Pair, items, items)
        )

    return st.recursive(leaves, containers, max_leaves=max_leaves)


def tensor_specs(dtypes: tuple[torch.dtype, ...] = _DTYPES) -> Any:
    """Return a Hypothesis strategy for small specs of the given dtypes, with or without bounds."""

    def spec(draw: Any) -> TensorSpec:
        shape, dtype = draw(shapes), draw(st.sampled_from(dtypes))
        if draw(st.booleans()):
            return TensorSpec(shape, dtype)
        if dtype == torch.bool:
            return BoundedTensorSpec(shape, dtype)
        ranges = st.integers(-3 if dtype.is_signed else 0, 3), st.integers(0, 5)
        ranges = (_FLOAT_LOWS, _FLOAT_WIDTHS) if dtype.is_floating_point else ranges
        return BoundedTensorSpec(shape, dtype, *_bounds(draw, shape, *ranges))

    return st.composite(spec)()


def values(spec: Nest, batch_size: Dims = ()) -> Any:
    """Return a Hypothesis strategy for finite tensors that obey `spec`, some of them on a bound."""

    def value(draw: Any) -> Nest:
        noise = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))

        def leaf(one: TensorSpec) -> torch.Tensor:
            drawn = one.sample(batch_size, noise)
            if not (isinstance(one, BoundedTensorSpec) and one.is_finite):
                return drawn
            edge = draw(st.sampled_from([None, None, one.minimum, one.maximum]))
            return drawn if edge is None else torch.tensor(edge).expand_as(drawn).clone()

        return with_random_sizes(nest.map_structure(leaf, spec), spec, noise)

    return st.composite(value)()


def gym_spaces(max_leaves: int = 4) -> Any:
    """Return a Hypothesis strategy for nested Gymnasium spaces of up to `max_leaves` leaves."""

    def containers(items: Any) -> Any:
        pairs = st.dictionaries(_KEYS, items, min_size=1, max_size=3).map(lambda d: list(d.items()))
        return pairs.map(spaces.Dict) | st.lists(items, min_size=1, max_size=3).map(spaces.Tuple)

    return st.recursive(st.composite(_leaf_space)(), containers, max_leaves=max_leaves)


def _bounds(draw: Any, shape: tuple[int, ...], lows: Any, widths: Any) -> tuple[Any, Any]:
    shape = draw(st.sampled_from([(), shape]))
    size = int(np.prod(shape))
    low, width = (
        np.reshape(draw(st.lists(s, min_size=size, max_size=size)), shape) for s in (lows, widths)
    )
    with np.errstate(invalid="ignore"):
        return low, np.where(np.isinf(low), width, low + width)


def _leaf_space(draw: Any) -> spaces.Space[Any]:
    shape, kind = draw(shapes), draw(st.sampled_from(["one", "bits", "several", "whole", "float"]))
    if kind == "one":
        return spaces.Discrete(draw(st.integers(1, 5)), start=draw(st.integers(-2, 2)))
    if kind == "bits":
        return spaces.MultiBinary(shape or 2)
    shape = shape or ((2,) if kind == "several" else ())
    dtypes: list[Any]
    ranges, dtypes = (st.integers(0, 3), st.integers(0, 4)), [np.uint8, np.int32]
    if kind == "float":
        ranges, dtypes = (_FLOAT_LOWS, _FLOAT_WIDTHS.filter(bool)), [np.float32, np.float64]
    low, high = (np.full(shape, bound) for bound in _bounds(draw, shape, *ranges))
    if kind == "several":
        return spaces.MultiDiscrete(high - low + 1, start=low - 2)
    dtype = draw(st.sampled_from(dtypes))
    return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype)
