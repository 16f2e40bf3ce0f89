"""Search spaces: the values that a study tries, and the file with the best of them."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from alfcore.experiments.setting import Setting
from alfcore.extras import require
from alfcore.options import options_of
from alfcore.options.checking import check_option, names_of, suggest
from alfcore.options.declared import Option
from alfcore.training import train
from alfcore.updates.schedules import SCHEDULES, Ramp

Space = dict[str, Any]
"""By option, a list of choices, or a table of `low`, `high` and perhaps `log`."""

_SHAPING_A_RUN = (
    "data",
    "offline_steps",
    "init_from",
    "catch_up_steps",
    "schedule_steps",
    "autocast",
    "actors",
    "max_lag",
    "epsilon_ladder",
)


def space_of(setting: Setting, fixed: Collection[str], changes: Mapping[str, Any]) -> Space:
    """The ranges that the algorithm declares for the options left open, with `changes` made."""
    declared: Space = {}
    for base in reversed(setting.kind.__mro__ if setting.kind else ()):
        declared |= vars(base).get("search_space", {})
    open_options = _known(setting).keys() - set(fixed)
    space = {name: each for name, each in declared.items() if name in open_options} | dict(changes)
    return require_space(setting, {name: each for name, each in space.items() if each != []})


def require_space(setting: Setting, space: Space) -> Space:
    known = _known(setting)
    if not space:
        raise ValueError("There is nothing to tune. Give a space, or fix fewer options.")
    for name, values in space.items():
        if name not in known:
            raise ValueError(
                f"The space names {name!r}, which is no option. {suggest(name, known)}"
            )
        for value in _extremes(name, values):
            check_option(name, value, known[name].annotation)
    return space


def suggested(trial: Any, space: Space) -> dict[str, Any]:
    """The value that an Optuna trial draws for each option."""
    values = {}
    for name, each in space.items():
        if not isinstance(each, Mapping):  # by position, as a choice may be a list
            values[name] = each[trial.suggest_categorical(name, range(len(each)))]
        elif isinstance(each["low"], int) and isinstance(each["high"], int):
            values[name] = trial.suggest_int(name, **each)
        else:
            values[name] = float(f"{trial.suggest_float(name, **each):.3g}")
            values[name] = min(max(values[name], each["low"]), each["high"])
    return values


def with_values(setting: Setting, values: Mapping[str, Any]) -> Setting:
    """A number for an option that has a schedule scales that, to start there."""
    known, changes = _known(setting), dict(values)
    for name, value in values.items():
        ramp = setting.options.get(name, known[name].default)
        if isinstance(ramp, Ramp) and ramp.start and isinstance(value, int | float):
            end = float(f"{ramp.end * value / ramp.start:.3g}")
            changes[name] = dataclasses.replace(ramp, start=value, end=end) if value else value
    return setting.with_options(**changes)


def as_toml(setting: Setting, heading: str) -> str:
    """The steps and the options that differ from their defaults, as `--config` takes them."""
    known, table, unwritten = _known(setting), {"steps": setting.of_run("steps")}, []
    known |= options_of(train)
    of_run = {name: setting.of_run(name) for name in _SHAPING_A_RUN}
    for name, value in (of_run | setting.env_options | setting.options).items():
        if name == "num_envs" or value != known[name].default:
            try:
                table[name] = _plain(value, known[name])
            except TypeError:
                unwritten.append(name)
    lines = [
        heading,
        *[f"A file cannot hold these, so give them again: {unwritten}"] * bool(unwritten),
    ]
    comments = "".join(f"# {' '.join(line.split())}\n" for line in lines)
    return comments + str(require("tomli_w", "tune").dumps(table))


def _known(setting: Setting) -> dict[str, Option]:
    groups = setting.known_options()
    known = groups["options"] | groups["env_options"]
    return {name: option for name, option in known.items() if name not in options_of(train)}


def _extremes(name: str, values: Any) -> Sequence[Any]:
    match values:
        case {"low": int() | float() as low, "high": int() | float() as high, **rest}:
            if low <= high and rest.keys() <= {"log"} and (low > 0 or not rest.get("log")):
                return low, high
        case [*choices]:
            return choices
    raise ValueError(
        f"The space of {name} must be a list of choices, or like {{low = 0.1, high = 1.0, log = "
        f"true}} with low at most high and for log above 0, but is {values!r}."
    )


def _plain(value: Any, option: Option) -> Any:
    named = names_of(option.annotation)
    for name, kind in (named.kinds if named else {}).items():
        if type(value) is kind:
            value = {"name": name} | {k: v for k, v in vars(value).items() if v is not None}
    for name, ramp in SCHEDULES.items():
        if type(value) is ramp:
            return f"{name}:{value.start}:{value.end}:{value.until}"
    match value:
        case None:
            return "none"
        case bool() | int() | float() | str():
            return value
        case os.PathLike():
            return os.fspath(value)
        case Mapping() if None not in value.values():
            return {key: _plain(item, option) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item, option) for item in value]
    raise TypeError(value)
