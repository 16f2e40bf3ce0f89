"""`alfcore train`."""

import argparse
import contextlib
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from alfcore.algorithms import Agent, Algorithm, Part, RewardPart
from alfcore.algorithms.composed.agent import ROLES
from alfcore.algorithms.naming import built_in, is_algorithm
from alfcore.cli.closing import print_evaluation
from alfcore.cli.config_file import ConfigFile, read_config
from alfcore.cli.flags import Omissible, flag_group, parse, positional
from alfcore.data import Dataset
from alfcore.environments import FunctionalEnvironment, make_env
from alfcore.environments.blueprint import merge_kwargs
from alfcore.environments.functional import FunctionalBatch
from alfcore.environments.naming import BUILT_IN, import_object
from alfcore.networks.memory.memories import Memory
from alfcore.options import options_of, suggest
from alfcore.training import train

_NUM_ENVS = 8


class ControllerOptions:
    controller: str = str(Agent.controller)
    """The algorithm that acts for this reward: a name, or module:Class."""
    controller_options: Mapping[str, Any] | None = None
    """Its options."""
    memory: Memory = None
    """A recurrent core in the controller."""


def built_in_algorithms() -> dict[str, type[Algorithm]]:
    """Those that act, and the reward parts, which get a controller."""
    kinds = built_in().items()
    return {n: k for n, k in kinds if issubclass(k, RewardPart) or not issubclass(k, Part)}


def main(arguments: Sequence[str]) -> int:
    """Train an algorithm in an environment or from data, and print its evaluation."""
    if not arguments or arguments[0].startswith("-"):
        return _overview(asked=list(arguments[:1]) in (["-h"], ["--help"]))
    kind = _find_algorithm(arguments[0])
    flags = _parse(kind, arguments)
    run, seed, options = vars(flags.run), flags.run.seed, vars(flags.algorithm)
    if not (flags.env or run["data"]):
        raise ValueError(f"Name an environment after {arguments[0]}, or a dataset with --data.")
    if issubclass(kind, RewardPart):
        kind, options = Agent, vars(flags.controller) | {"reward": kind, "reward_options": options}
    if issubclass(kind, Agent):
        for role in ROLES:
            if isinstance(name := options.get(role), str) and ":" in name:
                options[role] = _find_algorithm(name)
    with contextlib.ExitStack() as stack:
        env = None
        if flags.env:
            env = stack.enter_context(make_env(flags.env, seed=seed, **vars(flags.environment)))
            specs = env.observation_spec(), env.action_spec()
        else:
            data = Dataset.load(run["data"], verify=False)
            specs = data.observation_spec, data.action_spec
        if isinstance(env, FunctionalBatch) and options.get("model", "") is None:
            factory = BUILT_IN.get(flags.env) or import_object(flags.env)
            is_built = isinstance(factory, FunctionalEnvironment)
            options["model"] = (
                factory if is_built else partial(factory, **flags.environment.env_kwargs)
            )
        result = train(kind(*specs, seed=seed, **options), env, **run)
        if env:
            print_evaluation(result, env, run)
    return 0


def _parse(kind: type[Algorithm], arguments: Sequence[str]) -> Any:
    owners: dict[str, tuple[Any, list[str]]] = {
        "run": (train, ["algorithm", "env", "eval_env", "callbacks"]),
        "environment": (make_env, ["env", "seed", "auto_reset"]),
        "algorithm": (kind, ["seed"]),
    }
    if issubclass(kind, RewardPart):
        owners["algorithm"] = kind, ["seed", "memory"]
        owners["controller"] = ControllerOptions, []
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
        env=Omissible(positional("ENV", 'An id, or "module:factory". --data can stand in for it.')),
        file=flag_group(ConfigFile),
        **{name: flag_group(*owner, defaults) for name, owner in owners.items()},
    )
    environment = flags.environment
    environment.env_kwargs = merge_kwargs(from_file.get("env_kwargs"), environment.env_kwargs)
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
    print(f"usage: alfcore train ALGORITHM [ENV] [OPTIONS]\n\n{main.__doc__}\n\nalgorithms:")
    for name, kind in built_in_algorithms().items():
        print(f"  {name:22}{(kind.__doc__ or '').splitlines()[0]}")
    print(f"  {'module:Class':22}Your own.\n\nalfcore train ALGORITHM --help lists the options.")
    return 0 if asked else 2
