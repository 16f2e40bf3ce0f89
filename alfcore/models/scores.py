"""How good a forecast is."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scores(NamedTuple):
    """How well a model predicts one quantity.

    Attributes:
        mse: The mean squared error of the predicted mean, or of the predicted probabilities.
        sharpness: The mean predicted variance.
        calibration: The mean squared gap between the levels 0.1 to 0.9 and the share of values
            below those quantiles (Kuleshov et al. 2018). It is NaN if no output is real-valued.
    """

    mse: float
    sharpness: float
    calibration: float


def score(mean: Tensor, scale: Tensor, actual: Tensor, reals: int) -> Scores:
    """The scores of `[N, size]` forecasts, of which the first `reals` columns are normal."""
    levels = torch.arange(1, 10, device=mean.device) / 10
    ranks = torch.special.ndtr((actual - mean) / scale)[:, :reals]
    gaps = (ranks[..., None] <= levels).float().mean(0) - levels
    return Scores(*(float(x.square().mean()) for x in (actual - mean, scale, gaps)))
