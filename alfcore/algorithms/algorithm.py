"""The base class of all algorithms."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from alfcore import nest
from alfcore.algorithms.declared import Declared
from alfcore.nest import Nest
from alfcore.networks.network import device_of
from alfcore.options import Positive, Whole, resolve_options
from alfcore.specs import zeros_from_spec
from alfcore.specs.values import require_tensor_specs
from alfcore.steps import AlgStep, Experience, TimeStep
from alfcore.updates import Fit, Optimize, Phase, Rollout, Scheduled, Update
from alfcore.updates.rules import OptimizerLike


class UnsupportedSpecError(ValueError):
    """The method has no form for these specs."""


class NeedsModelError(ValueError):
    """The method plans with the rules of its environment, and was not given them as `model`."""


class NeedsDataError(ValueError):
    """The method learns from recorded episodes, and the run has none."""


class Algorithm(Declared):
    """Pure steps over state, and the phases that train them.

    A subclass declares its options as annotated attributes, creates its modules in `build`, and
    defines `rollout_step` and `train_step`. Steps write neither to `self` nor to an argument,
    never read a tensor's value into Python, and draw randomness from torch alone.
    """

    observation_spec: Nest
    action_spec: Nest
    only_for_training: ClassVar[set[str]] = {"optimizer"}
    """Options that a policy can be loaded without, as it can without the scheduled ones."""
    omitted_options: ClassVar[set[str]] = set()
    """Inherited options that mean nothing in this class, and that it therefore refuses."""
    plays_both_seats: ClassVar[bool] = False
    """Whether its values change sign with the player, as training in a game for two needs."""
    learns_from: ClassVar[Literal["environment", "data", "both"]] = "environment"
    """Given data, "data" trains offline by default; "both" never can, as it compares the two."""
    skipped_checks: ClassVar[set[str]] = set()
    """Checks of `testing.check_algorithm` that do not apply to the method."""

    seed: Whole = 0
    """Seeds the initial weights."""
    learning_rate: Scheduled = Scheduled(1e-3)
    """The optimizer's step size."""
    optimizer: OptimizerLike = "adam"
    """The optimizer. From Python, also any class of torch.optim."""
    max_grad_norm: Positive | None = 0.5
    """A longer gradient is scaled down to this norm."""

    def __init__(self, observation_spec: Nest, action_spec: Nest, **options: Any) -> None:
        super().__init__()
        require_tensor_specs(observation_spec, "observation_spec")
        require_tensor_specs(action_spec, "action_spec")
        self.observation_spec, self.action_spec = observation_spec, action_spec
        self.output_spec: Nest = action_spec
        self.state_spec: Nest = ()
        self.train_state_spec: Nest = None
        """The state of `train_step`, if it is not the state of acting."""
        self.critic_only: Sequence[str] = ()
        """Paths of the observation that acting does not depend on. A policy needs none of them."""
        self.options = resolve_options(type(self), options)
        for name, value in self.options.items():
            # A module given as an option becomes a submodule where it is used, not here.
            object.__setattr__(self, name, value)
        self.build()

    def build(self) -> None:
        """Create the modules, and set `state_spec` if the steps carry state."""

    def initial_state(self, batch_size: int) -> Nest:
        return zeros_from_spec(self.state_spec, batch_size, device_of(self))

    def initial_train_state(self, stored: Nest, batch_size: int) -> Nest:
        """The state that `train_step` starts from: what acting stored, and zeros for the rest."""
        if self.train_state_spec is None:
            return stored
        known = dict(nest.flatten_with_path(stored))
        zeros = zeros_from_spec(self.train_state_spec, batch_size, device_of(self))
        return nest.map_structure_with_path(known.get, zeros)

    @abc.abstractmethod
    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        """Act on `[B]`, exploring. The `info` and the incoming state are stored for training."""

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        """Act on `[B]` for evaluation. By default as in a rollout."""
        return self.rollout_step(time_step, state)._replace(info=())

    def preprocess_experience(self, experience: Experience) -> Experience:
        """Add what training needs, once for each rollout or replayed batch, without gradient."""
        return experience

    @abc.abstractmethod
    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        """Compute a `LossInfo`, as the result's `info`, for a `[T, B]` sequence."""

    def after_update(self) -> None:
        """Write to buffers after each update, as target networks need."""

    def after_iteration(self, experience: Experience) -> None:
        """Write to buffers once each batch of new experience is trained on, as normalisers need."""

    def phases(self) -> list[Phase]:
        """How the algorithm trains. By default, with one update on each whole rollout."""
        return [self.phase()]

    def fits(self) -> list[Fit]:
        """What it learns from all stored steps at once, such as a model."""
        return []

    def phase(self, **changes: Any) -> Phase:
        """The phase in which all losses of `train_step` train all parameters, with `changes`."""
        updates = [self.update_for([self])]
        usual = Phase(
            self.train_step, Rollout(), updates, self.preprocess_experience, self.after_update
        )
        return dataclasses.replace(usual, **changes)

    def update_for(self, trains: Sequence[nn.Module | Tensor]) -> Update:
        """All of a step's losses train these modules and parameters, as the options say."""
        return Update(Optimize(self.learning_rate, self.optimizer, self.max_grad_norm), trains)
