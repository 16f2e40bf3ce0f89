"""The kinds of algorithm that an `Agent` puts beside its controller."""

import abc
from typing import ClassVar

from torch import Tensor

from alfcore.algorithms.base.algorithm import Algorithm
from alfcore.algorithms.base.neural import Neural
from alfcore.nest import Nest
from alfcore.networks import Activation
from alfcore.options import Count, Positive
from alfcore.steps import AlgStep, Experience, TimeStep
from alfcore.updates import Phase, Rollout, Source


class Part(Neural):
    """The base of an `Agent`'s representation: an algorithm that chooses no action.

    Its `output`, of `output_spec`, is what the controller sees. `train_step` must give the same
    output as `rollout_step` did, so a part keeps any noise that it draws in `info`.
    """

    omitted_options: ClassVar = {"critic_only"}

    max_grad_norm: Positive | None = 10.0
    activation: Activation = "relu"
    epochs: Count = 4
    """How many times each transition is trained on."""
    batch_size: Count = 256
    """Transitions in a minibatch."""
    sequence_length: Count = 16
    """With memory: how many successive steps gradients flow back through."""

    def build(self) -> None:
        super().build()
        self.output_spec = ()

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return AlgStep(state=state)

    @abc.abstractmethod
    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        """The part's output for a `[T, B]` sequence, with a `LossInfo` as the `info`."""

    def phases(self) -> list[Phase]:
        is_trainable = any(parameter.requires_grad for parameter in self.parameters())
        return [self.phase(source=self.source())] if is_trainable else []

    def after_iteration(self, experience: Experience) -> None:
        if not self.is_frozen:
            super().after_iteration(experience)

    def source(self) -> Source:
        """The source that the part trains on. An `Agent` fits it to its controller's source."""
        window = self.sequence_length if self.memory else 1
        return Rollout(None, self.epochs, self.batch_size, window)

    @property
    def is_frozen(self) -> bool:
        """Whether `requires_grad_(False)` has frozen the part. Its normaliser then rests too."""
        return {parameter.requires_grad for parameter in self.parameters()} == {False}


class RewardPart(Part):
    """The base of an `Agent`'s reward part, whose `reward` replaces that of the environment."""

    skipped_checks: ClassVar = {"termination"}  # a reward may depend on the final observation
    reads_policy: ClassVar[bool] = False
    """Whether its phases get, as `extras`, each action's log-probability under the controller."""

    def adapt_to(self, controller: Algorithm) -> None:
        """Look at the controller that the reward is for. An `Agent` calls this once it is built."""

    @abc.abstractmethod
    def reward(self, experience: Experience) -> Tensor:
        """The rewards, `[T, B]`. Row t pays for the action of row t - 1, and row 0 is unused."""
