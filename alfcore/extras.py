"""Optional dependencies, imported where they are used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import a module that the extra `alfcore[extra]` installs, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name or module}. Install it with: pip install 'alfcore[{extra}]'"
        ) from None
