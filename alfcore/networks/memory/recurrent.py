"""Recurrent cores, which define one step, and `scan`, the one loop over time."""

import contextlib
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks.memory.lstm_sequence import LSTMSequence, lstm_cell
from alfcore.networks.network import Network, batch_dims, is_intercepted
from alfcore.specs import TensorSpec
from alfcore.specs.values import outer_shape


class Core(Network):
    """The base of recurrent networks, whose subclasses define one `step`.

    `output, state = core(inputs, state, first)` takes one step, `[B, ...]`, or a sequence,
    `[T, B, ...]`. The state starts as zeros, and is zeroed again wherever `first` is true. The
    constructor takes the specs of the input, the output and the state.

    Examples:
        >>> import torch
        >>> from alfcore.networks import Core
        >>> from alfcore.specs import TensorSpec
        >>> class Sum(Core):
        ...     def step(self, inputs, state):
        ...         return state + inputs, state + inputs
        >>> core = Sum(TensorSpec(()), TensorSpec(()), TensorSpec(()))
        >>> output, state = core(torch.ones(3, 1), first=torch.tensor([[True], [False], [True]]))
        >>> output.tolist()
        [[1.0], [2.0], [1.0]]
    """

    def prepare(self, inputs: Nest) -> Nest:
        """Return the inputs for `step`, doing any work that needs no state on all steps at once."""
        return inputs

    def step(self, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        """Return the output and the next state for one step of prepared inputs, `[B, ...]`."""
        raise NotImplementedError(f"{type(self).__name__} must define step.")

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        state = starting_state(self, inputs, state, first)
        run = scan if len(batch_dims(inputs, self.input_spec)) == 2 else reset_and_step
        return run(self, self.prepare(inputs), state, first)


def starting_state(core: Network, inputs: Nest, state: Nest, first: Tensor | None) -> Nest:
    """Check the arguments of a call. Returns the state, or zeros if it was left out."""
    outer = batch_dims(inputs, core.input_spec)
    if len(outer) not in (1, 2):
        raise ValueError(f"A core takes [B, ...] or [T, B, ...], not a batch of {tuple(outer)}.")
    if first is not None and first.shape != outer:
        raise ValueError(f"first has shape {tuple(first.shape)}, but the batch is {tuple(outer)}.")
    if not nest.flatten(state):
        state = core.initial_state(outer[-1])
    elif (rows := outer_shape(state, core.state_spec, "state")) != outer[-1:]:
        raise ValueError(f"state is a batch of {rows}, but the inputs have {outer[-1]} rows.")
    return state


def reset_and_step(
    core: Core, inputs: Nest, state: Nest, first: Tensor | None
) -> tuple[Nest, Nest]:
    if first is not None:
        state = nest.fast_map_structure(partial(_zeroed, first), state)
    return core.step(inputs, state)


def _zeroed(rows: Tensor, leaf: Tensor) -> Tensor:
    return torch.where(rows[(..., *[None] * (leaf.ndim - 1))], leaf.new_zeros(()), leaf)


def python_loop(core: Core, inputs: Nest, state: Nest, first: Tensor | None) -> tuple[Nest, Nest]:
    outputs = []
    for time, step in enumerate(nest.unstack(inputs)):
        output, state = reset_and_step(core, step, state, None if first is None else first[time])
        outputs.append(output)
    return nest.stack(outputs), state


def eager_loop(core: Core, inputs: Nest, state: Nest, first: Tensor | None) -> tuple[Nest, Nest]:
    """`python_loop`, which an LSTM that nobody has changed can outrun."""
    if isinstance(core, LSTM) and core._is_unchanged(inputs, state):
        with contextlib.suppress(NotImplementedError):  # for derivatives in forward mode
            return core._sequence(inputs, state, first)
    return python_loop(core, inputs, state, first)


# A tracer sets this to a loop that it records as one operation.
scan_loop = ContextVar("scan_loop", default=eager_loop)


def scan(core: Core, inputs: Nest, state: Nest, first: Tensor | None = None) -> tuple[Nest, Nest]:
    """Run `core.step` over `inputs`, `[T, B, ...]`, from `state`, `[B, ...]`.

    The state is zeroed before each step where `first`, `[T, B]`, is true. Returns the outputs,
    `[T, B, ...]`, and the final state.
    """
    return scan_loop.get()(core, inputs, state, first)


class LSTMState(NamedTuple):
    hidden: Any
    cell: Any


class _Gated(Core):
    """The input's and the state's linear maps onto a number of gates."""

    def __init__(self, input_spec: TensorSpec, size: int, gates: int, state_spec: Nest) -> None:
        if not isinstance(input_spec, TensorSpec) or input_spec.ndim != 1:
            raise ValueError(f"{type(self).__name__} takes one vector, but got {input_spec}.")
        super().__init__(input_spec, TensorSpec(size), state_spec)
        self.from_input = nn.Linear(input_spec.numel, gates * size)
        self.from_state = nn.Linear(size, gates * size, bias=False)
        for weight in (*self.from_input.weight.chunk(gates), *self.from_state.weight.chunk(gates)):
            nn.init.orthogonal_(weight.detach())
        nn.init.zeros_(self.from_input.bias)

    def prepare(self, inputs: Tensor) -> Nest:
        return self.from_input(inputs)


class LSTM(_Gated):
    """An LSTM core of `size` units over a vector input (Hochreiter and Schmidhuber 1997)."""

    def __init__(self, input_spec: TensorSpec, size: int = 64) -> None:
        super().__init__(input_spec, size, 4, LSTMState(TensorSpec(size), TensorSpec(size)))
        # An open forget gate lets gradients reach far back from the first update on.
        nn.init.ones_(self.from_input.bias[size : 2 * size])

    def step(self, inputs: Tensor, state: LSTMState) -> tuple[Tensor, LSTMState]:
        hidden, cell = lstm_cell(inputs + self.from_state(state.hidden), state.cell)
        return hidden, LSTMState(hidden, cell)

    def _is_unchanged(self, inputs: Nest, state: Nest) -> bool:
        """Whether `step` is the one above, with no hook, other layer or autocast in its way."""
        layer = self.from_state
        return (
            getattr(self.step, "__func__", None) is LSTM.step
            and type(layer) is nn.Linear
            and layer.bias is None
            and not is_intercepted(layer)
            and inputs.dtype == state.hidden.dtype == state.cell.dtype == layer.weight.dtype
        )

    def _sequence(
        self, inputs: Tensor, state: LSTMState, first: Tensor | None
    ) -> tuple[Tensor, LSTMState]:
        first = inputs.new_zeros(inputs.shape[:2], dtype=torch.bool) if first is None else first
        arguments = inputs, self.from_state.weight, *state, first[..., None]
        hiddens, cells = LSTMSequence.apply(*arguments)  # type: ignore[no-untyped-call]
        # Copies, so that neither the state nor the saved results feel a write to the output.
        return hiddens.clone(), LSTMState(hiddens[-1].clone(), cells[-1].clone())


class GRU(_Gated):
    """A GRU core of `size` units over a vector input (Cho et al. 2014), as in `torch.nn.GRU`."""

    def __init__(self, input_spec: TensorSpec, size: int = 64) -> None:
        super().__init__(input_spec, size, 3, TensorSpec(size))

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        new, old = inputs.chunk(3, -1), self.from_state(state).chunk(3, -1)
        recall, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        hidden = torch.lerp((new[2] + recall * old[2]).tanh(), state, keep)
        return hidden, hidden
