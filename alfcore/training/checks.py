"""Checks of what an algorithm and an environment hand to each other."""

from typing import Annotated

import torch

from alfcore import nest
from alfcore.algorithms import BC, Algorithm, Part
from alfcore.algorithms.checks import require_same_specs
from alfcore.data import Dataset
from alfcore.environments import AlfEnvironment
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.options import check_option
from alfcore.specs import DistributionSpec
from alfcore.specs.distribution_spec import flatten_params
from alfcore.specs.values import outer_shape
from alfcore.steps import AlgStep

Environment = Annotated[AlfEnvironment, "(make_env gives one)"]


def require_acting(algorithm: Algorithm) -> None:
    if isinstance(check_option("algorithm", algorithm, Algorithm), Part):
        raise ValueError(f"{type(algorithm).__name__} chooses no action. Give it to an Agent.")


def require_match(algorithm: Algorithm, env: AlfEnvironment) -> None:
    """Refuse an environment that the algorithm was not built for."""
    require_acting(algorithm)
    check_option("env", env, Environment)
    if not env.auto_reset:
        raise ValueError("Training and evaluation need an environment with auto_reset=True.")
    require_same_specs(algorithm, env.observation_spec(), env.action_spec(), "The environment's")


def require_data(algorithm: Algorithm, data: Dataset, env: AlfEnvironment | None = None) -> None:
    """Refuse a dataset that fits neither the algorithm nor the environment."""
    require_same_specs(algorithm, data.observation_spec, data.action_spec, "The dataset's")
    if data.is_game and not algorithm.plays_both_seats and not isinstance(algorithm, BC):
        raise ValueError(
            f"The dataset is of a game for two, but {type(algorithm).__name__} would count the "
            "rewards of both as its own. Use AlphaZero, MuZero or BC."
        )
    if getattr(env or getattr(algorithm, "rules", None), "players", 1) == 2 and not data.is_game:
        raise ValueError("In a game for two, the dataset's infos must name the 'player' to move.")
    if env and (shape := data[0].rewards.shape[1:]) != env.reward_spec().shape:
        raise ValueError(
            f"A reward of the dataset has shape {shape}, and one of the environment "
            f"{env.reward_spec().shape}."
        )


def require_step(step: AlgStep, algorithm: Algorithm, batch_size: int, method: str) -> None:
    """Refuse the result of an acting step unless it fits the specs and can be stored."""
    if not isinstance(step, AlgStep):
        raise TypeError(f"{method} must return an AlgStep, but returned a {type(step).__name__}.")
    for name, value, spec in [
        ("output", step.output, algorithm.action_spec),
        ("state", step.state, algorithm.state_spec),
    ]:
        outer = outer_shape(value, spec, f"{method}'s {name}")
        has_tensors = any(not isinstance(leaf, DistributionSpec) for leaf in nest.flatten(spec))
        if has_tensors and outer != (batch_size,):
            raise ValueError(f"{method}'s {name} is a batch of {outer}, not of {batch_size}.")
    require_batch(step.info, (batch_size,), f"{method}'s info")


def require_batch(value: Nest, outer: tuple[int, ...], name: str) -> None:
    """Refuse a nest unless all its leaves are tensors or distributions with this batch shape."""
    for path, leaf in nest.flatten_with_path(value):
        for part in flatten_params(leaf):
            if not isinstance(part, torch.Tensor) or part.shape[: len(outer)] != outer:
                got = f"shape {tuple(part.shape)}" if isinstance(part, torch.Tensor) else repr(part)
                raise ValueError(
                    f"{join_path(name, path)} must be a tensor whose shape starts with {outer}, "
                    f"but got {got}. An absent value is ()."
                )
