"""A policy as one function of flat tensors, which is what gets exported."""

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.specs import TensorSpec, clip_to_spec
from alfcore.specs.values import clipped_zeros
from alfcore.steps import StepType, TimeStep

_EXAMPLE_ROWS = 3


class FlatPolicy(nn.Module):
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
