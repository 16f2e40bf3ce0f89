"""The values that an option takes, and checking a given value against them."""

import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import (
    Annotated,
    Any,
    Literal,
    ParamSpec,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from alfcore.options.declared import options_of

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class Range:
    """The finite numbers that an option takes, as in `Annotated[float, Range(0, 1)]`.

    Args:
        low: The smallest.
        high: The largest.
        excludes_low: Take only numbers above `low`.
    """

    low: float
    high: float = math.inf
    excludes_low: bool = False

    def __contains__(self, value: float) -> bool:
        is_excluded = not math.isfinite(value) or (self.excludes_low and value == self.low)
        return self.low <= value <= self.high and not is_excluded

    def __str__(self) -> str:
        if self.high < math.inf:
            start = f"above {self.low}" if self.excludes_low else self.low
            return f"from {start} to {self.high}"
        if self.low == -math.inf:
            return "that is finite"
        return f"above {self.low}" if self.excludes_low else f"of at least {self.low}"


Whole = Annotated[int, Range(0)]
Count = Annotated[int, Range(1)]
Positive = Annotated[float, Range(0, excludes_low=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Rate = Annotated[float, Range(0, 1, excludes_low=True)]


class Named:
    """The classes that an option takes by name, as in `Annotated[Backbone, Named(mlp=MLP)]`.

    The option then also takes "mlp", or a dict such as `{"name": "mlp", "norm": "layer"}` whose
    other entries go to the class. In a flag that is `--backbone mlp norm=layer`.

    Args:
        kinds: Dataclasses by name.
    """

    def __init__(self, **kinds: type) -> None:
        self.kinds = kinds

    def __str__(self) -> str:
        return f"or one of the names {', '.join(self.kinds)}"

    def build(self, value: Any) -> Any:
        """The object that a name or a dict describes. Any other value is returned as it is."""
        if not isinstance(value, str | Mapping):
            return value
        settings = {"name": value} if isinstance(value, str) else dict(value)
        if "name" not in settings:
            raise ValueError(f'It needs a "name", which is one of {", ".join(self.kinds)}.')
        name = str(settings.pop("name"))
        if name not in self.kinds:
            raise ValueError(f"There is none with the name {name!r}. {suggest(name, self.kinds)}")
        return self.kinds[name](**resolve_options(self.kinds[name], settings))


def resolve_options(owner: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option of `owner`, checked: its value in `given`, or else its default."""
    options = options_of(owner)
    for name in given:
        if name not in options:
            raise TypeError(f"{owner.__name__} has no option {name!r}. {suggest(name, options)}")
    return {
        name: check_option(name, given.get(name, option.default), option.annotation)
        for name, option in options.items()
    }


def check_fields(instance: Any) -> None:
    """Check a dataclass's fields against their annotations, and convert them. It may be frozen."""
    given = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    annotations = get_type_hints(type(instance), include_extras=True)
    vars(instance).update(
        {name: check_option(name, given[name], annotations[name]) for name in given}
    )


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Check a function's arguments against their annotations at each call."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        named = {name: value for name, value in kwargs.items() if name in signature.parameters}
        given = kwargs | signature.bind(*args, **named).arguments
        return function(**resolve_options(function, given))  # type: ignore[call-arg]

    return wrapper


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else lists them."""
    known = sorted(known)
    lowered = {each.lower(): each for each in known}
    if close := difflib.get_close_matches(name.lower(), lowered, n=1):
        return f"Did you mean {lowered[close[0]]!r}?"
    return f"Choose from: {', '.join(known)}."


def check_option(name: str, value: Any, annotation: Any) -> Any:
    """`value` in the annotated type (`1e5` as a count, a list as a tuple), or an error."""
    try:
        converted = _convert(value, annotation)
    except _MismatchError:
        raise ValueError(f"{name} must be {_describe(annotation)}, but got {value!r}.") from None
    except _NamingError as error:
        raise ValueError(f"{name}: {error}") from None
    if type(converted) is int and converted > sys.maxsize and Count in alternatives(annotation):
        raise ValueError(f"{name} must be at most {sys.maxsize:,}, but got {value!r}.")
    # As `--run-dir "$OUT"` gives with OUT unset. It would pass for none, or for this directory.
    if type(converted) is str and not converted.strip() and takes_path(annotation):
        raise ValueError(f"{name} is empty. Give a path, or leave it out.")
    return converted


def takes_path(annotation: Any) -> bool:
    return any(get_origin(choice) is os.PathLike for choice in alternatives(annotation))


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the annotation alone."""
    is_union = get_origin(annotation) in (Union, types.UnionType)
    return get_args(annotation) if is_union else (annotation,)


class _MismatchError(Exception):
    pass


class _NamingError(Exception):
    pass


def _convert(value: Any, annotation: Any) -> Any:
    for alternative in alternatives(annotation):
        try:
            return _convert_to_one(value, alternative)
        except (_MismatchError, OverflowError):  # a whole number may be too large for a float
            continue
    raise _MismatchError


def _convert_to_one(value: Any, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        value = _convert(_built_by_name(value, annotation), arguments[0])
        fits = all(value in limit for limit in arguments[1:] if isinstance(limit, Range))
    elif origin is Literal:
        fits = any(type(value) is type(choice) and value == choice for choice in arguments)
    elif origin in (int, float):
        fits = isinstance(value, numbers.Real) and not isinstance(value, bool)
        fits = fits and (origin is float or float(value).is_integer())
        value = origin(value) if fits else value
    elif origin is Sequence or (origin is tuple and arguments[1:] == (...,)):
        fits = isinstance(value, Sequence) and not isinstance(value, str)
        value = tuple(_convert(item, arguments[0]) for item in value) if fits else value
    else:
        is_checkable = isinstance(origin, type) and not getattr(origin, "_is_protocol", False)
        fits = (
            origin in (Any, inspect.Parameter.empty)
            or not is_checkable
            or isinstance(value, origin)
        )
    if not fits:
        raise _MismatchError
    return value


def names_of(annotation: Any) -> Named | None:
    """The names that an option takes in place of an object, if it takes any."""
    marks = (mark for choice in alternatives(annotation) for mark in get_args(choice))
    return next((mark for mark in marks if isinstance(mark, Named)), None)


def _built_by_name(value: Any, annotation: Any) -> Any:
    try:
        return named.build(value) if (named := names_of(annotation)) else value
    except (TypeError, ValueError) as error:
        raise _NamingError(error) from None


def _describe(annotation: Any) -> str:
    if len(choices := alternatives(annotation)) > 1:
        return " or ".join(map(_describe, choices))
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return " ".join([_describe(arguments[0]), *map(str, arguments[1:])])
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin in (Sequence, tuple) and arguments:
        return f"a list in which each item is {_describe(arguments[0])}"
    words = {int: "a whole number", float: "a number", bool: "True or False", type(None): "None"}
    return words.get(origin) or f"of type {getattr(origin, '__name__', origin)}"
