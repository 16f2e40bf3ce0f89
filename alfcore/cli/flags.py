"""Command-line flags, derived from declared options."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from alfcore.options import Option, alternatives, check_option, descriptions_of, options_of
from alfcore.updates import CosineSchedule, ExponentialSchedule, LinearSchedule, Schedule

_SCHEDULES = {
    "linear": LinearSchedule,
    "cosine": CosineSchedule,
    "exponential": ExponentialSchedule,
}
_WORDS = {"none": None, "true": True, "false": False}


class Omissible(NamedTuple):
    """A positional argument that may be left out, and is then empty."""

    kind: Any


def flag_group(
    owner: Callable[..., Any], omit: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
) -> Any:
    """A dataclass for tyro, with each option of `owner` that can be written as text."""
    descriptions, fields = descriptions_of(owner), []
    for name, option in options_of(owner).items():
        option = option._replace(default=(defaults or {}).get(name, option.default))
        if name not in omit and (kind := _flag_type(name, option)):
            field = dataclasses.field()
            if option.default is not inspect.Parameter.empty:
                field = dataclasses.field(default_factory=partial(copy.copy, option.default))
            described = Annotated[kind, tyro.conf.arg(help=descriptions.get(name, ""))]  # type: ignore[valid-type]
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
    text_read = _read(value, annotation) if isinstance(value, str) else value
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
    if Mapping[str, Any] in choices:
        metavar, read = "[KEY=VALUE ...]", _read_pairs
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
        str_from_instance=_write,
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
            forms.append("{" + ",".join(_SCHEDULES) + "}:START:END")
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
    if word.lower() in _WORDS and word.lower() in forms:
        return _WORDS[word.lower()]
    if "STR" in forms:
        return word
    kind, *numbers = word.split(":")
    if Schedule in alternatives(annotation) and kind in _SCHEDULES and 1 <= len(numbers) <= 3:
        return _SCHEDULES[kind](*map(float, numbers))
    for number in (int, float):
        try:
            return number(word)
        except ValueError:
            continue
    return word


def _read_pairs(words: list[str]) -> dict[str, Any]:
    """`g=9.8 size=[4,4] mode=human`: each value is JSON, or else text."""
    pairs = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"Expected KEY=VALUE, but got {word!r}.")
        try:
            pairs[key] = (
                _WORDS[text.lower()] if text in ("None", "True", "False") else json.loads(text)
            )
        except json.JSONDecodeError:
            pairs[key] = text
    return pairs


def _write(value: Any) -> list[str]:
    for name, kind in _SCHEDULES.items():
        if isinstance(value, kind):
            return [f"{name}:{value.start:g}:{value.end:g}"]
    if isinstance(value, Mapping):
        return [f"{key}={json.dumps(item, default=str)}" for key, item in value.items()]
    if isinstance(value, tuple | list):
        return list(map(str, value)) or ["none"]
    return [str(value).lower() if isinstance(value, bool | None) else str(value)]
