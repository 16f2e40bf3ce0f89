"""A policy as one ONNX graph over flat tensors."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.extras import require
from alfcore.options import checked
from alfcore.specs import TensorSpec, clip_to_spec, spec_to_json
from alfcore.specs.values import clipped_zeros
from alfcore.steps import StepType, TimeStep
from alfcore.steps.experience import is_eager
from alfcore.storage import files
from alfcore.training.deployment.verifying import require_faithful
from alfcore.training.saving.references import offering_remedy
from alfcore.training.saving.saved import load_run
from alfcore.training.saving.settings import Which

_EXAMPLE_ROWS = 3
# onnxruntime lacks kernels for many pairs of these operators and dtypes.
_NARROW_DTYPES = {"INT8", "INT16", "UINT16", "UINT32"}
_ELEMENTWISE = {"Add", "Clip", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Sub", "Where"}


class _FlatPolicy(nn.Module):
    """`predict_step` over named tensors. A state of zeros starts an episode."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self.algorithm = algorithm
        state = {"started": TensorSpec((), torch.bool), "prev_action": algorithm.action_spec}
        self.specs = {
            "observation": algorithm.observation_spec,
            "state": state | {"memory": algorithm.state_spec},
        }
        self.inputs = [path for path, _ in nest.flatten_with_path(self.specs)]
        results = {"action": algorithm.action_spec, "next_state": self.specs["state"]}
        self.outputs = [path for path, _ in nest.flatten_with_path(results)]

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        algorithm, given = self.algorithm, dict(zip(self.inputs, tensors, strict=True))
        rows = tensors[0].shape[0]

        def blank(path: str, spec: TensorSpec) -> Tensor:
            return given.get(path, clipped_zeros(spec).expand(rows, *spec.shape))

        full = nest.map_structure_with_path(blank, self.specs)
        state, zeros = full["state"], torch.zeros(rows)
        step_type = torch.where(state["started"], StepType.MID, StepType.FIRST).int()
        before = clip_to_spec(state["prev_action"], algorithm.action_spec)
        time_step = TimeStep(step_type, zeros, zeros + 1, full["observation"], before, zeros.int())
        action, memory, _ = algorithm.predict_step(time_step, state["memory"])
        action = clip_to_spec(action, algorithm.action_spec)
        again = nest.map_structure(torch.clone, action)
        state = {"started": zeros == 0, "prev_action": again, "memory": memory}
        results = dict(nest.flatten_with_path({"action": action, "next_state": state}))
        return [results[name] for name in self.outputs]

    def examples(self) -> tuple[Tensor, ...]:
        values = dict(nest.flatten_with_path(clipped_zeros(self.specs, _EXAMPLE_ROWS)))
        return tuple(values[name] for name in self.inputs)

    def prune(self) -> None:
        """Keep only the inputs that some action depends on, at once or through the state."""
        program = torch.export.export(self, self.examples())
        inputs = dict(zip(program.graph_signature.user_inputs, self.inputs, strict=True))
        outputs = dict(zip(self.outputs, program.graph.output_node().args[0], strict=True))
        waiting = [node for name, node in outputs.items() if name.startswith("action")]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            feeds = outputs.get(f"next_{inputs.get(node.name)}")
            sources = {*node.all_input_nodes, *([feeds] if feeds else [])} - seen
            seen |= sources
            waiting += sources
        used = {inputs[node.name] for node in seen if node.name in inputs}
        self.inputs = [name for name in self.inputs if name in used] or self.inputs[:1]
        self.outputs = [n for n in outputs if n.startswith("action") or n[len("next_") :] in used]


@offering_remedy
@checked
def export(
    run_dir: str | PathLike[str] | Algorithm,
    out: str | PathLike[str],
    *,
    checkpoint: Which = "latest",
    algorithm: Algorithm | None = None,
    allow_import: bool = False,
) -> tuple[Sequence[str], Sequence[str]]:
    """Write a policy as an ONNX file, and return the names of its inputs and outputs.

    The graph maps batched "observation" leaves to "action" leaves. A policy with memory also has
    "state" inputs: pass zeros to start an episode, and after that its "next_state" outputs. An
    algorithm that searches cannot be exported, and raises a `ValueError`. So does a graph that
    onnxruntime cannot run, or that acts differently there; nothing is written then.

    Args:
        run_dir: The run's directory, or a checkpoint file. From Python, also an algorithm.
        out: The file to write, such as policy.onnx.
        checkpoint: Which of the directory's checkpoints to load.
        algorithm: An algorithm built like the run's, needed if the checkpoint cannot rebuild it.
        allow_import: Import the modules that the run names. Allow that only for runs you trust.
    """
    for module in ("onnxscript", "onnxruntime"):
        require(module, "onnx")
    action_repeat = None
    if not isinstance(source := run_dir, Algorithm):
        saved = load_run(source, checkpoint=checkpoint, allow_import=allow_import)
        source = saved.algorithm(algorithm, to_act=True)
        action_repeat = saved.config.get("action_repeat")
    if is_eager(source.predict_step):
        raise ValueError(
            f"{type(source).__name__}.predict_step is eager, as a search is, so no graph can hold "
            "it. Use load_policy."
        )
    policy = _FlatPolicy(copy.deepcopy(source).cpu()).eval()
    with torch.no_grad(), _quietly():
        policy.prune()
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
    for name in ("observation_spec", "action_spec"):
        program.model.metadata_props[name] = spec_to_json(getattr(source, name))
    if action_repeat:
        program.model.metadata_props["action_repeat"] = str(action_repeat)
        warnings.warn(f"Hold each action for {action_repeat} steps, as the run did.", stacklevel=1)
    model = program.model_proto
    require_faithful(model, policy, policy.specs, policy.inputs)
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    files.write(Path(out), model.SerializeToString())
    return policy.inputs, policy.outputs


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
