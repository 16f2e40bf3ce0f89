"""Searching for good options with Optuna, and checking the best again on fresh seeds."""

import contextlib
import json
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from alfcore.algorithms import Algorithm
from alfcore.experiments import folder
from alfcore.experiments.grid import warn_of_failure
from alfcore.experiments.jobs import Job, Outcome, Pool, pool_for
from alfcore.experiments.setting import Setting, find_algorithm
from alfcore.experiments.spaces import (
    Space,
    as_toml,
    require_space,
    space_of,
    suggested,
    with_values,
)
from alfcore.extras import require
from alfcore.options import Count
from alfcore.options.checking import checked
from alfcore.seeding import derive_seed
from alfcore.storage import files
from alfcore.training.reporting import read_metrics
from alfcore.training.saving.directory import RunDirectory

_EVALUATIONS, _UNPRUNED_TRIALS, _RANDOM_TRIALS = 8, 4, 8
_FINALISTS, _FRESH_SEEDS = 3, 3
_SEED_GAP = 1000  # environment i of a run gets its seed + i
_TRIAL, _DEFAULTS = "trial.json", "defaults"


@dataclass(frozen=True)
class Study:
    """The result of `tune`. As text it is a report.

    Attributes:
        best: The values of the setting that did best on fresh seeds. Empty if the defaults did.
        score: Its mean return on those seeds.
        default_score: That of the defaults, on the same seeds. None if they failed.
        trials: The `Outcome` of each trial.
        saved_share: The share of the trials' steps that pruning has saved.
        config: The file best.toml.
    """

    best: dict[str, Any]
    score: float
    default_score: float | None
    trials: list[Outcome]
    saved_share: float
    config: Path

    def __str__(self) -> str:
        best = ", ".join(f"{name}={value}" for name, value in self.best.items()) or "the defaults"
        defaults = "failed" if self.default_score is None else f"get {self.default_score:.5g}"
        failed = sum(bool(trial.error) for trial in self.trials)
        return (
            f"Of {len(self.trials)} trials {failed} failed, and pruning saved "
            f"{self.saved_share:.0%} of their steps.\nThe best is {best}.\nOn {_FRESH_SEEDS} fresh "
            f"seeds it gets {self.score:.5g}, and the defaults {defaults}.\nIt is in {self.config}."
        )


def tune(
    algorithm: str | type[Algorithm],
    env: Any,
    steps: Count = 100_000,
    *,
    run_dir: str | PathLike[str],
    trials: Count = 30,
    space: Mapping[str, Any] | None = None,
    jobs: Count | None = None,
    **options: Any,
) -> Study:
    """Search for the options with the highest return. Called again, it goes on where it stood.

    Trials that fall behind are pruned. The best three and the defaults then run on three fresh
    seeds, which decide. That needs the extra `tune`.

    Args:
        algorithm: A class, its name in the command, or "auto".
        env: An id or a factory, as `make_env` takes it.
        steps: Of each trial.
        run_dir: The folder that gets the trials, the checks and best.toml.
        trials: How many settings to try.
        space: Changes to the algorithm's `search_space`: for an option a list of choices, a dict
            such as {"low": 1e-4, "high": 1e-2, "log": True}, or [] to leave it alone.
        jobs: How many runs go at once. By default one for each core.
        options: Any of the algorithm, of `make_env` and of `train`. They are not tuned.
    """
    setting = Setting(find_algorithm(algorithm), env).with_options(steps=steps, **options)
    return start_study(setting, run_dir, trials, space, jobs)


def resume_study(
    run_dir: str | PathLike[str],
    *,
    trials: Count | None = None,
    jobs: Count | None = None,
    allow_import: bool = False,
    ray_address: str | None = None,
) -> Study:
    """Finish a study.

    Args:
        run_dir: Its folder.
        trials: A new total.
        jobs: How many runs go at once. By default one for each core.
        allow_import: Import the modules that the study names. Allow that only for those you trust.
        ray_address: That of a Ray cluster for the runs. Its nodes must share the run_dir.
    """
    with folder.reading(run_dir, "study") as plan:
        setting = Setting.from_json(plan["setting"], allow_import)
        plan |= {"trials": trials or plan["trials"], "space": require_space(setting, plan["space"])}
    return _run_study(setting, run_dir, plan, jobs, ray_address)


