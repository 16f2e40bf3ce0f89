"""Reading the values that Gymnasium environments and users hand over, leaf by leaf."""

import contextlib
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.fields import is_under, keys_along
from alfcore.nest.structure import children, is_namedtuple, join_path, packer
from alfcore.specs import ActionMasks, BoundedTensorSpec, PointerSpec, TensorSpec, pad_to_spec
from alfcore.specs.masks import ACTION_MASK, choices_per_element, has_action_mask
from alfcore.specs.padded import padded_parts
from alfcore.specs.tensor_spec import numpy_dtype
from alfcore.specs.text import TEXT_SPEC, encode_text
from alfcore.steps import StepType

# Up to this many numbers, Python checks them sooner than numpy gets started.
_FEW = 64


class Leaf(NamedTuple):
    """One leaf of a nest of specs, with the keys that lead to it."""

    name: str
    keys: list[Any]
    spec: Any
    shape: tuple[int, ...]
    is_float: bool
    bounds: tuple[Any, Any] | None
    """The bounds of an integer leaf, if they are narrower than its dtype's."""

    def find(self, value: Nest) -> Any:
        """This leaf of `value`. Dicts pair by key, and other entries are ignored."""
        try:
            for key in self.keys:
                is_field = type(value) is not dict and is_namedtuple(value) and key in value._fields
                value = getattr(value, key) if is_field else value[key]
        except (LookupError, TypeError):
            raise ValueError(f"{self.name} is missing.") from None
        return value

    def write(self, array: NDArray[Any], row: int, value: Any) -> None:
        """Copy and cast one environment's value into a batch.

        It adds and drops axes of length 1, but never broadcasts.
        """
        if type(value) is np.ndarray and value.dtype is array.dtype and value.shape == self.shape:
            array[row] = value
            return
        if isinstance(value, str) and self.spec == TEXT_SPEC:
            value = encode_text(value)
        try:
            given = np.asarray(value)
            if given.shape == self.shape:
                is_safe = self.is_float or given.dtype == array.dtype or array.dtype == bool
                if not is_safe and np.count_nonzero(given.astype(array.dtype) != given):
                    raise ValueError  # the cast would round or wrap it
                array[row] = given
                return
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{self.name} is {value!r:.200}, which is no {self.spec}.") from None
        if _long_axes(given.shape) != _long_axes(self.shape):
            raise ValueError(
                f"{self.name} has shape {given.shape}, but its space has {self.shape}."
            )
        self.write(array, row, given.reshape(self.shape))

    def faults(self, batch: NDArray[Any]) -> dict[int, str]:
        """What is wrong with which rows: floats are not finite, or integers out of range."""
        if batch.size <= _FEW and self._looks_good(batch.ravel().tolist()):
            return {}
        if self.is_float:
            good = np.isfinite(batch)
        elif self.bounds:
            good = (batch >= self.bounds[0]) & (batch <= self.bounds[1])
        else:
            return {}
        if np.count_nonzero(good) == good.size:  # several times faster than all()
            return {}
        wanted = "finite" if self.is_float else f"inside {self.spec}"
        return {
            row: f"{self.name} holds {np.extract(~good[row], batch[row])[0]}, but must be {wanted}."
            for row in range(len(batch))
            if not good[row].all()
        }

    def _looks_good(self, values: list[Any]) -> bool:
        if self.is_float:
            return math.isfinite(sum(values))
        low, high = self.bounds or (-math.inf, math.inf)
        return (
            type(low) is not np.ndarray
            and low <= min(values, default=low) <= max(values, default=low) <= high
        )


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def read_flag(name: str, value: Any) -> bool:
    """`terminated` or `truncated`. Python would take any text, a NaN or a full dict for true."""
    if value is None:
        return False
    with contextlib.suppress(TypeError, ValueError):
        given = np.asarray(value)
        if given.size == 1 and given.dtype.kind in "biuf" and np.isfinite(given).all():
            return bool(given.item())
    hint = " step returns (observation, reward, terminated, truncated, info)."
    raise ValueError(
        f"{name} is {value!r:.60}, but must be True or False.{hint * isinstance(value, Mapping)}"
    )


