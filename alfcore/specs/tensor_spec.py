"""Descriptions of one tensor: shape, dtype and bounds."""

import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

Dims: TypeAlias = int | Sequence[int] | None
Device: TypeAlias = torch.device | str | None

# Environments write "no bound" as infinity or as the largest float.
_NO_BOUND = 1e30


class UnsupportedSpecError(ValueError):
    """Raised by an algorithm's constructor if the method cannot handle these specs."""


def as_shape(dims: Dims) -> tuple[int, ...]:
    if dims is None:
        return ()
    try:
        sizes: tuple[Any, ...] = tuple(dims) if isinstance(dims, Iterable) else (dims,)
        if torch.SymInt in map(type, sizes):  # the batch of an export, which must stay free
            return sizes
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        shape = (-1,)
    if min(shape, default=0) < 0:
        raise ValueError(f"A shape must be whole numbers of at least 0, but got {dims!r}.")
    if max(shape, default=0) > sys.maxsize:
        raise ValueError(f"A dimension must be at most {sys.maxsize:,}, but got {dims!r}.")
    return shape


def torch_dtype(dtype: torch.dtype | DTypeLike) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    return torch.from_numpy(np.empty(0, dtype)).dtype


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def as_operand(values: NDArray[Any], like: Tensor) -> Any:
    """`values` ready for arithmetic with `like`: a Python number if there is only one."""
    if values.ndim == 0:
        number = values.item()
        return int(number) if isinstance(number, bool) else number  # torch subtracts no bool
    return torch.tensor(values, dtype=like.dtype, device=like.device)


def from_unit(unit: Tensor, center: NDArray[Any], radius: NDArray[Any]) -> Tensor:
    """center + radius x `unit`, without the operations that would change nothing."""
    if radius.ndim or radius.item() != 1:
        unit = unit * as_operand(radius, unit)
    return unit + as_operand(center, unit) if center.ndim or center.item() else unit


def to_unit(value: Tensor, center: NDArray[Any], radius: NDArray[Any]) -> Tensor:
    """(`value` - center) / radius: the inverse of `from_unit`."""
    if center.ndim or center.item():
        value = value - as_operand(center, value)
    return value / as_operand(radius, value) if radius.ndim or radius.item() != 1 else value


