"""Model predictive control, by default as in PETS (Chua et al. 2018)."""

from typing import Any, ClassVar, Literal, NamedTuple

import torch

from alfcore import nest
from alfcore.algorithms.base.model_based import build_model, model_fits
from alfcore.algorithms.base.neural import Neural
from alfcore.algorithms.base.replaying import replay_source
from alfcore.algorithms.toolkit.option_groups import ModelOptions
from alfcore.models import WorldModel, model_state, predicts_scalar_reward
from alfcore.options import Count, Fraction
from alfcore.search import CEM, MPPI, ActionOptimizer, Planner, RandomSearch
from alfcore.steps import AlgStep, TimeStep, is_eager
from alfcore.updates import Fit, Phase, Replay

_OPTIMIZERS = {"cem": CEM(), "mppi": MPPI(), "random": RandomSearch(192)}


class State(NamedTuple):
    """The rest of the last plan, which the next search starts from, and the model's memory."""

    guess: Any
    memory: Any


class MPC(ModelOptions, Neural):
    """Model predictive control: it plans ahead in a model, takes one step, and plans again.

    It has no policy network and no loss, and learns by fitting its model. It takes any actions with
    finite bounds.
    """

    skipped_checks: ClassVar = {"termination"}  # a model predicts the final observation too
    omitted_options: ClassVar = {"learning_rate", "optimizer", "max_grad_norm", "critic_only"}
    omitted_options |= {"hidden_sizes", "activation", "backbone", "encoders"}
    omitted_options |= {"normalize_observations"}

    gamma: Fraction = 1.0
    horizon: Count = 20
    """How many steps it plans ahead."""
    action_optimizer: Literal["cem", "mppi", "random"] | ActionOptimizer = "cem"
    """Finds the best plan. From Python, also a search.CEM, search.MPPI or search.RandomSearch."""
    particles: Count | None = None
    """How often each plan is simulated. None means once for each member of the model."""

    def build(self) -> None:
        self.normalizer = None  # the model standardises its own inputs
        self.require_bounded_actions()
        self.world = world = build_model(self, noisy=False)
        members, memory_spec = (
            (world.members, world.memory_spec) if isinstance(world, WorldModel) else (1, ())
        )
        chosen = self.action_optimizer
        self.plan = Planner(
            world,
            self.horizon,
            _OPTIMIZERS[chosen] if isinstance(chosen, str) else chosen,
            gamma=self.gamma,
            particles=self.particles or members,
            reward_weights=None if predicts_scalar_reward(world) else self.reward_weights,  # type: ignore[arg-type]
        )
        self.state_spec = State(self.plan.guess_spec, memory_spec)
        if is_eager(world.step):
            self.eager_methods |= {"rollout_step", "predict_step"}

    def rollout_step(self, time_step: TimeStep, state: State) -> AlgStep:
        start = model_state(self.world, time_step, state.memory)
        guess = nest.where(time_step.is_first(), torch.zeros_like(state.guess), state.guess)
        action, _, guess = self.plan(start, guess)
        return AlgStep(action, State(guess, start.memory if nest.flatten(state.memory) else ()))

    def phases(self) -> list[Phase]:
        return []

    def replay(self, **changes: Any) -> Replay:
        """The source that the options describe, with the fields in `changes` replaced."""
        return replay_source(self, **changes)

    def fits(self) -> list[Fit]:
        return model_fits(self, self.world, self.replay())