def leaves_of(spec: Nest, name: str) -> list[Leaf]:
    """The leaves of a nest of specs, in order, named for error messages."""
    return [
        Leaf(
            join_path(name, path),
            keys_along(spec, path),
            leaf,
            leaf.shape,
            leaf.is_continuous,
            _tight_bounds(leaf),
        )
        for path, leaf in nest.flatten_with_path(spec)
    ]


def _tight_bounds(spec: TensorSpec) -> tuple[Any, Any] | None:
    if not isinstance(spec, BoundedTensorSpec) or spec.is_continuous or spec.dtype == torch.bool:
        return None
    limits = np.iinfo(numpy_dtype(spec.dtype))
    is_tight = np.any(spec.minimum > limits.min) or np.any(spec.maximum < limits.max)
    if not is_tight:
        return None
    is_uniform = not (spec.minimum.ndim or spec.maximum.ndim)
    return (int(spec.minimum), int(spec.maximum)) if is_uniform else (spec.minimum, spec.maximum)


def add_mask_spec(observation_spec: Nest, action_spec: Nest) -> Nest:
    """The observation's spec once `info["action_mask"]` has been lifted into it."""
    if isinstance(observation_spec, Mapping) and ACTION_MASK in observation_spec:
        raise ValueError("mask_from_info is set, but the observation has an action_mask already.")

    def mask_spec(spec: Nest) -> Nest:
        if isinstance(spec, Mapping):
            masks = {key: mask_spec(child) for key, child in spec.items()}
            return {key: mask for key, mask in masks.items() if nest.flatten(mask)}
        if nest.is_nested(spec):
            return tuple(map(mask_spec, spec))
        if spec.is_continuous:
            return ()
        size = np.broadcast_to(choices_per_element(spec), spec.shape).sum()
        return BoundedTensorSpec(int(size), torch.bool)

    masks = nest.flatten(nested := mask_spec(action_spec))
    if not masks:
        raise ValueError("mask_from_info is set, but the action has no discrete leaf to mask.")
    return _with_mask(observation_spec, masks[0] if len(masks) == 1 else nested)


def _with_mask(observation: Nest, mask: Nest) -> Nest:
    entries = observation if isinstance(observation, Mapping) else {"observation": observation}
    return {**entries, ACTION_MASK: mask}


