"""Making and checking nests of values from nests of specs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path, require_depth
from alfcore.specs.distribution_spec import DistributionSpec
from alfcore.specs.padded import Padding, with_random_sizes
from alfcore.specs.tensor_spec import (
    BoundedTensorSpec,
    Device,
    Dims,
    TensorSpec,
    as_operand,
    as_shape,
)


def zeros_from_spec(spec: Nest, batch_size: Dims = (), device: Device = None) -> Nest:
    """Return a nest of zeros, `[*batch_size, *shape]`, for a nest of specs.

    A `DistributionSpec` gives a distribution whose parameters are zero.
    """

    def zeros(leaf: TensorSpec | DistributionSpec) -> Any:
        if isinstance(leaf, DistributionSpec):
            return leaf.builder(**zeros_from_spec(leaf.input_params_spec, batch_size, device))
        return leaf.zeros(batch_size, device)

    return nest.map_structure(zeros, spec)


def nans_from_spec(spec: Nest, batch_size: Dims = (), device: Device = None) -> Nest:
    """Return a nest of NaN, `[*batch_size, *shape]`, which shows wherever it is read by mistake.

    A discrete leaf has no NaN, and gets the value nearest to zero that obeys its spec.
    """

    def filled(leaf: TensorSpec) -> Tensor:
        if leaf.is_continuous:
            return leaf.constant(torch.nan, batch_size, device)
        return leaf.clip(leaf.zeros(batch_size, device))

    require_tensor_specs(spec, "spec")
    return nest.map_structure(filled, spec)


def sample_from_spec(
    spec: Nest, batch_size: Dims = (), generator: torch.Generator | None = None
) -> Nest:
    """Return a nest of finite random values, `[*batch_size, *shape]`, that obey a nest of specs.

    Sets and graphs get random sizes, with at least one item or node.
    """
    value = nest.map_structure(lambda leaf: leaf.sample(batch_size, generator), spec)
    return with_random_sizes(value, spec, generator)


def clip_to_spec(value: Nest, spec: Nest) -> Nest:
    """Return the nest `value` with each leaf clamped to the bounds of its spec."""
    return nest.map_structure(lambda leaf_spec, leaf: leaf_spec.clip(leaf), spec, value)


def clipped_zeros(spec: Nest, batch_size: Dims = (), device: Device = None) -> Nest:
    """The values nearest to zero that obey a nest of tensor specs."""
    return clip_to_spec(zeros_from_spec(spec, batch_size, device), spec)


def scale_to_spec(value: Nest, spec: Nest) -> Nest:
    """Return the nest `value` with each leaf mapped linearly from [-1, 1] to its finite bounds."""

    def scale(path: str, leaf_spec: TensorSpec, leaf: Tensor) -> Any:
        bounded = require_finite_bounds(leaf_spec, f"Scaling {path or 'a value'!r}")
        center, radius = bounded.center_and_radius()
        unit = leaf if leaf.is_floating_point() else leaf.float()
        scaled = as_operand(center, unit) + as_operand(radius, unit) * unit
        # Rounding may carry -1 or 1 past a bound.
        return torch.where(unit.abs() <= 1, bounded.clip(scaled), scaled)

    return nest.map_structure_with_path(scale, spec, value)


def require_finite_bounds(spec: TensorSpec, who: str) -> BoundedTensorSpec:
    if not isinstance(spec, BoundedTensorSpec) or not spec.is_finite:
        raise ValueError(f"{who} needs finite bounds, but got {spec}.")
    return spec


def require_tensor_specs(spec: Nest, name: str) -> None:
    """Refuse a nest that holds anything but tensor specs."""
    if type(spec).__module__.startswith("gymnasium."):
        raise TypeError(
            f"{name} must be a nest of specs, but got the Gymnasium space {spec}. "
            "Use the spec of an environment from make_env, or tensor_spec_from_gym_space."
        )
    require_depth(spec, name)
    for path, leaf in nest.flatten_with_path(spec):
        if not isinstance(leaf, TensorSpec):
            raise TypeError(f"{join_path(name, path)} must be a TensorSpec, but got {leaf!r}.")
    if isinstance(spec, Mapping) and "" in spec:  # the empty path stands for the whole nest
        raise ValueError(f"{name} has the key '', which no path can name. Rename it.")
    Padding(spec)  # which checks the sets and graphs


def outer_shape(value: Nest, spec: Nest, name: str = "value") -> tuple[int, ...]:
    """The batch dimensions that all tensors of `value` share, in front of their specs' shapes."""
    try:
        nest.assert_same_structure(spec, value)
    except ValueError as error:
        raise ValueError(f"The {name} does not match its spec. {error}") from None
    outer = None
    leaves = zip(nest.flatten(value), nest.flatten(spec), strict=True)
    for position, (leaf, leaf_spec) in enumerate(leaves):
        if isinstance(leaf_spec, DistributionSpec):
            continue
        if isinstance(leaf, Tensor):
            shape = tuple(leaf.shape)
            outer = shape[: max(len(shape) - leaf_spec.ndim, 0)] if outer is None else outer
            if shape == outer + leaf_spec.shape:
                continue
            problem = f"has shape {shape}, but its spec is {leaf_spec.shape} in a batch of {outer}"
        else:
            problem = f"must be a tensor, but got {type(leaf).__name__}"
        raise ValueError(f"{join_path(name, nest.flatten_with_path(spec)[position][0])} {problem}.")
    return outer or ()


def validate(value: Nest, spec: Nest, batch_size: Dims = None, *, name: str = "value") -> None:
    """Raise a `ValueError` that names the first leaf with a wrong shape, dtype or value.

    Args:
        value: A nest of tensors and distributions.
        spec: The nest of specs that `value` must obey.
        batch_size: The batch dimensions. By default any will do, if all leaves share them.
        name: What the error calls the nest.
    """
    outer = outer_shape(value, spec, name)
    for (path, leaf), leaf_spec in zip(
        nest.flatten_with_path(value), nest.flatten(spec), strict=True
    ):
        if problem := _problem(leaf, leaf_spec, outer, batch_size):
            raise ValueError(f"{join_path(name, path)} {problem}.")


def _problem(
    leaf: Any, spec: TensorSpec | DistributionSpec, outer: tuple[int, ...], batch_size: Dims
) -> str | None:
    if isinstance(spec, DistributionSpec):
        ranks = range(len(leaf.batch_shape) + 1) if isinstance(leaf, Distribution) else ()
        fits = any(DistributionSpec.from_distribution(leaf, rank) == spec for rank in ranks)
        return None if fits else f"is {leaf!r}, but its spec is {spec}"
    if batch_size is not None and outer != as_shape(batch_size):
        return f"has shape {tuple(leaf.shape)}, but expected {as_shape(batch_size) + spec.shape}"
    if leaf.dtype != spec.dtype:
        return f"has dtype {leaf.dtype}, but its spec has {spec.dtype}"
    if leaf.isnan().any():
        return "holds NaN"
    if (outside := leaf[spec.clip(leaf) != leaf]).numel():
        return f"holds {outside[0].item()}, which is outside {spec}"
    return None
