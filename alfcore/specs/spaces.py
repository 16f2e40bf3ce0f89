"""Gymnasium spaces as specs, and back."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import Space, spaces

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.fields import keys_along
from alfcore.nest.structure import children, join_path, require_depth
from alfcore.options import Count
from alfcore.options.checking import check_option
from alfcore.specs.agents import AliveSpec
from alfcore.specs.masks import choices_per_element
from alfcore.specs.padded import Padded, PaddedGraph, PaddedSet, padded_parts
from alfcore.specs.pointers import Pointers, PointerSpec
from alfcore.specs.tensor_spec import BoundedTensorSpec, TensorSpec, numpy_dtype
from alfcore.specs.text import TEXT_SPEC

# torch has next to no operations on unsigned types wider than a byte.
_SIGNED = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}
_EDGES_PER_NODE = 8

Limits: TypeAlias = Count | Mapping[str, int] | None
"""The most items or nodes of all Sequence and Graph spaces, or of each by its path."""


class AliveSpace(spaces.MultiBinary):
    """The space that an `AliveSpec` describes."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(len(names))
        self.names = tuple(names)


def tensor_spec_from_gym_space(space: Space[Any], *, drop: Sequence[str] = ()) -> Nest:
    """Return the nest of specs that describes a Gymnasium space, with all floats as float32.

    float64 bounds are rounded inwards, so that whatever obeys the spec is in the space.

    Args:
        space: Box, Discrete, MultiDiscrete or MultiBinary, in Dicts and Tuples at any depth.
        drop: Paths to leave out, such as a Text leaf. A dropped item of a Tuple becomes `()`.
    """
    return _spec_of(space, drop, is_observed=False)


def observation_spec_of(space: Space[Any], drop: Sequence[str] = (), pad_to: Limits = None) -> Nest:
    """The specs of observations: every value of the space obeys them, and text is encoded."""
    spec = _spec_of(space, drop, is_observed=True, pad_to=pad_to)
    parts = padded_parts(spec)
    known = [path or "observation" for path in parts]
    known += [join_path(p, "edges") for p, part in parts.items() if isinstance(part, PaddedGraph)]
    if pad_to is not None and not parts:
        raise ValueError("pad_to is set, but the observation has no Sequence or Graph space.")
    for path in pad_to.keys() - known if isinstance(pad_to, Mapping) else ():
        raise ValueError(f"pad_to has a limit for {path!r}, but the paths to pad are {known}.")
    return spec


def with_pointers(
    action_spec: Nest, observation_spec: Nest, points_to: str | Mapping[str, str]
) -> Nest:
    """The action's specs, in which some Discrete leaves point to sets or graphs."""
    if isinstance(points_to, str):
        choices = [path for path, leaf in nest.flatten_with_path(action_spec) if _is_index(leaf)]
        if len(choices) != 1:
            raise ValueError(
                f"points_to={points_to!r} needs one Discrete action that starts at 0, but there "
                f"are {len(choices)}. For several, map the paths of actions to those of sets."
            )
        points_to = {choices[0]: points_to}
    for path, target in points_to.items():
        if not _is_index(leaf := nest.get_field(action_spec, path)):
            raise ValueError(
                f"{join_path('action', path)} is in points_to, so it must be a Discrete that "
                f"starts at 0, but is {leaf}."
            )
        pointer = PointerSpec(target, leaf.num_choices, leaf.dtype)
        action_spec = nest.set_field(action_spec, path, pointer)
    Pointers(observation_spec, action_spec)  # which checks the targets
    return action_spec


def _is_index(spec: Nest) -> bool:
    is_choice = isinstance(spec, BoundedTensorSpec) and spec.is_discrete and not spec.shape
    return is_choice and not spec.minimum


def is_text(space: Space[Any]) -> bool:
    """Whether a space holds text, as Gymnasium's Text and MiniGrid's missions do."""
    return space.dtype is not None and space.dtype.kind == "U"


def _spec_of(
    space: Space[Any], drop: Sequence[str], is_observed: bool, pad_to: Limits = None
) -> Nest:
    if not isinstance(space, Space):
        raise TypeError(f"Expected a Gymnasium space, but got {space!r}.")
    require_depth(space, "The space", parts=_subspaces)
    leaves = leaf_spaces(space, of_items=is_observed)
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
        if isinstance(node, Padded):
            return _padded_spec(node, kept, path, pad_to)
        return kept if isinstance(node, dict) else tuple(kept.get(i, ()) for i in range(len(node)))

    return convert(leaves, "")


