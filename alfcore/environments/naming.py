"""What an id or "module:name" refers to."""

import importlib
import re
from typing import Any

import gymnasium

from alfcore import nest
from alfcore.environments.builtin.boards import ConnectFour, TicTacToe
from alfcore.environments.builtin.classic import CartPole, Pendulum
from alfcore.environments.builtin.games import OpenSpiel
from alfcore.environments.builtin.harvest import Harvest
from alfcore.environments.functional import FunctionalEnvironment
from alfcore.options.checking import suggest

BUILT_IN: dict[str, type[FunctionalEnvironment]] = {
    f"alfcore/{kind.__name__}": kind
    for kind in (CartPole, Pendulum, TicTacToe, ConnectFour, OpenSpiel, Harvest)
}


def built_in(name: str) -> type[FunctionalEnvironment]:
    """The class behind one of our ids."""
    if name not in BUILT_IN:
        raise ValueError(f"There is no environment {name!r}. {suggest(name, BUILT_IN)}")
    return BUILT_IN[name]


def names_factory(text: str) -> bool:
    """Tell "module:factory" from an id, which Gymnasium also lets start with "module:"."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", text):
        return False
    module, _, name = text.partition(":")
    is_attribute = hasattr(_import_module(module), name.partition(".")[0])
    return is_attribute or all(spec.name != name for spec in gymnasium.registry.values())


def import_object(text: str) -> Any:
    """The object that "module:name" refers to."""
    module, _, path = text.partition(":")
    if not module or not path:
        raise ValueError(f'Expected "module:name", but got {text!r}.')
    found: Any = _import_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            public = (known for known in dir(found) if not known.startswith("_"))
            raise ValueError(f"Cannot find {text!r}. {suggest(name, public)}")
        found = getattr(found, name)
    return found


def _import_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if name.endswith(".py"):
            error.add_note("Name the module as an import would, without .py.")
        raise


def registered_specs(env: Any) -> list[gymnasium.envs.registration.EnvSpec]:
    """Those of the ids in `env`, for another process. The caller's script may have added them."""
    ids = [source for source in nest.flatten(env) if isinstance(source, str)]
    return [gymnasium.registry[name] for name in ids if name in gymnasium.registry]
