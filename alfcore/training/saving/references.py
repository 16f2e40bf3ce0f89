"""Options as JSON: classes and functions by name. Reading them imports only what is allowed."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from alfcore.data import Hindsight
from alfcore.environments import AlfEnvironment
from alfcore.environments.naming import import_object
from alfcore.networks import ValueHead
from alfcore.networks.backbones import BuiltInBackbone
from alfcore.options.checking import P, R
from alfcore.search import ActionOptimizer, Selection
from alfcore.storage.plain import array_from, from_json, is_plain_array, to_json
from alfcore.updates.schedules import Ramp

# A file may name these kinds of class from these packages. Anything else, even a function of
# theirs, could be made to import or run something more.
_TRUSTED_PACKAGES = ("alfcore.", "gymnasium.", "torch.nn.modules.", "torch.optim.")
_TRUSTED_KINDS = (
    nn.Module,
    torch.optim.Optimizer,
    gymnasium.Env,
    AlfEnvironment,
    Ramp,
    Hindsight,
    Selection,
    ActionOptimizer,
    BuiltInBackbone,
    ValueHead,
)


class NeedsCodeError(ValueError):
    """A saved run cannot be built without code from outside alfcore and Gymnasium."""

    def __init__(self, message: str, is_importable: bool, argument: str = "") -> None:
        super().__init__(message)
        self.is_importable, self.argument = is_importable, argument
        """Whether `allow_import` would do, and the argument that can stand in for the file."""


def offering_remedy(function: Callable[P, R]) -> Callable[P, R]:
    """Let a `NeedsCodeError` show the call of `function` that would work."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except NeedsCodeError as error:
            given = [*map(_literal, args), *(f"{k}={_literal(v, k)}" for k, v in kwargs.items())]
            start, name = f"{function.__name__}({', '.join(given)}", error.argument
            error.__notes__ = [f"Build it yourself, and call: {start}, {name}={name})"]
            if error.is_importable:
                error.__notes__.insert(0, f"If you trust it, call: {start}, allow_import=True)")
            raise

    return wrapper


def _literal(value: Any, name: str = "...") -> str:
    value = str(value) if isinstance(value, os.PathLike) else value
    return repr(value) if isinstance(value, str | int | float | None) else name


def describe(value: Any) -> Any:
    """`value` as JSON data. What has no name to import it by becomes `{"$object": label}`."""
    return to_json(value, _describe)


def rebuild(document: Any, allow_import: bool) -> Any:
    """The inverse of `describe`, or a `NeedsCodeError`."""

    def read(tag: str, content: Any) -> Any:
        match tag, content:
            case "$import", str(name):
                return import_trusted(name, allow_import)
            case "$partial", [function, list(arguments), dict(keywords)]:
                return functools.partial(function, *arguments, **keywords)
            case "$dataclass", [type() as kind, dict(fields)] if dataclasses.is_dataclass(kind):
                return kind(**fields)
            case "$array", [str(data), str(dtype), list(shape)]:
                return array_from(bytes.fromhex(data), dtype, shape)
            case "$path", str(text):
                return Path(text)
            case "$object", str(label):
                raise NeedsCodeError(f"it was built with {label}, which no file can hold", False)
        raise ValueError(f"The saved config holds {tag}: {content!r:.100}, which has no meaning.")

    return from_json(document, read)


def import_trusted(name: str, allow_import: bool) -> Any:
    """The object that "module:name" refers to, if it is trusted or the caller allows it."""
    if allow_import:
        return import_object(name)
    module, _, attribute = name.partition(":")
    if f"{module}.".startswith(_TRUSTED_PACKAGES) and "._" not in module and "." not in attribute:
        found = import_object(name)
        is_kind = isinstance(found, type) and issubclass(found, _TRUSTED_KINDS)
        is_ours = is_kind and found.__module__.startswith(_TRUSTED_PACKAGES)
        if is_ours and not issubclass(found, gymnasium.wrappers.RecordVideo):  # which writes files
            return found
    raise NeedsCodeError(f"it names {name!r}, and importing that runs its code", True)


def _describe(value: Any, _: str) -> Any:
    if isinstance(value, os.PathLike):
        return {"$path": os.fspath(value)}
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, functools.partial):
        return {"$partial": describe([value.func, list(value.args), value.keywords])}
    if is_plain_array(value):
        return {"$array": [np.asarray(value).tobytes().hex(), value.dtype.str, list(value.shape)]}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {"$dataclass": describe([type(value), {n: getattr(value, n) for n in names}])}
    if not hasattr(value, "__qualname__"):
        return {"$object": f"a {type(value).__name__} object"}
    module, path = getattr(value, "__module__", None) or "", value.__qualname__
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    package = ".".join(module.split(".")[:2])
    if package.startswith("alfcore.") and getattr(sys.modules[package], path, None) is value:
        module = package  # the public name outlasts the file that defines it
    is_importable = found is value and module != "__main__"
    return {"$import" if is_importable else "$object": f"{module}:{path}"}
