"""Command-line flags, derived from declared options."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from alfcore.cli.values import WORDS, read_pairs, read_wrapper
from alfcore.environments.naming import import_object
from alfcore.options import Named, NonNegative, options_of
from alfcore.options.checking import alternatives, check_option, names_of
from alfcore.options.declared import Option, descriptions_of
from alfcore.updates.schedules import SCHEDULES, Schedule

_WRAPPER = str | Callable[..., Any]


class Omissible(NamedTuple):
    """A positional argument that may be left out, and is then empty."""

    kind: Any


def flag_group(
    owner: Callable[..., Any],
    omit: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
    chosen: Collection[str] = (),
) -> Any:
    """A dataclass for tyro, with each option of `owner` that can be written as text.

    For the `chosen` options, the help says that `auto` decides, and shows no default.
    """
    descriptions, fields = descriptions_of(owner), []
    for name, option in options_of(owner).items():
        option = option._replace(default=(defaults or {}).get(name, option.default))
        if name not in omit and (kind := _flag_type(name, option)):
            field = dataclasses.field()
            if option.default is not inspect.Parameter.empty:
                field = dataclasses.field(default_factory=partial(copy.copy, option.default))
            hint = "(default: chosen for the task)" if name in chosen else None
            text = tyro.conf.arg(help=descriptions.get(name, ""), help_behavior_hint=hint)
            described = Annotated[kind, text]  # type: ignore[valid-type]
            fields.append((name, described, field))
    return dataclasses.make_dataclass(
        owner.__name__, fields, kw_only=True, namespace={"__doc__": " "}
    )


def parse(program: str, description: str | None, arguments: Sequence[str], **parts: Any) -> Any:
    """Parse the arguments into `parts`: positional ones, and groups of flags."""
    _refuse_repeats(arguments)
    groups = [part for part in parts.values() if dataclasses.is_dataclass(part)]
    names = [field.name for group in groups for field in dataclasses.fields(group)]
    if taken := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Rename the options {sorted(taken)}: the command has those flags.")
    fields: list[Any] = [
        (name, part.kind, "") if isinstance(part, Omissible) else (name, part)
        for name, part in parts.items()
    ]
    return tyro.cli(
        dataclasses.make_dataclass("Command", fields, kw_only=True),
        args=list(arguments),
        prog=f"alfcore {program}",
        description=inspect.cleandoc(description or "").partition("\n\n")[0],
        config=(tyro.conf.OmitArgPrefixes,),
    )


def positional(metavar: str, help: str, kind: Any = str) -> Any:
    return Annotated[kind, tyro.conf.Positional, tyro.conf.arg(metavar=metavar, help=help)]


def given_flags(arguments: Sequence[str]) -> list[str]:
    """The names of the options that the arguments set."""
    flags = [word.partition("=")[0] for word in arguments if word.startswith("--")]
    return [flag[2:].replace("-", "_").removeprefix("no_") for flag in flags]


def read_value(name: str, value: Any, annotation: Any) -> Any:
    """An option's value from a file, in which text means what it does in a flag."""
    try:
        if annotation == Sequence[_WRAPPER] and isinstance(value, list):
            value = list(map(read_wrapper, value))
        text_read = _read(value, annotation) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return check_option(name, text_read, annotation)


def _refuse_repeats(arguments: Sequence[str]) -> None:
    """The parser would keep the last use of a flag, and drop the others' values in silence."""
    names = given_flags(arguments)
    if repeated := next((name for name in names if names.count(name) > 1), None):
        flag = f"--{repeated.replace('_', '-')}"
        raise ValueError(f"{flag} is given twice. Give it once, with all its values after it.")


