"""A run's config: all that it was built from, as JSON data."""

import json
import platform
from collections.abc import Iterator
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import gymnasium
import torch

from alfcore.algorithms import Algorithm
from alfcore.environments import AlfEnvironment
from alfcore.nest.structure import join_path
from alfcore.specs import spec_to_json
from alfcore.storage.files import VERSION
from alfcore.training.saving.references import describe

Config = dict[str, Any]

_PACKAGES = ("alfcore", "torch", "gymnasium", "numpy")
_NOT_SAVED = {"algorithm", "env", "run_dir", "resume", "dataset"}


def make_config(options: SimpleNamespace, ranks: int) -> Config:
    """From the arguments of `train`."""
    algorithm, kind = options.algorithm, type(options.algorithm)
    run = {name: value for name, value in vars(options).items() if name not in _NOT_SAVED}
    if options.dataset and options.dataset.path:
        run["data"] = options.dataset.path
    # The arguments of a constructor of its own are unknown.
    is_declared = kind.__init__ is Algorithm.__init__
    return {
        "format": VERSION,
        "algorithm": describe(kind) if is_declared else {"$object": f"{kind.__name__}.__init__"},
        "options": describe(algorithm.options),
        "environment": options.env and _describe_env(options.env),
        "data": options.dataset and f"{options.dataset} ({options.dataset.fingerprint})",
        "run": describe(run | {"eval_env": None, "callbacks": list(map(_name, run["callbacks"]))})
        | {"eval_env": options.eval_env and _describe_env(options.eval_env)},
        "machine": {"threads": torch.get_num_threads(), "ranks": ranks},
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "specs": {
            "observation": json.loads(spec_to_json(algorithm.observation_spec)),
            "action": json.loads(spec_to_json(algorithm.action_spec)),
        },
    }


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
    recipe["env_kwargs"] = dict(recipe["env_kwargs"] or {})
    if isinstance(source := recipe["env"], str) and source in gymnasium.registry:
        # Another process learns of this id only by importing the package that registers it.
        entry = gymnasium.registry[source].entry_point
        module = entry.partition(":")[0] if isinstance(entry, str) else entry.__module__
        if (package := module.partition(".")[0]) not in ("gymnasium", "__main__"):
            recipe["env"] = f"{package}:{source}"
    return describe(recipe)


def _name(callback: Any) -> str:
    return getattr(callback, "__name__", type(callback).__name__)