@checked
def start_study(
    setting: Setting,
    run_dir: str | PathLike[str],
    trials: Count,
    space: Mapping[str, Any] | None,
    jobs: Count | None,
) -> Study:
    require("optuna", "tune"), require("tomli_w", "tune")
    if not setting.env:
        raise ValueError("Tuning needs an environment to evaluate in.")
    address = setting.of_run("ray_address")
    fixed, setting = list(setting.options), setting.for_a_plan().chosen()
    every = setting.of_run("eval_every") or max(setting.of_run("steps") // _EVALUATIONS, 1)
    setting = setting.with_options(eval_every=every)
    searched = space_of(setting, fixed, space or {})
    plan = {"setting": setting.to_json(), "space": searched, "trials": trials}
    return _run_study(setting, run_dir, plan | {"steps": setting.of_run("steps")}, jobs, address)


def _run_study(
    setting: Setting, run_dir: Any, plan: dict[str, Any], jobs: int | None, ray_address: str | None
) -> Study:
    steps, count = setting.of_run("steps"), plan["trials"]
    total = steps * (count + (min(_FINALISTS, count) + 1) * _FRESH_SEEDS)
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(folder.holding(run_dir, "study", plan))
        pool = stack.enter_context(pool_for([setting], total, jobs, ray_address))
        search = _Search(setting, plan["space"], root / "trials")
        stack.enter_context(search.quietly())
        trials = pool.run(search.jobs(count))
        whole = [
            (x.score, x.run_dir.name) for x in trials if x.score is not None and x.steps >= steps
        ]
        if not whole:
            raise ValueError(f"No trial has run to its end. The first says: {trials[0].error}")
        finalists = [name for _, name in sorted(whole, reverse=True)[:_FINALISTS]]
        values = {name: search.values.get(name, {}) for name in (_DEFAULTS, *finalists)}
        scores = _check_again(setting, values, root / "checks", pool)
        winner = max(scores, key=scores.__getitem__)
        heading = (
            f"For {setting.kind.__name__}. On fresh seeds its mean return is {scores[winner]:.5g}."  # type: ignore[union-attr]
        )
        files.write(
            root / "best.toml", as_toml(with_values(setting, values[winner]), heading).encode()
        )
    used = [min(trial.steps / steps, 1) for trial in trials if not trial.error]
    saved_share, config = 1 - statistics.mean(used), Path(run_dir) / "best.toml"
    return Study(values[winner], scores[winner], scores.get(_DEFAULTS), trials, saved_share, config)


def _check_again(
    setting: Setting, values: Mapping[str, Any], root: Path, pool: Pool
) -> dict[str, float]:
    """By name, the mean score of each setting that does not fail. No trial has had these seeds."""
    seeds = [setting.of_run("seed") + _SEED_GAP * number for number in range(_FRESH_SEEDS)]
    outcomes = pool.run(
        Job(
            with_values(setting, each).with_options(seed=seed),
            root / name / f"seed-{seed}",
            finish=warn_of_failure,
        )
        for name, each in values.items()
        for seed in seeds
    )
    found: dict[str, list[Any]] = {}
    for outcome in outcomes:
        found.setdefault(outcome.run_dir.parent.name, []).append(outcome.score)
    if not (scores := {name: statistics.mean(x) for name, x in found.items() if None not in x}):
        raise ValueError("Each of the best settings has failed on a fresh seed.")
    return scores


class _Search:
    """Optuna's study, kept in memory. The trials' folders are its record, so none counts twice."""

    def __init__(self, setting: Setting, space: Space, root: Path) -> None:
        self._optuna = require("optuna", "tune")
        self._setting, self._space, self._root = setting, space, root
        self.values: dict[str, dict[str, Any]] = {}
        """By the name of the trial."""

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        logging, level = self._optuna.logging, self._optuna.logging.get_verbosity()
        logging.set_verbosity(logging.ERROR)
        try:
            yield
        finally:
            logging.set_verbosity(level)

    def jobs(self, count: int) -> Iterator[Job]:
        optuna, seed = self._optuna, self._setting.of_run("seed")
        # The first evaluation of a run says little.
        pruner = optuna.pruners.MedianPruner(
            _UNPRUNED_TRIALS, self._setting.of_run("eval_every") + 1
        )
        study = optuna.create_study(direction="maximize", pruner=pruner)
        for number in range(count):
            place = self._root / f"trial-{number}"
            if (place / _TRIAL).exists():
                study.enqueue_trial(json.loads((place / _TRIAL).read_bytes())["drawn"])
            study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS, seed=derive_seed(seed, number) % 2**32
            )
            trial = study.ask()
            values = self.values[place.name] = suggested(trial, self._space)
            place.mkdir(parents=True, exist_ok=True)
            files.write(
                place / _TRIAL, json.dumps({"values": values, "drawn": trial.params}).encode()
            )
            with contextlib.suppress(ValueError):  # a damaged file, of which the run itself tells
                for record in read_metrics(RunDirectory(place).metrics):
                    self._falls_behind(trial, record)
            own_seed = seed + _SEED_GAP * (_FRESH_SEEDS + number)
            setting = with_values(self._setting, values).with_options(seed=own_seed)
            yield Job(
                setting,
                place,
                partial(self._falls_behind, trial),
                partial(self._tell, study, trial),
            )

    def _falls_behind(self, trial: Any, record: Mapping[str, float]) -> bool:
        if "eval/return" not in record:
            return False
        step = int(record["eval/steps"])
        if step not in trial.study.trials[trial.number].intermediate_values:
            trial.report(record["eval/return"], step)
        return bool(step < self._setting.of_run("steps") and trial.should_prune())

    def _tell(self, study: Any, trial: Any, outcome: Outcome) -> None:
        warn_of_failure(outcome)
        states = self._optuna.trial.TrialState
        if outcome.error:
            study.tell(trial, state=states.FAIL)
        elif outcome.steps < self._setting.of_run("steps"):
            study.tell(trial, state=states.PRUNED)
        else:
            study.tell(trial, outcome.score)
