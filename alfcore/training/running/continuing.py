"""Going on with a run that an earlier call of `train` has returned."""

import warnings

from alfcore.data import Dataset
from alfcore.seeding import derive_seed
from alfcore.training.distributed.fleet import Fleet
from alfcore.training.running.keeper import ResumeWarning
from alfcore.training.running.restoring import ended_schedules
from alfcore.training.running.run import Run
from alfcore.training.saving.settings import TrainConfig


def continued(run: Run, config: TrainConfig, data: Dataset | None) -> Run:
    """Return `run`, ready to go on to the total that `config` asks for."""
    _require_same_parts(run, config, data)
    config.require_same_start(is_new=False, has_parent=run.catch_up_steps is not None)
    if config.steps <= run.steps:
        message = f"The run has {run.steps:,} steps already, and steps={config.steps} is its total."
        _warn(run, f"{message} To add that many, give steps=run.steps + {config.steps}.")
    if config.offline_steps is not None:
        run.offline_steps = config.offline_steps
    elif run.learner.learns_from_data and run.offline_steps >= run.total_steps:
        run.offline_steps = config.steps
    run._go_on(config.steps, config.schedule_steps)
    if run.collector and run.collector.was_disturbed:
        run.collector.restart(derive_seed(config.seed, run.rank, run.steps))
    for note in ended_schedules(run):
        _warn(run, f"Continuing at step {run.steps:,}: {note}.")
    return run


def _require_same_parts(run: Run, config: TrainConfig, data: Dataset | None) -> None:
    earlier = run.learner.data
    fleet = run.collector if isinstance(run.collector, Fleet) else None
    is_same = {
        "algorithm": config.algorithm is run.algorithm,
        "env": config.env is (run.collector.env if run.collector else None),
        "number of actors": config.actors == (fleet.size if fleet else 0),
        "epsilon_ladder": not fleet or config.epsilon_ladder == fleet.has_ladder,
        "data": (data and data.fingerprint) == (earlier and earlier.fingerprint),
    }
    for name, same in is_same.items():
        if not same:
            raise ValueError(
                f"The run given as resume had another {name}. Pass the same one, or leave out "
                "resume to start a new run from the present weights."
            )


def _warn(run: Run, message: str) -> None:
    if not run.rank:
        warnings.warn(message, ResumeWarning, stacklevel=1)
