"""Loops that numba compiles. Importing this imports numba, which takes a while."""

from collections.abc import Callable
from typing import Any

import numba

from alfcore.options.checking import P, R


def jit(**options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`numba.njit`, with a cache on disk wherever one can be written."""

    def decorate(function: Callable[P, R]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # a read-only installation, and a user without a home
            return numba.njit(**options)(function)

    return decorate
