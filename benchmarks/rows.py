"""Choosing a benchmark's rows by name."""

from collections.abc import Collection


def require_known(rows: Collection[str], known: Collection[str]) -> None:
    if unknown := set(rows) - set(known):
        raise SystemExit(f"There is no row {unknown.pop()!r}. Choose from {list(known)}.")
