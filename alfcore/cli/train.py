"""`alfcore train`."""

import argparse
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from alfcore.algorithms import Algorithm, Part
from alfcore.algorithms.naming import built_in, is_algorithm
from alfcore.cli.config_file import ConfigFile, read_config
from alfcore.cli.flags import flag_group, parse, positional
from alfcore.environments import AlfEnvironment, FunctionalEnvironment, make_env
from alfcore.environments.factory import BUILT_IN, import_object
from alfcore.environments.functional import FunctionalBatch
from alfcore.options import options_of, suggest
from alfcore.training import Run, evaluate, train
from alfcore.training.evaluation import EVAL_SEED_OFFSET

_NUM_ENVS = 8


def built_in_algorithms() -> dict[str, type[Algorithm]]:
    """Those that act, which parts do not."""
    return {name: kind for name, kind in built_in().items() if not issubclass(kind, Part)}


def main(arguments: Sequence[str]) -> int:
    """Train an algorithm in an environment, and print its evaluation."""
    if not arguments or arguments[0].startswith("-"):
        return _overview(asked=list(arguments[:1]) in (["-h"], ["--help"]))
    kind = _find_algorithm(arguments[0])
    flags = _parse(kind, arguments)
    run, seed = vars(flags.run), flags.run.seed
    with make_env(flags.env, seed=seed, **vars(flags.environment)) as env:
        options = vars(flags.algorithm)
        if isinstance(env, FunctionalBatch) and options.get("model", "") is None:
            factory = BUILT_IN.get(flags.env) or import_object(flags.env)
            is_built = isinstance(factory, FunctionalEnvironment)
            options["model"] = (
                factory if is_built else partial(factory, **flags.environment.env_kwargs)
            )
        agent = kind(env.observation_spec(), env.action_spec(), seed=seed, **options)
        print_evaluation(train(agent, env, **run), env, run)
    return 0


def print_evaluation(run: Run, env: AlfEnvironment, options: Mapping[str, Any]) -> None:
    if not run.rank:
        seed = options["seed"] + EVAL_SEED_OFFSET
        print(evaluate(run.algorithm, env, options["eval_episodes"], seed=seed))


def _parse(kind: type[Algorithm], arguments: Sequence[str]) -> Any:
    owners: dict[str, tuple[Any, list[str]]] = {
        "run": (train, ["algorithm", "env", "eval_env", "callbacks"]),
        "environment": (make_env, ["env", "seed", "auto_reset"]),
        "algorithm": (kind, ["seed"]),
    }
    known = {
        name: option
        for owner, omitted in owners.values()
        for name, option in options_of(owner).items()
        if name not in omitted
    }
    early = argparse.ArgumentParser("alfcore train", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    path = early.parse_known_args(arguments)[0].config
    from_file = read_config(Path(path), known, list(owners)) if path else {}
    defaults = {"num_envs": _NUM_ENVS} | from_file
    flags = parse(
        f"train {arguments[0]}",
        inspect.getdoc(kind),
        arguments[1:],
        env=positional("ENV", 'An id, or "module:factory".'),
        file=flag_group(ConfigFile),
        **{name: flag_group(*owner, defaults) for name, owner in owners.items()},
    )
    environment = flags.environment
    environment.env_kwargs = (from_file.get("env_kwargs") or {}) | (environment.env_kwargs or {})
    return flags


def _find_algorithm(name: str) -> type[Algorithm]:
    known = built_in_algorithms()
    if ":" not in name and name.lower() not in known:
        raise ValueError(f"There is no algorithm {name!r}. {suggest(name, known)}")
    kind = import_object(name) if ":" in name else known[name.lower()]
    if not is_algorithm(kind):
        raise ValueError(f"{name!r} is not an Algorithm that defines all its steps.")
    return kind


def _overview(asked: bool) -> int:
    print(
        f"usage: alfcore train ALGORITHM ENV --steps INT [OPTIONS]\n\n{main.__doc__}\n\nalgorithms:"
    )
    for name, kind in built_in_algorithms().items():
        print(f"  {name:14}{(kind.__doc__ or '').splitlines()[0]}")
    print(f"  {'module:Class':14}Your own.\n\nalfcore train ALGORITHM --help lists the options.")
    return 0 if asked else 2