def _flag_type(name: str, option: Option) -> Any:
    if option.annotation is bool:
        return bool
    choices = alternatives(option.annotation)
    lists = [get_args(choice)[0] for choice in choices if get_origin(choice) in (Sequence, tuple)]
    nargs: Literal[1, "*"] = "*"
    read: Callable[[list[str]], Any]
    write: Callable[[Any], list[str]] = _write
    if named := names_of(option.annotation):
        metavar = f"{{{','.join(named.kinds)},module:name}} [KEY=VALUE ...]"
        read, write = _read_named, partial(_write_named, named)
        if len(named.kinds) == 1:
            metavar, read = "[KEY=VALUE ...]", partial(_read_only_kind, next(iter(named.kinds)))
    elif Mapping[str, Any] in choices or Mapping[str, NonNegative] in choices:
        words = _forms(option.annotation)
        metavar = "|".join([*(word for word in words if word != "none"), "[KEY=VALUE ...]"])
        read = lambda given: given[0] if " ".join(given) in words else read_pairs(given)  # noqa: E731
    elif lists == [_WRAPPER]:
        metavar = "[module:Wrapper[(KEY=VALUE,...)] ...]"
        read = lambda words: list(map(read_wrapper, words))  # noqa: E731
    elif lists and (forms := _forms(lists[0])):
        metavar, read = (
            f"[{'|'.join(forms)} ...]",
            lambda words: [_read(w, lists[0]) for w in words],
        )
    elif (forms := _forms(option.annotation)) and forms != ["none"]:
        nargs, metavar, read = 1, "|".join(forms), lambda words: _read(words[0], option.annotation)
    else:
        return None

    def from_words(words: list[str]) -> Any:
        if nargs == "*" and words == ["none"]:
            return None if type(None) in choices else ()
        return check_option(name, read(words), option.annotation)

    spec = PrimitiveConstructorSpec(
        nargs,
        metavar,
        instance_from_str=from_words,
        is_instance=lambda _: True,
        str_from_instance=write,
    )
    return Annotated[object, spec]


def _forms(annotation: Any) -> list[str]:
    """How the values of a type are written, as the help shows it."""
    forms = []
    for choice in alternatives(annotation):
        if get_origin(choice) is Annotated:
            forms += _forms(get_args(choice)[0])
        elif get_origin(choice) is Literal:
            forms += map(str, get_args(choice))
        elif choice == Schedule:
            forms.append("{" + ",".join(SCHEDULES) + "}:START:END")
        else:
            known = {
                int: ["INT"],
                float: ["FLOAT"],
                str: ["STR"],
                bool: ["true", "false"],
                type(None): ["none"],
            }
            forms += known.get(choice, [])
    return forms


def _read(word: str, annotation: Any) -> Any:
    forms = _forms(annotation)
    if word.lower() in WORDS and word.lower() in forms:
        return WORDS[word.lower()]
    if names_of(annotation):
        return _read_named(word.split())
    if "STR" in forms:
        return word
    kind, *numbers = word.split(":")
    if Schedule in alternatives(annotation) and kind in SCHEDULES and 1 <= len(numbers) <= 3:
        return SCHEDULES[kind](*map(float, numbers))
    for number in (int, float):
        try:
            return number(word)
        except ValueError:
            continue
    return word


def _read_named(words: list[str]) -> Any:
    """`mlp norm=layer`, or `module:name` for a function or a class of one's own."""
    name, *pairs = words or [""]
    settings = read_pairs(pairs)
    if ":" not in name:
        return settings | {"name": name}
    found = import_object(name)
    if dataclasses.is_dataclass(found) and isinstance(found, type):
        return found(**settings)
    return partial(found, **settings) if settings else found


def _read_only_kind(name: str, words: list[str]) -> Any:
    """Where an option knows one name, it may be left out, as in `--hindsight share=0.5`."""
    return _read_named(words if words and "=" not in words[0] else [name, *words])


def _write_named(named: Named, value: Any) -> list[str]:
    for name, kind in named.kinds.items():
        if type(value) is kind:
            return [name, *_write({k: v for k, v in vars(value).items() if v is not None})]
    return _write(value)


def _write(value: Any) -> list[str]:
    for name, kind in SCHEDULES.items():
        if isinstance(value, kind):
            return [f"{name}:{value.start:g}:{value.end:g}"]
    if isinstance(value, Mapping):
        return [f"{key}={json.dumps(item, default=str)}" for key, item in value.items()]
    if isinstance(value, tuple | list):
        return list(map(str, value)) or ["none"]
    return [str(value).lower() if isinstance(value, bool | None) else str(value)]
