"""Gymnasium spaces as specs, and back."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.fields import keys_along
from alfcore.nest.structure import children, join_path, require_depth
from alfcore.specs.masks import choices_per_element
from alfcore.specs.tensor_spec import BoundedTensorSpec, TensorSpec, numpy_dtype
from alfcore.specs.text import TEXT_SPEC

# torch has next to no operations on unsigned types wider than a byte.
_SIGNED = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


def tensor_spec_from_gym_space(space: Space[Any], *, drop: Sequence[str] = ()) -> Nest:
    """The nest of specs that describes a space. Floats become float32.

    float64 bounds are rounded inwards, so that whatever obeys the spec is in the space.

    Args:
        space: Box, Discrete, MultiDiscrete or MultiBinary, in Dicts and Tuples at any depth.
        drop: Paths to leave out, such as a Text leaf. A dropped item of a Tuple becomes `()`.
    """
    return _spec_of(space, drop, is_observed=False)


def observation_spec_of(space: Space[Any], drop: Sequence[str] = ()) -> Nest:
    """The other way round: whatever is in the space obeys the spec, and text is encoded."""
    return _spec_of(space, drop, is_observed=True)


def is_text(space: Space[Any]) -> bool:
    """True of Gymnasium's Text, and of custom spaces such as MiniGrid's missions."""
    return space.dtype is not None and space.dtype.kind == "U"


def _spec_of(space: Space[Any], drop: Sequence[str], is_observed: bool) -> Nest:
    if not isinstance(space, Space):
        raise TypeError(f"Expected a Gymnasium space, but got {space!r}.")
    require_depth(space, "The space", parts=_subspaces)
    leaves = leaf_spaces(space)
    for path in drop:
        keys_along(leaves, path)

    def convert(node: Nest, path: str) -> Nest:
        if isinstance(node, Space):
            return _leaf_spec(node, path, is_observed)
        kept = {
            key: convert(child, join_path(path, key))
            for key, child in children(node).items()
            if join_path(path, key) not in drop
        }
        return kept if isinstance(node, dict) else tuple(kept.get(i, ()) for i in range(len(node)))

    return convert(leaves, "")


def gym_space_from_tensor_spec(spec: Nest) -> Space[Any]:
    """The space that a nest of specs describes."""
    if isinstance(spec, Mapping):
        return spaces.Dict({key: gym_space_from_tensor_spec(child) for key, child in spec.items()})
    if nest.is_nested(spec):
        return spaces.Tuple(map(gym_space_from_tensor_spec, spec))
    if not isinstance(spec, BoundedTensorSpec):
        limit = 1 if spec.dtype == torch.bool else np.inf
        spec = BoundedTensorSpec(spec.shape, spec.dtype, 0 if limit == 1 else -limit, limit)
    dtype: Any = numpy_dtype(spec.dtype)
    low, high = (np.broadcast_to(b, spec.shape).copy() for b in (spec.minimum, spec.maximum))
    # Spaces hold their number of choices in their own dtype.
    if dtype.kind in "iu" and spec.num_choices <= np.iinfo(dtype).max:
        if not spec.shape:
            return _scalar_space(spec.num_choices, int(low), dtype)
        if dtype == np.int8 and np.all(low == 0) and np.all(high == 1):
            return spaces.MultiBinary(spec.shape[0] if spec.ndim == 1 else spec.shape)
        if dtype != np.uint8:
            sizes = np.broadcast_to(choices_per_element(spec), spec.shape)
            return spaces.MultiDiscrete(sizes, dtype, start=low)
    return spaces.Box(low, high, spec.shape, dtype)


def leaf_spaces(space: Space[Any]) -> Nest:
    """A space as a nest of plain dicts and tuples of its leaves."""
    if isinstance(space, spaces.Dict):
        return {key: leaf_spaces(child) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(leaf_spaces, space.spaces))
    return space


def _subspaces(space: Space[Any]) -> Any:
    return children(
        space.spaces if isinstance(space, spaces.Dict | spaces.Tuple) else None
    ).values()


def _scalar_space(choices: int, low: int, dtype: Any) -> Space[Any]:
    if "dtype" in inspect.signature(spaces.Discrete.__init__).parameters:
        return spaces.Discrete(choices, start=low, dtype=dtype)
    if dtype == np.int64:  # the only one that Discrete has in older releases of Gymnasium
        return spaces.Discrete(choices, start=low)
    return spaces.Box(low, low + choices - 1, (), dtype)


def _leaf_spec(space: Space[Any], path: str, is_observed: bool) -> TensorSpec:
    low: Any
    high: Any
    match space:
        case spaces.Discrete():
            low, high = int(space.start), int(space.start) + int(space.n) - 1
        case spaces.MultiDiscrete():
            low, high = space.start, space.start + (space.nvec - 1)
        case spaces.MultiBinary():
            low, high = 0, 1
        case spaces.Box() if space.low.dtype.kind == "f":
            low, high = _float32_bounds(space.low, space.high, not is_observed)
            return BoundedTensorSpec(space.shape, torch.float32, low, high)
        case spaces.Box():
            low, high = space.low, space.high
        case _ if is_observed and is_text(space):
            return TEXT_SPEC
        case _:
            hint = f"pass drop=[{path!r}], or " if path else ""
            raise TypeError(
                f"The {type(space).__name__} space at {path or 'the top level'!r} has no tensor "
                f"form. If it is an observation, {hint}encode it with a Gymnasium wrapper."
            )
    if space.dtype == np.uint64:
        high = np.minimum(high, np.iinfo(np.int64).max)
    return BoundedTensorSpec(
        space.shape or (), _SIGNED.get(str(space.dtype), space.dtype), low, high
    )


def _float32_bounds(low: Any, high: Any, round_inwards: bool) -> tuple[Any, Any]:
    with np.errstate(over="ignore"):
        low32, high32 = low.astype(np.float32), high.astype(np.float32)
    if not round_inwards:
        return low32, high32
    inner_low = np.where(low32 < low, np.nextafter(low32, np.float32(np.inf)), low32)
    inner_high = np.where(high32 > high, np.nextafter(high32, np.float32(-np.inf)), high32)
    fits = inner_low <= inner_high  # false where no float32 lies between the bounds
    return np.where(fits, inner_low, low32), np.where(fits, inner_high, high32)
