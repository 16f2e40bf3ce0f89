"""Where the records of a run go: JSON Lines, TensorBoard and the screen."""

import functools
import json
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from alfcore.extras import require
from alfcore.options.checking import P

Reporter = Callable[[Mapping[str, float]], None]
Opener = Callable[P, AbstractContextManager[Reporter]]

_PLAIN_LINES = 20
_SHOWN = {
    "episode/return": "return {:,.5g}",
    "eval/return": "eval {:,.5g}",
    "steps_per_second": "{:,.0f} steps/s",
}


def plain_numbers(record: Mapping[str, Any]) -> dict[str, float]:
    """A record with the tensors and numpy scalars that callbacks have added as Python numbers."""
    plain = {}
    for name, value in record.items():
        try:
            plain[name] = value if isinstance(value, int) else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"The metric {name!r} must be one number, but is {value!r}.") from None
    return plain


def json_line(record: Mapping[str, float]) -> str:
    strict = {name: value if math.isfinite(value) else None for name, value in record.items()}
    return json.dumps(strict) + "\n"


def read_metrics(path: Path) -> list[dict[str, float]]:
    """The records of a metrics file. A last line that a crash has cut short is left out."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    lines, records = text.splitlines(keepends=True), []
    for number, line in enumerate(lines, 1):
        try:
            record = {k: math.nan if v is None else v for k, v in json.loads(line).items()}
            records.append(plain_numbers({"steps": record["steps"]} | record))
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            if line.strip() and line.endswith("\n"):
                raise ValueError(f"Line {number} of {path} is no record of metrics.") from None
    return records


def expendable(name: str, errors: type[Exception] = OSError) -> Callable[[Opener[P]], Opener[P]]:
    """For a reporter that only shows the metrics: if it cannot write, the run goes on without."""

    def decorate(opener: Opener[P]) -> Opener[P]:
        @functools.wraps(opener)
        @contextmanager
        def opened(*args: P.args, **kwargs: P.kwargs) -> Iterator[Reporter]:
            stack, has_failed = ExitStack(), False

            def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
                nonlocal has_failed
                try:
                    return action(*arguments)
                except errors as error:
                    if not has_failed:
                        message = f"Cannot write {name}, so training goes on without: {error}"
                        warnings.warn(message, stacklevel=1)
                    has_failed = True

            write = attempt(stack.enter_context, opener(*args, **kwargs))
            try:
                yield lambda record: None if has_failed else attempt(write, record)
            finally:
                attempt(stack.close)

        return opened

    return decorate


@expendable("TensorBoard's events")
@contextmanager
def tensorboard_writer(folder: Path, steps: int) -> Iterator[Reporter]:
    """Writes each metric as a scalar. What the folder holds from after `steps` is hidden."""
    require("tensorboard", "tensorboard")
    # SummaryWriter writes in a thread, whose errors end as tracebacks.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    def add(**fields: Any) -> None:
        RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        file.flush()

    def write(record: Mapping[str, float]) -> None:
        values = [{"tag": tag, "simple_value": x} for tag, x in record.items() if tag != "steps"]
        add(step=int(record["steps"]), summary={"value": values})

    folder.mkdir(parents=True, exist_ok=True)
    # TensorBoard reads the files in the order of their names.
    with (folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("wb") as file:
        add(file_version="brain.Event:2")
        for _ in range(2):  # it hides nothing at the first start that it sees in a folder
            add(step=steps + 1, session_log={"status": "START"})
        yield write


@expendable("the progress")
@contextmanager
def progress_display(total: int, start: int = 0) -> Iterator[Reporter]:
    """A bar on a terminal, and else about twenty plain lines. Both go to standard error."""
    latest: dict[str, float] = {"steps": start}

    def status(record: Mapping[str, float]) -> str:
        latest.update(record)
        return "  ".join(
            form.format(latest[name]) for name, form in _SHOWN.items() if name in latest
        )

    if not sys.stderr.isatty():

        def write(record: Mapping[str, float]) -> None:
            before, steps, text = latest["steps"], record["steps"], status(record)
            if (
                steps * _PLAIN_LINES // total > before * _PLAIN_LINES // total
                or "eval/return" in record
            ):
                if (rate := record.get("steps_per_second")) and steps < total:
                    text += f"  {timedelta(seconds=round((total - steps) / rate))} left"
                print(f"{steps:,}/{total:,} steps  {text}", file=sys.stderr, flush=True)

        yield write
        return

    from rich import console, progress

    columns = (
        progress.BarColumn(),
        "{task.completed:,}/{task.total:,}",
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    # Without a refresh thread or redirected output, prints and debuggers work as usual.
    with progress.Progress(
        *columns,
        "{task.description}",
        console=console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=total, completed=start)
        yield lambda record: bar.update(
            task, completed=record["steps"], description=status(record), refresh=True
        )
