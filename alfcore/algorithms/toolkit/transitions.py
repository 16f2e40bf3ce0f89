"""A replayed batch as n-step transitions."""

import torch
from torch import Tensor

from alfcore import nest, ops
from alfcore.nest import Nest
from alfcore.networks import Network, Percept, mode
from alfcore.networks.network import without_gradient
from alfcore.steps import TimeStep


class Transitions:
    """A replayed `[T, B]` batch, seen as the n-step transitions that start on its first W rows.

    `OffPolicy.transitions` builds it. W is T - n_step, and a transition spans fewer steps where
    its episode ends. A row that is not `valid` starts none, and its values mean nothing. With
    W = 2 and n_step = 3:

        row            0    1    2    3    4
        transition 0   now -------------> next
        transition 1        now -------------> next

    With `valid`, a valid transition of its column stands in for each one that is not. BatchNorm
    needs that, as its statistics would else count padding.

    Attributes:
        observation: The normalised observation where each transition starts, `[W, B, ...]`.
        action: The action that was taken there.
        reward: The discounted sum of the transition's rewards, `[W, B]`.
        discount: The factor of the next value, `[W, B]`: a power of gamma, or 0 at a termination.
        next_observation: The normalised observation where the transition ends.
    """

    def __init__(
        self,
        steps: TimeStep,
        percept: Percept,
        action: Nest,
        gamma: float,
        n: int,
        valid: Tensor | None = None,
    ) -> None:
        self._steps, self._percept = steps, percept
        length, width = steps.step_type.shape
        self._rows: slice | tuple[Tensor, Tensor] = slice(max(length - n, 1))
        self._ends: slice | tuple[Tensor, Tensor]
        if valid is not None:
            valid = self.now(valid)
            own = torch.arange(len(valid), device=valid.device)[:, None]
            rows = torch.where(valid, own, valid.int().argmax(0))
            self._rows = rows, torch.arange(width, device=rows.device)
        if n == 1 and length > 1 and valid is None:  # every transition ends on the next row
            self._ends = slice(1, None)
            self.reward, self.discount = steps.reward[1:].clone(), gamma * steps.discount[1:]
        else:
            parts = ops.n_step_transitions(steps.reward, steps.step_type, steps.discount, gamma, n)
            self.reward, self.discount, rows = self.now(parts)
            self._ends = rows, torch.arange(width, device=rows.device)
        self.action, self._now, self._next = self.now(action), self.now(percept), self.next(percept)
        self.observation, self.next_observation = self._now.observation, self._next.observation

    def now(self, values: Nest) -> Nest:
        """The rows of `[T, B, ...]` values at which the transitions start, `[W, B, ...]`."""
        return nest.index(values, self._rows)

    def next(self, values: Nest) -> Nest:
        """The rows of `[T, B, ...]` values at which the transitions end, `[W, B, ...]`."""
        return nest.index(values, self._ends)

    def features(self, encoder: Network, state: Nest) -> tuple[Tensor, Nest]:
        """An encoder's output where the transitions start, and its state after the whole batch."""
        if not nest.flatten(state):
            return encoder(self._now)[0], state
        features, state = encoder(self._percept, state, self._steps.is_first())
        return self.now(features), state

    def next_features(self, encoder: Network, state: Nest) -> tuple[Tensor, Nest]:
        """As `features`, but where the transitions end, in eval mode and without gradient."""
        with without_gradient(), mode(encoder, training=False):
            if not nest.flatten(state):
                return encoder(self._next)[0], state
            features, state = encoder(self._percept, state, self._steps.is_first())
        return self.next(features), state

    def target(self, next_value: Tensor) -> Tensor:
        """The Bellman target, reward + discount x `next_value`, without gradient."""
        return (self.reward + self.discount * next_value).detach()  # type: ignore[no-any-return]
