"""Whether an environment, a model or a saved run fits an algorithm."""

from typing import Any

from alfcore import nest
from alfcore.algorithms.base.algorithm import Algorithm, UnsupportedSpecError
from alfcore.algorithms.toolkit.option_groups import Rules
from alfcore.environments import FunctionalEnvironment
from alfcore.environments.builtin.games import build_any
from alfcore.environments.naming import built_in
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.specs.agents import kinds_in


def require_same_specs(algorithm: Algorithm, observation: Nest, action: Nest, whose: str) -> None:
    for name, ours, theirs in [
        ("observation", algorithm.observation_spec, observation),
        ("action", algorithm.action_spec, action),
    ]:
        problem = f"{whose} {name} is not the one that the algorithm was built for."
        try:
            nest.assert_same_structure(ours, theirs)
        except ValueError as error:
            raise ValueError(f"{problem} {error}") from None
        for (path, one), other in zip(
            nest.flatten_with_path(ours), nest.flatten(theirs), strict=True
        ):
            # Networks make no use of the bounds of a float observation.
            is_loose = name == "observation" and one.is_continuous and other.is_continuous
            if one.shape != other.shape or not (is_loose or one == other):
                raise ValueError(f"{problem} {join_path(name, path)} is {other}, not {one}.")


def as_rules(algorithm: Algorithm, model: Rules) -> FunctionalEnvironment:
    """The `model` option as a functional environment, checked against the algorithm's specs."""
    made: Any = built_in(model) if isinstance(model, str) else model
    made = made if isinstance(made, FunctionalEnvironment) else build_any(made)
    if not isinstance(made, FunctionalEnvironment):
        raise ValueError(f"model must be a FunctionalEnvironment, but got {made!r}. Use MuZero.")
    if kinds_in(made.observation_spec):
        raise UnsupportedSpecError(
            "A planner acts for one agent, but the model's observation is of several. Use SAC, "
            "MAPPO or QMIX."
        )
    require_same_specs(algorithm, made.observation_spec, made.action_spec, "The model's")
    return made