class TensorSpec:
    """The shape and dtype of a tensor, without its batch dimensions.

    Specs are immutable and hashable. The methods that create tensors take the batch dimensions as
    `outer_dims`, and return the shape `[*outer_dims, *shape]`.

    Args:
        shape: A sequence of sizes, or one size for a vector. `()` is a scalar.
        dtype: A torch or numpy dtype.

    Examples:
        >>> from alfcore.specs import TensorSpec
        >>> TensorSpec((3, 2)).zeros(8).shape
        torch.Size([8, 3, 2])
    """

    def __init__(self, shape: Dims, dtype: torch.dtype | DTypeLike = torch.float32) -> None:
        self._shape = as_shape(shape)
        self._dtype = torch_dtype(dtype)

    @classmethod
    def from_tensor(cls, tensor: Tensor, from_dim: int = 0) -> Self:
        """Return the spec of `tensor`, without its first `from_dim` (batch) dimensions."""
        if from_dim > tensor.ndim:
            raise ValueError(f"Shape {tuple(tensor.shape)} lacks {from_dim} batch dimensions.")
        return cls(tensor.shape[from_dim:], tensor.dtype)

    @classmethod
    def from_array(cls, array: ArrayLike, from_dim: int = 0) -> Self:
        """Return the spec of a numpy array or number, without its first `from_dim` dimensions."""
        return cls.from_tensor(torch.from_numpy(np.array(array)), from_dim)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, without batch dimensions."""
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        """The torch dtype."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions in `shape`."""
        return len(self._shape)

    @property
    def numel(self) -> int:
        """The number of elements in `shape`."""
        return math.prod(self._shape)

    @property
    def is_continuous(self) -> bool:
        """Whether the dtype is a floating-point type."""
        return self._dtype.is_floating_point

    @property
    def is_discrete(self) -> bool:
        """Whether the dtype is an integer or boolean type."""
        return not self._dtype.is_floating_point

    def constant(self, value: float, outer_dims: Dims = (), device: Device = None) -> Tensor:
        """Return a tensor of shape `[*outer_dims, *shape]`, filled with `value`."""
        return torch.full(self._full_shape(outer_dims), value, dtype=self.dtype, device=device)

    def zeros(self, outer_dims: Dims = (), device: Device = None) -> Tensor:
        """Return a tensor of zeros, `[*outer_dims, *shape]`."""
        return self.constant(0, outer_dims, device)

    def ones(self, outer_dims: Dims = (), device: Device = None) -> Tensor:
        """Return a tensor of ones, `[*outer_dims, *shape]`."""
        return self.constant(1, outer_dims, device)

    def numpy_zeros(self, outer_dims: Dims = ()) -> NDArray[Any]:
        """Return a numpy array of zeros, `[*outer_dims, *shape]`."""
        return np.zeros(self._full_shape(outer_dims), numpy_dtype(self.dtype))

    def randn(
        self, outer_dims: Dims = (), generator: torch.Generator | None = None, device: Device = None
    ) -> Tensor:
        """Return standard normal values, `[*outer_dims, *shape]`, for a floating-point spec."""
        if self.is_discrete:
            raise ValueError(f"randn needs a float dtype, but got {self}. Use sample.")
        return torch.randn(
            self._full_shape(outer_dims), dtype=self.dtype, generator=generator, device=device
        )

    def sample(
        self, outer_dims: Dims = (), generator: torch.Generator | None = None, device: Device = None
    ) -> Tensor:
        """Return random values, `[*outer_dims, *shape]`: standard normal floats, or 0 and 1."""
        if self.is_continuous:
            return self.randn(outer_dims, generator, device)
        shape = self._full_shape(outer_dims)
        return torch.randint(2, shape, generator=generator, device=device).to(self.dtype)

    def clip(self, value: Tensor) -> Tensor:
        """Return `value` clamped to the spec's bounds, if it has any."""
        return value

    def replace(self, **changes: Any) -> Self:
        """Return a copy of the spec with some constructor arguments changed, such as `dtype`."""
        return type(self)(**self._arguments() | changes)

    def _full_shape(self, outer_dims: Dims) -> tuple[int, ...]:
        return (*as_shape(outer_dims), *self._shape)

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments as plain values."""
        return {"shape": self._shape, "dtype": self._dtype}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._arguments() == other._arguments()

    def __hash__(self) -> int:
        return hash((self._shape, self._dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._arguments().values())

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({arguments})"


class BoundedTensorSpec(TensorSpec):
    """A `TensorSpec` with inclusive lower and upper bounds.

    Args:
        shape: A sequence of sizes, or one size for a vector. `()` is a scalar.
        dtype: A torch or numpy dtype. An integer dtype describes discrete choices.
        minimum: The lower bound, which broadcasts to `shape`. It may be infinite, which for an
            integer dtype means the dtype's limit.
        maximum: The upper bound, in the same form.

    Examples:
        >>> import torch
        >>> from alfcore.specs import BoundedTensorSpec
        >>> BoundedTensorSpec((), torch.int64, 0, 3).num_choices
        4
        >>> BoundedTensorSpec(2, minimum=-1, maximum=[1, 2]).clip(torch.tensor([5.0, 5.0]))
        tensor([1., 2.])
    """

    def __init__(
        self,
        shape: Dims,
        dtype: torch.dtype | DTypeLike = torch.float32,
        minimum: ArrayLike = 0,
        maximum: ArrayLike = 1,
    ) -> None:
        super().__init__(shape, dtype)
        self._minimum = self._as_bound("minimum", minimum)
        self._maximum = self._as_bound("maximum", maximum)
        if np.any(self._minimum > self._maximum):
            raise ValueError(f"The minimum {self._minimum} exceeds the maximum {self._maximum}.")
        # Every step asks for these, and may not write to a spec, so they cannot be cached later.
        self._num_choices = self._count_choices() if self.is_discrete else None
        self._center_and_radius = self._find_center_and_radius()

    @property
    def minimum(self) -> NDArray[Any]:
        """The lower bound as a numpy array, which is a scalar if all elements share it."""
        return self._minimum

    @property
    def maximum(self) -> NDArray[Any]:
        """The upper bound as a numpy array, which is a scalar if all elements share it."""
        return self._maximum

    @property
    def is_finite(self) -> bool:
        """Whether every element is bounded on both sides, where 1e30 or more counts as infinite."""
        return bool(np.all(np.logical_and(*self._has_bounds())))

    @property
    def num_choices(self) -> int:
        """The most values that any one element of a discrete spec can take."""
        return self._num_choices or self._count_choices()

    def center_and_radius(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the midpoint and half the range of each element, as numpy arrays.

        An element that lacks a finite bound gets its allowed value nearest to 0, and a radius of 1.
        """
        return self._center_and_radius

    def sample(
        self, outer_dims: Dims = (), generator: torch.Generator | None = None, device: Device = None
    ) -> Tensor:
        """Return random values inside the bounds, `[*outer_dims, *shape]`.

        They are uniform between two bounds, exponential from one, and standard normal with none.
        """
        shape = self._full_shape(outer_dims)
        bounds = self._minimum.astype(float), self._maximum.astype(float), *self._has_bounds()
        low, high, has_low, has_high = (torch.tensor(bound, device=device) for bound in bounds)
        uniform = torch.rand(shape, dtype=torch.float64, generator=generator, device=device)
        if self.is_discrete:
            return self.clip((low + uniform * (high - low + 1)).floor().long()).to(self.dtype)
        distance = -torch.log1p(-uniform)
        normal = torch.randn(shape, dtype=torch.float64, generator=generator, device=device)
        above_low = torch.where(has_high, low + uniform * (high - low), low + distance)
        value = torch.where(has_low, above_low, torch.where(has_high, high - distance, normal))
        return self.clip(value.to(self.dtype))

    def clip(self, value: Tensor) -> Tensor:
        if value.dtype == torch.bool:
            return self.clip(value.byte()).bool()
        low, high = as_operand(self._minimum, value), as_operand(self._maximum, value)
        is_alike = self._minimum.ndim == self._maximum.ndim  # clamp takes two numbers or tensors
        clipped = value.clamp(low, high) if is_alike else value.clamp_min(low).clamp_max(high)
        return clipped if clipped.dtype == value.dtype else clipped.to(value.dtype)

    def _count_choices(self) -> int:
        lows, highs = np.broadcast_arrays(self._minimum, self._maximum)
        pairs = zip(lows.flat, highs.flat, strict=True)
        return max((int(high) - int(low) + 1 for low, high in pairs), default=0)

    def _find_center_and_radius(self) -> tuple[NDArray[Any], NDArray[Any]]:
        is_finite = np.logical_and(*self._has_bounds())
        low = np.where(is_finite, self._minimum.astype(float), -1)
        high = np.where(is_finite, self._maximum.astype(float), 1)
        center = np.asarray(np.clip((low + high) / 2, self._minimum, self._maximum))
        radius = np.asarray((high - low) / 2)
        center.flags.writeable = radius.flags.writeable = False
        return center, radius

    def _has_bounds(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return self._minimum.astype(float) > -_NO_BOUND, self._maximum.astype(float) < _NO_BOUND

    def _as_bound(self, name: str, value: ArrayLike) -> NDArray[Any]:
        given, dtype = np.asarray(value), numpy_dtype(self.dtype)
        try:
            given = np.broadcast_to(given, self.shape) if given.ndim else given
        except ValueError:
            message = f"The {name} has shape {given.shape}, which does not fit {self.shape}."
            raise ValueError(message) from None
        with np.errstate(over="ignore", invalid="ignore"):
            bound = given.astype(dtype)
        if dtype.kind in "iu":
            bound[given == np.inf], bound[given == -np.inf] = (
                np.iinfo(dtype).max,
                np.iinfo(dtype).min,
            )
        is_lost = np.isnan(given) if self.is_continuous else (bound != given) & ~np.isinf(given)
        if np.any(is_lost):
            raise ValueError(f"The {name} {value!r} is not a value of {self.dtype}.")
        if bound.size and np.all(bound == bound.flat[0]):
            bound = np.array(bound.flat[0])
        bound.flags.writeable = False
        return bound

    def _arguments(self) -> dict[str, Any]:
        bounds = {"minimum": self._minimum.tolist(), "maximum": self._maximum.tolist()}
        return super()._arguments() | bounds
