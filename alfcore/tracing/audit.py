"""The last guard: before a compiled graph is used, it must do once what the function does."""

from collections.abc import Callable

import torch
from torch import Tensor

from alfcore.nest import Nest
from alfcore.networks.weights import Weights
from alfcore.seeding import seeded
from alfcore.specs.distribution_spec import flatten_params

# Far above rounding errors, and far below what a missing operation changes.
_TOLERANCE = 1e-2
_ROUNDING = 1e-6


class UnfaithfulError(Exception):
    """A graph would not do what the function does."""


def audit(
    function: Callable[..., Nest],
    arguments: Nest,
    program: Callable[[list[Tensor]], Nest],
    weights: Weights,
) -> None:
    """Run both on the same values and noise, and compare results and writes. Nothing is kept."""
    inputs = tensors_in(arguments) + weights.read()
    results, writes = rehearse(lambda: function(*arguments), arguments, weights)
    its_results, its_writes = rehearse(lambda: program(inputs), arguments, weights)
    # A result that should be 0 holds the rounding errors of the others.
    scale = max((_size(result.clamp(-1e3, 1e3)) for result in results), default=0.0) + 1
    if not all(map(_agree, results, its_results, [10 * scale] * len(results))):
        raise UnfaithfulError("its graph gave other results than it does")
    if not all(map(_agree, writes, its_writes, map(_size, inputs))):
        raise UnfaithfulError("its graph wrote other values than it does")


def rehearse(
    run: Callable[[], Nest], arguments: Nest, weights: Weights
) -> tuple[list[Tensor], list[Tensor]]:
    """The results of `run`, and what it adds to the arguments and weights, which is then undone."""
    given = tensors_in(arguments)
    inputs = given + weights.read()
    before = [tensor.clone() for tensor in inputs]
    try:
        with seeded(None, inputs[-1].device), weights.replaced(weights.read()):
            results = [_widened(result) for result in tensors_in(run())]
            after = zip(given + weights.read(), before, strict=True)
            return results, [_widened(new) - _widened(old) for new, old in after]
    finally:
        for tensor, old in zip(inputs, before, strict=True):
            if not torch.equal(tensor, old):
                tensor.copy_(old)


def tensors_in(value: Nest) -> list[Tensor]:
    return [leaf for leaf in flatten_params(value) if isinstance(leaf, Tensor)]


def _widened(tensor: Tensor) -> Tensor:
    """A copy in float64, on the CPU, as Apple's GPUs lack that dtype."""
    return tensor.to("cpu", copy=True).double()


def _size(tensor: Tensor) -> float:
    return float(_widened(tensor).nan_to_num(0, 0, 0).norm())


def _agree(expected: Tensor, actual: Tensor, scale: float) -> bool:
    allowed = _TOLERANCE * _size(expected) + _ROUNDING * scale
    return (
        torch.equal(expected.isfinite(), actual.isfinite()) and _size(expected - actual) <= allowed
    )
