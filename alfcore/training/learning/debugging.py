"""What `debug=True` reports."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alfcore import nest, unstable
from alfcore.nest import Nest
from alfcore.specs import distributions_to_params
from alfcore.updates.rules import total_norm


def gradient_norms(losses: Mapping[str, Tensor], parameters: Sequence[Tensor]) -> dict[str, Tensor]:
    """The norm of each loss's own gradient."""
    norms = {}
    for name, loss in losses.items():
        gradients: Sequence[Tensor] = [torch.zeros_like(loss)]
        if loss.requires_grad:
            gradients = torch.autograd.grad(
                loss, parameters, retain_graph=True, materialize_grads=True
            )
        norms[f"gradient_norm/{name}"] = total_norm(gradients)
    return norms


def first_non_finite(inputs: Nest, compute: Callable[[], Any]) -> str:
    """A sentence that names the first of `inputs`, or else of `compute`'s results, to go wrong."""
    for path, leaf in nest.flatten_with_path(distributions_to_params(inputs)):
        if not _is_finite(leaf):
            return f"The first non-finite tensor is {path}."
    found: list[str] = []

    def observe(operation: Any, arguments: Any, result: Any) -> None:
        is_blank = "empty" in str(operation)
        if not (found or is_blank or _is_finite(result)) and any(map(torch.is_tensor, arguments)):
            found.append(f"The first non-finite tensor is the result of {operation}, {_where()}")

    with unstable.observing_operations(observe):
        compute()
    return found[0] if found else "Running the update again gave no non-finite tensor."


def _is_finite(value: Nest) -> bool:
    return all(leaf.isfinite().all() for leaf in nest.flatten(value) if isinstance(leaf, Tensor))


def _where() -> str:
    files = torch.__file__, __file__, unstable.__file__
    skipped = tuple(str(Path(file).parent) for file in files)
    stack = traceback.extract_stack()
    if any(frame.name == "grad" and frame.filename.startswith(skipped[0]) for frame in stack):
        return "in the backward pass. torch.autograd.detect_anomaly() shows its forward line."
    frame = next(frame for frame in reversed(stack) if not frame.filename.startswith(skipped))
    return f"at {frame.filename}:{frame.lineno}: {frame.line}"
