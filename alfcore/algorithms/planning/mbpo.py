"""Model-based policy optimisation (Janner et al. 2019)."""

from typing import Any, ClassVar

from alfcore.algorithms.base.model_based import build_model, model_fits
from alfcore.algorithms.q_learning.sac import SAC
from alfcore.algorithms.toolkit.option_groups import ModelOptions
from alfcore.models import imagine
from alfcore.options import Count, Fraction, Positive
from alfcore.steps import Experience
from alfcore.updates import Fit, Imagined, Phase, Replay


class MBPO(ModelOptions, SAC):
    """SAC on short rollouts in a learned model, which branch off from replayed steps.

    It needs few real steps and many updates, and takes any actions with finite bounds.
    """

    skipped_checks: ClassVar = {"termination"}  # a model predicts the final observation too

    updates_per_step: Positive | None = 4.0
    imagined_steps: Count = 1
    """The length of the rollouts in the model. Each minibatch gets new ones."""
    real_share: Fraction = 0.05
    """The share of a minibatch that stays real."""

    def build(self) -> None:
        super().build()
        self.world = build_model(self)

    def imagine(self, real: Experience) -> Experience:
        """The replayed windows, with their last transitions replaced by rollouts in the model."""
        branch = max(len(real.valid) - self.n_step - self.imagined_steps, 0)
        return imagine(self.world, real, branch, self.action_distribution, self.reward_weights)

    def replay(self, **changes: Any) -> Replay:
        """The source of imagined batches. The fit reads only the real steps behind it."""
        window = max(self.imagined_steps, self.sequence_length if self.memory else 1)
        real = super().replay(**{"window": window} | changes)
        return Imagined.branching_from(real, self.imagine, self.real_share)

    def phases(self) -> list[Phase]:
        updates = self.updates_for(self.parameters_apart_from(self.world))
        return [self.phase(source=self.replay(), updates=updates)]

    def fits(self) -> list[Fit]:
        return model_fits(self, self.world, self.replay())
