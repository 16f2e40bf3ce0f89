"""The update rule of trust region policy optimisation (Schulman et al. 2015)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alfcore.nest import Nest
from alfcore.steps import eager
from alfcore.updates.rules import Objective, UpdateRule

_BACKTRACKS, _SHRINK = 10, 0.8


class TrustRegion(UpdateRule):
    """TRPO's update rule: a natural-gradient step with a line search (Schulman et al. 2015).

    The loss must come with a differentiable metric "kl" that is 0 at the current parameters. If no
    step lowers the loss within the KL limit, the parameters stay as they are.

    Args:
        max_kl: The largest "kl" that one update may cause.
        solver_iterations: The most conjugate-gradient iterations.
        damping: Added to the diagonal of the Fisher matrix.
    """

    def __init__(
        self, max_kl: float = 0.01, solver_iterations: int = 10, damping: float = 0.1
    ) -> None:
        self.max_kl, self.solver_iterations, self.damping = max_kl, solver_iterations, damping

    @eager
    def direction(self, objective: Objective) -> list[Tensor]:
        parameters, (loss, metrics) = objective.parameters, objective()

        def gradient(scalar: Tensor, **options: Any) -> Tensor:
            parts = torch.autograd.grad(scalar, parameters, materialize_grads=True, **options)
            return torch.cat([part.flatten() for part in parts])

        def split(flat: Tensor) -> list[Tensor]:
            parts = flat.split([parameter.numel() for parameter in parameters])
            return list(map(Tensor.view_as, parts, parameters))

        def curvature(vector: Tensor) -> Tensor:
            return gradient(kl_slope @ vector, retain_graph=True) + self.damping * vector

        slope = torch.cat([part.flatten() for part in objective.gradient()])
        kl_slope = gradient(metrics["kl"], create_graph=True)
        step = conjugate_gradient(curvature, slope, self.solver_iterations)
        step = step * (2 * self.max_kl / (step @ curvature(step)).clamp_min(1e-12)).sqrt()
        if not step.isfinite().all():
            return split(step)  # for the learner to report
        with torch.no_grad():
            for _ in range(_BACKTRACKS):
                new_loss, moved = objective(list(map(torch.sub, parameters, split(step))))
                if new_loss < loss and moved["kl"] <= self.max_kl:
                    return split(step)
                step = _SHRINK * step
        return split(0 * step)

    def apply(self, parameters: Sequence[Tensor], direction: Sequence[Tensor], state: Nest) -> None:
        for parameter, step in zip(parameters, direction, strict=True):
            parameter.sub_(step)


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """The x for which `product(x)` is `target`, where that is linear and positive definite."""
    solution, residual, direction = torch.zeros_like(target), target, target
    for _ in range(steps):
        if (error := residual @ residual) <= 1e-12 * (target @ target):
            break
        image = product(direction)
        length = error / (direction @ image)
        solution, residual = solution + length * direction, residual - length * image
        direction = residual + (residual @ residual) / error * direction
    return solution
