"""Each actor's share of the environments, and its rung on the ladder of exploration."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from alfcore.environments import AlfEnvironment

# Ape-X gives actor i of N an epsilon of 0.4 ** (1 + 7 i / (N - 1)). So does the ladder, where the
# algorithm's own epsilon is DQN's final one.
_TOP_EPSILON, _RUNGS, _USUAL_EPSILON = 0.4, 7, 0.02


class Share(NamedTuple):
    """What one actor steps."""

    recipe: dict[str, Any]
    """The arguments of `make_env`, but for the seed."""
    rows: slice
    """The rows of the run's environment that it stands for."""


def shares_of(env: AlfEnvironment, actors: int) -> list[Share]:
    """Equal parts of `env`. If that was built with `num_envs=1`, each actor has a whole one."""
    if env.remake is None:
        raise ValueError(
            "Actors build their own environments, but this one existed before make_env. Give "
            "make_env an id or a factory."
        )
    recipe = {name: value for name, value in env.remake.keywords.items() if name != "seed"}
    if recipe["num_envs"] == 1:
        return [Share(recipe, slice(0, env.batch_size))] * actors
    width, left_over = divmod(env.batch_size, actors)
    if left_over:
        raise ValueError(
            f"num_envs is the total over all actors, so it must be a multiple of actors={actors}, "
            f"but is {env.batch_size}. With num_envs=1, each actor gets one."
        )
    return [_part(recipe, slice(i * width, (i + 1) * width), actors) for i in range(actors)]


def _part(recipe: Mapping[str, Any], rows: slice, actors: int) -> Share:
    workers = recipe["workers"] // actors
    part = {**recipe, "num_envs": rows.stop - rows.start, "workers": workers if workers > 1 else 0}
    for name in ("env", "env_kwargs"):
        items = recipe[name]
        if isinstance(items, Sequence) and not isinstance(items, str):  # the rows take them in turn
            part[name] = [items[row % len(items)] for row in range(rows.start, rows.stop)]
    return Share(part, rows)


def epsilon_exponents(actors: int) -> list[float]:
    """The power to which each actor raises the algorithm's epsilon, from most to least random."""
    if actors == 1:
        return [1.0]
    top = math.log(_TOP_EPSILON) / math.log(_USUAL_EPSILON)
    return [top * (1 + _RUNGS * number / (actors - 1)) for number in range(actors)]
