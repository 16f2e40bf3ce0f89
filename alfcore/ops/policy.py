"""Policy-gradient losses, entry by entry."""

import torch
from torch import Tensor


def clipped_surrogate_loss(ratio: Tensor, advantage: Tensor, clip: float | Tensor) -> Tensor:
    """-min(ratio A, clip(ratio, 1 - clip, 1 + clip) A) (Schulman et al. 2017, equation 7).

    `ratio` is the probability of the action now over its probability when it was chosen.
    """
    if ratio.shape != advantage.shape:
        raise ValueError(
            f"ratio has shape {tuple(ratio.shape)}, but advantage has {tuple(advantage.shape)}."
        )
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    return -torch.minimum(ratio * advantage, clipped * advantage)


def probability_ratio(log_ratio: Tensor) -> Tensor:
    """exp(log_ratio), kept from overflowing, which would turn the gradient into NaN."""
    return log_ratio.clamp_max(20).exp()
