"""Which options a class or a function declares, and what its source says about them."""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Callable
from collections.abc import Set as AbstractSet
from typing import Any, ClassVar, NamedTuple, get_args, get_origin

from typing_extensions import dataclass_transform


@dataclass_transform(eq_default=False, kw_only_default=True)
class OptionGroup:
    """The base of a class that only declares options, so that several algorithms can share them.

    List a group before the algorithm's base class, as in `class Mine(WindowOptions, Neural)`.
    """


class Option(NamedTuple):
    annotation: Any
    default: Any
    """`inspect.Parameter.empty` if the option is required."""


def options_of(owner: Callable[..., Any]) -> dict[str, Option]:
    """The options that an algorithm's class takes, each with its `annotation` and its `default`."""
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
                if is_method(default, name):
                    continue
                # A descriptor stands in for its option: it knows what it accepts.
                options[name] = getattr(default, "option", Option(annotation, default))
    omitted = omitted_by(owner)
    return {name: option for name, option in options.items() if name not in omitted}


def is_method(attribute: Any, name: str) -> bool:
    """Whether a class defines `name` by `def`, so that it is no option there."""
    is_named_so = getattr(attribute, "__qualname__", "").endswith(f".{name}")
    is_in_class = "<locals>" not in getattr(attribute, "__qualname__", "").split(".")[-2:]
    return isinstance(attribute, property) or (is_named_so and is_in_class)


class Omitted(set[str]):
    """A class's `omitted_options`, which remember the names that a subclass subtracts from them."""

    restored: AbstractSet[Any] = frozenset()

    def __sub__(self, names: AbstractSet[Any]) -> "Omitted":
        rest = Omitted(set(self) - names)
        rest.restored = self.restored | names
        return rest


def omitted_by(owner: type) -> set[str]:
    """The `omitted_options` of a class and its bases, less those that a subclass brings back."""
    omitted: set[str] = set()
    for base in _declaring_bases(owner):
        own = vars(base).get("omitted_options", ())
        omitted -= {*inspect.get_annotations(base), *getattr(own, "restored", ())}
        omitted |= set(own)
    return omitted


def shared_options(owner: type) -> set[str]:
    """The names that a class or its bases declare, and those of every option group."""
    owners = [*owner.__mro__, *_subclasses(OptionGroup)]
    return {name for each in owners for name in inspect.get_annotations(each)}


def _subclasses(owner: type) -> list[type]:
    children: list[type] = owner.__subclasses__()
    return [kind for child in children for kind in (child, *_subclasses(child))]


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
