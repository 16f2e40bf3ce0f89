"""Model-based policy optimisation (Janner et al. 2019)."""

from typing import Any

import torch

from alfcore import nest
from alfcore.algorithms.model_based import ModelBased
from alfcore.algorithms.sac import SAC
from alfcore.options import Count, Fraction, Positive
from alfcore.steps import Experience
from alfcore.updates import Phase, Replay


class MBPO(ModelBased, SAC):
    """SAC on short rollouts in a learned model, which branch off from replayed steps."""

    updates_per_step: Positive | None = 4.0
    imagined_steps: Count = 1
    """The length of those rollouts. Each minibatch gets new ones."""
    real_share: Fraction = 0.05
    """The part of a minibatch that stays real."""

    def build(self) -> None:
        super().build()
        self.build_model()

    def preprocess_experience(self, experience: Experience) -> Experience:
        rows, columns = experience.valid.shape
        branch = max(rows - self.n_step - self.imagined_steps, 0)
        state = nest.index(experience.state, 0)
        imagined = self.imagine(experience, branch, self.action_distribution, state)
        is_real = torch.arange(columns, device=imagined.valid.device) < self.real_share * columns
        fields = [(part.time_step, part.action, part.valid) for part in (experience, imagined)]
        steps, action, valid = nest.where(is_real[None], *fields)
        return experience._replace(time_step=steps, action=action, valid=valid)

    def replay(self, **changes: Any) -> Replay:
        window = max(self.imagined_steps, self.sequence_length if self.memory else 1)
        return super().replay(**{"window": window} | changes)

    def phases(self) -> list[Phase]:
        others = self.parameters_apart_from(self.world)
        return [self.phase(source=self.replay(), updates=[self.update_for(others)])]
