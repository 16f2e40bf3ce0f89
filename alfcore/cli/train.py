"""`alfcore train`."""

import contextlib
from collections.abc import Sequence

from alfcore.cli.closing import print_evaluation
from alfcore.cli.experiments import GridOptions, train_grid
from alfcore.cli.settings import parse_setting
from alfcore.experiments import choosing
from alfcore.experiments.setting import built_in_algorithms as built_in_algorithms
from alfcore.training import train


def main(arguments: Sequence[str]) -> int:
    """Train an algorithm in an environment or from data, and print its evaluation."""
    if not arguments or arguments[0].startswith("-"):
        return _overview(asked=list(arguments[:1]) in (["-h"], ["--help"]))
    setting, grid = parse_setting("train", arguments, GridOptions)
    if not (setting.env or setting.of_run("data") or "env" in (grid.vary or {})):
        raise ValueError(f"Name an environment after {arguments[0]}, or a dataset with --data.")
    if "algorithm" in (grid.vary or {}):  # each then has its own defaults
        setting, _ = parse_setting("train", arguments, GridOptions, only_given=True)
    if grid.seeds or grid.vary:
        return train_grid(setting, grid)
    with contextlib.ExitStack() as stack:
        algorithm, env = setting.build(stack)
        result = train(algorithm, env, **setting.run_options)
        if env:
            print_evaluation(result, env, setting.run_options)
    return 0


def _overview(asked: bool) -> int:
    print(f"usage: alfcore train ALGORITHM [ENV] [OPTIONS]\n\n{main.__doc__}\n\nalgorithms:")
    print(f"  {'auto':22}{choosing.SUMMARY}")
    for name, kind in built_in_algorithms().items():
        print(f"  {name:22}{(kind.__doc__ or '').splitlines()[0]}")
    print(f"  {'module:Class':22}Your own.\n\nalfcore train ALGORITHM --help lists the options.")
    return 0 if asked else 2
