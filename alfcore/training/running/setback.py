"""Finds in a learning curve that a run has lost what it had learned."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_PARTS, _FEWEST_RECORDS = 10, 20
_SHARE_OF_GAIN, _SHARE_OF_BEST, _STANDARD_ERRORS = 0.5, 0.1, 5.0


class Setback(NamedTuple):
    """The mean returns of a curve's best tenth and of its last."""

    best: float
    steps: int
    """The steps at which the best tenth ends."""
    last: float


def find_setback(history: Sequence[Mapping[str, float]]) -> Setback | None:
    """The fall of `episode/return` from its best to its end, if that is both large and clear."""
    records = [record for record in history if "episode/return" in record]
    if len(records) < _FEWEST_RECORDS:
        return None
    returns = np.array([record["episode/return"] for record in records])
    width = len(returns) // _PARTS
    means = np.lib.stride_tricks.sliding_window_view(returns, width).mean(1)
    best, last = float(means.max()), float(means[-1])
    # Differences between neighbours show the noise without the trend.
    standard_error = np.diff(returns).std() / math.sqrt(width)
    is_clear = best - last > _STANDARD_ERRORS * standard_error
    is_large = best - last > max(_SHARE_OF_GAIN * (best - returns[0]), _SHARE_OF_BEST * abs(best))
    if not (is_clear and is_large):
        return None
    return Setback(best, int(records[means.argmax() + width - 1]["steps"]), last)
