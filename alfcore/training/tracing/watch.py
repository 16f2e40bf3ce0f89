"""Tracing freezes Python values. This finds those that a step can read, and notices changes.

The search starts at the step and follows the names that its code mentions: attributes, globals
and closures, through every function so reached. It errs towards watching too much.
"""

import collections
import contextlib
import dis
import functools
import itertools
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from alfcore.training.tracing.backend import version_of
from alfcore.updates.schedules import Dial

_LIBRARIES = {"torch", "numpy", "tree", "gymnasium", *sys.stdlib_module_names}
_ALWAYS_CALLED = {"forward", "backward", "__call__", "__getitem__"}
_MISSING = object()


class _Place(NamedTuple):
    label: str
    read: Callable[[], Any]
    undo: Callable[[], Any]
    is_summary: bool = True
    """Whether `read` makes a new value to compare, or gives the very object that is held."""


class Watch:
    """The Python values that the functions and objects in `roots` can read, as they are now.

    With `tracing=True` it also watches what may change between calls but not during a trace: the
    global generators of numpy and `random`, and tensors that are no module's parameter or buffer.
    """

    def __init__(self, roots: Iterable[Any], *, tracing: bool = False) -> None:
        self._tracing = tracing
        roots, known = list(roots), 0
        self._mentions = {("", name) for name in _ALWAYS_CALLED}
        """Pairs of a class's name, or "" for any object, and an attribute that code reads."""
        while len(self._mentions) > known:  # new code brings new names, which reach new code
            known = len(self._mentions)
            self._places: list[_Place] = []
            self._seen: dict[int, Any] = {}
            queue = collections.deque((type(root).__name__, root) for root in roots)
            while queue:
                label, value = queue.popleft()
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    queue.extend(self._visit(label, value))
        if tracing:
            self._keep("numpy's global generator", np.random.get_state, np.random.set_state)
            self._keep("the generator of the random module", random.getstate, random.setstate)
        self._places.sort(key=lambda place: place.is_summary)
        self._reads = [place.read for place in self._places]
        self._values = list(map(operator.call, self._reads))
        self._held = sum(not place.is_summary for place in self._places)

    def changed(self) -> str | None:
        """The name of a value that is no longer what it was, if there is one."""
        # This runs before every compiled call, so the usual case stays out of Python's loops.
        now, held = list(map(operator.call, self._reads)), self._held
        if all(map(operator.is_, now[:held], self._values)) and now[held:] == self._values[held:]:
            return None
        return next((place.label for place in self._changed_places()), None)

    def undo(self) -> None:
        """Put back what has changed."""
        for place in list(self._changed_places()):
            place.undo()

    def _changed_places(self) -> Iterator[_Place]:
        for place, before in zip(self._places, self._values, strict=True):
            now = place.read()
            by_value = place.is_summary or isinstance(before, int | float | str)
            if now is not before and not (by_value and type(now) is type(before) and now == before):
                yield place

    def _visit(self, label: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Add the places that `value` has, and give what it refers to."""
        match value:
            case Tensor() if self._tracing and not value.requires_grad:
                undo = functools.partial(value.copy_, value.clone())
                self._places.append(_Place(label, functools.partial(version_of, value), undo))
            case Tensor() | Dial() | str() | bytes() | int() | float() | None:
                pass  # the graph reads tensors afresh
            case types.MethodType():
                yield from [
                    (type(value.__self__).__name__, value.__self__),
                    (label, value.__func__),
                ]
            case types.FunctionType():
                yield from self._visit_function(value)
            case functools.partial():
                yield label, (value.func, *value.args, *value.keywords.values())
            case property() | staticmethod() | classmethod():
                yield label, value.fget if isinstance(value, property) else value.__func__
            case dict():
                self._keep_items(label, value)
                for key in value:
                    yield self._keep_entry(f"{label}[{key!r}]", value, key)
            case list() | collections.deque() | set():
                self._keep_items(label, value)
                yield from ((f"{label}[{index}]", item) for index, item in enumerate(value))
            case tuple():
                yield from ((label, item) for item in value)
            case np.ndarray():
                if value.flags.writeable:
                    self._places.append(
                        _Place(
                            label, value.tobytes, functools.partial(np.copyto, value, value.copy())
                        )
                    )
            case np.random.Generator():
                bits = value.bit_generator
                self._keep(label, lambda: bits.state, functools.partial(setattr, bits, "state"))
            case np.random.RandomState():
                self._keep(label, value.get_state, value.set_state)
            case random.Random():
                self._keep(label, value.getstate, value.setstate)
            case _:
                yield from self._visit_object(label, value)

    def _visit_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        own, names = _names_in(function.__code__)
        # What a library's method reads from `self` says nothing about other classes.
        *_, owner, _ = "", *function.__qualname__.split(".")
        is_method = owner.isidentifier() and _package(function) in ("alfcore", *_LIBRARIES)
        self._mentions |= {(owner if is_method else "", name) for name in own}
        self._mentions |= {("", name) for name in names}
        if _package(function) in _LIBRARIES:
            if hasattr(function, "__wrapped__"):
                yield function.__name__, function.__wrapped__
            return
        for name in sorted(names & function.__globals__.keys()):
            if _package(function) == "alfcore":  # our own globals are constants
                if isinstance(found := function.__globals__[name], types.FunctionType):
                    yield name, found
            else:
                yield self._keep_entry(name, function.__globals__, name)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                read = functools.partial(getattr, cell, "cell_contents")
                yield self._keep_value(
                    name, read, functools.partial(setattr, cell, "cell_contents")
                )
        yield (
            function.__name__,
            (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()),
        )

    def _visit_object(self, label: str, value: Any) -> Iterator[tuple[str, Any]]:
        is_class, is_module = isinstance(value, type), isinstance(value, types.ModuleType)
        is_layer = isinstance(value, nn.Module | torch.optim.Optimizer)
        if _package(value) in _LIBRARIES and (is_class or is_module):
            return
        kinds = () if is_module else (value if is_class else type(value)).__mro__
        owners = {"", *(kind.__name__ for kind in kinds)}
        names = {name for owner, name in self._mentions if owner in owners}
        for kind in kinds:
            if kind is nn.Module or (_package(kind) in _LIBRARIES and not is_layer):
                continue
            for name in sorted(names & vars(kind).keys()):
                found = vars(kind)[name]
                if isinstance(found, types.MemberDescriptorType) and not is_class:
                    read = functools.partial(getattr, value, name, _MISSING)
                    yield self._keep_value(
                        f"{label}.{name}", read, functools.partial(setattr, value, name)
                    )
                elif callable(found) or hasattr(found, "__get__"):
                    yield name, found
                elif _package(kind) not in ("alfcore", *_LIBRARIES):
                    read = functools.partial(getattr, kind, name, _MISSING)
                    yield self._keep_value(
                        f"{kind.__name__}.{name}", read, functools.partial(setattr, kind, name)
                    )
        attributes = {} if is_class else getattr(value, "__dict__", {})
        present = names.intersection(attributes)

        def forget_new() -> None:
            for name in names.intersection(attributes) - present:
                del attributes[name]

        read_names = functools.partial(names.intersection, attributes)
        self._places.append(_Place(f"the attributes of {label}", read_names, forget_new))
        for name in sorted(present):
            if isinstance(value, nn.Module) and name in ("_parameters", "_buffers", "_modules"):
                continue
            yield self._keep_entry(f"{label}.{name}", attributes, name)
        if isinstance(value, nn.Module):
            for name, child in value._modules.items():
                self._keep_entry(f"{label}.{name}", value._modules, name)
                yield f"{label}.{name}", child
            for hooks in (value._forward_hooks, value._forward_pre_hooks):
                yield f"the hooks of {label}", hooks

    def _keep_entry(self, label: str, table: dict[Any, Any], key: Any) -> tuple[str, Any]:
        read = functools.partial(table.get, key, _MISSING)
        return self._keep_value(label, read, functools.partial(table.__setitem__, key))

    def _keep_value(
        self, label: str, read: Callable[[], Any], write: Callable[[Any], Any]
    ) -> tuple[str, Any]:
        value = read()
        self._places.append(_Place(label, read, functools.partial(write, value), is_summary=False))
        return label, value

    def _keep_items(self, label: str, container: Any) -> None:
        kept = container.copy()  # which also keeps the items alive, and so their ids unique

        def undo() -> None:
            container.clear()
            (container.update if hasattr(container, "update") else container.extend)(kept)

        self._places.append(_Place(label, lambda: list(map(id, container)), undo))

    def _keep(self, label: str, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        """Watch the state of a random generator."""
        self._places.append(
            _Place(label, lambda: pickle.dumps(get()), functools.partial(put, get()))
        )


def _package(value: Any) -> str:
    """The top-level package that defines a module, class or function, or an object's class."""
    if isinstance(value, types.ModuleType):
        name = value.__name__
    elif isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__", "")
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0]


@functools.cache
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The attributes that code reads from `self`, and all other names that it mentions.

    Its strings count too, as `getattr` may take them.
    """
    own: set[str] = set()
    others: set[str] = set()
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        value = instruction.argval
        if isinstance(value, types.CodeType):
            inner_own, inner_others = _names_in(value)
            own, others = own | inner_own, others | inner_others
        elif instruction.opcode in dis.hasname:
            is_own = before.argval == "self" and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
            (own if is_own else others).add(value)
        elif instruction.opcode in dis.hasconst:
            others |= {
                text for text in (value if type(value) is tuple else [value]) if type(text) is str
            }
    return own, others
