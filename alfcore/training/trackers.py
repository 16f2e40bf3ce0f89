"""Sending a run's config and metrics to MLflow or Weights & Biases."""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeAlias

from alfcore.extras import require
from alfcore.storage import files
from alfcore.training.reporting import Reporter, expendable

Tracker: TypeAlias = Literal["tensorboard", "mlflow", "wandb"]

_MOST_IN_A_BATCH, _LONGEST_VALUE = 100, 6000  # of MLflow's parameters


@expendable("to MLflow", Exception)
@contextmanager
def mlflow_writer(folder: Path, config: Mapping[str, str]) -> Iterator[Reporter]:
    """It logs to MLFLOW_TRACKING_URI, under MLFLOW_EXPERIMENT_NAME or else "alfcore"."""
    mlflow = require("mlflow", "mlflow")
    client, entities, note = mlflow.MlflowClient(), mlflow.entities, folder / "mlflow-run-id"
    if note.exists():
        client.update_run(run_id := note.read_text(), "RUNNING")
    else:
        name = mlflow.environment_variables.MLFLOW_EXPERIMENT_NAME.get() or "alfcore"
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        run_id = client.create_run(experiment, run_name=_name_of(folder)).info.run_id
        files.write(note, run_id.encode())
        settings = [entities.Param(_key(k), v[:_LONGEST_VALUE]) for k, v in config.items()]
        for first in range(0, len(settings), _MOST_IN_A_BATCH):
            client.log_batch(run_id, params=settings[first : first + _MOST_IN_A_BATCH])

    def write(record: Mapping[str, float]) -> None:
        when = mlflow.utils.time.get_current_time_millis(), int(record["steps"])
        client.log_batch(
            run_id, [entities.Metric(_key(k), float(x), *when) for k, x in record.items()]
        )

    try:
        yield write
    finally:
        client.set_terminated(run_id)


@expendable("to Weights & Biases", Exception)
@contextmanager
def wandb_writer(folder: Path, config: Mapping[str, str]) -> Iterator[Reporter]:
    """The variables WANDB_PROJECT, WANDB_MODE and so on say where it logs."""
    wandb, note = require("wandb", "wandb"), folder / "wandb-run-id"
    if not note.exists():
        files.write(note, uuid.uuid4().hex[:16].encode())
    run = wandb.init(
        id=note.read_text(),
        resume="allow",
        reinit="create_new",
        name=_name_of(folder),
        dir=folder,
        config=dict(config),
        allow_val_change=True,
        settings=wandb.Settings(console="off", silent=True),
    )
    try:
        # Its own step may never go back, which that of a resumed run does.
        run.define_metric("*", step_metric="steps")
        yield lambda record: run.log(dict(record))
    finally:
        run.finish()


def _name_of(folder: Path) -> str:
    """With its parent's, as "seed-0" alone says little."""
    return f"{folder.parent.name}/{folder.name}"


def _key(name: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", name)
