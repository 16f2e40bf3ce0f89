"""A flat policy as a program of torch's own operators, which plain torch loads."""

import io
import json
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.seeding import seeded
from alfcore.specs import sample_from_spec
from alfcore.training.deployment.flat_policy import FlatPolicy

_TORCHS_OWN = (None, "aten", "prims", "higher_order")


class _ByName(nn.Module):
    def __init__(self, policy: FlatPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.policy(*(inputs[name] for name in self.policy.inputs))
        return dict(zip(self.policy.outputs, outputs, strict=True))


def to_pt2(policy: FlatPolicy, metadata: Mapping[str, str]) -> bytes:
    named, examples = _ByName(policy), dict(zip(policy.inputs, policy.examples(), strict=True))
    batch = {0: torch.export.Dim("batch")}
    try:
        program = torch.export.export(
            named, (examples,), dynamic_shapes=(dict.fromkeys(examples, batch),)
        )
    except Exception as error:  # its errors share no other base
        reason = " ".join(str(error).split())[:300]
        message = (
            f"torch cannot export the policy for all sizes of batch. Use load_policy. {reason}"
        )
        raise ValueError(message) from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # with this machine's paths
        if getattr(node.target, "namespace", None) not in _TORCHS_OWN:
            raise ValueError(
                f"The policy uses {node.target}, which plain torch lacks. Use load_policy."
            )
    _empty_unread_weights(program)
    # Batches of one row, from which a user without alfcore can make the first state.
    zeros = {name: torch.zeros_like(example[:1]) for name, example in examples.items()}
    program.example_inputs = (zeros,), {}
    torch.export.save(
        program, file := io.BytesIO(), extra_files={"alfcore.json": json.dumps(metadata)}
    )
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for rows in (1, 16):  # neither is the size that it was traced at
        with seeded(0):
            values = dict(nest.flatten_with_path(sample_from_spec(policy.specs, rows)))
        results = []
        for function in (named, loaded):
            with seeded(0):
                results.append(function({name: values[name] for name in policy.inputs}))
        for name, ours in results[0].items():
            if not torch.allclose(ours.double(), results[1][name].double(), 1e-3, 1e-3, True):
                raise ValueError(
                    f"The exported program gives another {name} than the policy. Use load_policy."
                )
    return file.getvalue()


def _empty_unread_weights(program: torch.export.ExportedProgram) -> None:
    """Those of critics and targets would otherwise be most of the file."""
    signature = program.graph_signature
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    unread = (node.name for node in program.graph.find_nodes(op="placeholder") if not node.users)
    for name in {names.get(node) for node in unread} & program.state_dict.keys():
        weight = program.state_dict[name]
        empty = weight.new_empty(0)
        if isinstance(weight, nn.Parameter):
            empty = nn.Parameter(empty, requires_grad=False)
        program.state_dict[name] = empty
