"""Algorithms by their names in lower case, and as factories."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeGuard

from alfcore.algorithms.base.algorithm import Algorithm
from alfcore.nest import Nest
from alfcore.options.checking import suggest

_PACKAGE = "alfcore.algorithms"

Factory: TypeAlias = str | Callable[..., Algorithm]
"""The name of one of ours, or a callable of the observation's and the action's spec."""


def is_algorithm(kind: Any) -> TypeGuard[type[Algorithm]]:
    return isinstance(kind, type) and issubclass(kind, Algorithm) and not inspect.isabstract(kind)


def built_in() -> dict[str, type[Algorithm]]:
    """The algorithms and parts of this package that can be built, by their names in lower case."""
    ours = (kind for kind in _descendants(Algorithm) if kind.__module__.startswith(f"{_PACKAGE}."))
    # torch.export leaves subclasses behind that take the name and the module of their base.
    real = (kind for kind in ours if vars(sys.modules[kind.__module__]).get(kind.__name__) is kind)
    return dict(
        sorted({kind.__name__.lower(): kind for kind in real if is_algorithm(kind)}.items())
    )


def _descendants(base: Any) -> Iterator[type]:
    for kind in base.__subclasses__():
        yield kind
        yield from _descendants(kind)


def from_factory(
    factory: Factory, specs: tuple[Nest, Nest], seed: int, options: dict[str, Any]
) -> Any:
    """Build an algorithm that is given as an option, as `Agent` does for its parts.

    Args:
        factory: A built-in algorithm's name, or a callable of the two specs.
        specs: The specs of the observation and of the action.
        seed: For a class, or a partial of one that sets no seed.
        options: Further arguments for the factory.
    """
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
