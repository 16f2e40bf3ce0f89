"""Building and fitting the model of an algorithm that has `ModelOptions`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from alfcore.algorithms.base.checks import as_rules
from alfcore.algorithms.base.neural import Neural
from alfcore.algorithms.base.value_based import ValueBased
from alfcore.environments import FunctionalEnvironment
from alfcore.models import WorldModel, predicts_scalar_reward
from alfcore.models.world_model import KINDS
from alfcore.seeding import derive_seed
from alfcore.steps import Experience
from alfcore.updates import Fit, Replay

_MOST_FITTED = 100_000


def build_model(algorithm: Neural, **defaults: Any) -> FunctionalEnvironment:
    """The model that an algorithm's `ModelOptions` describe: a `WorldModel`, or the true rules.

    Args:
        algorithm: A recurrent model gets its `memory` and `memory_size`.
        defaults: Arguments for the `WorldModel`, which `model_options` override.
    """
    kind, given = algorithm.options["model"], algorithm.options["model_options"] or {}
    model: FunctionalEnvironment
    if isinstance(kind, str) and not kind.startswith("alfcore/"):
        if algorithm.memory and kind != "gp":
            defaults |= {"memory": algorithm.memory, "memory_size": algorithm.memory_size}
        options = {**defaults, "seed": derive_seed(algorithm.seed, 0), **given}
        model = WorldModel(algorithm.observation_spec, algorithm.action_spec, kind, **options)  # type: ignore[arg-type]
    elif given:
        raise ValueError(f"model_options go with a model that is one of {list(KINDS)}.")
    else:
        model = as_rules(algorithm, kind)
    if model.players == 2:
        raise ValueError(f"{type(algorithm).__name__} cannot plan for an opponent. Use AlphaZero.")
    return model


def model_fits(algorithm: Neural, model: FunctionalEnvironment, source: Replay) -> list[Fit]:
    """The `fits` of an algorithm with `ModelOptions`: none for true rules or a frozen model.

    Args:
        algorithm: Its `fit_every` says how often, and its `reward_weights` weigh the rewards.
        model: What `build_model` gave.
        source: The replay that the algorithm keeps.
    """
    if not isinstance(model, WorldModel) or model.is_frozen:
        return []

    def fit(windows: Experience) -> Mapping[str, float]:
        if predicts_scalar_reward(model):
            steps = algorithm.with_scalar_reward(windows.time_step)
            if isinstance(algorithm, ValueBased):  # it scales what the model imagines
                steps = steps._replace(reward=algorithm.unscaled(steps.reward))
            windows = windows._replace(time_step=steps)
        return model.fit(windows)

    source = dataclasses.replace(source, window=model.window, batch_size=_MOST_FITTED)
    return [Fit(fit, [model], source, algorithm.options["fit_every"])]
