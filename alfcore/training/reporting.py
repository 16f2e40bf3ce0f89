"""Where the records of a run go: JSON Lines, TensorBoard and the screen."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alfcore.extras import require

Reporter = Callable[[Mapping[str, float]], None]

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


@contextmanager
def tensorboard_writer(folder: Path, steps: int) -> Iterator[Reporter]:
    """Writes each metric as a scalar. What the folder holds from after `steps` is hidden."""
    require("tensorboard", "tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    def write(record: Mapping[str, float]) -> None:
        for name in record.keys() - {"steps"}:
            writer.add_scalar(name, float(record[name]), record["steps"])
        writer.flush()

    with SummaryWriter(folder, purge_step=steps + 1 if steps else None) as writer:
        yield write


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
