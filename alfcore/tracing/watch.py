"""Tracing freezes Python values. This finds those that a step can read, and notices changes.

The search starts at the step and follows the names that its code mentions: attributes, globals
and closures, through every function so reached. It errs towards watching too much.
"""

import collections
import contextlib
import dis
import functools
import itertools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from alfcore.tracing import places
from alfcore.tracing.places import Place
from alfcore.updates.schedules import Dial

_LIBRARIES = {"torch", "numpy", "tree", "gymnasium", *sys.stdlib_module_names}
_ALWAYS_CALLED = {"forward", "backward", "__call__", "__getitem__"}

_Finds: TypeAlias = Iterator[Place | tuple[str, Any]]
"""Places to watch, and labelled values to search on from."""


class Watch:
    """The Python values that the functions and objects in `roots` can read, as they are now.

    With `tracing=True` it also watches what may change between calls but not during a trace: the
    global generators of numpy and `random`, and tensors that are no module's parameter or buffer.
    """

    def __init__(self, roots: Iterable[Any], *, tracing: bool = False) -> None:
        found = _Search(tracing).from_roots(list(roots))
        if tracing:
            found += [
                places.generator(
                    "numpy's global generator", np.random.get_state, np.random.set_state
                ),
                places.generator("the random module's generator", random.getstate, random.setstate),
            ]
        self._places = sorted(found, key=lambda place: place.is_summary)
        self._values = [place.read() for place in self._places]
        containers = {id(place.container): place.container for place in self._places}
        self._glance_at([container for container in containers.values() if container is not None])

    def changed(self) -> str | None:
        """The name of a value that is no longer what it was, if there is one."""
        # This runs often, so the usual case is one comparison of whole containers.
        is_as_before = _are_equal(self._containers, self._copies)
        if is_as_before and not any(place.differs_from(old) for place, old in self._loose):
            return None
        if changed := self._changed_places():
            return changed[0].label
        pairs = zip(self._containers, self._copies, strict=True)
        self._glance_at([container for container, copy in pairs if _are_equal(container, copy)])
        return None

    def undo(self) -> None:
        """Put back what has changed."""
        for place in self._changed_places():
            place.undo()

    def _glance_at(self, containers: list[Any]) -> None:
        """Compare these as wholes from now on, and the places outside them one by one."""
        self._containers, self._copies = containers, [each.copy() for each in containers]
        covered, pairs = set(map(id, containers)), zip(self._places, self._values, strict=True)
        self._loose = [(place, old) for place, old in pairs if id(place.container) not in covered]

    def _changed_places(self) -> list[Place]:
        pairs = zip(self._places, self._values, strict=True)
        return [place for place, before in pairs if place.differs_from(before)]


def may_run_users_code(roots: Iterable[Any]) -> bool:
    """Whether the roots can reach a function of the user's, other than a layer's `forward`."""
    search = _Search(includes_tensors=False)
    search.from_roots(list(roots))
    return bool(search.users_functions - _ALWAYS_CALLED)


def _are_equal(one: Any, other: Any) -> bool:
    """Items that are the same object count as equal unseen. Others, such as arrays, may object."""
    try:
        return bool(one == other)
    except Exception:
        return False


