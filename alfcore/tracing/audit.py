"""The last guard: before a compiled graph is used, it must do once what the function does."""

import math
from collections.abc import Callable, Iterator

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
    pairs = [pair for pair in zip(results, its_results, strict=True) if pair[0] is not pair[1]]
    # A result that should be 0 holds the rounding errors of the others.
    scale = max((_size(result, limit=1e3) for result, _ in pairs), default=0.0) + 1
    if not all(_agree(*pair, 10 * scale) for pair in pairs):
        raise UnfaithfulError("its graph gave other results than it does")
    for position in writes.keys() | its_writes.keys():
        nothing = torch.zeros(inputs[position].shape)
        expected, actual = (each.get(position, nothing) for each in (writes, its_writes))
        # A statistic that is 0, as the mean of standardised values is, holds only rounding errors.
        if not _agree(expected, actual, _size(inputs[position]) + 0.1):
            raise UnfaithfulError("its graph wrote other values than it does")


def rehearse(
    run: Callable[[], Nest], arguments: Nest, weights: Weights
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The results of `run`, and by position what it adds to `[*arguments, *weights]`.

    That is then undone. A result that is an argument stays that very tensor, as it may be large.
    """
    given = tensors_in(arguments)
    inputs = given + weights.read()
    before = [tensor.clone() for tensor in inputs]
    try:
        with seeded(None, inputs[-1].device), weights.replaced(weights.read()):
            results = [x if id(x) in map(id, given) else x.clone() for x in tensors_in(run())]
            after = enumerate(zip(given + weights.read(), before, strict=True))
            changed = ((n, new, old) for n, (new, old) in after if not torch.equal(new, old))
            return results, {n: _widened(new) - _widened(old) for n, new, old in changed}
    finally:
        for tensor, old in zip(inputs, before, strict=True):
            if not torch.equal(tensor, old):
                tensor.copy_(old)


def tensors_in(value: Nest) -> list[Tensor]:
    return [leaf for leaf in flatten_params(value) if isinstance(leaf, Tensor)]


def _widened(tensor: Tensor) -> Tensor:
    """In float64, on the CPU, as Apple's GPUs lack that dtype."""
    return tensor.cpu().double()


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Widened bit by bit, as a whole batch of images would take eight times its memory."""
    return map(_widened, tensor.flatten().split(2**16))


def _size(tensor: Tensor, limit: float = math.inf) -> float:
    return math.hypot(*(_norm(piece.clamp(-limit, limit)) for piece in _pieces(tensor)))


def _norm(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).norm())


def _agree(expected: Tensor, actual: Tensor, scale: float) -> bool:
    errors = []
    for one, other in zip(_pieces(expected), _pieces(actual), strict=True):
        if not torch.equal(one.isfinite(), other.isfinite()):
            return False
        errors.append(_norm(one - other))
    return math.hypot(*errors) <= _TOLERANCE * _size(expected) + _ROUNDING * scale
