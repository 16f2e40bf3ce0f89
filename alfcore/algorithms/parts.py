"""The kinds of algorithm that an `Agent` puts beside its controller."""

import abc
from typing import ClassVar

from torch import Tensor

from alfcore.algorithms.algorithm import Algorithm
from alfcore.algorithms.neural import Neural
from alfcore.nest import Nest
from alfcore.networks.layers import Activation
from alfcore.options import Count, Positive
from alfcore.steps import AlgStep, Experience, TimeStep
from alfcore.updates import Phase, Replay, Rollout


class Part(Neural):
    """An algorithm that chooses no action. Its `output`, of `output_spec`, goes to a controller.

    A representation gives the same output from `train_step`, so it keeps any noise in `info`.
    """

    omitted_options: ClassVar = {"critic_only"}

    max_grad_norm: Positive | None = 10.0
    activation: Activation = "relu"
    epochs: Count = 4
    """How often a transition is trained on."""
    batch_size: Count = 256
    """Transitions in a minibatch."""
    sequence_length: Count = 16
    """With state, the steps that gradients flow back through."""

    def build(self) -> None:
        super().build()
        self.output_spec = ()

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return AlgStep(state=state)

    def phases(self) -> list[Phase]:
        is_trainable = any(parameter.requires_grad for parameter in self.parameters())
        return [self.phase(source=self.source())] if is_trainable else []

    def after_iteration(self, experience: Experience) -> None:
        if not self.is_frozen:
            super().after_iteration(experience)

    def source(self) -> Rollout | Replay:
        """What it trains on. An `Agent` adapts that to its controller's."""
        window = self.sequence_length if self.memory else 1
        return Rollout(None, self.epochs, self.batch_size, window)

    @property
    def is_frozen(self) -> bool:
        """After `requires_grad_(False)` it is used as it is, and even its normaliser rests."""
        return {parameter.requires_grad for parameter in self.parameters()} == {False}


class RewardPart(Part):
    """A part that says what the others train on in place of the environment's reward."""

    skipped_checks: ClassVar = {"termination"}  # a reward may depend on the final observation
    reads_policy: ClassVar[bool] = False
    """Whether its phases get, as `extras`, each action's log-probability under the controller."""

    def adapt_to(self, controller: Algorithm) -> None:
        """Called once an `Agent` has built the controller that is to be paid."""

    @abc.abstractmethod
    def reward(self, experience: Experience) -> Tensor:
        """`[T, B]`. As in a `TimeStep`, row t pays for the action of row t - 1; row 0 is unused."""
