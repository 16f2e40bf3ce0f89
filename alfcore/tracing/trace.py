"""One trace of a function of nests, and the ways to call it once it is compiled."""

import operator
from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks.weights import Weights
from alfcore.specs.distribution_spec import flatten_params, params_packer
from alfcore.tracing import backend, native
from alfcore.tracing.audit import UnfaithfulError, tensors_in
from alfcore.tracing.loop import opaque_scans

form_of = operator.attrgetter("shape", "dtype", "is_cpu")


class _Argument(NamedTuple):
    position: int


class Trace:
    """For arguments of one form. It is called with their tensors, and then with the weights."""

    def __init__(self, function: Callable[..., Nest], weights: Weights, arguments: Nest) -> None:
        # Kept, because the signature knows values other than tensors only by their identity.
        self._others = [leaf for leaf in flatten_params(arguments) if not isinstance(leaf, Tensor)]
        leaves, pack = flatten_params(arguments), params_packer(arguments)
        is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]

        def flat_function(*flat: Tensor) -> list[Tensor]:
            given, others = iter(flat), iter(self._others)
            traced = pack(next(given if wanted else others) for wanted in is_tensor)
            before, own = flatten_params(traced), list(given)
            with weights.replaced(own):
                result = function(*traced)
                # `self.buffer = ...` is a write as well. The new value may be another's old one.
                pairs = zip(own, weights.read(), strict=True)
                for old, new in [(old, new.clone()) for old, new in pairs if new is not old]:
                    old.copy_(new)
            if list(map(id, before)) != list(map(id, flatten_params(traced))):
                raise UnfaithfulError("it replaces a value inside one of its arguments")
            results = flatten_params(result)
            self._pack_result = params_packer(result)
            arguments_at = {
                id(leaf): position for position, leaf in enumerate(flat[: sum(is_tensor)])
            }
            self._known = {
                position: _Argument(arguments_at[id(leaf)]) if id(leaf) in arguments_at else leaf
                for position, leaf in enumerate(results)
                if id(leaf) in arguments_at or not isinstance(leaf, Tensor)
            }
            """The results that the graph need not compute, by position."""
            return [leaf for position, leaf in enumerate(results) if position not in self._known]

        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)] + weights.read()
        with opaque_scans() as self._scans:
            self._graph = backend.Graph(flat_function, inputs)

    def equals(self, other: "Trace") -> bool:
        ours, theirs = self._graph, other._graph
        same_code = ours.code == theirs.code and self._known == other._known
        return same_code and all(map(torch.equal, ours.captured, theirs.captured))

    def compile(self) -> None:
        for body in self._scans:
            body.compiled  # noqa: B018
        self.executable = self._graph.compile()

    def __call__(self, tensors: list[Tensor]) -> Nest:
        return self.packed(self.executable(tensors + self._graph.captured), tensors)

    def bind(
        self, tensors: Sequence[Tensor | native.Stack], into: Sequence[native.Stack] = ()
    ) -> native.Binding | None:
        """As `Executable.bind`, unless an argument is also a result."""
        if any(isinstance(known, _Argument) for known in self._known.values()):
            return None
        return self.executable.bind([*tensors, *self._graph.captured], into)

    def packed(self, outputs: list[Tensor], given: Sequence[Tensor] = ()) -> Nest:
        results: list[Any] = list(outputs)
        for position, known in self._known.items():
            results.insert(position, given[known.position] if type(known) is _Argument else known)
        return self._pack_result(iter(results))


class BoundCall:
    """A trace that stays bound to its arguments and its results, which makes a call very cheap.

    If it is `by_rows`, each tensor of the arguments is a stack, of which a call takes one row.
    """

    def __init__(
        self, trace: Trace, binding: native.Binding, arguments: Nest, by_rows: bool
    ) -> None:
        self.binding, self.arguments, self.by_rows = binding, arguments, by_rows
        self._result, self._leaves = trace.packed(binding.outputs), nest.flatten(arguments)
        slots, positions = dict(zip(trace.executable.used, count())), count()
        self._places = [
            [(_layout_of(tensor), slots.get(next(positions))) for tensor in _tensors_of(leaf)]
            for leaf in self._leaves
        ]
        """For the tensors of each leaf, their layout and their slot. An unread one has none."""

    def __call__(self, row: int = 0) -> Nest:
        self.binding(row)
        return self._result

    def take(self, arguments: Nest) -> bool:
        """Switch to other arguments. False if they differ by more than the values of tensors."""
        leaves, before = nest.flatten(arguments), self._leaves
        if len(leaves) != len(before):
            return False
        for position in compress(count(), map(operator.is_not, leaves, before)):
            tensors, places = _tensors_of(leaves[position]), self._places[position]
            if not places or len(tensors) != len(places):
                return False
            for tensor, (layout, slot) in zip(tensors, places, strict=True):
                if _layout_of(tensor) != layout:
                    return False
                if slot is not None:
                    self.binding.replace(slot, tensor)
        self.arguments, self._leaves = arguments, leaves
        return True


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return form_of(tensor), tensor.stride()


def _tensors_of(leaf: Any) -> list[Tensor]:
    return [leaf] if isinstance(leaf, Tensor) else tensors_in(leaf)
