"""Losses and targets for values that are numbers, histograms or quantiles."""

import math

import torch
from torch import Tensor


def huber_loss(error: Tensor, delta: float = 1.0) -> Tensor:
    """Half the squared error up to a size of `delta`, and linear beyond (Huber 1964).

    Args:
        error: Of any shape, which the result keeps.
        delta: Where the loss turns linear. With infinity it never does.
    """
    if delta == math.inf:
        return error.square() / 2
    size = error.abs()
    clipped = size.clamp_max(delta)
    return clipped * size.sub(clipped, alpha=0.5)


def categorical_projection(
    returns: Tensor, chances: Tensor, low: float, high: float, atoms: int
) -> Tensor:
    """Move a distribution onto evenly spaced atoms (Bellemare et al. 2017, equation 7).

    The chance of each return is split between the two nearest atoms, so that its mean is kept. A
    return outside the range goes to the atom at that end.

    Args:
        returns: `[..., N]`, the values that the distribution takes.
        chances: `[..., N]`, their probabilities.
        low: The value of the first atom.
        high: The value of the last atom.
        atoms: How many atoms there are, at least 2.

    Returns:
        The probability of each atom, `[..., atoms]`.

    Examples:
        >>> import torch
        >>> categorical_projection(torch.tensor([0.5, 9.0]), torch.tensor([0.5, 0.5]), 0, 2, 3)
        tensor([0.2500, 0.2500, 0.5000])
    """
    position = ((returns - low) * ((atoms - 1) / (high - low))).clamp(0, atoms - 1)
    # A NaN would be no index. It stays in the shares, and so reaches the loss.
    below = position.nan_to_num(0.0).floor().clamp_max(atoms - 2).long()
    upper_share = position - below
    projected = chances.new_zeros(*returns.shape[:-1], atoms)
    projected = projected.scatter_add(-1, below, chances * (1 - upper_share))
    return projected.scatter_add(-1, below + 1, chances * upper_share)


def two_hot(values: Tensor, low: float, high: float, atoms: int) -> Tensor:
    """Each value as probabilities of its two nearest atoms, `[..., atoms]`, whose mean it is.

    The atoms are evenly spaced from `low` to `high`. A value outside that range is clipped.
    """
    returns = values.unsqueeze(-1)
    return categorical_projection(returns, torch.ones_like(returns), low, high, atoms)


def quantile_huber_loss(quantiles: Tensor, targets: Tensor, delta: float = 1.0) -> Tensor:
    """The loss of quantile regression (Dabney et al. 2018), as a mean over all pairs.

    A pair's loss is |tau - 1{u < 0}| huber(u) / delta, where u is the target less the quantile.

    Args:
        quantiles: `[..., N]`. Entry i estimates the quantile at tau = (i + 1/2) / N.
        targets: `[..., M]`, equally likely samples of the distribution to fit.
        delta: Errors below this size count by their square, which smooths the loss.

    Returns:
        The loss, `[...]`.
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    errors = targets.unsqueeze(-2) - quantiles.unsqueeze(-1)
    weights = torch.where(errors < 0, 1 - levels, levels)
    return (weights * huber_loss(errors, delta)).mean((-2, -1)) / delta
