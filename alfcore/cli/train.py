"""`alfcore train`."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import tyro

import alfcore.algorithms
from alfcore.algorithms import Algorithm
from alfcore.cli.flags import flag_group, refuse_repeats
from alfcore.environments import make_env
from alfcore.environments.factory import import_object
from alfcore.options import suggest
from alfcore.training import evaluate, train
from alfcore.training.run import EVAL_SEED_OFFSET

_NUM_ENVS = 8


def built_in_algorithms() -> dict[str, type[Algorithm]]:
    public = {
        name.lower(): getattr(alfcore.algorithms, name) for name in alfcore.algorithms.__all__
    }
    return {name: kind for name, kind in public.items() if _is_algorithm(kind)}


def main(arguments: Sequence[str]) -> int:
    """Train an algorithm in an environment, and print its evaluation."""
    if not arguments or arguments[0].startswith("-"):
        return _overview(asked=list(arguments[:1]) in (["-h"], ["--help"]))
    kind = _find_algorithm(arguments[0])
    refuse_repeats(arguments)
    flags = _parse(kind, arguments)
    run, seed = vars(flags.run), flags.run.seed
    with make_env(flags.env, seed=seed, **vars(flags.environment)) as env:
        agent = kind(env.observation_spec(), env.action_spec(), seed=seed, **vars(flags.algorithm))
        train(agent, env, **run)
        print(evaluate(agent, env, run["eval_episodes"], seed=seed + EVAL_SEED_OFFSET))
    return 0


def _parse(kind: type[Algorithm], arguments: Sequence[str]) -> Any:
    env_help = tyro.conf.arg(metavar="ENV", help='A Gymnasium id, or "module:factory".')
    groups = {
        "run": flag_group(train, omit=["callbacks"]),
        "environment": flag_group(make_env, ["env", "seed", "auto_reset"], {"num_envs": _NUM_ENVS}),
        "algorithm": flag_group(kind, omit=["seed"]),
    }
    names = [field.name for group in groups.values() for field in dataclasses.fields(group)]
    if taken := {name for name in names if names.count(name) > 1}:
        raise ValueError(
            f"Rename the options {sorted(taken)} of {kind.__name__}: the command has those flags."
        )
    command = dataclasses.make_dataclass(
        "Train", [("env", Annotated[tyro.conf.Positional[str], env_help]), *groups.items()]
    )
    return tyro.cli(
        command,
        args=list(arguments[1:]),
        prog=f"alfcore train {arguments[0]}",
        description=(inspect.getdoc(kind) or "").partition("\n\n")[0],
        config=(tyro.conf.OmitArgPrefixes,),
    )


def _find_algorithm(name: str) -> type[Algorithm]:
    known = built_in_algorithms()
    if ":" not in name and name.lower() not in known:
        raise ValueError(f"There is no algorithm {name!r}. {suggest(name, known)}")
    kind = import_object(name) if ":" in name else known[name.lower()]
    if not _is_algorithm(kind):
        raise ValueError(f"{name!r} is not an Algorithm that defines all its steps.")
    return kind


def _is_algorithm(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Algorithm) and not inspect.isabstract(kind)


def _overview(asked: bool) -> int:
    print(
        f"usage: alfcore train ALGORITHM ENV --steps INT [OPTIONS]\n\n{main.__doc__}\n\nalgorithms:"
    )
    for name, kind in built_in_algorithms().items():
        print(f"  {name:14}{(kind.__doc__ or '').splitlines()[0]}")
    print(f"  {'module:Class':14}Your own.\n\nalfcore train ALGORITHM --help lists the options.")
    return 0 if asked else 2
