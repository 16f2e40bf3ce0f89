"""Policy-gradient losses, entry by entry."""

import torch
from torch import Tensor


def clipped_surrogate_loss(ratio: Tensor, advantage: Tensor, clip: float | Tensor) -> Tensor:
    """Return PPO's loss for each entry: -min(ratio A, clamp(ratio, 1 - clip, 1 + clip) A).

    This is equation 7 of Schulman et al. (2017), negated.

    Args:
        ratio: The action's probability now, over its probability when it was chosen.
        advantage: The advantage A, of the same shape.
        clip: How far the ratio may move from 1 before the gain stops counting.
    """
    if ratio.shape != advantage.shape:
        raise ValueError(
            f"ratio has shape {tuple(ratio.shape)}, but advantage has {tuple(advantage.shape)}."
        )
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    return -torch.minimum(ratio * advantage, clipped * advantage)


def probability_ratio(log_ratio: Tensor) -> Tensor:
    """Return exp(log_ratio), with `log_ratio` capped at 20 so that gradients stay finite."""
    return log_ratio.clamp_max(20).exp()
