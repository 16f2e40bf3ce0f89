"""The base class of all algorithms."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from alfcore import nest
from alfcore.algorithms.base.declared import Declared
from alfcore.algorithms.base.defaults import defaults_in, edition
from alfcore.nest import Nest
from alfcore.nest.fields import is_under
from alfcore.networks.inputs.normalizers import ImageNormalizer
from alfcore.networks.network import device_of
from alfcore.options import Positive, Whole
from alfcore.options.checking import resolve_options
from alfcore.specs import zeros_from_spec
from alfcore.specs.tensor_spec import UnsupportedSpecError as UnsupportedSpecError
from alfcore.specs.values import require_tensor_specs
from alfcore.steps import AlgStep, Experience, TimeStep
from alfcore.updates import Fit, Optimize, Phase, Rollout, Scheduled, Update
from alfcore.updates.rules import OptimizerLike


class NeedsModelError(ValueError):
    """Raised if an algorithm plans with its environment's rules, and was given no `model`."""


class NeedsDataError(ValueError):
    """Raised if an algorithm learns from recorded episodes, and the run has no dataset."""


class Algorithm(Declared):
    """The base of all algorithms: pure steps over state, and the phases that train them.

    A subclass declares its options as annotated attributes, creates its modules in `build`, and
    defines `rollout_step` and `train_step`. Steps write neither to `self` nor to an argument,
    never read a tensor's value into Python, and draw randomness from torch alone. The exception is
    running statistics, such as BatchNorm's, which `train_step` may write to buffers.

    Examples:
        >>> import alfcore
        >>> from alfcore import AlgStep, LossInfo
        >>> from alfcore.distributions import compute_log_probability, sample_action_distribution
        >>> from alfcore.networks import ActorDistributionNetwork
        >>> class Bandit(Algorithm):
        ...     def build(self):
        ...         self.actor = ActorDistributionNetwork(self.observation_spec, self.action_spec)
        ...     def rollout_step(self, time_step, state):
        ...         return AlgStep(sample_action_distribution(self.actor(time_step.observation)[0]))
        ...     def train_step(self, experience, state):
        ...         policy, _ = self.actor(experience.time_step.observation)
        ...         log_prob = compute_log_probability(policy, experience.action)
        ...         reward = experience.time_step.reward.roll(-1, 0)  # that of each row's action
        ...         return AlgStep(info=LossInfo({"policy": -log_prob * reward}))
        >>> env = alfcore.make_env("CartPole-v1", num_envs=8, seed=0)
        >>> agent = Bandit(env.observation_spec(), env.action_spec())
        >>> alfcore.train(agent, env, steps=500, progress=False).learner.updates
        1
    """

    observation_spec: Nest
    action_spec: Nest
    only_for_training: ClassVar[set[str]] = {"optimizer"}
    """Options that a policy can be loaded without, as it can without the scheduled ones."""
    omitted_options: ClassVar[set[str]] = set()
    """Inherited options that mean nothing in this class, which it and its subclasses refuse."""
    renamed_weights: ClassVar[dict[str, str]] = {}
    """Maps the names that weights or submodules had in older checkpoints to their present ones."""
    earlier_defaults: ClassVar[dict[int, dict[str, Any]]] = {}
    """By edition, the values that later options take in the runs that were saved without them."""
    plays_both_seats: ClassVar[bool] = False
    """Whether its values change sign with the player, as training in a game for two needs."""
    reads_global_state: ClassVar[bool] = False
    """Whether, as the learner of several agents, it gets their "global_state" as an observation."""
    ignores_rewards: ClassVar[bool] = False
    """Whether it never reads a reward, so that it can learn from the records of any game."""
    corrects_for_lag: ClassVar[bool] = False
    """Whether its on-policy losses allow for rollouts of an earlier policy, as actors send."""
    learns_from: ClassVar[Literal["environment", "data", "both"]] = "environment"
    """With "data" it trains offline by default. With "both" it compares data and own experience."""
    search_space: ClassVar[dict[str, Any]] = {
        "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}
    }
    """What `tune` tries for the options that this class declares: a list of choices, or a range."""
    skipped_checks: ClassVar[set[str]] = set()
    """Checks of `testing.check_algorithm` that do not apply to the method."""

    seed: Whole = 0
    """Seeds the initial weights."""
    learning_rate: Scheduled = Scheduled(1e-3)
    """The optimizer's step size."""
    optimizer: OptimizerLike = "adam"
    """The optimizer. From Python, also any class of torch.optim."""
    max_grad_norm: Positive | None = 0.5
    """Gradient clipping: a gradient with a larger norm is scaled down to this one."""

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
        self.model_players: int | None = None
        """How many players the rules that it plans with have, if it has such rules."""
        self.chosen_because = ""
        """If `auto` has built it, the reason for that choice."""
        self.eager_methods: set[str] = set()
        """Names of methods that this instance never compiles, beside those marked `@eager`."""
        self.register_load_state_dict_pre_hook(_rename_weights)  # type: ignore[no-untyped-call]
        self._edition = edition.get()
        self.options = resolve_options(type(self), defaults_in(self._edition, type(self)) | options)
        for name, value in self.options.items():
            # A module given as an option becomes a submodule where it is used, not here.
            object.__setattr__(self, name, value)
        try:
            self.build()
        except AttributeError as error:
            if error.obj is self:
                error.add_note("Does build() call super().build() first?")
            raise

    def build(self) -> None:
        """Create the modules, and set `state_spec` if the steps carry state."""

    def initial_state(self, batch_size: int) -> Nest:
        """The state that acting starts from, `[batch_size, ...]`: zeros of `state_spec`."""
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

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        """Compute a `LossInfo`, as the result's `info`, for a `[T, B]` sequence.

        Only an algorithm whose `phases` do not use this method may leave it out.
        """
        raise TypeError(f"{type(self).__name__} defines no train_step.")

    def after_update(self) -> None:
        """Write to buffers or parameters after each update: to move targets, or project weights."""

    def after_iteration(self, experience: Experience) -> None:
        """Write to buffers once each batch of new experience is trained on, as normalisers need."""

    def inner_steps(self) -> list[Callable[..., Nest]]:
        """Pure methods to compile, which an `@eager` rollout step calls by `compiled_form`."""
        return []

    def phases(self) -> list[Phase]:
        """How the algorithm trains. By default, with one update on each whole rollout."""
        return [self.phase()]

    def fits(self) -> list[Fit]:
        """What the algorithm learns from all stored steps at once, such as a model."""
        return []

    def phase(self, **changes: Any) -> Phase:
        """The phase in which all losses of `train_step` train all parameters on each rollout.

        Args:
            changes: Fields of `Phase` to replace, such as `source` or `updates`.
        """
        updates = [self.update_for([self])]
        usual = Phase(
            self.train_step, Rollout(), updates, self.preprocess_experience, self.after_update
        )
        return dataclasses.replace(usual, **changes)

    def update_for(
        self,
        trains: Sequence[nn.Module | Tensor],
        losses: Sequence[str] | None = None,
        **fields: Any,
    ) -> Update:
        """An `Update` with the algorithm's optimizer, learning rate and gradient clipping.

        Args:
            trains: The modules and parameters that it trains.
            losses: The names of the losses that train them. By default all of the step's do.
            fields: Further fields of `Update`, such as `every`.
        """
        rule = Optimize(self.learning_rate, self.optimizer, self.max_grad_norm)
        return Update(rule, trains, losses, **fields)

    def logged_learning_rates(self) -> dict[str, float]:
        """The current learning rates, under the names that a run logs them by."""
        has_one = "learning_rate" in self.options
        return {"learning_rate": float(self.learning_rate)} if has_one else {}


def current_weights(module: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Saved weights under their present names, with those that their release did not have."""
    weights = {current_weight_name(module, name): weight for name, weight in saved.items()}
    for path, part in module.named_modules():
        if isinstance(part, ImageNormalizer):
            part.add_if_absent(weights, f"{path}.")
    return weights


def current_weight_name(module: nn.Module, name: str) -> str:
    """The present name of a saved weight, by the `renamed_weights` of the module's algorithms."""
    for path, part in module.named_modules():
        if isinstance(part, Algorithm):
            name = _renamed(part, name, f"{path}." if path else "")
    return name


def _renamed(algorithm: Algorithm, name: str, prefix: str) -> str:
    for kind in reversed(type(algorithm).__mro__):
        for old, new in vars(kind).get("renamed_weights", {}).items():
            if is_under(name, prefix + old):
                name = prefix + new + name.removeprefix(prefix + old)
    return name


def _rename_weights(algorithm: Algorithm, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    """torch calls this on its own copy of a state dict, before loading that."""
    for name in list(weights):
        weights[_renamed(algorithm, name, prefix)] = weights.pop(name)
