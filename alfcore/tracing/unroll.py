"""A step that is applied row by row, with all that it reads and gives in `[T, ...]` stacks."""

from collections.abc import Callable, Container
from functools import cached_property

import torch
from torch import Tensor

from alfcore.tracing.compiled import Compiled
from alfcore.tracing.native import Binding, Stack


class Unroll:
    """Applies `step(*state, *inputs) -> [*next state, *outputs]` to the rows of a sequence.

    Compiled, the step works on the stacks in place, and so costs Python next to nothing.

    Args:
        step: A function of plain tensors.
        state: The state before row 0.
        inputs: Stacks of `length` rows. A row need not be filled until its step is taken.
        length: The number of rows.
        like: Stacks like `outputs`, from an earlier unroll. Otherwise the first step shows them.
        forgets: The positions of the state's tensors whose past is not wanted.

    Attributes:
        states: For each tensor of the state, `[length + 1, ...]`: what each row starts from.
            One that is forgotten has two rows, which take turns.
        outputs: For each of the other results, `[length, ...]`.
    """

    def __init__(
        self,
        step: Compiled | Callable[..., list[Tensor]],
        state: list[Tensor],
        inputs: list[Tensor],
        length: int,
        like: list[Tensor] | None = None,
        forgets: Container[int] = (),
    ) -> None:
        self._step, self._inputs, self._length = step, inputs, length
        self.states = [
            _stack_for(x, 2 if n in forgets else length + 1) for n, x in enumerate(state)
        ]
        for stack, leaf in zip(self.states, state, strict=True):
            stack[0] = leaf
        self.outputs = [_stack_for(stack[0], length) for stack in like or ()]
        self._binding: Binding | None = None

    def take(self, row: int) -> None:
        """Apply the step to one row."""
        if binding := self._binding or self._bind():
            binding(row)
        else:
            self._take_unbound(row)

    def take_all(self) -> None:
        """Apply the step to each row in turn, if possible in one call of compiled code."""
        for row in range(self._length):
            if binding := self._bind():
                return binding.run_rows(range(row, self._length))
            self._take_unbound(row)
        return None

    def state_at(self, row: int) -> list[Tensor]:
        """A copy of the state that a row starts from."""
        return [leaf.clone() for leaf in self._state(row)]

    @cached_property
    def _input_rows(self) -> list[tuple[Tensor, ...]]:
        """Taking a stack apart at once costs a fraction of indexing each row."""
        return [stack.unbind() for stack in self._inputs]

    def _state(self, row: int) -> list[Tensor]:
        return [stack[row % stack.shape[0]] for stack in self.states]

    def _bind(self) -> Binding | None:
        if self.outputs and isinstance(self._step, Compiled) and self._step.enabled:
            into = [*(Stack(stack, ahead=1) for stack in self.states), *map(Stack, self.outputs)]
            self._binding = self._step.over_rows([*self.states, *self._inputs], into)
        return self._binding

    def _take_unbound(self, row: int) -> None:
        results = self._step(*self._state(row), *(x[row] for x in self._input_rows))
        state, outputs = results[: len(self.states)], results[len(self.states) :]
        if row == 0:
            self.outputs = [_stack_for(leaf, self._length) for leaf in outputs]
        _put(self.states, row + 1, state)
        _put(self.outputs, row, outputs)


def _stack_for(leaf: Tensor, length: int) -> Tensor:
    return leaf.new_empty(length, *leaf.shape)


def _put(stacks: list[Tensor], row: int, leaves: list[Tensor]) -> None:
    for position, (stack, leaf) in enumerate(zip(stacks, leaves, strict=True)):
        if leaf.dtype != stack.dtype:  # such as a state that starts as integers
            stacks[position] = stack = stack.to(torch.promote_types(stack.dtype, leaf.dtype))
        if leaf.shape != stack.shape[1:]:
            shapes = f"{tuple(stack.shape[1:])} to {tuple(leaf.shape)}"
            raise ValueError(f"A step's results must keep their shapes, but went from {shapes}.")
        stack.select(0, row % stack.shape[0]).copy_(leaf)