class _Search:
    def __init__(self, includes_tensors: bool) -> None:
        self._includes_tensors = includes_tensors
        self._mentions = collections.defaultdict(set, {"": set(_ALWAYS_CALLED)})
        """By a class's name, or "" for any object, the attributes that code reads."""
        self.users_functions: set[str] = set()

    def from_roots(self, roots: list[Any]) -> list[Place]:
        known, found, seen = self._count_mentions(), [], {}
        queue = collections.deque((type(root).__name__, root) for root in roots)
        while queue:
            label, value = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value  # kept, so that no other object takes its id
            for find in self._visit(label, value):
                if not isinstance(find, Place):
                    queue.append(find)
                    continue
                found.append(find)
                if not find.is_summary:
                    queue.append((find.label, find.read()))
        # New code has brought new names, which may reach more of what was visited before.
        return self.from_roots(roots) if self._count_mentions() > known else found

    def _count_mentions(self) -> int:
        return sum(map(len, self._mentions.values()))

    def _visit(self, label: str, value: Any) -> _Finds:
        match value:
            case Tensor() if self._includes_tensors and not value.requires_grad:
                yield places.tensor(label, value)
            case Tensor() | Dial() | str() | bytes() | int() | float() | None:
                pass  # a graph reads tensors afresh, and the others cannot change
            case types.MethodType():
                yield type(value.__self__).__name__, value.__self__
                yield label, value.__func__
            case types.FunctionType():
                yield from self._visit_function(value)
            case functools.partial():
                yield label, (value.func, *value.args, *value.keywords.values())
            case property() | staticmethod() | classmethod():
                yield label, value.fget if isinstance(value, property) else value.__func__
            case dict():
                yield places.items(label, value)
                yield from (places.entry(f"{label}[{key!r}]", value, key) for key in value)
            case list() | collections.deque() | set():
                yield places.items(label, value)
                yield from ((f"{label}[{index}]", item) for index, item in enumerate(value))
            case tuple():
                yield from ((label, item) for item in value)
            case np.ndarray():
                yield from [places.array(label, value)] if value.flags.writeable else []
            case np.random.Generator():
                bits = value.bit_generator
                set_state = functools.partial(setattr, bits, "state")
                yield places.generator(label, lambda: bits.state, set_state)
            case np.random.RandomState():
                yield places.generator(label, value.get_state, value.set_state)
            case random.Random():
                yield places.generator(label, value.getstate, value.setstate)
            case type() | types.ModuleType() if _package(value) in _LIBRARIES:
                pass
            case _:
                yield from self._visit_object(label, value)

    def _visit_function(self, function: types.FunctionType) -> _Finds:
        code, package = function.__code__, _package(function)
        own, names = _names_in(code)
        # What a library's method reads from `self` says nothing about other classes.
        *_, owner, _ = "", *function.__qualname__.split(".")
        is_method = owner.isidentifier() and package in ("alfcore", *_LIBRARIES)
        self._mentions[owner if is_method else ""] |= own
        self._mentions[""] |= names
        if package not in ("alfcore", *_LIBRARIES):
            self.users_functions.add(function.__name__)
        if package in _LIBRARIES:
            yield function.__name__, getattr(function, "__wrapped__", None)
            return
        for name in sorted(names & function.__globals__.keys()):
            if package != "alfcore":  # whose own globals are constants
                yield places.entry(name, function.__globals__, name)
            elif isinstance(helper := function.__globals__[name], types.FunctionType):
                yield name, helper
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                yield places.attribute(name, cell, "cell_contents")
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        yield function.__name__, defaults

    def _visit_object(self, label: str, value: Any) -> _Finds:
        is_class = isinstance(value, type)
        kinds = (value if is_class else type(value)).__mro__
        names = self._mentions[""].union(*(self._mentions[kind.__name__] for kind in kinds))
        # A layer's or an optimizer's own code says which of its settings matter.
        is_layer = isinstance(value, nn.Module | torch.optim.Optimizer)
        for kind in kinds:
            if kind is nn.Module or (_package(kind) in _LIBRARIES and not is_layer):
                continue
            for name in sorted(names & vars(kind).keys()):
                member = vars(kind)[name]
                if isinstance(member, types.MemberDescriptorType) and not is_class:
                    yield places.attribute(f"{label}.{name}", value, name)
                elif callable(member) or hasattr(member, "__get__"):
                    yield name, member
                elif _package(kind) not in ("alfcore", *_LIBRARIES):
                    yield places.attribute(f"{kind.__name__}.{name}", kind, name)
        if isinstance(value, nn.Module):
            names -= {"_parameters", "_buffers", "_modules"}
            for name in value._modules:
                yield places.entry(f"{label}.{name}", value._modules, name)
            yield f"the hooks of {label}", (value._forward_hooks, value._forward_pre_hooks)
        attributes = getattr(value, "__dict__", {})
        if not isinstance(attributes, dict):  # a class, or an alias of one such as list[int]
            attributes = {}
        yield places.presence(f"the attributes of {label}", attributes, names)
        for name in sorted(names.intersection(attributes)):
            yield places.entry(f"{label}.{name}", attributes, name)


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
