"""Where the records of a run go: a file of JSON Lines, and the screen."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Reporter = Callable[[Mapping[str, float]], None]

METRICS_FILE = "metrics.jsonl"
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


@contextmanager
def metrics_file(run_dir: Path) -> Iterator[Reporter]:
    """Writes each record as one line, at once. It never overwrites another run's."""
    if run_dir.exists() and not run_dir.is_dir():
        raise FileExistsError(f"run_dir {str(run_dir)!r} is a file. Choose a directory.")
    run_dir.mkdir(parents=True, exist_ok=True)
    path = run_dir / METRICS_FILE
    if path.exists():
        raise FileExistsError(
            f"run_dir {str(run_dir)!r} holds a run already. Choose another, or delete it."
        )
    with path.open("x", encoding="utf-8") as file:

        def write(record: Mapping[str, float]) -> None:
            strict = {
                name: value if math.isfinite(value) else None for name, value in record.items()
            }
            print(json.dumps(strict), file=file, flush=True)

        try:
            yield write
        finally:
            is_empty = file.tell() == 0
            file.close()
            if is_empty:  # a run that failed at once should not block its next attempt
                path.unlink()


@contextmanager
def progress_display(total: int) -> Iterator[Reporter]:
    """A bar on a terminal, and else about twenty plain lines. Both go to standard error."""
    latest: dict[str, float] = {}

    def status(record: Mapping[str, float]) -> str:
        latest.update(record)
        return "  ".join(
            form.format(latest[name]) for name, form in _SHOWN.items() if name in latest
        )

    if not sys.stderr.isatty():

        def write(record: Mapping[str, float]) -> None:
            before, steps, text = latest.get("steps", 0), record["steps"], status(record)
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
        task = bar.add_task("", total=total)
        yield lambda record: bar.update(
            task, completed=record["steps"], description=status(record), refresh=True
        )