def _padded_spec(node: Padded, fields: dict[str, Nest], path: str, pad_to: Limits) -> Padded:
    """`fields` are the specs of one item, or of one node and one edge."""
    name, limits = path or "observation", pad_to if isinstance(pad_to, Mapping) else {}
    if (limit := limits.get(name) if isinstance(pad_to, Mapping) else pad_to) is None:
        kind, noun = ("Sequence", "items") if isinstance(node, PaddedSet) else ("Graph", "nodes")
        raise TypeError(
            f"The {kind} space at {name!r} needs a limit. Give make_env the most {noun} that it "
            f"holds, as in pad_to=32 or pad_to={{{name!r}: 32}}."
        )
    limit = check_option(f"pad_to[{name!r}]", limit, Count)
    if isinstance(node, PaddedSet):
        return PaddedSet.spec(fields.get("items", ()), limit)
    key = join_path(path, "edges")
    edges = limits.get(key, limit * min(limit, _EDGES_PER_NODE))
    edges = check_option(f"pad_to[{key!r}]", edges, Count)
    return PaddedGraph.spec(fields.get("nodes", ()), fields.get("edges", ()), limit, edges)


def gym_space_from_tensor_spec(spec: Nest, *, as_boxes: bool = False) -> Space[Any]:
    """Return the Gymnasium space that a nest of specs describes, with Dicts and Tuples to match.

    With `as_boxes`, integers are quantities in a Box, and not choices.
    """
    convert = functools.partial(gym_space_from_tensor_spec, as_boxes=as_boxes)
    if isinstance(spec, Mapping):
        return spaces.Dict({key: convert(child) for key, child in spec.items()})
    if nest.is_nested(spec):
        return spaces.Tuple(map(convert, spec))
    if isinstance(spec, AliveSpec):
        return AliveSpace(spec.names)
    if not isinstance(spec, BoundedTensorSpec):
        limit = 1 if spec.dtype == torch.bool else np.inf
        spec = BoundedTensorSpec(spec.shape, spec.dtype, 0 if limit == 1 else -limit, limit)
    dtype: Any = numpy_dtype(spec.dtype)
    low, high = (np.broadcast_to(b, spec.shape).copy() for b in (spec.minimum, spec.maximum))
    # Spaces hold their number of choices in their own dtype.
    if dtype.kind in "iu" and spec.num_choices <= np.iinfo(dtype).max and not as_boxes:
        if not spec.shape:
            return _scalar_space(spec.num_choices, int(low), dtype)
        if dtype == np.int8 and np.all(low == 0) and np.all(high == 1):
            return spaces.MultiBinary(spec.shape[0] if spec.ndim == 1 else spec.shape)
        if dtype != np.uint8:
            sizes = np.broadcast_to(choices_per_element(spec), spec.shape)
            return spaces.MultiDiscrete(sizes, dtype, start=low)
    return spaces.Box(low, high, spec.shape, dtype)


def cast_to_space(values: Any, space: Any) -> Any:
    """A copy of one leaf of an action, in the dtype of its space and inside the bounds."""
    array = np.array(values, space.dtype)
    if array.dtype.kind == "f":
        return np.asarray(np.clip(array, space.low, space.high))  # the cast may round outwards
    return array[()]  # Discrete takes a scalar, which environments may use as a key


def leaf_spaces(space: Space[Any], of_items: bool = False) -> Nest:
    """A space as a nest of plain dicts and tuples of its leaves.

    With `of_items`, a Sequence or a Graph is no leaf: the spaces of its items stand at their paths
    in its padded form.
    """
    if isinstance(space, spaces.Dict):
        return {key: leaf_spaces(child, of_items) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(leaf_spaces(child, of_items) for child in space.spaces)
    if of_items and isinstance(space, spaces.Sequence):
        return PaddedSet(leaf_spaces(space.feature_space), ())
    if of_items and isinstance(space, spaces.Graph):
        edges = () if space.edge_space is None else leaf_spaces(space.edge_space)
        return PaddedGraph(leaf_spaces(space.node_space), edges, (), (), ())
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
        case AliveSpace():
            return AliveSpec(space.names)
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
