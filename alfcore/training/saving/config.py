"""A run's config: all that it was built from, as JSON data."""

import functools
import inspect
import json
import platform
import sys
from collections.abc import Iterator
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import torch

from alfcore.algorithms import Algorithm, MultiAgent
from alfcore.algorithms.base.defaults import FIRST_EDITION, defaults_in
from alfcore.algorithms.naming import built_in
from alfcore.data import Dataset
from alfcore.environments import AlfEnvironment
from alfcore.environments.blueprint import map_sources, merge_kwargs
from alfcore.environments.gym.gym_wrapper import action_repeat_of
from alfcore.nest.structure import join_path
from alfcore.options import options_of
from alfcore.options.declared import shared_options
from alfcore.specs import spec_to_json
from alfcore.storage.files import VERSION
from alfcore.training.saving.origin import origin
from alfcore.training.saving.references import describe
from alfcore.training.saving.settings import TrainConfig
from alfcore.updates.schedules import dials_of

Config = dict[str, Any]

_PACKAGES = ("alfcore", "torch", "gymnasium", "numpy")
# The fields of a `TrainConfig` that stand under "run" as they are. This list is part of the format.
_SAVED = (
    "steps data offline_steps seed schedule_steps compile device threads debug progress "
    "tensorboard log_every eval_every eval_episodes checkpoint_every checkpoint_seconds "
    "save_replay best_by best_is rank_timeout"
)
_SAVED_IF_SET = ("eval_shares_env", "autocast", "trackers", "init_groups")
# No file holds the ray_address, so that none can make a process connect anywhere.
_SAVED_WITH_ACTORS = ("actors", "actor_resources", "actor_timeout", "max_lag", "epsilon_ladder")


def make_config(
    options: TrainConfig, dataset: Dataset | None, ranks: int, parent: str | None = None
) -> Config:
    """From the arguments of `train`, the dataset that they name, and the name of a parent."""
    algorithm, kind = options.algorithm, type(options.algorithm)
    run = {name: getattr(options, name) for name in _SAVED.split()}
    run |= {name: getattr(options, name) for name in _SAVED_IF_SET if getattr(options, name)}
    run |= {name: getattr(options, name) for name in _SAVED_WITH_ACTORS if options.actors}
    # An experiment follows its runs with a callback, and they resume alone without it.
    own_callbacks = (x for x in options.callbacks if not type(x).__module__.startswith("alfcore."))
    run["callbacks"] = list(map(_name, own_callbacks))
    if options.catch_up_steps is not None:
        run["catch_up_steps"] = options.catch_up_steps
    if isinstance(options.init_from, str | PathLike):
        run["init_from"] = Path(options.init_from).expanduser().absolute()
    if dataset and dataset.path:
        run["data"] = dataset.path
    # The arguments of a constructor of its own are unknown.
    is_declared = kind.__init__ is Algorithm.__init__
    # Scheduled options may have been assigned since it was built, also those of its parts.
    assigned = assigned_options(algorithm)
    own = {name: assigned.pop(name) for name in algorithm.options if name in assigned}
    edition = _edition_of_parts(algorithm)
    return {
        "format": VERSION,
        "algorithm": describe(kind) if is_declared else {"$object": f"{kind.__name__}.__init__"},
        "options": describe(algorithm.options) | own,
        **({"assigned": assigned} if assigned else {}),
        **({"edition": edition} if edition > FIRST_EDITION else {}),
        **({"chosen_because": algorithm.chosen_because} if algorithm.chosen_because else {}),
        **({"parent": parent} if parent else {}),
        "environment": options.env and _describe_env(options.env),
        **({"normalized_by_wrapper": True} if options.env and options.env._is_normalized else {}),
        # Also an environment that has no recipe may repeat actions.
        **({"action_repeat": repeat} if (repeat := action_repeat_of(options.env)) > 1 else {}),
        "data": dataset and f"{dataset} ({dataset.fingerprint})",
        "run": describe(run) | {"eval_env": options.eval_env and _describe_env(options.eval_env)},
        "origin": origin(),
        "machine": {"threads": torch.get_num_threads(), "ranks": ranks},
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "specs": {
            "observation": json.loads(spec_to_json(algorithm.observation_spec)),
            "action": json.loads(spec_to_json(algorithm.action_spec)),
        },
    }


def _edition_of_parts(algorithm: Algorithm) -> int:
    """A config lists all options of the algorithm, but of its parts only those that were given."""
    _, *parts = (module for module in algorithm.modules() if isinstance(module, Algorithm))
    return max((part._edition for part in parts if part.earlier_defaults), default=FIRST_EDITION)


