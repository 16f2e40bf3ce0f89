"""A learned model of an environment, which is itself a functional environment."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from alfcore import nest
from alfcore.data import Dataset
from alfcore.distributions import Bernoulli, DiagonalNormal
from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.models.codec import Codec, distribution_of
from alfcore.models.gaussian_process import GaussianProcess
from alfcore.models.networks import NetworkPredictor
from alfcore.models.predictor import Predictor
from alfcore.models.scores import Scores
from alfcore.models.transformed import Transformed
from alfcore.models.transforms import Transform, usual_transform
from alfcore.nest import Nest
from alfcore.networks.network import batch_dims
from alfcore.options.checking import suggest
from alfcore.seeding import seeded
from alfcore.specs import ActionMasks, TensorSpec, clip_to_spec
from alfcore.specs.masks import ACTION_MASK
from alfcore.specs.padded import require_unpadded
from alfcore.specs.values import clipped_zeros, outer_shape, require_tensor_specs
from alfcore.steps import Experience
from alfcore.steps.time_step import SCALAR_REWARD

Kind: TypeAlias = Literal["ensemble", "network", "recurrent", "gp"]
KINDS: dict[str, Callable[..., Predictor]] = {
    "ensemble": NetworkPredictor,
    "network": partial(NetworkPredictor, members=1),
    "recurrent": partial(NetworkPredictor, members=1, memory="gru"),
    "gp": GaussianProcess,
}
_STARTS, _WINDOW = 256, 16


class Belief(NamedTuple):
    """A model's state."""

    observation: Nest
    features: Tensor
    """The recurrent core's summary of the episode so far."""
    memory: Nest


class Forecast(NamedTuple):
    """A `WorldModel`'s prediction of one quantity.

    Attributes:
        distribution: The predictive distribution, with both the noise and the model's uncertainty.
        epistemic: The standard deviation of the predicted mean, or of each predicted probability,
            that is due to too little data.
    """

    distribution: Nest
    epistemic: Nest


class Prediction(NamedTuple):
    """A `Forecast` each of the next observation (`dynamics`), the reward and the termination."""

    dynamics: Forecast
    reward: Forecast
    termination: Forecast


