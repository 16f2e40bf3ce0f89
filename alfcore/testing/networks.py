"""Checks of a network."""

import copy

import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks import Network, as_network
from alfcore.networks.network import NetworkLike
from alfcore.seeding import seeded
from alfcore.specs import sample_from_spec, validate
from alfcore.specs.distribution_spec import flatten_params, map_params, params_packer
from alfcore.testing.assertions import failing, require_same

_LENGTH, _ROWS, _TOLERANCE = 5, 3, 1e-4


def check_network(network: NetworkLike, input_spec: Nest = None) -> None:
    """Run a copy of a network in eval mode, and raise an `AssertionError` at the first fault.

    It checks the specs, that `first` resets the state, that batch rows are independent, and that
    one call on a sequence equals single steps, gradients included.

    Args:
        network: A `Network`; or with `input_spec`, a plain module or a function that builds either.
        input_spec: The nest of specs of the network's input.
    """
    if input_spec is None and not isinstance(network, Network):
        raise TypeError(f"{network!r} is no Network, so check_network needs its input_spec.")
    with seeded(0):
        built = copy.deepcopy(as_network(network, input_spec)).eval()
        inputs, past = (sample_from_spec(built.input_spec, (_LENGTH, _ROWS)) for _ in range(2))
        first = torch.zeros(_LENGTH, _ROWS, dtype=torch.bool)
        first[2, 0] = first[0, 1] = True
        state = nest.detach(_call(built, past, built.initial_state(_ROWS), None)[1])
        whole = _call(built, inputs, state, first)
        with failing("The network breaks its specs:"):
            validate(whole[0], built.output_spec, (_LENGTH, _ROWS), name="output")
            validate(whole[1], built.state_spec, _ROWS, name="state")

        def rows(values: Nest, *key: slice) -> Nest:
            return map_params(lambda leaf: leaf[key], values)

        later, one = slice(2, None), slice(0, 1)
        afresh, _ = _call(built, rows(inputs, later, one), built.initial_state(1), None)
        alone, _ = _call(built, rows(inputs, slice(None), one), rows(state, one), first[:, one])
        message = "A row's output depends on the other rows of its batch."
        require_same(rows(whole[0], slice(None), one), alone, message, _TOLERANCE)
        message = (
            "Memory leaks across episodes: the output after `first` is not that of a new state."
        )
        require_same(rows(whole[0], later, one), afresh, message, _TOLERANCE)
        stepped = _step_by_step(built, inputs, state, first)
        message = "One call on a sequence differs from single steps."
        require_same(whole, stepped, message, _TOLERANCE)
        require_same(
            _gradients(built, whole),
            _gradients(built, stepped),
            f"{message} The gradient of",
            _TOLERANCE,
        )


def _call(network: Network, inputs: Nest, state: Nest, first: Tensor | None) -> tuple[Nest, Nest]:
    given = {"inputs": inputs, "state": state}
    kept = map_params(torch.clone, given)
    with seeded(0):
        result = network(inputs, state, first)
    require_same(given, kept, "The network writes to its arguments.")
    return result


def _step_by_step(network: Network, inputs: Nest, state: Nest, first: Tensor) -> tuple[Nest, Nest]:
    outputs = []
    for time in range(_LENGTH):
        output, state = _call(network, nest.index(inputs, time), state, first[time])
        outputs.append(flatten_params(output))
    return params_packer(output)(map(torch.stack, zip(*outputs, strict=True))), state


def _gradients(network: Network, result: Nest) -> dict[str, Tensor]:
    named = {name: p for name, p in network.named_parameters() if p.requires_grad}
    terms = [
        leaf.clamp(-100, 100).sin().sum() for leaf in flatten_params(result) if leaf.requires_grad
    ]
    if not (named and terms):
        return {}
    gradients = torch.autograd.grad(terms, list(named.values()), materialize_grads=True)
    return dict(zip(named, gradients, strict=True))
