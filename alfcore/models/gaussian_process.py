"""Exact Gaussian process regression. GPyTorch fits it, and plain tensors keep its posterior."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from alfcore.extras import require
from alfcore.models.predictor import Examples, Outputs, Predictor
from alfcore.options import Count
from alfcore.options.checking import checked

_LEAST_NOISE = 1e-4


class GaussianProcess(Predictor):
    """A `Predictor` with one exact Gaussian process for each output, fitted by GPyTorch.

    The outputs share the length scales of a squared-exponential kernel.

    Args:
        inputs: The size of the input.
        reals: The number of real-valued outputs.
        bits: The number of binary outputs, whose probabilities are regressed as numbers.
        points: The most transitions to condition on. If there are more, those far apart are kept.
        max_updates: The number of gradient steps on the marginal likelihood in each fit.
    """

    points: Tensor
    is_used: Tensor
    weights: Tensor
    lengths: Tensor
    variances: Tensor
    noises: Tensor

    @checked
    def __init__(
        self, inputs: Count, reals: Count, bits: Count, points: Count = 400, max_updates: Count = 40
    ) -> None:
        super().__init__()
        self.max_updates, self._sizes, outputs = max_updates, [reals, bits], reals + bits
        self.register_buffer("points", torch.zeros(points, inputs))
        self.register_buffer("is_used", torch.zeros(points, dtype=torch.bool))
        self.register_buffer("weights", torch.zeros(points, outputs))
        self.register_buffer("lengths", torch.full([inputs], inputs**0.5))
        self.register_buffer("variances", torch.ones(outputs))
        self.register_buffer("noises", torch.full([outputs], 0.01))

    def forward(self, inputs: Tensor) -> Outputs:
        mean, chances = (self._similarity(inputs, self.points) @ self.weights).split(
            self._sizes, -1
        )
        scale = self.noises[: self._sizes[0]].sqrt().expand_as(mean)
        return Outputs(mean, scale, chances.logit(1e-6))

    def epistemic_variance(self, inputs: Tensor) -> Tensor:
        points = self.points[self.is_used].double()
        across = self.variances[:, None, None] * self._similarity(points, inputs.double())
        explained = torch.linalg.solve_triangular(self._root(points), across, upper=False)
        return torch.clamp_min(self.variances - explained.square().sum(1).T, 0).float()

    def fit(self, training: Examples, validation: Examples) -> Mapping[str, float]:
        inputs, valid = training.inputs[training.valid], training.valid
        chosen = _far_apart(inputs, len(self.points))
        targets = torch.cat([training.reals[valid], training.bits[valid]], -1)[chosen].double()
        points, count = inputs[chosen].double(), len(chosen)
        likelihood = self._fit_kernel(points, targets.T)
        solved = torch.cholesky_solve(targets.T[..., None], self._root(points))[..., 0]
        self.is_used.copy_(torch.arange(len(self.points)) < count)
        self.points[:count], self.weights[:count] = points, solved.T * self.variances
        self.weights[count:] = 0
        return {"log_likelihood": likelihood}

    def _fit_kernel(self, points: Tensor, targets: Tensor) -> float:
        gpytorch, outputs = require("gpytorch", "gp"), torch.Size([len(targets)])
        floor = gpytorch.constraints.GreaterThan(_LEAST_NOISE)
        noise = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=floor, batch_shape=outputs)
        shared = gpytorch.kernels.RBFKernel(ard_num_dims=points.shape[1])
        kernel = gpytorch.kernels.ScaleKernel(shared, batch_shape=outputs)
        parts: Any = torch.nn.ModuleList([noise, kernel]).to(points)
        # Hyperparameters of constant or unused variables drift to where their gradient vanishes.
        shared.lengthscale = self.lengths.clamp_max(20)
        kernel.outputscale = self.variances.clamp_min(1e-2)
        noise.noise = self.noises[:, None].clamp_min(1.01 * _LEAST_NOISE)
        # The gradients shrink by orders of magnitude, so only their signs are followed.
        optimizer = torch.optim.Rprop(parts.parameters(), 0.3, step_sizes=(1e-3, 2.0))
        exact = gpytorch.settings.fast_computations(False, False, False)
        with torch.enable_grad(), exact, warnings.catch_warnings(action="ignore"):  # of jitter
            for _ in range(self.max_updates):
                prior = gpytorch.distributions.MultivariateNormal(0 * targets, kernel(points))
                likelihood = noise(prior).log_prob(targets).sum() / targets.numel()
                optimizer.zero_grad()
                (-likelihood).backward()
                optimizer.step()
        self.lengths.copy_(shared.lengthscale.detach()[0])
        self.variances.copy_(kernel.outputscale.detach())
        self.noises.copy_(noise.noise.detach()[:, 0])
        return float(likelihood.detach())

    def _similarity(self, first: Tensor, second: Tensor) -> Tensor:
        first, second = first / self.lengths, second / self.lengths
        own = first.square().sum(-1, keepdim=True) + second.square().sum(-1)
        return (first @ second.T - own / 2).exp()

    def _root(self, points: Tensor) -> Tensor:
        """The Cholesky factor of each output's covariance, `[outputs, n, n]`."""
        covariance = self.variances[:, None, None] * self._similarity(points, points)
        noise = self.noises[:, None].expand(-1, len(points)).diag_embed()
        return torch.linalg.cholesky(covariance + noise)  # type: ignore[no-any-return]


def _far_apart(rows: Tensor, count: int) -> Tensor:
    """The places of up to `count` rows, each the farthest from those before it."""
    if len(rows) <= count:
        return torch.arange(len(rows))
    chosen, nearest = [0], torch.full_like(rows[:, 0], torch.inf)
    while len(chosen) < count:
        nearest = nearest.minimum((rows - rows[chosen[-1]]).square().sum(1))
        nearest[chosen[-1]] = -1
        chosen.append(int(nearest.argmax()))
    return torch.tensor(chosen)
