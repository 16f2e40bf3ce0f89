"""The commands over many runs: `train --seeds`, `compare` and `tune`."""

import sys
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from alfcore import experiments
from alfcore.cli.config_file import read_toml
from alfcore.cli.flags import flag_group, parse, positional, read_value
from alfcore.cli.settings import parse_setting
from alfcore.cli.values import read_list
from alfcore.experiments import Outcome, folder
from alfcore.experiments.grid import run_grid, variants_of
from alfcore.experiments.setting import Setting
from alfcore.experiments.tuning import start_study
from alfcore.options import Count, Whole


class JobOptions:
    jobs: Count | None = None
    """How many runs go at once. By default one for each core."""


class GridOptions(JobOptions):
    seeds: Sequence[Whole] = ()
    """Make one run with each, side by side, in folders of run_dir."""
    vary: Mapping[str, Any] | None = None
    """Make those runs for each combination of values, as in gamma=0.9,0.99 env=Hopper-v5,Ant-v5."""


class StudyOptions(JobOptions):
    trials: Count = 30
    """How many settings to try."""
    space: str | PathLike[str] | None = None
    """A TOML file that changes the search space, as in gamma = [0.9, 0.99]."""


class ResumeOptions(JobOptions):
    trials: Count | None = None
    """A new total, for a study."""


class FormatOptions:
    json: bool = False
    """Print one JSON object in place of the table."""
    csv: bool = False
    """Print CSV in place of the table."""


def train_grid(setting: Setting, grid: Any) -> int:
    """What `alfcore train` does with --seeds or --vary."""
    setting, run_dir = _without_folder(setting, "--seeds and --vary need")
    seeds, own = grid.seeds or [setting.of_run("seed")], dict(setting.run_options)
    if own.pop("seed") and grid.seeds:
        raise ValueError("Give --seed or --seeds, and not both.")
    known = {k: option for group in setting.known_options().values() for k, option in group.items()}
    vary = {}
    for written, given in (grid.vary or {}).items():
        name, values = written.replace("-", "_"), read_list(given)
        is_option = name in known and name != "env"
        vary[name] = (
            [read_value(name, x, known[name].annotation) for x in values] if is_option else values
        )
    shared = Setting(setting.kind, setting.env, setting.options, setting.env_options, own)
    return _report(run_grid(variants_of(shared, vary), run_dir, seeds, grid.jobs))


def resume(run_dir: str, changes: dict[str, Any]) -> int:
    """What `alfcore resume` does with the folder of a grid or a study."""
    if changes.pop("checkpoint") != "latest":
        raise ValueError("--checkpoint is for a single run. Name that run's own directory.")
    if folder.kind_of(run_dir) == "grid":
        if changes.pop("trials"):
            raise ValueError("--trials is for a study, but this is a grid.")
        return _report(experiments.resume_grid(run_dir, **changes))
    given = [name for name, value in changes.items() if value is not None]
    changeable = ("jobs", "trials", "allow_import", "ray_address")
    if others := [name for name in given if name not in changeable]:
        raise ValueError(f"A study keeps its {others[0]}, so that its trials can be compared.")
    print(experiments.resume_study(run_dir, **{name: changes[name] for name in given}))
    return 0


def compare(arguments: Sequence[str]) -> int:
    """Compare runs over their seeds, with intervals."""
    flags = parse(
        "compare",
        experiments.compare.__doc__,
        arguments,
        run_dirs=positional("RUN ...", "Runs, or folders that hold runs.", tuple[str, ...]),
        options=flag_group(experiments.compare, ["run_dirs"]),
        format=flag_group(FormatOptions),
    )
    if flags.format.json and flags.format.csv:
        raise ValueError("Give --json or --csv, and not both.")
    comparison = experiments.compare(flags.run_dirs, **vars(flags.options))
    if flags.format.csv:
        print(comparison.to_csv(), end="")
        print(*comparison.notes, sep="\n", file=sys.stderr)
    else:
        print(comparison.to_json() if flags.format.json else comparison)
    return 0


def tune(arguments: Sequence[str]) -> int:
    """Search for the best options of an algorithm, and write them to best.toml."""
    if not arguments or arguments[0].startswith("-"):
        print(f"usage: alfcore tune ALGORITHM ENV --run-dir DIR [OPTIONS]\n\n{tune.__doc__}")
        print("alfcore tune ALGORITHM --help lists the options. Those that you give are not tuned.")
        return 0 if list(arguments[:1]) in (["-h"], ["--help"]) else 2
    setting, study = parse_setting("tune", arguments, StudyOptions, only_given=True)
    setting, run_dir = _without_folder(setting, "Tuning needs")
    space = read_toml(Path(study.space)) if study.space else None
    print(start_study(setting, run_dir, study.trials, space, study.jobs))
    return 0


def _without_folder(setting: Setting, who_needs: str) -> tuple[Setting, str]:
    own = dict(setting.run_options)
    if own.pop("resume") not in (None, "auto"):
        raise ValueError("Only a single run can go back to a checkpoint. Use --resume auto.")
    if not (run_dir := own.pop("run_dir")):
        raise ValueError(f"{who_needs} a --run-dir.")
    return Setting(setting.kind, setting.env, setting.options, setting.env_options, own), run_dir


def _report(outcomes: list[Outcome]) -> int:
    for outcome in sorted(outcomes, key=lambda outcome: outcome.run_dir.parent):
        result = "finished" if outcome.score is None else f"mean return {outcome.score:.2f}"
        print(f"{outcome.run_dir}: {f'failed. {outcome.error}' if outcome.error else result}")
    return int(any(outcome.error for outcome in outcomes))
