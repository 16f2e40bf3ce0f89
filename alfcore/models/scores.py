"""How good a forecast is."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scores(NamedTuple):
    """How well a model predicts one quantity on held-out data."""

    mse: float
    """The mean squared error of the mean; for a category or a termination, that of its chances."""
    sharpness: float
    """The mean predicted variance."""
    calibration: float
    """The mean squared gap between the levels 0.1 to 0.9 and the share of values below those
    quantiles (Kuleshov et al. 2018). Only real numbers count, and without any it is NaN."""


def score(mean: Tensor, scale: Tensor, actual: Tensor, reals: int) -> Scores:
    """Of `[N, size]` forecasts, of which the first `reals` columns are normal."""
    levels = torch.arange(1, 10, device=mean.device) / 10
    ranks = torch.special.ndtr((actual - mean) / scale)[:, :reals]
    gaps = (ranks[..., None] <= levels).float().mean(0) - levels
    return Scores(*(float(x.square().mean()) for x in (actual - mean, scale, gaps)))
