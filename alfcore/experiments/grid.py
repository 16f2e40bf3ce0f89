"""One run for each seed, and for each combination of some options' values."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from alfcore.algorithms import Algorithm
from alfcore.experiments import folder
from alfcore.experiments.jobs import Job, Outcome, pool_for
from alfcore.experiments.setting import Setting, find_algorithm
from alfcore.options import Count, Whole
from alfcore.options.checking import check_option
from alfcore.training.saving.config import as_text

Variants = dict[str, Setting]
"""By the name of their folder, which is empty if nothing varies."""

_OF_EACH_RUN = ("seed", "run_dir", "resume")


def train_grid(
    algorithm: str | type[Algorithm],
    env: Any,
    steps: Count = 100_000,
    *,
    run_dir: str | PathLike[str],
    seeds: Sequence[Whole] = (0, 1, 2, 3, 4),
    vary: Mapping[str, Sequence[Any]] | None = None,
    jobs: Count | None = None,
    **options: Any,
) -> list[Outcome]:
    """Train one run for each seed, side by side. Called again, it finishes what is unfinished.

    Each is the run that `alfcore train` makes with that seed, which covers the initial weights, the
    environments and the training. A run that fails is reported by a warning, and stops no other.

    Args:
        algorithm: A class, its name in the command, or "auto".
        env: An id or a factory, as `make_env` takes it. None trains on `data` alone.
        steps: Of each run.
        run_dir: The folder that gets seed-0, seed-1 and so on.
        seeds: One run is made with each.
        vary: Values to try for some options, or for "env" or "algorithm". Each combination gets a
            folder of its own, with all the seeds.
        jobs: How many runs go at once. By default one for each core.
        options: Any of the algorithm, of `make_env` and of `train`. With a `ray_address`, the runs
            take place on that cluster, whose nodes must share the run_dir.

    Returns:
        The `Outcome` of each run.
    """
    setting = Setting(find_algorithm(algorithm), env).with_options(steps=steps, **options)
    return run_grid(variants_of(setting, vary or {}), run_dir, seeds, jobs)


def resume_grid(
    run_dir: str | PathLike[str],
    steps: Count | None = None,
    *,
    jobs: Count | None = None,
    allow_import: bool = False,
    **options: Any,
) -> list[Outcome]:
    """Finish the runs of a grid that are unfinished, have failed, or have not begun.

    Args:
        run_dir: The grid's folder.
        steps: A new total for each run.
        jobs: How many runs go at once. By default one for each core.
        allow_import: Import the modules that the grid names. Allow that only for those you trust.
        options: Options of `train` to change.
    """
    options |= {"steps": steps} if steps else {}
    with folder.reading(run_dir, "grid") as plan:
        saved, seeds = dict(plan["variants"]), plan["seeds"]
        variants = {name: Setting.from_json(each, allow_import) for name, each in saved.items()}
    variants = {name: setting.with_options(**options) for name, setting in variants.items()}
    return run_grid(variants, run_dir, seeds, jobs)


def variants_of(setting: Setting, vary: Mapping[str, Sequence[Any]]) -> Variants:
    lists = {k: check_option(f"vary[{k!r}]", v, Sequence[Any]) for k, v in vary.items()}
    for name in {*lists, *setting.run_options} & {*_OF_EACH_RUN}:
        raise ValueError(f"Each run gets its own {name}. Give seeds, and the folder's run_dir.")
    if empty := [name for name, values in lists.items() if not values]:
        raise ValueError(f"vary has no values for {empty[0]}.")
    variants: Variants = {}
    for values in itertools.product(*lists.values()):
        changes = dict(zip(lists, values, strict=True))
        name = _safe(",".join(f"{key}={_text(value)}" for key, value in changes.items()))
        if name.lower() in map(str.lower, variants):
            raise ValueError(f"Two combinations of vary would share the folder {name!r}.")
        variants[name] = setting.with_options(**changes)
    return variants


def run_grid(
    variants: Variants,
    run_dir: str | PathLike[str],
    seeds: Sequence[int],
    jobs: int | None,
) -> list[Outcome]:
    seeds, jobs = (
        check_option("seeds", seeds, Sequence[Whole]),
        check_option("jobs", jobs, Count | None),
    )
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must differ, and be at least one, but are {list(seeds)}.")
    address = next(iter(variants.values())).of_run("ray_address")
    variants = {name: setting.for_a_plan() for name, setting in variants.items()}
    described = {name: setting.to_json() for name, setting in variants.items()}
    total = len(seeds) * sum(setting.of_run("steps") for setting in variants.values())
    with contextlib.ExitStack() as stack:
        plan = {"variants": described, "seeds": seeds}
        root = stack.enter_context(folder.holding(run_dir, "grid", plan))
        pool = stack.enter_context(pool_for(list(variants.values()), total, jobs, address))
        # Seed by seed, so that a grid which is cut short can be compared already.
        return pool.run(
            Job(setting.with_options(seed=seed), _place(root, name, seed), finish=warn_of_failure)
            for seed in seeds
            for name, setting in variants.items()
        )


def warn_of_failure(outcome: Outcome) -> None:
    if outcome.error:
        message = f"The run in {outcome.run_dir} failed, and its output.log says more."
        warnings.warn(f"{message} {outcome.error}", stacklevel=1)


def _place(root: Path, variant: str, seed: int) -> Path:
    return root / _safe(variant) / f"seed-{seed}"


def _text(value: Any) -> str:
    return getattr(value, "__name__", None) or as_text(value)


def _safe(name: str) -> str:
    """As the name of one folder, on any system."""
    return re.sub(r"[^\w.,=+-]+", "_", name).strip(".")[:200]
