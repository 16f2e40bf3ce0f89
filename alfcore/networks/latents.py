"""Latent variables with a learned prior."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alfcore.networks.heads import Projection
from alfcore.networks.layers import mlp
from alfcore.networks.memory.external import MemoryWithUsage, Reader
from alfcore.networks.memory.recurrent import Core
from alfcore.specs import TensorSpec

_LOG_VARIANCE_RANGE = (-12.0, 6.0)


class Belief(NamedTuple):
    """A sample from the posterior over a latent variable, with the posterior's KL divergence.

    Attributes:
        latent: The reparameterised sample, `[..., size]`.
        kl: KL(posterior || prior), `[...]`, summed over the latent's dimensions.
    """

    latent: Any
    kl: Any


class GaussianLatent(nn.Module):
    """The encoder of a conditional VAE, with a diagonal normal prior and posterior.

    The posterior adds a learned correction to the prior's mean and log-variance.

    Args:
        evidence_size: The size of the input that only the posterior sees.
        size: The size of the latent variable.
        context_size: The size of the input that both see. With 0, the prior is standard normal.
        width: The width of the posterior's hidden layer.
    """

    def __init__(self, evidence_size: int, size: int, context_size: int = 0, width: int = 64):
        super().__init__()
        self.prior = Projection(context_size, (2 * size,)) if context_size else None
        self.residual = mlp(evidence_size + context_size, [width], "tanh", 1.0)
        self.residual.append(Projection(width, (2 * size,), 1.0))
        # The posterior starts narrow, as a wide one would drown the signal that decoders need.
        nn.init.constant_(self.residual[-1].bias[size:], -2.0)  # type: ignore[index]

    def forward(self, evidence: Tensor, noise: Tensor, context: Tensor | None = None) -> Belief:
        """Return the `Belief` for `evidence` and `context`, vectors with one batch shape.

        `noise` is standard normal, `[..., size]`. Zeros give the posterior's mean.
        """
        seen = evidence if context is None else torch.cat([evidence, context], -1)
        shift, log_ratio = self.residual(seen).chunk(2, -1)
        prior = self.prior(context) if self.prior else seen.new_zeros(2)
        mean, log_variance = prior.chunk(2, -1)
        log_variance, log_ratio = (x.clamp(*_LOG_VARIANCE_RANGE) for x in (log_variance, log_ratio))
        latent = mean + shift + noise * ((log_variance + log_ratio) / 2).exp()
        kl = shift.square() * (-log_variance).exp() + log_ratio.exp() - 1 - log_ratio
        return Belief(latent, kl.sum(-1) / 2)


class Evidence(NamedTuple):
    """The input of a `LatentMemory`, as three vectors.

    Attributes:
        observation: The encoded observation, which only the posterior sees.
        prev_action: The encoded previous action.
        noise: Standard normal noise for the posterior's sample, of the latent variable's size.
    """

    observation: Any
    prev_action: Any
    noise: Any


class LatentState(NamedTuple):
    latent: Any
    reader: Any
    memory: Any


class LatentMemory(Core):
    """The recurrent core of MERLIN (Wayne et al. 2018), which maps `Evidence` to a `Belief`.

    The prior of each latent variable comes from reading an external memory of the earlier ones.

    Args:
        input_spec: An `Evidence` of specs. The spec of `noise` sets the latent variable's size.
        size: The width of the LSTM and of the posterior's hidden layer.
        rows: The number of latent variables that the memory holds.
        keys: The number of read heads.
    """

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
