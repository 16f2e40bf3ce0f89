from typing import ClassVar

from torch import Tensor, nn

from alfcore import AlgStep, Experience, LossInfo, TimeStep, networks, options
from alfcore.algorithms import RewardPart
from alfcore.nest import Nest


class Curiosity(RewardPart):
    """Pays where a network cannot yet imitate a random one (Burda et al. 2019)."""

    omitted_options: ClassVar = {"memory", "memory_size"}

    bonus: options.NonNegative = 1.0
    """What one deviation of novelty pays, beside the environment's reward."""

    def build(self) -> None:
        super().build()
        self.random, self.imitator = (
            networks.EncodingNetwork(self.percept_spec, **self.encoder_options()) for _ in range(2)
        )
        self.random.requires_grad_(False)
        self.guess = nn.Linear(self.imitator.output_spec.numel, self.random.output_spec.numel)
        self.usual = networks.Normalizer()

    def novelty(self, steps: TimeStep) -> Tensor:
        percept = self.percept(steps)
        return (self.guess(self.imitator(percept)[0]) - self.random(percept)[0]).square().mean(-1)

    def reward(self, experience: Experience) -> Tensor:
        steps = self.with_scalar_reward(experience.time_step)
        return steps.reward + self.bonus * self.usual(self.novelty(steps))

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        return AlgStep(info=LossInfo({"novelty": self.novelty(experience.time_step)}))

    def after_iteration(self, experience: Experience) -> None:
        super().after_iteration(experience)
        self.usual.update(self.novelty(experience.time_step), experience.valid)
