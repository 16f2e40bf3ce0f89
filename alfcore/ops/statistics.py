"""Statistics over the valid steps of a batch.

`valid` covers the leading dimensions of `values`, and those are reduced. With no valid step, a
mean is 0.
"""

import torch
from torch import Tensor


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Return the mean of `values`, `[*batch, ...]`, over the entries where `valid` is true.

    `valid` is `[*batch]`, and those dimensions are reduced. Invalid entries have no effect, even if
    they are NaN. With no valid entry the mean is 0.
    """
    if values.shape[: valid.ndim] != valid.shape:
        raise ValueError(
            f"values has shape {tuple(values.shape)}, which does not start with that of valid, "
            f"{tuple(valid.shape)}."
        )
    kept = torch.where(valid[(..., *[None] * (values.ndim - valid.ndim))], values, 0.0)
    return kept.sum(tuple(range(valid.ndim))) / valid.sum().clamp_min(1)


def masked_moments(values: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the population variance of the valid entries."""
    mean = masked_mean(values, valid)
    return mean, masked_mean((values - mean).square(), valid)


def standardize(values: Tensor, valid: Tensor) -> Tensor:
    """Shift and scale `values` to mean 0 and variance 1 over the entries where `valid` is true."""
    mean, variance = masked_moments(values, valid)
    return (values - mean) / (variance.sqrt() + 1e-8)
