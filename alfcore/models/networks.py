"""One network, a probabilistic ensemble of them (Chua et al. 2018), or a recurrent one."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize, silu, softplus

from alfcore.models.predictor import Examples, Outputs, Predictor
from alfcore.models.stopping import EarlyStopping
from alfcore.nest import Nest
from alfcore.networks.memory.memories import Memory, make_core
from alfcore.options import Count, Positive
from alfcore.options.checking import checked
from alfcore.specs import TensorSpec

_LOG_SCALES = -5.0, 1.0
_MOST_MIXING = 10.0  # keeps correlations away from 1, where the likelihood has no limit
_UPDATES_BETWEEN_CHECKS, _MOST_VALIDATED = 25, 2048


class _Layer(nn.Module):
    """A linear map for each member, all applied in one batched product."""

    def __init__(self, members: int, inputs: int, outputs: int, weight_norm: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))
        self.gain = nn.Parameter(torch.ones(members, 1, outputs)) if weight_norm else None

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight if self.gain is None else self.gain * normalize(self.weight, dim=1)
        return torch.baddbmm(self.bias, inputs, weight)


class NetworkPredictor(Predictor):
    """A `Predictor` that is a probabilistic ensemble of networks (Chua et al. 2018).

    Each member trains on its own bootstrap sample of the data, with early stopping.

    Args:
        inputs: The size of the input.
        reals: The number of real-valued outputs, each predicted as a normal distribution.
        bits: The number of binary outputs.
        members: The number of networks.
        hidden_sizes: The widths of each network's hidden layers.
        memory: A recurrent core, which the members share. They then stop training together.
        memory_size: The width of that core.
        loss: With "likelihood" the predicted noise depends on the input; with "mse" it is constant.
        weight_norm: Learn the length of each unit's weights apart from their direction.
        learning_rate: Adam's initial learning rate, which decays linearly during each fit.
        batch_size: The number of transitions in a minibatch.
        max_updates: The most gradient steps in one fit.
        covariance: With "full", the noise of the real outputs may be correlated.
    """

    noise: Tensor

    @checked
    def __init__(
        self,
        inputs: Count,
        reals: Count,
        bits: Count,
        members: Count = 5,
        hidden_sizes: Sequence[Count] = (64, 64),
        memory: Memory = None,
        memory_size: Count = 64,
        loss: Literal["likelihood", "mse"] = "likelihood",
        weight_norm: bool = False,
        learning_rate: Positive = 3e-3,
        batch_size: Count = 128,
        max_updates: Count = 1000,
        covariance: Literal["diagonal", "full"] = "diagonal",
    ) -> None:
        super().__init__()
        if covariance == "full" and loss != "likelihood":
            raise ValueError(f'covariance="full" needs loss="likelihood", but got {loss!r}.')
        self.members, self.learning_rate, self.batch_size = members, learning_rate, batch_size
        self.max_updates, self._learns_scale = max_updates, loss == "likelihood"
        self.core = make_core(memory, TensorSpec(inputs), memory_size) if memory else None
        if self.core:
            inputs, self.state_spec = inputs + self.core.output_spec.numel, self.core.state_spec
        self._sizes = [reals, reals * self._learns_scale, bits, reals**2 * (covariance == "full")]
        sizes = itertools.pairwise([inputs, *hidden_sizes, sum(self._sizes)])
        self.layers = nn.ModuleList(_Layer(members, *pair, weight_norm) for pair in sizes)
        if mixing := self._sizes[-1]:  # random correlations would make the first losses huge
            last: Any = self.layers[-1]
            (last.gain if weight_norm else last.weight).data[..., -mixing:] *= 0.01
        self.register_buffer("noise", torch.ones(members, 1, reals))

    def recall(self, cues: Tensor, memory: Nest, first: Tensor | None) -> tuple[Tensor, Nest]:
        return self.core(cues, memory, first) if self.core else super().recall(cues, memory, first)

    def forward(self, inputs: Tensor) -> Outputs:
        return self._predict(inputs)[0]

    def correlation(self, inputs: Tensor) -> Tensor | None:
        return self._predict(inputs)[1] if self._sizes[-1] else None

    def fit(self, training: Examples, validation: Examples) -> Mapping[str, float]:
        (rows, count), device = training.valid.shape, training.valid.device
        kept = max(_MOST_VALIDATED // rows, 1)
        validation = validation.take(torch.randperm(len(validation.ids), device=device)[:kept])
        weights = training.bootstrap_weights(self.members) if self.members > 1 else None
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate, fused=True)

        @torch.no_grad()
        def held_out_loss() -> Tensor:
            loss = self._loss(validation)
            return loss.mean(0, keepdim=True) if self.core else loss

        stopping, updates = EarlyStopping(list(self.parameters()), held_out_loss()), 0
        while updates < self.max_updates and not stopping.is_over:
            for _ in range(min(_UPDATES_BETWEEN_CHECKS, self.max_updates - updates)):
                # The rate falls, so that a fit which runs to its end is precise.
                optimizer.param_groups[0]["lr"] = self.learning_rate * (
                    1 - updates / self.max_updates
                )
                chosen = torch.randint(count, [max(self.batch_size // rows, 1)], device=device)
                with torch.enable_grad():
                    own = None if weights is None else weights[:, chosen]
                    self._loss(training.take(chosen), own).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                updates += 1
            stopping.check(held_out_loss())
        stopping.restore()
        with torch.no_grad():
            errors = self.forward(self._inputs(validation)).mean - validation.reals.flatten(0, 1)
            self.noise.copy_(errors[:, validation.valid.flatten()].square().mean(1, True).sqrt())
        return {"updates": updates}

    def _predict(self, inputs: Tensor) -> tuple[Outputs, Tensor | None]:
        *hidden, last = self.layers
        for layer in hidden:
            inputs = silu(layer(inputs))
        mean, log_scale, logits, mixing = last(inputs).split(self._sizes, -1)
        if not self._learns_scale:
            return Outputs(mean, self.noise.expand_as(mean), logits), None
        low, high = _LOG_SCALES
        scale = (low + softplus(high - softplus(high - log_scale) - low)).exp()
        factor = _correlation_factor(mixing, mean.shape[-1]) if self._sizes[-1] else None
        return Outputs(mean, scale, logits), factor

    def _inputs(self, examples: Examples) -> Tensor:
        return self.of_windows(examples).expand(self.members, -1, -1)

    def _loss(self, examples: Examples, weights: Tensor | None = None) -> Tensor:
        """Each member's mean, `[M]`, with these weights for the windows, `[M, N]`."""
        inputs = self._inputs(examples)
        (mean, scale, logits), factor = self.forward(inputs), self.correlation(inputs)
        error, bits = mean - examples.reals.flatten(0, 1), examples.bits.flatten(0, 1)
        if factor is not None:  # each error apart from those before it, and its own scale
            own = factor.diagonal(0, -2, -1)
            apart = torch.linalg.solve_triangular(factor, (error / scale)[..., None], upper=False)
            error, scale = apart[..., 0] * scale * own, scale * own
        of_reals = (
            (error / scale).square() / 2 + scale.log() if self._learns_scale else error.square()
        )
        of_bits = binary_cross_entropy_with_logits(logits, bits.expand_as(logits), reduction="none")
        counts = examples.valid[None] if weights is None else examples.valid * weights[:, None]
        losses = (of_reals.sum(-1) + of_bits.sum(-1)) * counts.flatten(1)
        return losses.sum(1) / examples.valid.sum().clamp_min(1)


def _correlation_factor(outputs: Tensor, size: int) -> Tensor:
    """From `[..., size * size]` to a lower triangle whose rows have length 1."""
    mixing = _MOST_MIXING * (outputs / _MOST_MIXING).tanh().unflatten(-1, (size, size))
    return normalize(mixing.tril(-1) + torch.eye(size, device=outputs.device), dim=-1)
