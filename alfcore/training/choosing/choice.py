"""`auto`: the algorithm and the options that suit a task."""

import dataclasses
import sys
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch

from alfcore.algorithms import AgentOptions, Algorithm
from alfcore.data import Dataset
from alfcore.networks.backbones import BuiltInBackbone
from alfcore.options import Count, options_of
from alfcore.options.checking import check_option, suggest
from alfcore.training import resources
from alfcore.training.checks import Environment
from alfcore.training.choosing.recipes import Recipe, recipes_for
from alfcore.training.choosing.task import Task
from alfcore.training.ranks import is_first_rank
from alfcore.training.running.loop import train
from alfcore.training.saving.config import as_text


def auto(
    env: Environment | None,
    steps: Count | None = None,
    *,
    data: Dataset | str | PathLike[str] | None = None,
    device: str | torch.device | None = None,
    init_from: str | PathLike[str] | Algorithm | None = None,
    **options: Any,
) -> Algorithm:
    """Build the algorithm that should reach a good policy soonest, and say why on stderr.

    The choice goes by the specs, the time limit, the kind of environment and its number of rows,
    the data, the steps and the device. It never steps the environment, and never reads its name.

    Args:
        env: From `make_env`. With None, the algorithm learns from `data` alone.
        steps: How many it will be trained for. By default as many as `train` takes by default.
        data: The dataset that `train` will get.
        device: Where the algorithm is put, such as cuda.
        init_from: The parent that `train` will get. With one, the choice has an actor.
        options: They override the chosen ones. One that the first choice lacks, such as PPO's
            `clip`, leads to the best algorithm that has it.

    Returns:
        The algorithm. Its `chosen_because` holds the reason, which a run records.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("CartPole-v1", num_envs=8, seed=0)
        >>> agent = alfcore.auto(env, 100_000, memory="gru")
        >>> type(agent).__name__, agent.memory
        ('PPO', 'gru')
    """
    task = task_of(env, steps, data, device, init_from)
    recipe = choose(task, options)
    algorithm = recipe.algorithm(*task.specs, **recipe.options | options)
    resources.move(algorithm, device)
    algorithm.chosen_because = recipe.reason
    if is_first_rank():
        print(_announcement(recipe), file=sys.stderr)
    return algorithm


def task_of(env: Any, steps: Any, data: Any, device: Any, init_from: Any) -> Task:
    """From the arguments of `auto`, which are checked here."""
    env = check_option("env", env, Environment | None)
    steps = check_option("steps", steps, Count | None) or options_of(train)["steps"].default
    data = check_option("data", data, Dataset | str | PathLike[str] | None)
    if isinstance(data, str | PathLike):
        data = Dataset.load(data, verify=False)  # `train` verifies it
    device, rows = resources.available(device or "cpu"), env and env.batch_size
    return Task(env, data, steps, device, rows, has_parent=init_from is not None)


def choose(task: Task, options: Mapping[str, Any]) -> Recipe:
    """The best recipe whose algorithm has all these options, without what they override."""
    recipes = list(recipes_for(task, options))
    of_agents = options_of(AgentOptions) if task.agents else {}
    for recipe in recipes:
        if options.keys() <= (options_of(recipe.algorithm) | of_agents).keys():
            return _overridden(recipe, options, is_first=recipe is recipes[0])
    known = options_of(recipes[0].algorithm) | of_agents
    name = next(name for name in options if name not in known)
    raise TypeError(
        f"auto chooses {recipes[0].algorithm.__name__} here, which has no option {name!r}, and no "
        f"other algorithm that suits the task has all of {sorted(options)}. {suggest(name, known)}"
    )


def _overridden(recipe: Recipe, options: Mapping[str, Any], is_first: bool) -> Recipe:
    chosen = {name: value for name, value in recipe.options.items() if name not in options}
    if "backbone" in options:  # which is meant for the critic too
        chosen.pop("critic_backbone", None)
    if options.get("critic_only") or options.get("critic_backbone"):
        chosen.pop("share_features", None)
    if "hidden_sizes" in options:  # which a backbone's own sizes would win over
        backbones = {name: x for name, x in chosen.items() if isinstance(x, BuiltInBackbone)}
        chosen |= {n: dataclasses.replace(x, hidden_sizes=None) for n, x in backbones.items()}
    reason = recipe.reason if is_first else "it is the best that has the options given"
    return recipe._replace(options=chosen, reason=reason)


def _announcement(recipe: Recipe) -> str:
    settings = ", ".join(f"{name}={as_text(value)}" for name, value in recipe.options.items())
    choice = f"auto chose {recipe.algorithm.__name__}, as {recipe.reason}."
    return f"{choice}\nIt set {settings}." if settings else choice
