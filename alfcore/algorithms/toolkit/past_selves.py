"""The opponents of self-play."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from alfcore.networks import Weights

_POOL_SIZE = 16
_SHARE_OF_LATEST = 0.5


class PastSelves(nn.Module):
    """A frozen copy of a module, `opponent`, that takes on weights which the module has had.

    The pool is a uniform sample of all the calls of `draw` so far. It lies in buffers, so that a
    checkpoint holds it.

    Args:
        original: The module that is trained.
        seed: Seeds the draws, which are the same on all ranks.
    """

    draws: Tensor

    def __init__(self, original: nn.Module, seed: int) -> None:
        super().__init__()
        self.opponent = copy.deepcopy(original).requires_grad_(False)
        self._seed, self._own, self._original = seed, Weights(self.opponent), Weights(original)
        self.register_buffer("draws", torch.zeros((), dtype=torch.int64))
        self.pool = nn.Module()
        for number, weight in enumerate(self._own.read()):
            self.pool.register_buffer(str(number), weight.new_zeros(_POOL_SIZE, *weight.shape))

    @torch.no_grad()
    def draw(self) -> None:
        """Offer the present weights to the pool, and play either those or some from the pool."""
        count = int(self.draws.add_(1))
        random = np.random.default_rng([self._seed, count])
        # Reservoir sampling: the k-th offer gets a slot with a chance of the pool's size over k.
        slot = count - 1 if count <= _POOL_SIZE else random.integers(count)
        plays_latest = random.random() < _SHARE_OF_LATEST
        chosen = random.integers(min(count, _POOL_SIZE))
        each = zip(self._own.read(), self._original.read(), self.pool.buffers(), strict=True)
        for own, latest, pool in each:
            if slot < _POOL_SIZE:
                pool[slot] = latest
            own.copy_(latest if plays_latest else pool[chosen])
