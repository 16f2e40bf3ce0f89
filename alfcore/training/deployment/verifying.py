"""Running an exported graph beside its policy, before it is written."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.extras import require
from alfcore.nest import Nest
from alfcore.seeding import seeded
from alfcore.specs import sample_from_spec

# Neither is the size that the graph was traced at.
_BATCH_SIZES = (1, 16)
_TOLERANCE = 1e-2
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


@torch.no_grad()
def require_faithful(
    model: Any, policy: Callable[..., list[Tensor]], specs: Nest, inputs: Sequence[str]
) -> None:
    """Refuse an ONNX `model` unless onnxruntime gets from it what `policy` gives.

    `inputs` are the paths in `specs` of the policy's arguments.
    """
    draws = any(node.op_type.startswith(_RANDOM_OPERATORS) for node in model.graph.node)
    with seeded(0):
        batches = [_sample(specs, inputs, rows) for rows in _BATCH_SIZES]
        expected = [policy(*batch.values()) for batch in batches]
    results = _run(model, batches)
    for output, ours, theirs in zip(
        model.graph.output, zip(*expected, strict=True), zip(*results, strict=True), strict=True
    ):
        has_shapes = [tuple(one.shape) for one in ours] == [one.shape for one in theirs]
        if not (has_shapes and (draws or _mostly_agree(ours[-1].numpy(), theirs[-1]))):
            raise ValueError(
                f"The exported graph gives another {output.name} than the policy. Use load_policy."
            )


def _sample(specs: Nest, names: Sequence[str], rows: int) -> dict[str, Tensor]:
    values = dict(nest.flatten_with_path(sample_from_spec(specs, rows)))
    return {name: values[name] for name in names}


def _run(model: Any, batches: list[dict[str, Tensor]]) -> list[list[Any]]:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # the error says the same
    try:
        session = runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return [session.run(None, nest.tensor_to_array(batch)) for batch in batches]
    except Exception as error:  # its errors share no other base
        reason = " ".join(str(error).split())[:300]
        message = f"onnxruntime cannot run the exported graph. Use load_policy. It says: {reason}"
        raise ValueError(message) from None


def _mostly_agree(ours: Any, theirs: Any) -> bool:
    """Rounding may tip a near tie between two actions, in a few rows."""
    close = np.isclose(ours, theirs, _TOLERANCE, _TOLERANCE, equal_nan=True)
    return bool(close.reshape(len(close), -1).all(1).mean() >= 0.75)
