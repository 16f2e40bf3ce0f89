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
from alfcore.cli import choosing
from alfcore.cli.closing import print_evaluation
from alfcore.cli.config_file import ConfigFile, read_config
from alfcore.cli.flags import Omissible, flag_group, given_flags, parse, positional
from alfcore.data import Dataset
from alfcore.environments import AlfEnvironment, FunctionalEnvironment, make_env
from alfcore.environments.blueprint import merge_kwargs
from alfcore.environments.functional import FunctionalBatch
from alfcore.environments.naming import BUILT_IN, import_object
from alfcore.nest import Nest
from alfcore.networks.memory.memories import Memory
from alfcore.options import options_of, suggest
from alfcore.training import auto, train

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
    kind = None if arguments[0].lower() == "auto" else _find_algorithm(arguments[0])
    flags, given = _parse(kind, arguments)
    run = vars(flags.run)
    if not (flags.env or run["data"]):
        raise ValueError(f"Name an environment after {arguments[0]}, or a dataset with --data.")
    with contextlib.ExitStack() as stack:
        algorithm, env = _build(kind, flags, stack) if kind else _choose(flags, given, stack)
        result = train(algorithm, env, **run)
        if env:
            print_evaluation(result, env, run)
    return 0


def _build(
    kind: type[Algorithm], flags: Any, stack: contextlib.ExitStack
) -> tuple[Algorithm, AlfEnvironment | None]:
    seed, options = flags.run.seed, vars(flags.algorithm)
    if issubclass(kind, RewardPart):
        kind, options = Agent, vars(flags.controller) | {"reward": kind, "reward_options": options}
    if issubclass(kind, Agent):
        for role in ROLES:
            if isinstance(name := options.get(role), str) and ":" in name:
                options[role] = _find_algorithm(name)
    env = None
    if flags.env:
        env = stack.enter_context(make_env(flags.env, seed=seed, **vars(flags.environment)))
    if isinstance(env, FunctionalBatch) and options.get("model", "") is None:
        options["model"] = _rules(flags)
    return kind(*_specs(env, flags), seed=seed, **options), env


def _choose(
    flags: Any, given: set[str], stack: contextlib.ExitStack
) -> tuple[Algorithm, AlfEnvironment | None]:
    run, env = flags.run, None
    groups = (vars(getattr(flags, title)) for title in choosing.CANDIDATES)
    options = {name: value for group in groups for name, value in group.items() if name in given}
    saved = choosing.saved_choice(vars(run), options)
    if flags.env:
        settings = vars(flags.environment) | {"seed": run.seed}
        if "num_envs" in given:
            env = make_env(flags.env, **settings)
        elif saved:
            env = make_env(flags.env, **settings | {"num_envs": saved.num_envs})
        else:
            env = choosing.make_chosen_env(flags.env, settings, vars(run), options)
        stack.enter_context(env)
    if isinstance(env, FunctionalBatch) and env.players == 2 and not run.data:
        options.setdefault("model", _rules(flags))
    if saved is None:
        options |= {name: getattr(run, name) for name in ("data", "device", "init_from", "seed")}
        return auto(env, run.steps, **options), env
    algorithm = saved.algorithm(*_specs(env, flags), **saved.options | options)
    algorithm.chosen_because = saved.reason
    return algorithm, env


def _specs(env: AlfEnvironment | None, flags: Any) -> tuple[Nest, Nest]:
    if env:
        return env.observation_spec(), env.action_spec()
    data = Dataset.load(flags.run.data, verify=False)
    return data.observation_spec, data.action_spec


def _rules(flags: Any) -> Any:
    """Those of a functional environment, in a form that the run can save."""
    factory = BUILT_IN.get(flags.env) or import_object(flags.env)
    is_built = isinstance(factory, FunctionalEnvironment)
    return factory if is_built else partial(factory, **flags.environment.env_kwargs)


def _parse(kind: type[Algorithm] | None, arguments: Sequence[str]) -> tuple[Any, set[str]]:
    """The flags by group, and the names of those that the arguments or their file have set."""
    owners: dict[str, tuple[Any, set[str]]] = {
        "run": (train, {"algorithm", "env", "eval_env", "callbacks"}),
        "environment": (make_env, {"env", "seed", "auto_reset"}),
    }
    taken = {"seed", "memory"} if kind and issubclass(kind, RewardPart) else {"seed"}
    for title, candidate in ({"algorithm": kind} if kind else choosing.CANDIDATES).items():
        owners[title] = candidate, taken
        taken = taken | options_of(candidate).keys()
    if kind and issubclass(kind, RewardPart):
        owners["controller"] = ControllerOptions, set()
    known = {
        name: option
        for owner, omitted in owners.values()
        for name, option in options_of(owner).items()
        if name not in omitted
    }
    early = argparse.ArgumentParser("alfcore train", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    path = early.parse_known_args(arguments)[0].config
    sections = ["run", "environment", "algorithm", *owners.keys() & {"controller"}]
    from_file = read_config(Path(path), known, sections) if path else {}
    defaults = {"num_envs": _NUM_ENVS} | from_file
    chosen = set() if kind else (taken | {"num_envs"}) - {"seed", *from_file}
    flags = parse(
        f"train {arguments[0]}",
        inspect.getdoc(kind) if kind else choosing.SUMMARY,
        arguments[1:],
        env=Omissible(positional("ENV", 'An id, or "module:factory". --data can stand in for it.')),
        file=flag_group(ConfigFile),
        **{name: flag_group(*owner, defaults, chosen) for name, owner in owners.items()},
    )
    environment = flags.environment
    environment.env_kwargs = merge_kwargs(from_file.get("env_kwargs"), environment.env_kwargs)
    return flags, {*from_file, *given_flags(arguments)}


def _find_algorithm(name: str) -> type[Algorithm]:
    known = built_in_algorithms()
    if ":" not in name and name.lower() not in known:
        raise ValueError(f"There is no algorithm {name!r}. {suggest(name, ['auto', *known])}")
    kind = import_object(name) if ":" in name else known[name.lower()]
    if not is_algorithm(kind):
        raise ValueError(f"{name!r} is not an Algorithm that defines all its steps.")
    return kind


def _overview(asked: bool) -> int:
    print(f"usage: alfcore train ALGORITHM [ENV] [OPTIONS]\n\n{main.__doc__}\n\nalgorithms:")
    print(f"  {'auto':22}{choosing.SUMMARY}")
    for name, kind in built_in_algorithms().items():
        print(f"  {name:22}{(kind.__doc__ or '').splitlines()[0]}")
    print(f"  {'module:Class':22}Your own.\n\nalfcore train ALGORITHM --help lists the options.")
    return 0 if asked else 2
