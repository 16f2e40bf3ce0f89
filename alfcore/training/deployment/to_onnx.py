"""A flat policy as an ONNX graph."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from alfcore.extras import require
from alfcore.training.deployment.flat_policy import FlatPolicy
from alfcore.training.deployment.verifying import require_faithful

# onnxruntime lacks kernels for many pairs of these operators and dtypes.
_NARROW_DTYPES = {"INT8", "INT16", "UINT16", "UINT32"}
_ELEMENTWISE = {"Add", "Clip", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Sub", "Where"}


def to_onnx(policy: FlatPolicy, metadata: Mapping[str, str]) -> bytes:
    for module in ("onnxscript", "onnxruntime"):
        require(module, "onnx")
    with _quietly():
        batch = torch.export.Dim("batch")
        program: Any = torch.onnx.export(
            policy,
            policy.examples(),
            input_names=policy.inputs,
            output_names=policy.outputs,
            dynamic_shapes=(tuple({0: batch} for _ in policy.inputs),),
            verbose=False,
        )
    _widen_integers(program.model.graph)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(metadata)
    model = program.model_proto
    require_faithful(model, policy, policy.specs, policy.inputs)
    return bytes(model.SerializeToString())


def _widen_integers(graph: Any) -> None:
    """Let the elementwise operators on narrow integers compute in int64, and cast back."""
    ir = require("onnxscript", "onnx").ir

    def is_narrow(value: Any) -> bool:
        return value is not None and getattr(value.dtype, "name", "") in _NARROW_DTYPES

    for node in list(graph):
        if node.op_type not in _ELEMENTWISE or not any(map(is_narrow, node.inputs)):
            continue
        [result] = node.outputs
        for place, value in enumerate(node.inputs):
            if is_narrow(value):
                graph.insert_before(
                    node, cast := ir.node("Cast", [value], {"to": ir.DataType.INT64})
                )
                node.replace_input_with(place, cast.outputs[0])
        if is_narrow(result):  # the node hands its result, and that one's name, to a last cast
            wide = ir.node(node.op_type, node.inputs)
            graph.insert_before(node, wide)
            node.resize_inputs(1)
            node.replace_input_with(0, wide.outputs[0])
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", result.dtype)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's messages about optional packages and its own internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
