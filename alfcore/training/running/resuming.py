"""`resume`: `train`, with all its arguments read from a run directory."""

import contextlib
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from alfcore.algorithms import Algorithm
from alfcore.options import Count
from alfcore.options.checking import check_option
from alfcore.training.checks import Environment
from alfcore.training.running.loop import train
from alfcore.training.running.run import Run
from alfcore.training.saving.references import offering_remedy, rebuild
from alfcore.training.saving.saved import load_checkpoint
from alfcore.training.saving.settings import Which


@offering_remedy
def resume(
    run_dir: str | PathLike[str],
    steps: Count | None = None,
    *,
    checkpoint: Which = "latest",
    algorithm: Algorithm | None = None,
    env: Environment | None = None,
    allow_import: bool = False,
    **options: Annotated[Any, train],
) -> Run:
    """Continue a run as it was set up. A finished run is loaded and returned.

    Args:
        run_dir: The run's directory.
        steps: A new total. The run keeps its schedule_steps.
        checkpoint: Which checkpoint to continue from.
        algorithm: An algorithm built like the run's, where the file cannot build it.
        env: The same for the environment. One that is built here is closed at the end.
        allow_import: Import the modules that the run names. Allow that only for runs you trust.
        options: Options of `train` to change. Callbacks are not saved, so pass them again.
    """
    saved = load_checkpoint(run_dir, checkpoint, check_option("allow_import", allow_import, bool))
    settings = dict(saved.config["run"])
    has_eval_env = settings.pop("eval_env") and "eval_env" not in options
    data = settings.pop("data")
    if "data" not in options:
        with saved.explaining("data"):
            options["data"] = rebuild(data, False)
        if isinstance(options["data"], Path) and not options["data"].exists():
            raise FileNotFoundError(
                f"The run's dataset is no longer in {options['data']}. Say where it is now, with "
                "data= or --data."
            )
    with saved.explaining("options"):
        settings = rebuild(settings, False) | {"callbacks": (), "allow_import": allow_import}
    settings |= {"steps": steps} if steps else {}
    if options.get("actors") == 0:
        settings |= {"actor_resources": None, "max_lag": 1}
    with contextlib.ExitStack() as stack:
        algorithm = saved.algorithm(algorithm)
        if env is None and saved.config["environment"]:
            env = stack.enter_context(saved.env())
        if has_eval_env and (settings | options)["eval_every"]:
            options["eval_env"] = stack.enter_context(saved.eval_env())
        return train(algorithm, env, **settings | options, run_dir=run_dir, resume=checkpoint)
