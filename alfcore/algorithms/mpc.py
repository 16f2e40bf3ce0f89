"""Model predictive control, by default as in PETS (Chua et al. 2018)."""

from typing import Any, ClassVar, Literal, NamedTuple

import torch

from alfcore import nest
from alfcore.algorithms.model_based import ModelBased
from alfcore.models import WorldModel
from alfcore.options import Count, Fraction
from alfcore.search import CEM, MPPI, ActionOptimizer, Planner, RandomSearch
from alfcore.steps import AlgStep, Experience, TimeStep, eager
from alfcore.steps.experience import is_eager
from alfcore.updates import Phase

_OPTIMIZERS = {"cem": CEM(), "mppi": MPPI(), "random": RandomSearch(192)}


class State(NamedTuple):
    guess: Any
    memory: Any


class MPC(ModelBased):
    """Model predictive control: it plans ahead in a model, takes one step, and plans again."""

    omitted_options: ClassVar = {"learning_rate", "optimizer", "max_grad_norm", "hidden_sizes"}
    omitted_options |= {"activation", "encoders", "critic_only", "normalize_observations"}
    omitted_options |= {"batch_size", "updates_per_step", "n_step", "data_share", "state_stride"}
    omitted_options |= {
        "priorities",
        "priority_alpha",
        "priority_beta",
        "sequence_length",
        "burn_in",
    }

    gamma: Fraction = 1.0
    horizon: Count = 20
    """The steps that it plans ahead."""
    action_optimizer: Literal["cem", "mppi", "random"] | ActionOptimizer = "cem"
    """Finds the best plan. From Python, also a search.CEM, search.MPPI or search.RandomSearch."""
    particles: Count | None = None
    """Tries of each plan. By default one for each member of the model."""

    def build(self) -> None:
        self.normalizer = None
        self.require_bounded_actions()
        self.build_model(noisy=False)
        is_weighted = isinstance(self.world, WorldModel) and not self.world.reward_spec.shape
        chosen = self.action_optimizer
        self.plan = Planner(
            self.world,
            self.horizon,
            _OPTIMIZERS[chosen] if isinstance(chosen, str) else chosen,
            gamma=self.gamma,
            particles=self.particles or self.members,
            reward_weights=None if is_weighted else self.reward_weights,  # type: ignore[arg-type]
        )
        self.state_spec = State(self.plan.guess_spec, getattr(self.world, "memory_spec", ()))
        if is_eager(self.world.step):
            vars(self)["rollout_step"] = eager(lambda *inputs: MPC.rollout_step(self, *inputs))

    def rollout_step(self, time_step: TimeStep, state: State) -> AlgStep:
        world = self.believe(time_step, state.memory)
        guess = nest.where(time_step.is_first(), torch.zeros_like(state.guess), state.guess)
        action, _, guess = self.plan(world, guess)
        return AlgStep(action, State(guess, world.memory if nest.flatten(state.memory) else ()))

    def train_step(self, experience: Experience, state: State) -> AlgStep:
        raise TypeError("MPC has no loss. It learns by fitting its model.")

    def phases(self) -> list[Phase]:
        return []
