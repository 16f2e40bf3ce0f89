"""`scan` as one operation of a trace, so that compile time does not grow with the sequence.

The core's step and its vector-Jacobian product are each compiled once. Two custom operations call
them in a loop, forwards and backwards.
"""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks import Core
from alfcore.networks.memory.recurrent import python_loop, reset_and_step, scan_loop
from alfcore.networks.weights import Weights
from alfcore.specs.distribution_spec import flatten_params, params_packer
from alfcore.tracing.backend import Graph
from alfcore.tracing.executable import Executable
from alfcore.tracing.native import Stack

# Keyed by what the body computes. The outer graph is then the same in every process, which
# Inductor's cache needs, and cores of one form share their compiled code.
_BODIES: "weakref.WeakValueDictionary[int, _Body]" = weakref.WeakValueDictionary()


class _Body:
    """One step of a core, as a function of `[*weights, *inputs at a step, *state]`."""

    def __init__(self, core: Core, inputs: Nest, state: Nest, first: Tensor | None) -> None:
        weights, sequences = Weights(core), inputs if first is None else (inputs, first)
        self.weights = weights.read()
        self.sequences, self.state = nest.flatten(sequences), nest.flatten(state)
        self.sizes = len(self.weights), len(self.sequences), len(self.state)

        def step(*flat: Tensor) -> list[Tensor]:
            own, now, before = _split(flat, self.sizes)
            parts = nest.pack_sequence_as(sequences, now)
            values, restarts = (parts, None) if first is None else parts
            with weights.replaced(own):
                output, after = reset_and_step(
                    core, values, nest.pack_sequence_as(state, before), restarts
                )
            self.pack_output = params_packer(output)
            results = [*flatten_params(output), *nest.flatten(after)]
            self.results = [(result.shape, result.dtype) for result in results]
            return results

        example = [*self.weights, *(sequence[0] for sequence in self.sequences), *self.state]
        self.forward = Graph(step, example)
        # The backward pass runs the step again, which noise or a write would make differ. And it
        # has gradients only for the core's own weights.
        borrows = any(tensor.requires_grad for tensor in self.forward.captured)
        self.can_loop = not (self.forward.is_random or self.forward.written or borrows)
        self.wants_gradient = [
            (tensor.requires_grad or position >= len(example) - len(self.state))
            and tensor.is_floating_point()
            for position, tensor in enumerate(example)
        ]
        self.backward = None
        if self.can_loop and torch.is_grad_enabled():
            cotangents = [
                example[0].new_empty(s, dtype=d) for s, d in self.results if d.is_floating_point
            ]
            totals = [weight for weight in self.weights if weight.requires_grad]
            flat = [tensor.detach() for tensor in (*example, *cotangents, *totals)]
            self.backward = Graph(partial(self._pull_back, step, len(cotangents)), flat)
        self.graphs = [graph for graph in (self.forward, self.backward) if graph]
        code = "".join(graph.code for graph in self.graphs) + str(self.sizes)
        self.key = int.from_bytes(hashlib.sha256(code.encode()).digest()[:7])

    def _pull_back(self, step: Any, count: int, *flat: Tensor) -> list[Tensor]:
        """Gradients for the step's arguments. Those of the weights are added to running totals."""
        primals, cotangents, totals = _split(flat, (len(self.wants_gradient), count, len(flat)))
        with torch.enable_grad():
            primals = [
                p.detach().requires_grad_(w)
                for p, w in zip(primals, self.wants_gradient, strict=True)
            ]
            results = [result for result in step(*primals) if result.is_floating_point()]
            pairs = [
                pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad
            ]
            wanted = [primal for primal in primals if primal.requires_grad]
            gradients = torch.autograd.grad(
                [result for result, _ in pairs],
                wanted,
                [c for _, c in pairs],
                materialize_grads=True,
            )
        return [*map(torch.add, totals, gradients), *gradients[len(totals) :]]

    @cached_property
    def compiled(self) -> list[Executable]:
        return [graph.compile() for graph in self.graphs]

    def run_forward(self, tensors: list[Tensor]) -> list[Tensor]:
        """From `[*weights, *sequences, *state, *captured]`, each step's output and next state."""
        weights, sequences, state, captured = _split(tensors, (*self.sizes, len(tensors)))
        length = len(sequences[0])
        forms = self.results[: len(self.results) - len(state)]
        outputs = [sequences[0].new_empty((length, *shape), dtype=dtype) for shape, dtype in forms]
        states = [_starting_with(leaf, length + 1) for leaf in state]
        self.compiled[0].run_rows(
            [*_dense(weights), *map(Stack, _dense(sequences) + states), *captured],
            [*map(Stack, outputs), *(Stack(stack, ahead=1) for stack in states)],
            range(length),
        )
        return [*outputs, *(stack[1:].clone() for stack in states)]

    def run_backward(self, tensors: list[Tensor]) -> list[Tensor]:
        """From `[*weights, *sequences, *incoming states, *cotangents, *captured]`, gradients.

        The cotangents are `[T, B, ...]` for the outputs and `[B, ...]` for the final state.
        """
        floats = [dtype.is_floating_point for _, dtype in self.results]
        outputs, carried = map(sum, _split(floats, (len(floats) - self.sizes[2], len(floats))))
        weights, sequences, of_state, captured = _split(
            tensors, (self.sizes[0], sum(self.sizes[1:]) + outputs, carried, len(tensors))
        )
        wants_weight, wants_input = _split(self.wants_gradient, self.sizes[:2])
        # What goes from step to step has two rows, which take turns. Step t reads what t + 1 wrote.
        totals = [weight.new_zeros(2, *weight.shape) for weight in compress(weights, wants_weight)]
        of_state = [torch.stack([leaf, leaf]) for leaf in of_state]
        of_inputs = [leaf.new_empty(leaf.shape) for leaf in compress(sequences, wants_input)]
        later = [Stack(stack, ahead=1) for stack in (*of_state, *totals)]
        self.compiled[1].run_rows(
            [*_dense(weights), *map(Stack, _dense(sequences)), *later, *captured],
            list(map(Stack, (*totals, *of_inputs, *of_state))),
            range(len(sequences[0]))[::-1],
        )
        return [*(x[0].clone() for x in totals), *of_inputs, *(x[0].clone() for x in of_state)]


