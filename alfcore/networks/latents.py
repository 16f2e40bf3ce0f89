"""Latent variables with a learned prior."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alfcore.networks.external import MemoryWithUsage, Reader
from alfcore.networks.heads import Projection
from alfcore.networks.layers import mlp
from alfcore.networks.recurrent import Core
from alfcore.specs import TensorSpec

_LOG_VARIANCE_RANGE = (-12.0, 6.0)


class Belief(NamedTuple):
    latent: Any
    kl: Any
    """Of the posterior from the prior."""


class GaussianLatent(nn.Module):
    """The encoder of a conditional VAE. The posterior adds to the prior's mean and log-variance.

    With no `context_size`, the prior is the standard normal.
    """

    def __init__(self, evidence_size: int, size: int, context_size: int = 0, width: int = 64):
        super().__init__()
        self.prior = Projection(context_size, (2 * size,)) if context_size else None
        self.residual = mlp(evidence_size + context_size, [width], "tanh", 1.0)
        self.residual.append(Projection(width, (2 * size,), 1.0))
        # Loud noise at the start would drown what the decoders have to learn from.
        nn.init.constant_(self.residual[-1].bias[size:], -2.0)  # type: ignore[index]

    def forward(self, evidence: Tensor, noise: Tensor, context: Tensor | None = None) -> Belief:
        """`noise` is standard normal, `[..., size]`. Zeros give the posterior's mean."""
        seen = evidence if context is None else torch.cat([evidence, context], -1)
        shift, log_ratio = self.residual(seen).chunk(2, -1)
        prior = self.prior(context) if self.prior else seen.new_zeros(2)
        mean, log_variance = prior.chunk(2, -1)
        log_variance, log_ratio = (x.clamp(*_LOG_VARIANCE_RANGE) for x in (log_variance, log_ratio))
        latent = mean + shift + noise * ((log_variance + log_ratio) / 2).exp()
        kl = shift.square() * (-log_variance).exp() + log_ratio.exp() - 1 - log_ratio
        return Belief(latent, kl.sum(-1) / 2)


class Evidence(NamedTuple):
    """The input of a `LatentMemory`. All are vectors."""

    observation: Any
    prev_action: Any
    noise: Any


class LatentState(NamedTuple):
    latent: Any
    reader: Any
    memory: Any


class LatentMemory(Core):
    """MERLIN's model: the prior of each latent comes from a memory of the earlier ones."""

    def __init__(self, input_spec: Evidence, size: int, rows: int, keys: int) -> None:
        super().__init__(input_spec, Belief(input_spec.noise, TensorSpec(())))
        observed, acted, dim = (spec.numel for spec in input_spec)
        self.memory = MemoryWithUsage(dim, rows)
        self.reader = Reader(dim + acted, self.memory, size, keys)
        self.latent = GaussianLatent(observed, dim, self.reader.output_size, size)
        self.state_spec = LatentState(
            input_spec.noise, self.reader.state_spec, self.memory.state_spec
        )

    def step(self, inputs: Evidence, state: LatentState) -> tuple[Belief, LatentState]:
        before = torch.cat([state.latent, inputs.prev_action], -1)
        context, reader, memory = self.reader(before, state.reader, state.memory)
        memory = self.memory.write(memory, state.latent.detach())
        belief = self.latent(inputs.observation, inputs.noise, context)
        return belief, LatentState(belief.latent, reader, memory)
