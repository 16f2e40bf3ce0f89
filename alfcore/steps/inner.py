"""How an eager step reaches the compiled forms of its pure parts, which it must not own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from alfcore.steps.experience import Function

_forms: ContextVar[Mapping[Any, Any]] = ContextVar("compiled_forms")


def compiled_form(method: Function) -> Function:
    """Return the compiled form of one of an algorithm's `inner_steps` while a compiled run acts.

    Anywhere else, as in evaluation, it returns the method itself.
    """
    return _forms.get({}).get(method, method)  # type: ignore[no-any-return]


@contextmanager
def offering(forms: Mapping[Callable[..., Any], Callable[..., Any]]) -> Iterator[None]:
    """Inside the block, `compiled_form` gives these for their methods."""
    token = _forms.set(forms)
    try:
        yield
    finally:
        _forms.reset(token)
