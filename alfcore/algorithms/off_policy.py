"""What the algorithms that learn Q-values from replay share."""

import abc
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from alfcore import nest, ops
from alfcore.algorithms.replaying import Replaying
from alfcore.data import Hindsight
from alfcore.nest import Nest
from alfcore.networks import ActionValues, EncodingNetwork, Network, Percept, Target
from alfcore.networks.network import mode
from alfcore.options import Count, Range
from alfcore.steps import Experience, TimeStep
from alfcore.updates import Replay

Rate = Annotated[float, Range(0, 1, excludes_low=True)]


class Transitions:
    """A replayed `[T, B]` batch, seen as the transitions that start on its first W rows.

    Each spans `n_step` steps, or fewer where its episode ends. Its tensors are `[W, B, ...]`.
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
        """The rows of `[T, B, ...]` values at which the transitions start."""
        return nest.index(values, self._rows)

    def next(self, values: Nest) -> Nest:
        """The rows at which they end."""
        columns = torch.arange(self._ends.shape[1], device=self._ends.device)
        return nest.index(values, (self._ends, columns))

    def features(self, encoder: Network, state: Nest) -> tuple[Tensor, Nest]:
        """An encoder's output where the transitions start, and its state after the whole batch."""
        if not nest.flatten(state):
            return encoder(self.now(self._percept))[0], state
        features, state = encoder(self._percept, state, self._first)
        return self.now(features), state

    def next_features(self, encoder: Network, state: Nest) -> tuple[Tensor, Nest]:
        """The same where they end, for targets: in eval mode and without gradient."""
        with torch.no_grad(), mode(encoder, training=False):
            if not nest.flatten(state):
                return encoder(self.next(self._percept))[0], state
            features, state = encoder(self._percept, state, self._first)
        return self.next(features), state

    def target(self, next_value: Tensor) -> Tensor:
        return (self.reward + self.discount * next_value).detach()  # type: ignore[no-any-return]


class Critic(nn.Module):
    """An encoder of observations, and the heads that value actions on its features."""

    def __init__(self, encoder: EncodingNetwork, values: ActionValues) -> None:
        super().__init__()
        self.encoder, self.values = encoder, values


class OffPolicy(Replaying):
    """A subclass calls `build_critic`, and takes its batches apart with `transitions`."""

    only_for_training: ClassVar = {*Replaying.only_for_training, "hindsight"}

    target_rate: Rate = 0.005
    """How far the target networks move towards the trained ones; 1 is a hard copy."""
    target_every: Count = 1
    """Updates between those moves."""
    hindsight: Hindsight | None = None
    """Replay episodes with the goals that they achieved."""

    @abc.abstractmethod
    def build(self) -> None:
        super().build()

    def build_encoder(self, ignore: Sequence[str] = ()) -> EncodingNetwork:
        """The leaves' encoders; and with memory, one layer and the core, beside those."""
        layers: dict[str, Any] = {"hidden_sizes": self.hidden_sizes[:1] if self.memory else ()}
        options = self.encoder_options() | layers
        return EncodingNetwork(self.percept_spec, ignore=ignore, shortcut=True, **options)

    def build_critic(self, **options: Any) -> Critic:
        encoder, layers = self.build_encoder(), (self.hidden_sizes, self.activation)
        values = ActionValues(encoder.output_spec.numel, self.action_spec, *layers, **options)
        return Critic(encoder, values)

    def transitions(self, experience: Experience) -> Transitions:
        steps = self.with_scalar_reward(experience.time_step)
        return Transitions(steps, self.percept(steps), experience.action, self.gamma, self.n_step)

    def after_update(self) -> None:
        """Move each `Target` that is an attribute."""
        for module in self.children():
            if isinstance(module, Target):
                module.follow()

    def replay(self, **changes: Any) -> Replay:
        return super().replay(**{"hindsight": self.hindsight} | changes)
