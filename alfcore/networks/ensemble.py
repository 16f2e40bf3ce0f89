"""Several networks of one form, evaluated in one batched pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks.network import Network, as_network, batch_dims
from alfcore.networks.weights import Weights
from alfcore.options import Count
from alfcore.options.checking import check_option
from alfcore.specs import extract_spec
from alfcore.specs.distribution_spec import flatten_params, map_params, params_packer
from alfcore.specs.values import clipped_zeros


class Ensemble(Network):
    """Several stateless networks of one architecture, evaluated in one vectorised pass.

    All members read the same inputs. In the output their axis follows the batch:
    `[B, members, ...]`.

    Args:
        make_member: Builds one member, with its own initial weights.
        members: The number of members.
        input_spec: The spec of the inputs, needed if the members are plain modules.
    """

    def __init__(
        self, make_member: Callable[[], nn.Module], members: int, input_spec: Nest = None
    ) -> None:
        modules = [make_member() for _ in range(check_option("members", members, Count))]
        if input_spec is None and not isinstance(modules[0], Network):
            raise ValueError(f"An Ensemble of {type(modules[0]).__name__} needs an input_spec.")
        built = [as_network(module, input_spec) for module in modules]
        tensors = [Weights(member).read() for member in built]
        if len({id(tensor) for own in tensors for tensor in own}) < sum(map(len, tensors)):
            raise ValueError(
                "The members of an Ensemble share a module. Put it before the Ensemble."
            )
        if nest.flatten(built[0].state_spec):
            raise ValueError("The members of an Ensemble keep no state. Put the memory before it.")
        super().__init__(built[0].input_spec)
        with torch.no_grad():
            example, _ = built[0].eval()(clipped_zeros(self.input_spec, 1))
        self.output_spec = extract_spec(
            map_params(lambda x: x.expand(members, *x.shape[1:]), example), 0
        )
        # Only the first member is kept as a module. It holds the weights of all, stacked.
        self.members = built[0].train()
        for same in zip(*tensors, strict=True):
            same[0].data = torch.stack([tensor.detach() for tensor in same])

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        weights, packers = Weights(self.members), []

        def run_member(tensors: list[Tensor]) -> list[Tensor]:
            with weights.replaced(tensors):
                output, _ = self.members(inputs)
            packers.append(params_packer(output))
            return flatten_params(output)

        axis = len(batch_dims(inputs, self.input_spec))
        flat = torch.vmap(run_member, out_dims=axis, randomness="different")(weights.read())
        return packers[0](iter(flat)), ()