def edition_of(saved: Config) -> int:
    """The edition whose defaults stand in for the options that a config does not list."""
    return int(saved.get("edition", FIRST_EDITION))


def assigned_options(algorithm: Algorithm) -> dict[str, Any]:
    """The scheduled options that have been assigned, by dotted name, as JSON data."""
    dials = dials_of(algorithm).items()
    return {name: describe(dial.setting) for name, dial in dials if dial.is_reassigned}


def with_later_options(saved: Config, algorithm: Algorithm) -> Config:
    """A saved config with the options that came after it, set to give the old behaviour."""
    kind = type(algorithm)
    return saved | {"options": _defaults(saved, kind) | without_omitted(saved["options"], kind)}


def as_its_learner(saved: Config) -> Config:
    """A `MultiAgent`'s config as that of the algorithm which the user named. Others stay."""
    if saved["algorithm"] != describe(MultiAgent):
        return saved
    options = dict(saved["options"])
    learner, given = options.pop("learner"), options.pop("learner_options") or {}
    ours = (kind for name, kind in built_in().items() if learner in (name, describe(kind)))
    if kind := next(ours, None):
        learner, given = describe(kind), _defaults(saved, kind) | given
    return saved | {"algorithm": learner, "options": given | options}


def _defaults(saved: Config, kind: type[Algorithm]) -> dict[str, Any]:
    present = {name: option.default for name, option in options_of(kind).items()}
    return dict(describe(present | defaults_in(edition_of(saved), kind)))


def without_omitted(options: dict[str, Any], kind: type[Algorithm]) -> dict[str, Any]:
    """Saved options, less any that a base omits. Format 1 may hold those for a subclass."""
    omitted = shared_options(kind) - inspect.signature(kind).parameters.keys()
    return {name: value for name, value in options.items() if name not in omitted}


def differences(saved: Config, now: Config) -> dict[str, tuple[Any, Any]]:
    """The entries that differ, by dotted path, each with its saved and its present value."""
    before, after = dict(entries(saved)), dict(entries(now))
    pairs = {path: (before.get(path), after.get(path)) for path in before | after}
    return {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}


def entries(document: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The values of a config by dotted path, as text for people."""
    if isinstance(document, dict) and not any(key.startswith("$") for key in document):
        for key, item in document.items():
            yield from entries(item, join_path(path, key))
    else:
        yield path, _text(document)


def as_text(value: Any) -> str:
    """An option's value, as a message about a config shows it."""
    return _text(describe(value))


def _text(document: Any) -> str:
    match document:
        case {"$dataclass": [kind, fields]} | {"$partial": [kind, [], fields]}:
            return f"{_text(kind).rpartition(':')[2]}({_text(fields)})"
        case dict() if len(document) == 1 and next(iter(document)).startswith("$"):
            return _text(*document.values())
        case dict():
            return ", ".join(f"{key}={_text(item)}" for key, item in document.items())
        case list():
            return f"[{', '.join(map(_text, document))}]"
    return str(document)


def _describe_env(env: AlfEnvironment) -> Any:
    if env.remake is None:
        return {"$object": "an environment that existed before make_env"}
    recipe = dict(env.remake.keywords)
    recipe["env_kwargs"] = merge_kwargs(recipe["env_kwargs"])
    recipe["env"] = map_sources(_with_package, recipe["env"])
    return describe(recipe)


def _with_package(source: Any) -> Any:
    """Another process learns of an id only by importing the package that registers it."""
    if isinstance(source, str) and source in gymnasium.registry:
        spec = gymnasium.registry[source]
        package = _package_of(spec.entry_point or spec.vector_entry_point)
        if package not in ("gymnasium", "__main__"):
            return f"{package}:{source}"
    if "<locals>" in getattr(source, "__qualname__", ""):
        return _name_in_a_module(source) or source
    return source


def _name_in_a_module(factory: Any) -> str | None:
    """PettingZoo builds each game's factories as closures, which have no names of their own."""
    names = (
        f"{name}:{attribute}"
        for name, module in list(sys.modules.items())
        for attribute in ("parallel_env", "env")
        if name != "__main__" and getattr(module, "__dict__", {}).get(attribute) is factory
    )
    return min(names, key=len, default=None)


def _package_of(entry_point: Any) -> str:
    while isinstance(entry_point, functools.partial):
        entry_point = entry_point.func
    module: str = entry_point if isinstance(entry_point, str) else entry_point.__module__
    return module.partition(":")[0].partition(".")[0]


def _name(callback: Any) -> str:
    return getattr(callback, "__name__", type(callback).__name__)
