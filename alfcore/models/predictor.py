"""The regression inside a world model, on flat vectors."""

import abc
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from alfcore.nest import Nest

_HELD_OUT = 0.1
_POISSON_CDF = np.cumsum(np.exp(-1) / np.cumprod([1, *range(1, 12)]))


class Outputs(NamedTuple):
    """What M members predict for N rows."""

    mean: Tensor
    """`[M, N, reals]`."""
    scale: Tensor
    """`[M, N, reals]`, the standard deviation of the noise around the mean."""
    logits: Tensor
    """`[M, N, bits]`."""


class Examples(NamedTuple):
    """N windows of W transitions. All but the last field are `[W, N, ...]`."""

    inputs: Tensor
    cues: Tensor
    """Like the inputs, but with the previous action. A memory reads them."""
    first: Tensor
    reals: Tensor
    bits: Tensor
    valid: Tensor
    ids: Tensor
    """`[N]`. A window's id fixes its side of the validation split, and its bootstrap weights."""

    def take(self, windows: Tensor) -> "Examples":
        return Examples._make([*(leaf[:, windows] for leaf in self[:-1]), self.ids[windows]])

    def split(self) -> tuple["Examples", "Examples"]:
        """The training and the validation windows. With too few to split, both are all of them."""
        is_held = torch.from_numpy(_uniform(self.ids, 1)[0] < _HELD_OUT).to(self.ids.device)
        sides = [(self.valid.any(0) & side).nonzero()[:, 0] for side in (~is_held, is_held)]
        return (self.take(sides[0]), self.take(sides[1])) if all(map(len, sides)) else (self, self)

    def bootstrap_weights(self, members: int) -> Tensor:
        """`[members, N]` draws from Poisson(1): how often each member counts each window."""
        counts = _POISSON_CDF.searchsorted(_uniform(self.ids, members + 1)[1:])
        return torch.from_numpy(counts).to(self.inputs)


class Predictor(nn.Module, abc.ABC):
    """The base of the regression models inside a `WorldModel`, which work on flat vectors.

    A subclass is built as `Kind(inputs, reals, bits)`, from the size of the input and the numbers
    of real and binary outputs. It defines `forward` and `fit`. An ensemble also sets `members`, and
    a recurrent model sets `state_spec` and defines `recall`.
    """

    members: int = 1
    state_spec: Nest = ()

    def recall(self, cues: Tensor, memory: Nest, first: Tensor | None) -> tuple[Tensor, Nest]:
        """Return features of the episode so far, to append to the inputs, and the next memory.

        `cues` are inputs that hold the previous action. `first` is true where an episode starts.
        """
        return cues[..., :0], ()

    @abc.abstractmethod
    def forward(self, inputs: Tensor) -> Outputs:
        """Return `(mean, scale, logits)`, each `[M, N, ...]`, for M members' `[M, N, size]`."""

    def correlation(self, inputs: Tensor) -> Tensor | None:
        """Return the Cholesky factor of the noise's correlations, `[M, N, reals, reals]`.

        `None` means that the noise of each output is independent.
        """
        return None

    def epistemic_variance(self, inputs: Tensor) -> Tensor | float:
        """Return any model variance beyond the members' disagreement, for inputs `[N, size]`."""
        return 0.0

    @abc.abstractmethod
    def fit(self, training: Examples, validation: Examples) -> Mapping[str, float]:
        """Train on windows of transitions from the current weights, and return any metrics."""

    def of_windows(self, examples: Examples) -> Tensor:
        """The inputs with their features, `[W * N, size]`. Each window starts from no memory."""
        features, _ = self.recall(examples.cues, (), examples.first)
        return torch.cat([examples.inputs, features], -1).flatten(0, 1)


def _uniform(ids: Tensor, streams: int) -> np.ndarray:
    """`[streams, N]` numbers from 0 to 1 that hash the ids: SplitMix64."""
    offsets = np.arange(1, streams + 1, dtype=np.uint64)[:, None]
    mixed = ids.numpy(force=True).astype(np.uint64) * 1024 + offsets
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        mixed = (mixed ^ (mixed >> shift)) * np.uint64(factor)
    return np.asarray((mixed ^ (mixed >> 31)) / 2**64)
