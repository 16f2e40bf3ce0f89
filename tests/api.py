"""The public API, read from the code.

`python -m tests.api` writes docs/reference.md, and adds what is new to the record in api.txt.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import io
import re
from inspect import Parameter
from pathlib import Path

from torch import nn

from alfcore import cli, resume
from alfcore.algorithms import Algorithm
from alfcore.algorithms.naming import is_algorithm
from alfcore.networks import Network
from alfcore.options import OptionGroup, options_of
from alfcore.options.declared import descriptions_of

RECORD = Path(__file__).with_name("api.txt")
PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# API reference

What this page lists, and the attributes that other pages name, keep working in later releases. All
else is internal. `help(name)` has shapes, examples and every argument with its text. Here an
algorithm or an option group lists only the options in which it differs from its bases.
`python -m tests.api` writes this page.
"""
PACKAGES = (
    "algorithms data distributions environments experiments models nest networks ops options search"
)
PACKAGES += " seeding specs steps storage testing testing.strategies training updates"
# The flags of the other algorithms follow from their options.
COMMANDS = ["train ppo", "train gail", "resume", "eval", "record", "play", "plot", "export"]
COMMANDS += ["compare", "tune ppo"]
# Other modules of the library call these, so they have no underscore. Users have no need of them.
INTERNAL = {
    "AlfEnvironment": "needs_seed next_seed continue_from",
    "Collector": "example",
    "ConnectFour": "landing",
    "Dataset": "__init__ is_game window_edges windows observed",
    "Hindsight": "relabel",
    "Learner": "wait_again learns_from_data",
    "Predictor": "of_windows",
    "Ring": "step_types observed prepare save load",
    "Rollout": "batches",
    "Run": "__init__ iterate record state_dict load_state_dict",
    "Sampler": "observed_later fit_window count",
    "SavedRun": "__init__ explaining",
    "Game": "__init__",
    "TicTacToe": "landing",
    "Transitions": "__init__",
    "WorldModel": "perceive",
}
# An algorithm's methods are those of its public bases, and these.
OWN_METHODS = {
    "DIAYN": "choose",
    "Agent": "experience_of",
    "SAC": "combine_critics log_temperature",
}


@functools.cache
def public():
    """By module, its names and their values."""
    modules = ["alfcore", *(f"alfcore.{package}" for package in PACKAGES.split())]
    loaded = map(importlib.import_module, modules)
    return {m.__name__: {name: getattr(m, name) for name in m.__all__} for m in loaded}


def is_ours(value):
    is_code = inspect.isclass(value) or inspect.isroutine(value)
    return is_code and value.__module__.startswith("alfcore")


def is_public(kind):
    return any(kind is value for names in public().values() for value in names.values())


def parameters(value):
    """Those of a call, with declared options in place of `**options`. `None` if there is none."""
    is_data = inspect.isclass(value) and issubclass(value, Exception | enum.Enum)
    is_built_for_users = "__init__" in INTERNAL.get(getattr(value, "__name__", ""), "")
    is_data = is_data or getattr(value, "_is_protocol", False) or is_option_group(value)
    if not is_ours(value) or is_data or is_built_for_users or inspect.isabstract(value):
        return None
    function = value.__init__ if has_initializer(value) else value
    if function is nn.Module.__init__:
        return []
    signature = inspect.signature(function)
    found = [p for p in signature.parameters.values() if p.name not in ("self", "cls")]
    rest = [p.annotation for p in found if p.kind is Parameter.VAR_KEYWORD]
    if value is resume:  # its options are those of train, but their defaults are the run's
        return found
    if is_algorithm(value) or (rest and hasattr(rest[0], "__metadata__")):
        found = [p for p in found if p.kind is not Parameter.VAR_KEYWORD]
        given = {"self", *(p.name for p in found)}
        found += [
            Parameter(name, Parameter.KEYWORD_ONLY, default=option.default)
            for name, option in options_of(value if is_algorithm(value) else function).items()
            if name not in given
        ]
    return found


def is_option_group(value):
    return inspect.isclass(value) and issubclass(value, OptionGroup) and not is_algorithm(value)


def has_initializer(value):
    return inspect.isclass(value) and value.__init__ is not object.__init__


def members(kind):
    """The methods and properties that a class adds to its public bases."""
    if not (inspect.isclass(kind) and is_ours(kind)):
        return {}
    if is_algorithm(kind):
        return {name: getattr(kind, name) for name in OWN_METHODS.get(kind.__name__, "").split()}
    bases = [base for base in kind.__mro__[1:] if not is_ours(base) or is_public(base)]
    inherited = {name for base in bases for name in dir(base)}
    if issubclass(kind, nn.Module) and Network not in bases and not issubclass(kind, Algorithm):
        inherited -= {"forward"} - {n for b in bases if is_ours(b) for n in vars(b)}
    hidden = inherited | set(INTERNAL.get(kind.__name__, "").split())
    names = [name for base in kind.__mro__ if base not in bases for name in vars(base)]
    return {
        name: value
        for name in names
        if name not in hidden and (name == "__call__" or not name.startswith("_"))
        if is_ours(value := getattr(kind, name, None))
        or isinstance(value, property | functools.cached_property | enum.Enum)
    }


def written(name, value, show_default):
    if (found := parameters(value)) is None:
        return name
    words = []
    for p in found:
        if p.kind is Parameter.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is Parameter.empty else "=" + show_default(p.default)
        words.append(stars + p.name + default)
    return f"{name}({', '.join(words)})"


