"""From the arguments of `train` or `tune`, and their config file, to the setting of a run."""

import argparse
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from alfcore.algorithms import Agent, AgentOptions, RewardPart
from alfcore.cli.config_file import ConfigFile, read_config
from alfcore.cli.flags import Omissible, flag_group, given_flags, parse, positional
from alfcore.environments import make_env
from alfcore.environments.blueprint import merge_kwargs
from alfcore.experiments import choosing
from alfcore.experiments.setting import USUAL_NUM_ENVS, Setting, find_algorithm
from alfcore.networks.memory.memories import Memory
from alfcore.options import options_of
from alfcore.training import train


class ControllerOptions:
    controller: str = str(Agent.controller)
    """The algorithm that acts for this reward: a name, or module:Class."""
    controller_options: Mapping[str, Any] | None = None
    """Its options."""
    memory: Memory = None
    """A recurrent core in the controller."""


def parse_setting(
    command: str, arguments: Sequence[str], extra: type, only_given: bool = False
) -> tuple[Setting, Any]:
    """The setting, and the flags of `extra`. The first argument names the algorithm.

    The setting lists all options of a named algorithm, unless `only_given` is set.
    """
    kind = find_algorithm(arguments[0])
    is_reward = bool(kind and issubclass(kind, RewardPart))
    owners: dict[str, tuple[Any, set[str]]] = {
        "run": (train, {"algorithm", "env", "eval_env", "callbacks"}),
        "environment": (make_env, {"env", "seed", "auto_reset"}),
    }
    taken = {"seed", "memory"} if is_reward else {"seed"}
    for title, candidate in ({"algorithm": kind} if kind else choosing.CANDIDATES).items():
        owners[title] = candidate, taken
        taken = taken | options_of(candidate).keys()
    if is_reward:
        owners["controller"] = ControllerOptions, set()
    own_titles = [*owners][2:]
    owners["agents"] = AgentOptions, taken
    # A user's algorithm may have taken one of these names first.
    owners["experiment"] = extra, taken
    from_file = _read_file(command, arguments, owners)
    defaults = {"num_envs": USUAL_NUM_ENVS} | from_file
    chosen = set() if kind else (taken | {"num_envs"}) - {"seed", *from_file}
    flags = parse(
        f"{command} {arguments[0]}",
        inspect.getdoc(kind) if kind else choosing.SUMMARY,
        arguments[1:],
        env=Omissible(positional("ENV", 'An id, or "module:factory". --data can stand in for it.')),
        file=flag_group(ConfigFile),
        **{name: flag_group(*owner, defaults, chosen) for name, owner in owners.items()},
    )
    given, env_options = {*from_file, *given_flags(arguments)}, vars(flags.environment)
    env_options["env_kwargs"] = merge_kwargs(from_file.get("env_kwargs"), env_options["env_kwargs"])
    options = {k: v for title in own_titles for k, v in vars(getattr(flags, title)).items()}
    if only_given or not kind:
        options = {name: value for name, value in options.items() if name in given}
    if "num_envs" not in given and (only_given or not kind or flags.run.actors):
        del env_options["num_envs"]
    options |= {name: value for name, value in vars(flags.agents).items() if name in given}
    extras = {name: option.default for name, option in options_of(extra).items()}
    setting = Setting(kind, flags.env or None, options, env_options, vars(flags.run))
    return setting, argparse.Namespace(**extras | vars(flags.experiment))


def _read_file(
    command: str, arguments: Sequence[str], owners: Mapping[str, tuple[Any, set[str]]]
) -> dict[str, Any]:
    early = argparse.ArgumentParser(f"alfcore {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    if not (path := early.parse_known_args(arguments)[0].config):
        return {}
    known = {
        name: option
        for owner, omitted in owners.values()
        for name, option in options_of(owner).items()
        if name not in omitted
    }
    sections = ["run", "environment", "algorithm", *owners.keys() & {"controller"}]
    return read_config(Path(path), known, sections)