class WorldModel(FunctionalEnvironment):
    """A learned model of an environment's next observation, reward and termination.

    It is a `FunctionalEnvironment`, so after `fit` it can be planned over or passed to `make_env`.
    In an ensemble of M members, `step` predicts row i of a batch with member i mod M.

    Args:
        observation_spec: Any nest of specs. Categories become one-hot, and all else real numbers.
        action_spec: The action's specs, which are encoded in the same way.
        kind: "ensemble", "network", "recurrent", "gp", or a function that builds a `Predictor`.
        reward_spec: The reward's spec, needed for a vector reward.
        noisy: Whether `step` samples an outcome, or takes the member's most likely one.
        reward: The true `reward(observation, action, next_observation)`, for `step` to use.
        terminated: The true `terminated(next_observation)`, for `step` to use.
        transform: Builds the `Transform`, from the sizes of the state, action and reward vectors.
        seed: Seeds the initial weights.
        options: Passed to the predictor: see `NetworkPredictor` and `GaussianProcess`.

    Examples:
        >>> import alfcore
        >>> from alfcore.algorithms import PPO
        >>> from alfcore.models import WorldModel
        >>> env = alfcore.make_env("CartPole-v1", seed=0)
        >>> specs = env.observation_spec(), env.action_spec()
        >>> data = alfcore.record(PPO(*specs), env, episodes=3)
        >>> model = WorldModel(*specs, max_updates=10)
        >>> metrics = model.fit(data)
        >>> model.predict(specs[0].zeros(8), specs[1].zeros(8)).dynamics.distribution.mean.shape
        torch.Size([8, 4])
    """

    starts: Tensor
    limit: Tensor
    is_frozen = False

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        kind: Kind | Callable[..., Predictor] = "ensemble",
        *,
        reward_spec: TensorSpec = SCALAR_REWARD,
        noisy: bool = True,
        reward: Callable[[Nest, Nest, Nest], Tensor] | None = None,
        terminated: Callable[[Nest], Tensor] | None = None,
        transform: Callable[[int, int, int], Transform] = usual_transform,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        require_tensor_specs((observation_spec, action_spec), "specs")
        require_unpadded(observation_spec, "A learned world model")
        if isinstance(kind, str) and kind not in KINDS:
            raise ValueError(f"There is no kind of model {kind!r}. {suggest(kind, KINDS)}")
        self.observation_spec, self.action_spec = observation_spec, action_spec
        self.reward_spec, self.noisy = reward_spec, noisy
        self._reward, self._terminated = reward, terminated
        self._masks = ActionMasks(observation_spec, action_spec)
        self.seen, done = Codec(observation_spec), Codec(action_spec)
        make = partial(KINDS[kind] if isinstance(kind, str) else kind, **options)
        with seeded(seed):
            self.flat = Transformed(self.seen, done, reward_spec.numel, make, transform)
        self.members, self.memory_spec = self.flat.predictor.members, self.flat.predictor.state_spec
        self.window = _WINDOW if nest.flatten(self.memory_spec) else 1
        """The number of successive transitions in each training window."""
        self.register_buffer("starts", torch.zeros(_STARTS, self.seen.reals + self.seen.bits))
        self.register_buffer("limit", torch.tensor(0))

    @property
    def max_episode_steps(self) -> int | None:
        """The time limit of the model's episodes, which `fit` may set from a dataset."""
        return int(self.limit) or None

    @max_episode_steps.setter
    def max_episode_steps(self, steps: int | None) -> None:
        self.limit.fill_(steps or 0)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the model with `False`, so that algorithms no longer fit it, or unfreeze it."""
        self.is_frozen = not requires_grad
        return super().requires_grad_(requires_grad)

    def reset(self, batch_size: int) -> Belief:
        """Return `batch_size` initial states, drawn from those of the fitted data."""
        drawn = self.starts[(_STARTS * torch.rand(batch_size, device=self.device)).long() % _STARTS]
        return self.state_from(
            self._playable(self.seen.decode(*self.seen.split(drawn), draws=False))
        )

    def observe(self, state: Belief) -> Nest:
        return state.observation

    def state_from(self, observation: Nest) -> Belief:
        batch = batch_dims(observation, self.observation_spec)
        return self.perceive(observation, clipped_zeros(self.action_spec, batch, self.device))

    def perceive(
        self, observation: Nest, prev_action: Nest, memory: Nest = (), first: Tensor | None = None
    ) -> Belief:
        """Return the state for `[B]` or `[T, B]` observations, with the memory after the last."""
        cues, _ = self.flat.inputs(observation, prev_action)
        return Belief(observation, *self.flat.predictor.recall(cues, memory, first))

    def step(self, state: Belief, action: Nest) -> Transition:
        reals, reward, chances = self.flat.draw(
            state.observation, action, state.features, self.noisy
        )
        after = self._playable(self.seen.decode(reals, chances[:, :-1], draws=self.noisy))
        reward = self.reward_spec.clip(reward.reshape(-1, *self.reward_spec.shape))
        ended = chances[:, -1] > (torch.rand_like(chances[:, -1]) if self.noisy else 0.5)
        return Transition(
            self.perceive(after, action, state.memory)
            if self.window > 1
            else state._replace(observation=after),
            self._reward(state.observation, action, after) if self._reward else reward,
            self._terminated(after) if self._terminated else ended,
        )

    @torch.no_grad()
    def predict(self, observation: Nest, action: Nest) -> Prediction:
        """Return the `Prediction` of all members together, for observations and actions.

        The inputs are `[B, ...]`, or `[T, B, ...]` sequences from the start of their episodes.
        """
        features = self._features(observation, action)
        batch = features.shape[:-1]
        dynamics, reward, ending = self.flat.moments(observation, action, features)
        mean, scale, epistemic = (self.seen.unpack(*self.seen.split(part)) for part in dynamics)
        paid = [part.reshape((*batch, *self.reward_spec.shape)) for part in reward]
        termination = Bernoulli(ending.mean[..., 0].logit(1e-7), TensorSpec((), torch.bool))
        return Prediction(
            Forecast(
                nest.map_structure(distribution_of, self.observation_spec, mean, scale), epistemic
            ),
            Forecast(DiagonalNormal(paid[0], paid[1], self.reward_spec.ndim), paid[2]),
            Forecast(termination, ending.epistemic[..., 0]),
        )

    @torch.no_grad()
    def covariance(self, observation: Nest, action: Nest) -> Tensor:
        """Return the covariance of the prediction, `[..., size, size]`, for inputs as in `predict`.

        Its rows are the real numbers of the next observation, leaf by leaf, and then the reward's.
        The noise is correlated only in a model with `covariance="full"`.
        """
        return self.flat.covariance(observation, action, self._features(observation, action))

    def fit(self, data: Dataset | Experience) -> dict[str, float]:
        """Train the model further, and return metrics such as "dynamics/mse" on held-out data.

        Args:
            data: A dataset, or `[T, B]` windows whose `extras` may hold an id for each window. If a
                dataset's longest episode was truncated, its length becomes `max_episode_steps`.
        """
        if isinstance(data, Dataset):
            longest, is_cut = max((len(one.rewards), not one.terminations[-1]) for one in data)
            self.max_episode_steps = longest if is_cut else self.max_episode_steps
        windows = self._windows(data)
        seen = torch.cat(self.seen(windows.time_step.observation), -1)
        if len(starts := seen[windows.time_step.is_first() & windows.valid]):
            self.starts.copy_(starts[torch.arange(_STARTS) * len(starts) // _STARTS])
        metrics, held = self.flat.fit(windows)
        for part, scores in self.validate(held).items():
            named = scores._asdict().items()
            metrics |= {f"{part}/{name}": value for name, value in named if not math.isnan(value)}
        return metrics

    def validate(self, data: Dataset | Experience) -> dict[str, Scores]:
        """Return the `Scores` on `data` of "dynamics", "reward" and "termination", unnormalised."""
        return dict(zip(Prediction._fields, self.flat.validate(self._windows(data)), strict=True))

    def _features(self, observation: Nest, action: Nest) -> Tensor:
        """The recurrent core's, for a batch or for sequences from the start of their episodes."""
        specs = self.observation_spec, self.action_spec
        batch = outer_shape((observation, action), specs, "input")
        previous = clipped_zeros(self.action_spec, batch, self.device)
        if len(batch) == 2:
            previous = nest.index(
                nest.concatenate([nest.index(previous, slice(1)), action]), slice(-1)
            )
        return self.perceive(observation, previous).features

    def _windows(self, data: Dataset | Experience) -> Experience:
        if isinstance(data, Dataset):
            data = next(data.batches(data.steps, self.window, shuffle=False))._replace(extras=())
        outer_shape(data.time_step.observation, self.observation_spec, "data's observation")
        numbers = torch.arange(data.valid.shape[1]).expand_as(data.valid)
        numbers = data.extras if isinstance(data.extras, Tensor) else numbers
        steps, action = (
            data.time_step._replace(env_info=()),
            clip_to_spec(data.action, self.action_spec),
        )
        return Experience(
            *nest.to_device(
                Experience(steps, action, valid=data.valid, extras=numbers), self.device
            )
        )

    def _playable(self, observation: Nest) -> Nest:
        """Where a predicted mask allows nothing, it allows everything."""
        if not self._masks:
            return observation
        masks = [mask.any(-1) for mask in self._masks(observation) if mask is not None]
        is_playable = torch.cat([mask.reshape(len(mask), -1) for mask in masks], 1).all(1)
        everything = nest.map_structure(torch.ones_like, observation[ACTION_MASK])
        return observation | {
            ACTION_MASK: nest.where(is_playable, observation[ACTION_MASK], everything)
        }
