"""What a setting adds to `auto`: the options that it takes, and the number of environments."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from alfcore.algorithms import (
    BC,
    CQL,
    DQN,
    IQL,
    PPO,
    PQN,
    QMIX,
    Algorithm,
    AlphaZero,
    MultiAgent,
    ReBRAC,
    SimbaV2,
)
from alfcore.environments import AlfEnvironment, make_env
from alfcore.training.choosing.choice import choose, task_of
from alfcore.training.choosing.recipes import Recipe
from alfcore.training.saving.directory import RunDirectory
from alfcore.training.saving.references import rebuild
from alfcore.training.saving.saved import load_checkpoint

SUMMARY = "The algorithm and the options that suit the task. A flag overrides what it chooses."
CANDIDATES: dict[str, type[Algorithm]] = {
    kind.__name__.lower(): kind
    for kind in (SimbaV2, PPO, DQN, PQN, ReBRAC, CQL, IQL, BC, AlphaZero, QMIX)
}
"""The command takes the flags of all these. Its help lists each under the first that has it."""


def make_chosen_env(
    source: str, settings: Mapping[str, Any], run: Mapping[str, Any], options: Mapping[str, Any]
) -> AlfEnvironment:
    """An environment with the number of copies that suits its algorithm, as one copy shows that.

    `settings`, `run` and `options` are the arguments of `make_env`, `train` and the algorithm.
    """
    workers = settings.get("workers", 0)
    env = make_env(source, **{**settings, "num_envs": 1, "workers": 0})
    try:
        task = task_of(env, run["steps"], run["data"], run["device"], run["init_from"])
        wanted = choose(dataclasses.replace(task, num_envs=None), options).num_envs
    except BaseException:
        env.close()
        raise
    # A simulator, a vector environment or a list comes with its own number.
    num_envs = (
        env.batch_size if env.batch_size > 1 else shared_by(run["actors"], max(wanted, workers))
    )
    if num_envs == env.batch_size and not workers:
        return env
    env.close()
    return make_env(source, **{**settings, "num_envs": num_envs})


def shared_by(actors: int, num_envs: int) -> int:
    """A default number of environments, rounded up so that actors can have equal parts."""
    return num_envs + -num_envs % max(actors, 1)


def saved_choice(run: Mapping[str, Any], options: Mapping[str, Any]) -> Recipe | None:
    """What was chosen for a run that is being resumed, as more steps might change the choice."""
    if not (run["resume"] and run["run_dir"] and RunDirectory(run["run_dir"]).has_checkpoint):
        return None
    which: Any = "latest" if run["resume"] == "auto" else run["resume"]
    saved = load_checkpoint(run["run_dir"], which, allow_import=False)
    config = saved.config
    with saved.explaining("algorithm"):
        kind = rebuild(config["algorithm"], allow_import=False)
        kept = {name: value for name, value in config["options"].items() if name not in options}
        kept = rebuild(kept, allow_import=False)
    kind, kept = as_given(kind, kept)
    num_envs = (config["environment"] or {}).get("num_envs", 1)
    return Recipe(kind, config.get("chosen_because", ""), kept, num_envs)


def as_given(kind: Any, options: dict[str, Any]) -> tuple[type[Algorithm], dict[str, Any]]:
    """A class and its options, or for a `MultiAgent` those that became it."""
    if kind is not MultiAgent:
        return kind, options
    own = dict(options)
    learner, given = own.pop("learner"), own.pop("learner_options", None)
    return learner, {**(given or {}), **own}
