"""What the algorithms that learn Q-values from replay share."""

import abc
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from alfcore import nest, ops
from alfcore.algorithms.model_free import ModelFree
from alfcore.data import Hindsight
from alfcore.nest import Nest
from alfcore.networks import ActionValues, EncodingNetwork, Network, Percept, Target
from alfcore.networks.layers import Activation
from alfcore.networks.network import mode
from alfcore.options import Count, NonNegative, Positive, Range, Whole
from alfcore.steps import Experience, TimeStep
from alfcore.updates import LinearSchedule, Phase, Replay, Scheduled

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


class OffPolicy(ModelFree):
    """A subclass calls `build_critic`, and takes its batches apart with `transitions`."""

    only_for_training: ClassVar = {*ModelFree.only_for_training, "hindsight"}

    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    max_grad_norm: Positive | None = None
    activation: Activation = "relu"
    batch_size: Count = 256
    """Transitions in a minibatch."""
    updates_per_step: Positive | None = None
    """Updates for each transition that is collected. By default 1, or with memory 0.25."""
    unroll_length: Count | None = None
    """Steps of each environment between rounds of updates. By default 64 over all."""
    warmup_steps: Whole = 1000
    """Steps with random legal actions, before the first update."""
    n_step: Count = 1
    """Rewards that a target adds up before it bootstraps."""
    target_rate: Rate = 0.005
    """How far the target networks move towards the trained ones; 1 is a hard copy."""
    target_period: Count = 1
    """Updates between those moves."""
    replay_size: Count | None = None
    """Steps to keep. By default a million, or as many as fit in 2 GB."""
    priorities: Literal["proportional", "rank"] | None = None
    """Replay transitions with large errors more often."""
    priority_alpha: NonNegative = 0.6
    """How much priorities count; 0 is uniform."""
    priority_beta: Scheduled = Scheduled(LinearSchedule(0.4, 1.0))
    """How far the losses' weights correct for that; 1 is fully."""
    sequence_length: Count = 16
    """With memory, the successive steps that are trained on together."""
    burn_in: Whole = 4
    """With memory, the steps before those that bring the stored state up to date."""
    state_stride: Count | None = 1
    """With memory, store the state of every so many steps; with none, start from zeros."""
    frame_stacks: Mapping[str, Any] | None = None
    """By observation path, the axis of stacked frames, which are then stored once."""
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

    def build_critic(self, **options: Any) -> tuple[Critic, Target[Critic]]:
        encoder, layers = self.build_encoder(), (self.hidden_sizes, self.activation)
        values = ActionValues(encoder.output_spec.numel, self.action_spec, *layers, **options)
        critic = Critic(encoder, values)
        return critic, Target(critic, self.target_rate, self.target_period)

    def transitions(self, experience: Experience) -> Transitions:
        steps = self.with_scalar_reward(experience.time_step)
        return Transitions(steps, self.percept(steps), experience.action, self.gamma, self.n_step)

    def replay(self, **changes: Any) -> Replay:
        """The source that the options describe, with `changes`."""
        names = ("batch_size", "priorities", "priority_alpha", "priority_beta")
        options = {name: getattr(self, name) for name in (*names, "frame_stacks", "hindsight")}
        options |= {"capacity": self.replay_size, "length": self.unroll_length}
        options["updates_per_step"] = self.updates_per_step or (0.25 if self.memory else 1.0)
        options |= {"warmup": self.warmup_steps, "lookahead": self.n_step}
        if self.memory:
            options |= {"window": self.sequence_length, "burn_in": self.burn_in}
            options |= {"state_stride": self.state_stride}
        return Replay(**options | changes)

    def phases(self) -> list[Phase]:
        return [self.phase(source=self.replay())]