class ObservationReader:
    """Copies raw observations into batches of arrays, one array a leaf, and checks them.

    Leaves under the paths of `skip` need not be there, and their arrays stay as they are.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest, skip: Sequence[str] = ()) -> None:
        self.leaves = leaves_of(observation_spec, "observation")
        paths = [path for path, _ in nest.flatten_with_path(observation_spec)]
        self._wanted = [not any(is_under(path, prefix) for prefix in skip) for path in paths]
        self._padded: list[tuple[Leaf, list[int]]] = []
        """Each set or graph as a whole, with the positions of its leaves."""
        for root, spec in padded_parts(observation_spec).items():
            positions = [i for i, path in enumerate(paths) if is_under(path, root)]
            if any(self._wanted[i] for i in positions):
                name, keys = join_path("observation", root), keys_along(observation_spec, root)
                self._padded.append((Leaf(name, keys, spec, (), False, None), positions))
            for position in positions:
                self._wanted[position] = False
        self._spec, self._actions = observation_spec, leaves_of(action_spec, "action")
        self._masks = ActionMasks(observation_spec, action_spec)
        self.has_mask, self._is_masked = has_action_mask(observation_spec), bool(self._masks)
        self._is_bare = not nest.is_nested(observation_spec)
        self._pack = packer(observation_spec)
        self._clipped: set[str] = set()

    def write(
        self,
        arrays: list[NDArray[Any]],
        row: int,
        observation: Nest,
        info: Any,
        ended: bool = False,
    ) -> None:
        """Write one observation. If it lacks the spec's `action_mask`, that comes from `info`."""
        if self._is_bare:
            return self.leaves[0].write(arrays[0], row, observation)
        if self.has_mask and not (isinstance(observation, Mapping) and ACTION_MASK in observation):
            observation = _with_mask(observation, self._mask_from(info, ended))
        for leaf, array in compress(zip(self.leaves, arrays, strict=True), self._wanted):
            leaf.write(array, row, leaf.find(observation))
        for whole, positions in self._padded:
            padded = pad_to_spec(whole.find(observation), whole.spec, name=whole.name)
            for position, value in zip(positions, nest.flatten(padded), strict=True):
                self.leaves[position].write(arrays[position], row, value)
        return None

    def faults(self, arrays: list[NDArray[Any]], step_type: Any) -> dict[int, str]:
        """What is wrong with which rows of a batch."""
        faults: dict[int, str] = {}
        for leaf, array in zip(self.leaves, arrays, strict=True):
            faults |= leaf.faults(array)
        if self._is_masked:
            observation = self._pack(map(torch.from_numpy, arrays))
            for action, mask in zip(self._actions, self.legal(observation), strict=True):
                if mask is not None and not (has_choice := mask.any(-1)).all():
                    stuck = ~has_choice.reshape(len(mask), -1).all(-1) & (
                        step_type != StepType.LAST
                    )
                    faults |= dict.fromkeys(np.flatnonzero(stuck).tolist(), _no_choice(action))
        return faults

    def clip(self, arrays: list[NDArray[Any]], is_quantity: Sequence[bool]) -> None:
        """Bring integers that count something, and so name no category, inside their bounds.

        Networks have no code for a value outside them.
        """
        for leaf, array in compress(zip(self.leaves, arrays, strict=True), is_quantity):
            if leaf.bounds and (faults := leaf.faults(array)):
                np.clip(array, *leaf.bounds, out=array)
                if leaf.name not in self._clipped:
                    self._clipped.add(leaf.name)
                    remedy = "Such values are clipped. To tell them apart, widen the Box."
                    warnings.warn(f"{faults[min(faults)]} {remedy}", stacklevel=1)

    def legal(self, observation: Nest) -> list[NDArray[np.bool_] | None]:
        """For each action leaf, its mask `[B, *shape, num_choices]` or `None`."""
        return [None if mask is None else mask.numpy() for mask in self._masks(observation)]

    def _mask_from(self, info: Any, ended: bool) -> Nest:
        spec = self._spec[ACTION_MASK]
        if not isinstance(info, Mapping) or info.get(ACTION_MASK) is None:
            if ended:
                return nest.map_structure(lambda leaf: leaf.numpy_zeros(), spec)
            raise ValueError("action_mask is in neither the observation nor the info.")
        return _fit_mask(spec, info[ACTION_MASK])


def _no_choice(action: Leaf) -> str:
    if isinstance(action.spec, PointerSpec):
        return f"{action.name} points to {action.spec.target!r}, which has no item that is allowed."
    return f"observation.action_mask allows no value of {action.name}."


def _fit_mask(spec: Nest, mask: Nest) -> Nest:
    """An info's mask in the form of its spec: the parts of each leaf are joined end to end."""
    if mask is None:
        return nest.map_structure(lambda leaf: ~leaf.numpy_zeros(), spec)
    if nest.is_nested(spec):
        given, wanted = children(mask), children(spec)
        if not given or not given.keys() <= wanted.keys():
            raise ValueError(f"The info's action_mask must have masks at some of {list(wanted)}.")
        return {
            key: _fit_mask(part, given.get(key))
            for key, part in wanted.items()
            if nest.flatten(part)
        }
    joined = np.concatenate([np.ravel(part) for part in nest.flatten(mask) if part is not None])
    return joined.reshape(spec.shape) if joined.size == spec.numel else joined
