"""Copying and checking the tensors of a simulator, on their device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.environments.leaves import Leaf, ObservationReader, leaves_of
from alfcore.nest import Nest
from alfcore.nest.structure import packer
from alfcore.specs import ActionMasks, BoundedTensorSpec
from alfcore.steps import TimeStep

_FLAG = BoundedTensorSpec((), torch.bool)
_FLAGS = leaves_of({"terminated": _FLAG, "truncated": _FLAG}, "")


class Reader:
    """Gives copies that fit the specs of a `TimeStep`, as simulators reuse their buffers."""

    def __init__(self, spec: TimeStep, batch_size: int) -> None:
        self._batch_size, self._pack_observation = batch_size, packer(spec.observation)
        self._observations = ObservationReader(spec.observation, spec.prev_action)
        self._masks = ActionMasks(spec.observation, spec.prev_action)
        self._actions = leaves_of(spec.prev_action, "action")
        self._has_bounds = list(map(_has_float_bounds, self._actions))
        [self._reward] = leaves_of(spec.reward, "reward")

    def observation(self, observation: Nest) -> Nest:
        leaves = self._observations.leaves
        return self._pack_observation(self._copy(leaf, leaf.find(observation)) for leaf in leaves)

    def action(self, action: Nest, device: torch.device) -> list[Tensor]:
        """The leaves, with floats clipped to their bounds."""
        leaves = []
        for leaf, has_bounds in zip(self._actions, self._has_bounds, strict=True):
            value = self._copy(leaf, torch.as_tensor(leaf.find(action), device=device))
            leaves.append(leaf.spec.clip(value) if has_bounds else value)
        return leaves

    def reward(self, reward: Any) -> Tensor:
        return self._copy(self._reward, reward)

    def flags(self, flags: Sequence[Any]) -> Iterator[Tensor]:
        """`terminated` and `truncated`."""
        if len(flags) != len(_FLAGS):
            raise ValueError(
                "step must return (observation, reward, terminated, truncated, extras)."
            )
        return map(self._copy, _FLAGS, flags)

    def require_sound(self, steps: TimeStep) -> None:
        """Refuse `[..., B]` steps with a NaN, an integer out of range or an empty mask."""
        leaves = [*self._actions, self._reward, *self._observations.leaves]
        values = nest.flatten((steps.prev_action, steps.reward, steps.observation))
        is_sound = [_is_sound(leaf, value) for leaf, value in zip(leaves, values, strict=True)]
        for mask in self._masks(steps.observation):
            if mask is not None:
                has_choice = mask.any(-1).reshape(*steps.step_type.shape, -1).all(-1)
                is_sound.append((has_choice | steps.is_last()).all())
        if not torch.stack(is_sound).all():
            self._raise_first_fault(steps)

    def _raise_first_fault(self, steps: TimeStep) -> None:
        axes = steps.step_type.ndim - 1
        rows = nest.map_structure(lambda leaf: leaf.flatten(0, axes).cpu(), steps)
        arrays = nest.tensor_to_array(rows)
        seen = nest.flatten(arrays.observation)
        faults = self._observations.faults(seen, arrays.step_type)
        faults |= self._reward.faults(arrays.reward)
        for leaf, array in zip(self._actions, nest.flatten(arrays.prev_action), strict=True):
            faults |= leaf.faults(array)
        if faults:  # or else a sum has overflowed
            place, problem = min(faults.items())
            raise ValueError(f"Environment {place % self._batch_size}: {problem}")

    def _copy(self, leaf: Leaf, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            raise ValueError(f"A simulator's {leaf.name} must be a tensor, but is {value!r:.80}.")
        if value.shape != (shape := (self._batch_size, *leaf.shape)):
            if value.squeeze().shape != tuple(size for size in shape if size != 1):
                got = tuple(value.shape)
                raise ValueError(f"{leaf.name} has shape {got}, but expected {shape}.")
            value = value.reshape(shape)
        dtype: torch.dtype = leaf.spec.dtype
        return value.clone() if value.dtype is dtype else value.to(dtype)


def _has_float_bounds(leaf: Leaf) -> bool:
    spec = leaf.spec
    if not (leaf.is_float and isinstance(spec, BoundedTensorSpec)):
        return False
    return bool(np.isfinite(spec.minimum).any() or np.isfinite(spec.maximum).any())


def _is_sound(leaf: Leaf, value: Tensor) -> Tensor:
    if leaf.is_float:
        return value.sum().isfinite()
    if leaf.bounds:
        return (leaf.spec.clip(value) == value).all()  # type: ignore[no-any-return]
    return value.new_ones((), dtype=torch.bool)
