"""The commands that work on saved runs."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

from alfcore import training
from alfcore.cli import experiments
from alfcore.cli.closing import print_evaluation
from alfcore.cli.flags import flag_group, given_flags, parse, positional
from alfcore.environments import AlfEnvironment
from alfcore.experiments.folder import kind_of
from alfcore.options import Count, Whole
from alfcore.training.acting.evaluation import EVAL_SEED_OFFSET

_RUN = positional("RUN", "The run's directory.")


class EpisodeOptions:
    episodes: Count = 10
    """How many to run."""
    seed: Whole | None = None
    """Seeds the episodes. By default they are those of the run's evaluation."""
    env: str | None = None
    """An id or "module:factory" in place of the run's, as a run on data alone needs."""
    env_kwargs: Mapping[str, Any] | None = None
    """Changes to the arguments of the environment's constructor."""
    opponent: str | None = None
    """Who plays the other side of a game: the directory of another run, or random."""


class EvalOptions(EpisodeOptions):
    json: bool = False
    """Print one JSON object, and nothing else, on standard output."""


class RecordOptions(EpisodeOptions):
    out: str | PathLike[str] = "data"
    """A new directory for the dataset, or minari:ID."""


def resume(arguments: Sequence[str]) -> int:
    """Continue a run and print its evaluation, or finish a grid or a study."""
    own = ["run_dir", "steps", "checkpoint", "allow_import"]
    kept = ["algorithm", "env", "eval_env", "callbacks", "resume", "seed"]
    flags = parse(
        "resume",
        "Continue a run. Options that are not given stay as the run has them.",
        arguments,
        run_dir=_RUN,
        options=flag_group(training.resume, ["run_dir", *kept], {"steps": None}),
        grid=flag_group(experiments.ResumeOptions),
    )
    given = {*given_flags(arguments), *own}
    changes = {name: value for name, value in vars(flags.options).items() if name in given}
    if kind_of(flags.run_dir):
        return experiments.resume(flags.run_dir, changes | vars(flags.grid))
    run = training.resume(flags.run_dir, **changes)
    if not run.rank and run.collector and run.collector.env.remake:
        with run.collector.env.remake() as env:
            print_evaluation(run, env, training.load_run(flags.run_dir).config["run"])
    return 0


def evaluate(arguments: Sequence[str]) -> int:
    """Measure the policy of a run."""
    with _playing("eval", evaluate, EvalOptions, arguments) as (options, saved, env, acting):
        result = training.evaluate(saved.algorithm(to_act=True), env, **acting)
    names = ("mean_return", "std_return", "mean_length", "returns", "lengths", "capped", "metrics")
    fields = {name: getattr(result, name) for name in names}
    fields |= {"episodes": options.episodes, "steps": saved.steps}
    print(json.dumps(fields) if options.json else result)
    return 0


def record(arguments: Sequence[str]) -> int:
    """Keep episodes of a run's policy as a dataset."""
    with _playing("record", record, RecordOptions, arguments) as (options, saved, env, acting):
        data = training.record(saved.algorithm(to_act=True), env, out=options.out, **acting)
    print(f"{data} in {options.out}, mean return {data.returns.mean():.2f}")
    return 0


def play(arguments: Sequence[str]) -> int:
    """Show the policy of a run, in a window or as a video."""
    print(_call("play", training.play, arguments, run_dir=_RUN))
    return 0


def plot(arguments: Sequence[str]) -> int:
    """Draw learning curves, with bands over seeds."""
    run_dirs = positional("RUN ...", "Runs, or folders that hold runs.", tuple[str, ...])
    _call("plot", training.plot, arguments, {"out": "curves.png"}, run_dirs=run_dirs)
    return 0


def export(arguments: Sequence[str]) -> int:
    """Write the policy of a run as a file for ONNX or for plain torch."""
    inputs, outputs = _call("export", training.export, arguments, run_dir=_RUN)
    print(f"inputs: {', '.join(inputs)}\noutputs: {', '.join(outputs)}")
    return 0


@contextlib.contextmanager
def _playing(
    name: str, command: Callable[..., int], kind: type, arguments: Sequence[str]
) -> Iterator[tuple[Any, training.SavedRun, AlfEnvironment, dict[str, Any]]]:
    """A command's own options, the run, its environment, and the options of `evaluate`."""
    flags = parse(
        name,
        command.__doc__,
        arguments,
        run_dir=_RUN,
        options=flag_group(kind),
        acting=flag_group(training.evaluate, ["algorithm", "env", "episodes", "seed", "opponent"]),
        loading=flag_group(training.load_run, ["run_dir"]),
    )
    options, saved = flags.options, training.load_run(flags.run_dir, **vars(flags.loading))
    seed = saved.config["run"]["seed"] + EVAL_SEED_OFFSET if options.seed is None else options.seed
    if not (options.env or saved.config["environment"] or saved.config["run"]["eval_env"]):
        raise ValueError("The run has learned from data alone. Name an environment with --env.")
    changes = {"env_kwargs": options.env_kwargs} | ({"env": options.env} if options.env else {})
    acting = {"episodes": options.episodes, "seed": seed, "opponent": options.opponent}
    if options.opponent not in (None, "random"):
        acting["opponent"] = training.load_run(options.opponent, **vars(flags.loading)).algorithm(
            to_act=True
        )
    # Environments print, and so do the libraries that they import.
    with contextlib.redirect_stdout(sys.stderr), saved.eval_env(**changes) as env:
        yield options, saved, env, vars(flags.acting) | acting


def _call(
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[str],
    defaults: Mapping[str, Any] | None = None,
    **first: Any,
) -> Any:
    """Call a function with its first argument as a positional one, and the others as flags."""
    options = flag_group(function, list(first), defaults)
    flags = parse(name, function.__doc__, arguments, **first, options=options)
    return function(getattr(flags, *first), **vars(flags.options))
