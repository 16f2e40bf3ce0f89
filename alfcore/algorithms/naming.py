"""Algorithms by their names in lower case, and as factories."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeGuard

import alfcore.algorithms
from alfcore.algorithms.algorithm import Algorithm
from alfcore.nest import Nest
from alfcore.options import suggest

Factory: TypeAlias = str | Callable[..., Algorithm]
"""The name of one of ours, or a callable of the observation's and the action's spec."""


def is_algorithm(kind: Any) -> TypeGuard[type[Algorithm]]:
    return isinstance(kind, type) and issubclass(kind, Algorithm) and not inspect.isabstract(kind)


def built_in() -> dict[str, type[Algorithm]]:
    """All that are ours and can be built, parts too."""
    public = {name: getattr(alfcore.algorithms, name) for name in alfcore.algorithms.__all__}
    return {name.lower(): kind for name, kind in public.items() if is_algorithm(kind)}


def from_factory(
    factory: Factory, specs: tuple[Nest, Nest], seed: int, options: dict[str, Any]
) -> Any:
    """Build it. A class, or a partial of one that sets no seed, gets `seed`."""
    if isinstance(factory, str):
        if factory.lower() not in (known := built_in()):
            raise ValueError(f"There is no algorithm {factory!r}. {suggest(factory, known)}")
        factory = known[factory.lower()]
    bound = functools.partial(factory)  # which flattens a partial
    if twice := options.keys() & bound.keywords.keys():
        raise ValueError(f"{twice.pop()} is given both to the Agent and to its part.")
    if is_algorithm(bound.func) and "seed" not in bound.keywords:
        options = {"seed": seed} | options
    return bound(*specs, **options)