def flags(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return sorted(set(re.findall(r"(?m)^\W{0,3}(--[a-z][\w-]*)", text.getvalue())))


def promises(inherited=False):
    """The lines of the record: each name with its parameters, and each command with its flags.

    With `inherited`, a class also has lines for the members of its public bases.
    """
    lines, seen = [], set()
    for module, values in public().items():
        for name, value in values.items():
            owners = filter(is_public, getattr(value, "__mro__", ())) if inherited else [value]
            names = [key for owner in owners for key in members(owner)]
            calls = {"": value} | {f".{key}": getattr(value, key) for key in names}
            if is_ours(value) and value in seen:  # a second name for it
                calls = {"": None}
            lines += [written(f"{module}.{name}{k}", v, lambda _: "") for k, v in calls.items()]
            seen |= {value} if is_ours(value) else set()
    for command in COMMANDS:
        given = (f"{flag}=" for flag in flags(*command.split()))
        lines.append(f"alfcore {command}(*, {', '.join(given)})")
    return lines


def broken(recorded, current):
    """The recorded lines on which a program could rely, and that no longer hold."""

    def parsed(line):
        name, _, inside = line.rstrip(")").partition("(")
        words = inside.split(", ") if inside else []
        end = next((i for i, word in enumerate(words) if word[0] == "*"), len(words))
        return name, [word.rstrip("=") for word in words[:end]], set(words) - {"*"}

    now = {name: rest for name, *rest in map(parsed, current)}

    def holds(name, positions, words):
        if name not in now:
            return False
        now_positions, now_words = now[name]
        is_taken = all(word in now_words or f"{word}=" in now_words for word in words)
        is_enough = all(word[-1] == "=" or word[0] == "*" for word in now_words - words)
        return is_taken and is_enough and now_positions[: len(positions)] == positions

    return [line for line in recorded if not holds(*parsed(line))]


def shown(default):
    if isinstance(default, float):
        return repr(float(f"{default:.4g}") if default < 1e4 else default)
    if callable(default) and not dataclasses.is_dataclass(default):
        return getattr(default, "__name__", "...").replace("<lambda>", "...")
    return re.sub(r"\w+=", "", repr(default).replace("mappingproxy({})", "{}"))


def summary(value):
    """The first paragraph of its own docstring."""
    is_own = is_ours(value) or isinstance(value, property | functools.cached_property)
    text = inspect.cleandoc(value.__doc__ or "") if is_own else ""
    return " ".join(text.partition("\n\n")[0].split())


def public_bases(value):
    """Its nearest public ones."""
    bases = [base for base in getattr(value, "__mro__", ())[1:] if is_public(base)]
    return [b for b in bases if not any(issubclass(other, b) for other in set(bases) - {b})]


def entry(name, value):
    call = written(name, value, shown)
    if is_algorithm(value):
        call = f"{name}(observation_spec, action_spec, **options)"
    bases = " and ".join(f"`{base.__name__}`" for base in public_bases(value))
    line = f"`{call}`" + (f", a kind of {bases}" if bases else "")
    return ". ".join(filter(None, [line, summary(value)]))


def options(value):
    """The default and the description of each option of an algorithm, a base or an option group."""
    if not (inspect.isclass(value) and issubclass(value, Algorithm | OptionGroup)):
        return {}
    texts = descriptions_of(value)
    return {
        name: (shown(option.default), texts[name]) for name, option in options_of(value).items()
    }


def option_lines(value):
    """The options that it adds, changes or omits."""
    own, inherited = options(value), {}
    for base in reversed(public_bases(value)):
        inherited |= options(base)
    texts = {name: text for name, (_, text) in inherited.items()}
    changed = {name: pair for name, pair in own.items() if pair != inherited.get(name)}
    lines = [
        f"`{n}={value}`. {text}" for n, (value, text) in changed.items() if text != texts.get(n)
    ]
    defaults = [f"`{n}={value}`" for n, (value, text) in changed.items() if text == texts.get(n)]
    omitted = [f"`{name}`" for name in inherited if name not in own]
    lines += [f"Other defaults: {', '.join(defaults)}."] * bool(defaults)
    return lines + [f"Without: {', '.join(omitted)}."] * bool(omitted)


def page():
    lines, seen = [INTRODUCTION.rstrip()], set()
    for module, names in public().items():
        lines += ["", f"## {module}", ""]
        again = [name for name, value in names.items() if is_ours(value) and value in seen]
        lines += [f"As above: `{'`, `'.join(again)}`.", ""] * bool(again)
        for name in sorted(names.keys() - again, key=lambda name: place(name, names[name])):
            value = names[name]
            lines.append(f"- {entry(name, value)}")
            lines += [f"  - {line}" for line in option_lines(value)]
            lines += [f"  - {entry(*member)}" for member in members(value).items()]
            seen |= set(filter(is_ours, [value]))
    return "\n".join([*lines, ""])


def place(name, value):
    """First the algorithms, each after its bases; then the option groups; then the rest by name."""
    if not options(value):
        return [2, name.lower(), name]
    if not issubclass(value, Algorithm):
        return [1, name]
    return [0, *(base.__name__ for base in reversed(value.__mro__) if issubclass(base, Algorithm))]


if __name__ == "__main__":
    current = promises()
    if lost := broken(RECORD.read_text().splitlines(), promises(inherited=True)):
        raise SystemExit("\n".join(["Programs may rely on these:", *lost]))
    RECORD.write_text("\n".join([*current, ""]))
    PAGE.write_text(page())
