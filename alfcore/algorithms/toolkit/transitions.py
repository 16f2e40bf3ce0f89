"""A replayed batch as n-step transitions."""

import torch
from torch import Tensor

from alfcore import nest, ops
from alfcore.nest import Nest
from alfcore.networks import Network, Percept, mode
from alfcore.steps import TimeStep


class Transitions:
    """A replayed `[T, B]` batch, seen as the n-step transitions that start on its first W rows.

    `OffPolicy.transitions` builds it. W is T - n_step, and a transition spans fewer steps where
    its episode ends. With W = 2 and n_step = 3:

        row            0    1    2    3    4
        transition 0   now -------------> next
        transition 1        now -------------> next

    Attributes:
        observation: The normalised observation where each transition starts, `[W, B, ...]`.
        action: The action that was taken there.
        reward: The discounted sum of the transition's rewards, `[W, B]`.
        discount: The factor of the next value, `[W, B]`: a power of gamma, or 0 at a termination.
        next_observation: The normalised observation where the transition ends.
    """

    def __init__(
        self, steps: TimeStep, percept: Percept, action: Nest, gamma: float, n: int
    ) -> None:
        self._percept, self._first = percept, steps.is_first()
        self._rows = slice(max(len(steps.reward) - n, 1))
        parts = ops.n_step_transitions(steps.reward, steps.step_type, steps.discount, gamma, n)
        self.reward, self.discount, self._ends = self.now(parts)
        self.action, self.observation = self.now((action, percept.observation))
        self.next_observation = self.next(percept.observation)

    def now(self, values: Nest) -> Nest:
        """The rows of `[T, B, ...]` values at which the transitions start, `[W, B, ...]`."""
        return nest.index(values, self._rows)

    def next(self, values: Nest) -> Nest:
        """The rows of `[T, B, ...]` values at which the transitions end, `[W, B, ...]`."""
        columns = torch.arange(self._ends.shape[1], device=self._ends.device)
        return nest.index(values, (self._ends, columns))

    def features(self, encoder: Network, state: Nest) -> tuple[Tensor, Nest]:
        """An encoder's output where the transitions start, and its state after the whole batch."""
        if not nest.flatten(state):
            return encoder(self.now(self._percept))[0], state
        features, state = encoder(self._percept, state, self._first)
        return self.now(features), state

    def next_features(self, encoder: Network, state: Nest) -> tuple[Tensor, Nest]:
        """As `features`, but where the transitions end, in eval mode and without gradient."""
        with torch.no_grad(), mode(encoder, training=False):
            if not nest.flatten(state):
                return encoder(self.next(self._percept))[0], state
            features, state = encoder(self._percept, state, self._first)
        return self.next(features), state

    def target(self, next_value: Tensor) -> Tensor:
        """The Bellman target, reward + discount x `next_value`, without gradient."""
        return (self.reward + self.discount * next_value).detach()  # type: ignore[no-any-return]
