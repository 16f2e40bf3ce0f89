"""BatchNorm and LayerNorm with their gradients, as loops that fuse with the layers around them.

They take their arguments as those of `operations` do.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from alfcore.tracing.native.operations import reduced
from alfcore.tracing.native.pointwise import builtin
from alfcore.tracing.native.schedule import Schedule
from alfcore.tracing.native.values import Value

Likes = Sequence[Tensor]


def _mean(schedule: Schedule, x: Value, dim: int) -> Value:
    return schedule.stored(reduced(schedule, "sum", x, dim) / x.shape[dim])


def _moments(schedule: Schedule, x: Value, dim: int) -> tuple[Value, Value]:
    mean = _mean(schedule, x, dim)
    return mean, _mean(schedule, (x - mean) * (x - mean), dim)


def _inverse_root(schedule: Schedule, variance: Value, eps: float) -> Value:
    return schedule.stored(1 / builtin("sqrt", variance + eps))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_feature(schedule: Schedule, x: Value) -> Value:
    """The sum over all but the last dimension."""
    total = reduced(schedule, "sum", x, range(len(x.shape) - 1))
    return total.viewed(lambda x: x.view(-1))


def _require_rows(x: Value, fits: bool) -> None:
    """Only rows of features have loops here. Images are left to torch."""
    if not (fits and len(x.shape) > 1 and x.numel):
        raise NotImplementedError


def _batch_norm(
    schedule: Schedule,
    likes: Likes,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Sequence[Value]:
    _require_rows(x, len(x.shape) == 2)
    if running_mean is None or running_variance is None:
        raise NotImplementedError
    if not training:
        scale = _inverse_root(schedule, running_variance, eps)
        unused = (schedule.blank(like.shape, like.dtype) for like in likes[1:])
        return schedule.stored(_affine((x - running_mean) * scale, weight, bias)), *unused
    x, rows = schedule.stored(x), x.shape[0]
    mean, variance = (each.viewed(lambda x: x[0]) for each in _moments(schedule, x, 0))
    for running, new in (running_mean, mean), (running_variance, variance * (rows / (rows - 1))):
        schedule.write(running, running * (1 - momentum) + new * momentum)
    scale = _inverse_root(schedule, variance, eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


def _batch_norm_backward(
    schedule: Schedule,
    _: Likes,
    gradient: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_variance: Value,
    mean: Value,
    scale: Value,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Sequence[Value | None]:
    _require_rows(x, len(x.shape) == 2)
    if not training:
        mean, scale = running_mean, _inverse_root(schedule, running_variance, eps)
    gradient, standard = schedule.stored(gradient), (schedule.stored(x) - mean) * scale
    of_weight = of_bias = None
    if training or any(wanted[1:]):
        of_weight, of_bias = (_by_feature(schedule, y) for y in (gradient * standard, gradient))
        if training:
            gradient = gradient - (of_bias + standard * of_weight) * (1 / x.shape[0])
    return _affine(gradient * scale, weight, None), of_weight, of_bias


def _layer_norm(
    schedule: Schedule,
    _: Likes,
    x: Value,
    shape: Sequence[int],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> Sequence[Value]:
    _require_rows(x, len(shape) == 1)
    x = schedule.stored(x)
    mean, variance = _moments(schedule, x, -1)
    scale = _inverse_root(schedule, variance, eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


def _layer_norm_backward(
    schedule: Schedule,
    _: Likes,
    gradient: Value,
    x: Value,
    shape: Sequence[int],
    mean: Value,
    scale: Value,
    weight: Value | None,
    __: Value | None,
    wanted: Sequence[bool],
) -> Sequence[Value | None]:
    _require_rows(x, len(shape) == 1)
    gradient, standard = schedule.stored(gradient), (schedule.stored(x) - mean) * scale
    weighted = _affine(gradient, weight, None)
    shift, slope = (_mean(schedule, y, -1) for y in (weighted, weighted * standard))
    return (
        (weighted - shift - standard * slope) * scale,
        _by_feature(schedule, gradient * standard) if wanted[1] else None,
        _by_feature(schedule, gradient) if wanted[2] else None,
    )


NORMALIZATIONS: dict[str, Callable[..., Any]] = {
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
}
