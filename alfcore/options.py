"""Options are declared once, as annotated names; checks and command-line help derive from that.

A class declares an option as an annotated attribute with a default and a docstring under it.
A function declares one as a parameter, described under `Args:` in its docstring, and takes on
those of a class with `**options: Annotated[Any, TheClass]`.
"""

import ast
import difflib
import functools
import inspect
import itertools
import math
import numbers
import sys
import textwrap
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    ParamSpec,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

__all__ = ["Count", "Fraction", "NonNegative", "Positive", "Range", "Whole"]

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Range:
    """The finite numbers that an option takes, as in `Annotated[float, Range(0, 1)]`."""

    low: float
    high: float = math.inf
    excludes_low: bool = False

    def __contains__(self, value: float) -> bool:
        is_excluded = not math.isfinite(value) or (self.excludes_low and value == self.low)
        return self.low <= value <= self.high and not is_excluded

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"from {'above ' * self.excludes_low}{self.low} to {self.high}"
        return f"above {self.low}" if self.excludes_low else f"of at least {self.low}"


Whole = Annotated[int, Range(0)]
Count = Annotated[int, Range(1)]
Positive = Annotated[float, Range(0, excludes_low=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]


class Option(NamedTuple):
    annotation: Any
    default: Any
    """`inspect.Parameter.empty` if the option is required."""


def options_of(owner: Callable[..., Any]) -> dict[str, Option]:
    """The options that a class (with its bases) or a function declares."""
    options: dict[str, Option] = {}
    if not isinstance(owner, type):
        for name, parameter in inspect.signature(owner, eval_str=True).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                options |= options_of(get_args(parameter.annotation)[1])
            else:
                options[name] = Option(parameter.annotation, parameter.default)
        return options
    for base in _declaring_bases(owner):
        for name, annotation in inspect.get_annotations(base, eval_str=True).items():
            is_constant = ClassVar in (annotation, get_origin(annotation))
            if name in vars(base) and not name.startswith("_") and not is_constant:
                default = getattr(owner, name)
                # A descriptor stands in for its option: it knows what it accepts.
                options[name] = getattr(default, "option", Option(annotation, default))
    omitted = getattr(owner, "omitted_options", ())
    return {name: option for name, option in options.items() if name not in omitted}


def descriptions_of(owner: Callable[..., Any]) -> dict[str, str]:
    """What the source says about each option of a class or function."""
    descriptions: dict[str, str] = {}
    if not isinstance(owner, type):
        import docstring_parser

        for parameter in inspect.signature(owner, eval_str=True).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                descriptions |= descriptions_of(get_args(parameter.annotation)[1])
        for entry in docstring_parser.parse(owner.__doc__ or "").params:
            descriptions[entry.arg_name] = " ".join((entry.description or "").split())
        return descriptions
    for base in _declaring_bases(owner):
        try:
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        except (OSError, TypeError):  # typed at a prompt
            continue
        for pair in itertools.pairwise(getattr(definition, "body", [])):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                    descriptions[name] = " ".join(text.split())
    return descriptions


def _declaring_bases(owner: type) -> list[type]:
    return [
        base
        for base in reversed(owner.__mro__)
        if base is not object and not base.__module__.startswith("torch.")
    ]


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
    if close := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}."


def check_option(name: str, value: Any, annotation: Any) -> Any:
    """`value` in the annotated type (`1e5` as a count, a list as a tuple), or an error."""
    try:
        converted = _convert(value, annotation)
    except _MismatchError:
        raise ValueError(f"{name} must be {_describe(annotation)}, but got {value!r}.") from None
    if type(converted) is int and converted > sys.maxsize and Count in alternatives(annotation):
        raise ValueError(f"{name} must be at most {sys.maxsize:,}, but got {value!r}.")
    return converted


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the annotation alone."""
    is_union = get_origin(annotation) in (Union, types.UnionType)
    return get_args(annotation) if is_union else (annotation,)


class _MismatchError(Exception):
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
        value = _convert(value, arguments[0])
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
