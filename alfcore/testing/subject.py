"""An algorithm as the checks see it."""

import dataclasses
from typing import Any

import torch

from alfcore import nest
from alfcore.environments import FunctionalEnvironment, RandomAlfEnvironment, Transition
from alfcore.nest import Nest
from alfcore.seeding import seeded
from alfcore.specs import sample_from_spec
from alfcore.specs.distribution_spec import map_params
from alfcore.steps import Experience, StepType, valid_mask
from alfcore.testing.demonstrations import demonstrations, wants_data
from alfcore.testing.learning import AlgorithmFactory, build
from alfcore.training import Collector, Run, losses, train
from alfcore.updates import Phase, Replay

ROWS, _LENGTH, STEPS, _LONGEST_EPISODE = 3, 8, 60, 5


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
        phases, fits = self.algorithm.phases, self.algorithm.fits
        vars(self.algorithm)["phases"] = lambda: list(map(_miniature, phases()))
        vars(self.algorithm)["fits"] = lambda: [
            dataclasses.replace(fit, source=_small_source(fit.source), every=STEPS // 2)
            for fit in fits()
        ]

    def another(self) -> "Subject":
        return Subject(*self._arguments)

    def train(self, **options: Any) -> Run:
        settings: dict[str, Any] = {"compile": False, "progress": False, "log_every": 1}
        if wants_data(self.algorithm):
            with self._random_env(seed=1) as env:
                settings["data"] = demonstrations(env, episodes=2 * ROWS)
        return train(self.algorithm, self.env, STEPS, **settings | options)

    def experience(self) -> Experience:
        """Long enough for any phase, and with an episode that ends at row 1 in every column."""
        length = max([_LENGTH, *(getattr(p.source, "lookahead", 0) + 4 for p in self.phases)])
        experience = Collector(self.algorithm, self.env).collect(length)
        step_type = torch.full_like(experience.time_step.step_type, StepType.MID)
        step_type[0], step_type[1], step_type[2] = StepType.FIRST, StepType.LAST, StepType.FIRST
        steps = experience.time_step._replace(
            step_type=step_type, discount=torch.ones(step_type.shape)
        )
        return experience._replace(time_step=steps, valid=valid_mask(step_type))

    def steps_of(self, phase: Phase, experience: Experience) -> tuple[Experience, Nest]:
        """The arguments of a phase's step."""
        if isinstance(phase.source, Replay):
            trained = (
                torch.arange(len(experience.valid)) < len(experience.valid) - phase.source.lookahead
            )
            experience = experience._replace(valid=experience.valid & trained[:, None])
        with torch.no_grad():
            batch = phase.preprocess(experience) if phase.preprocess else experience
        stored = map_params(lambda leaf: leaf[0], batch.state)
        return batch, self.algorithm.initial_train_state(stored, ROWS)

    def losses(self, experience: Experience) -> dict[str, Any]:
        """Those of all phases, on the same noise at each call."""
        found = {}
        for phase in self.phases:
            with seeded(0), torch.no_grad():
                batch, state = self.steps_of(phase, experience)
                rows = len(batch.valid) - getattr(phase.source, "lookahead", 1)
                found[phase.name or "loss"] = losses.reduce(
                    phase.step(batch, state), batch, rows
                ).losses
        return found

    def _random_env(self, seed: int) -> RandomAlfEnvironment:
        endings: dict[str, Any] = {"end_probability": 0.15, "max_episode_steps": _LONGEST_EPISODE}
        return RandomAlfEnvironment(*self._arguments[1:], batch_size=ROWS, seed=seed, **endings)


def _miniature(phase: Phase) -> Phase:
    return dataclasses.replace(phase, source=_small_source(phase.source), every=1)


def _small_source(source: Any) -> Any:
    changes = {"unroll_length": _LENGTH, "batch_size": 12, "window": min(source.window or 4, 4)}
    if isinstance(source, Replay):
        changes |= {"warmup_steps": 10, "updates_per_step": 0.1, "replay_size": 600}
        changes |= {"burn_in": min(source.burn_in, 2), "frame_stacks": None}
        changes |= {"state_stride": source.state_stride and min(source.state_stride, 2)}
    else:
        changes |= {"epochs": 1} | ({} if source.batch_size else {"batch_size": None})
    return dataclasses.replace(source, **changes)
