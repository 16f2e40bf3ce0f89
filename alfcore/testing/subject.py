"""An algorithm as the checks see it."""

import dataclasses
from typing import Any

import torch

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.environments import (
    AlfEnvironment,
    FunctionalEnvironment,
    RandomAlfEnvironment,
    Transition,
)
from alfcore.nest import Nest
from alfcore.options.checking import resolve_options
from alfcore.seeding import seeded
from alfcore.specs import sample_from_spec
from alfcore.specs.distribution_spec import map_params
from alfcore.steps import Experience, StepType, valid_mask
from alfcore.testing.demonstrations import demonstrations, wants_data
from alfcore.testing.learning import AlgorithmFactory, build
from alfcore.training import Collector, Learner, Run, train
from alfcore.training.learning import losses
from alfcore.training.running.loop import run_training
from alfcore.training.saving.settings import TrainConfig
from alfcore.updates import Phase, Update

ROWS, _LENGTH, STEPS, _LONGEST_EPISODE = 3, 8, 60, 5
_MANY_ROWS = 32  # with which a warm-up takes few calls
_LONGEST_WARMUP = 1000


class StillWorld(FunctionalEnvironment):
    """A model for any specs, for an algorithm that plans. Larger actions pay more."""

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        super().__init__()
        self.observation_spec, self.action_spec = observation_spec, action_spec

    def reset(self, batch_size: int) -> Nest:
        return sample_from_spec(self.observation_spec, batch_size)

    def step(self, state: Nest, action: Nest) -> Transition:
        parts = [leaf.reshape(len(leaf), -1).float() for leaf in nest.flatten(action)]
        reward = torch.cat(parts, 1).mean(1)
        return Transition(state, reward, torch.zeros_like(reward, dtype=torch.bool))


class Subject:
    """An algorithm whose phases are made small, in an environment of noise."""

    def __init__(self, make: AlgorithmFactory, observation_spec: Nest, action_spec: Nest) -> None:
        self._arguments = make, observation_spec, action_spec
        self.env = self._random_env(seed=0)
        self.algorithm = build(make, StillWorld(observation_spec, action_spec))
        self.name, self.phases = type(self.algorithm).__name__, self.algorithm.phases()

    def another(self) -> "Subject":
        return Subject(*self._arguments)

    def train(self, **options: Any) -> Run:
        """A short run of the miniature phases. `options` are those of `train`."""
        return run_training(self._config(self.env, STEPS, options), _small_learner)

    def train_as_declared(self, steps: int, **options: Any) -> Run:
        """A run of the algorithm's own phases, with no long warm-up and no stacks of frames."""
        with self._random_env(seed=0, rows=_MANY_ROWS) as env:
            return run_training(self._config(env, steps, options), _prompt_learner)

    def experience(self) -> Experience:
        """Long enough for any phase, and with an episode that ends at row 1 in every column."""
        length = max([_LENGTH, *(p.source.lookahead + 4 for p in self.phases)])
        experience = Collector(self.algorithm, self.env).collect(length)
        step_type = torch.full_like(experience.time_step.step_type, StepType.MID)
        step_type[0], step_type[1], step_type[2] = StepType.FIRST, StepType.LAST, StepType.FIRST
        steps = experience.time_step._replace(
            step_type=step_type, discount=torch.ones(step_type.shape)
        )
        return experience._replace(time_step=steps, valid=valid_mask(step_type))

    def steps_of(self, phase: Phase, experience: Experience) -> tuple[Experience, Nest]:
        """The arguments of a phase's step."""
        trained = (
            torch.arange(len(experience.valid)) < len(experience.valid) - phase.source.lookahead
        )
        batch = experience._replace(valid=experience.valid & trained[:, None])
        if preprocess := phase.preprocessing():
            with torch.no_grad():
                batch = preprocess(batch)
        stored = map_params(lambda leaf: leaf[0], batch.state)
        return batch, (phase.initial_state or self.algorithm.initial_train_state)(
            stored, batch.valid.shape[1]
        )

    def losses(self, experience: Experience) -> dict[str, Any]:
        """Those of all phases, on the same noise at each call."""
        found = {}
        for phase in self.phases:
            with seeded(0), torch.no_grad():
                batch, state = self.steps_of(phase, experience)
                rows = len(batch.valid) - phase.source.lookahead
                each = [losses.reduce(step(batch, state), batch, rows) for step, _ in phase.calls()]
                found[phase.name or "loss"] = {n: x for one in each for n, x in one.losses.items()}
        return found

    def _config(self, env: AlfEnvironment, steps: int, options: dict[str, Any]) -> TrainConfig:
        given = {"algorithm": self.algorithm, "env": env, "steps": steps}
        given |= {"compile": False, "progress": False, "log_every": 1}
        if wants_data(self.algorithm):
            with self._random_env(seed=1) as recorded:
                given["data"] = demonstrations(recorded, episodes=2 * ROWS)
        return TrainConfig(**resolve_options(train, given | options))

    def _random_env(self, seed: int, rows: int = ROWS) -> RandomAlfEnvironment:
        endings: dict[str, Any] = {"end_probability": 0.15, "max_episode_steps": _LONGEST_EPISODE}
        return RandomAlfEnvironment(*self._arguments[1:], batch_size=rows, seed=seed, **endings)


def _small_learner(algorithm: Algorithm, **options: Any) -> Learner:
    phases = [dataclasses.replace(p, source=_small(p.source), every=1) for p in algorithm.phases()]
    phases = [dataclasses.replace(p, updates=list(map(_frequent, p.updates))) for p in phases]
    fits = [
        dataclasses.replace(fit, source=_small(fit.source), every=STEPS // 2)
        for fit in algorithm.fits()
    ]
    return Learner(algorithm, phases=phases, fits=fits, **options)


def _prompt_learner(algorithm: Algorithm, **options: Any) -> Learner:
    phases = [dataclasses.replace(p, source=_prompt(p.source)) for p in algorithm.phases()]
    fits = [dataclasses.replace(fit, source=_prompt(fit.source)) for fit in algorithm.fits()]
    return Learner(algorithm, phases=phases, fits=fits, **options)


def _frequent(update: Update) -> Update:
    """A delayed update stays delayed, but by so little that a short run has it."""
    return dataclasses.replace(update, every=min(update.every, 2))


def _prompt(source: Any) -> Any:
    """The source as the environment of noise can feed it, and soon."""
    return _with(source, frame_stacks=None, warmup_steps=min(source.warmup_steps, _LONGEST_WARMUP))


def _small(source: Any) -> Any:
    """The source with small values for the usual fields."""
    stride = getattr(source, "state_stride", None)
    return _with(
        source,
        unroll_length=_LENGTH,
        warmup_steps=10,
        updates_per_step=0.1,
        epochs=1,
        replay_size=600,
        frame_stacks=None,
        batch_size=getattr(source, "batch_size", None) and 12,
        window=min(source.window or 4, 4),
        burn_in=min(source.burn_in, 2),
        state_stride=stride and min(stride, 2),
    )


def _with(source: Any, **values: Any) -> Any:
    """The source with these values for those of the fields that it has."""
    if not dataclasses.is_dataclass(source) or isinstance(source, type):
        return source
    names = values.keys() & {field.name for field in dataclasses.fields(source)}
    return dataclasses.replace(source, **{name: values[name] for name in names})