def _dense(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _starting_with(first: Tensor, length: int) -> Tensor:
    stack = first.new_empty(length, *first.shape)
    stack[0] = first
    return stack


def _split(items: Sequence[Any], sizes: Sequence[int]) -> list[list[Any]]:
    parts, start = [], 0
    for size in sizes:
        parts.append(list(items[start : start + size]))
        start += size
    return parts


@torch.library.custom_op("alfcore::scan", mutates_args=())
def _scan(key: int, tensors: list[Tensor]) -> list[Tensor]:
    return _BODIES[key].run_forward(tensors)


@_scan.register_fake
def _(key: int, tensors: list[Tensor]) -> list[Tensor]:
    body = _BODIES[key]
    sequence = tensors[body.sizes[0]]
    return [sequence.new_empty((len(sequence), *s), dtype=dtype) for s, dtype in body.results]


@torch.library.custom_op("alfcore::scan_backward", mutates_args=())
def _scan_backward(key: int, tensors: list[Tensor]) -> list[Tensor]:
    return _BODIES[key].run_backward(tensors)


@_scan_backward.register_fake
def _(key: int, tensors: list[Tensor]) -> list[Tensor]:
    body = _BODIES[key]
    weights, sequences, states = _split(tensors, body.sizes)
    primals = zip([*weights, *sequences, *(s[0] for s in states)], body.wants_gradient, strict=True)
    return [primal.new_empty(primal.shape) for primal, wants in primals if wants]


class _Scan(torch.autograd.Function):
    """From `[*weights, *sequences, *state]` to `[*output sequences, *final state]`."""

    @staticmethod
    def forward(ctx: Any, body: _Body, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _scan(body.key, [*tensors, *body.forward.captured])
        outputs, states = _split(results, (len(results) - body.sizes[2], body.sizes[2]))
        ctx.body = body
        ctx.save_for_backward(*tensors, *states)
        return *outputs, *(state[-1].clone() for state in states)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("second derivatives through memory need @eager")
        body = ctx.body
        weights, sequences, initial, states = _split(
            ctx.saved_tensors, (*body.sizes, body.sizes[2])
        )
        incoming = [
            torch.cat([one[None], rest[:-1]]) for one, rest in zip(initial, states, strict=True)
        ]
        floats = [
            c for c, (_, d) in zip(cotangents, body.results, strict=True) if d.is_floating_point
        ]
        tensors = [*weights, *sequences, *incoming, *floats, *body.backward.captured]
        gradients = iter(_scan_backward(body.key, tensors))
        return None, *(next(gradients) if wants else None for wants in body.wants_gradient)


@contextmanager
def opaque_scans() -> Iterator[list[_Body]]:
    """Record each `scan` in the block as one operation. Keep the list: it holds their code."""
    bodies: list[_Body] = []

    def loop(core: Core, inputs: Nest, state: Nest, first: Tensor | None) -> tuple[Nest, Nest]:
        with _using(python_loop):
            body = _Body(core, inputs, state, first)
            if not body.can_loop:
                return python_loop(core, inputs, state, first)
        bodies.append(_BODIES.setdefault(body.key, body))
        tensors = *body.weights, *body.sequences, *body.state
        results = iter(_Scan.apply(body, *tensors))  # type: ignore[no-untyped-call]
        return body.pack_output(results), nest.pack_sequence_as(state, results)

    with _using(loop):
        yield bodies


@contextmanager
def _using(loop: Any) -> Iterator[None]:
    token = scan_loop.set(loop)
    try:
        yield
    finally:
        scan_loop.reset(token)
