"""A function of nests, traced and compiled where that is safe, and eager where it is not."""

import operator
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks.weights import Weights
from alfcore.specs.distribution_spec import flatten_params, params_packer
from alfcore.steps.experience import is_eager
from alfcore.tracing import backend
from alfcore.tracing.audit import UnfaithfulError, audit, rehearse
from alfcore.tracing.loop import opaque_scans
from alfcore.tracing.watch import Watch

_MAX_VARIANTS = 4
_form = operator.attrgetter("shape", "dtype", "is_cpu")
_weight_form = operator.attrgetter("shape", "dtype", "is_cpu", "requires_grad")


class CompileWarning(UserWarning):
    """Something that was to be compiled runs eagerly. The results are right, but come slower."""


def can_compile() -> bool:
    """Whether this machine can compile. If not, a warning says why."""
    if problem := backend.toolchain_problem():
        warnings.warn(f"Running eagerly, because {problem}.", CompileWarning, stacklevel=2)
    return not problem


class Compiled:
    """`function(*nests)`, as one compiled graph over its arguments and the tensors of `module`.

    The first call is eager: it creates lazy state, and a fault shows with a plain traceback. Call
    it without gradient mode, and call `refresh` first whenever other code has had a turn.

    Args:
        function: It may turn gradient mode on, and return gradients.
        module: Holds the parameters and buffers that the function reads and writes.
        name: What a warning calls the function.
        runs: The user's functions and objects that it runs, which are watched for frozen values.
        enabled: Whether to compile. A function in `runs` that is marked `@eager` turns it off.
        steady: Between two calls of `refresh` the arguments keep their form, so it is checked once.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        module: nn.Module,
        name: str,
        runs: Sequence[Any],
        enabled: bool,
        steady: bool = False,
    ) -> None:
        self._steady = steady
        self._latest: tuple[_Program, Callable[[Nest], list[Any]], list[bool]] | None = None
        self.name, self.seconds = name, 0.0
        self.enabled = enabled and not any(map(is_eager, runs))
        self._function, self._module, self._runs = function, module, runs
        self._programs: dict[Any, _Program] = {}
        self._weights = Weights(module)
        self._tensors: list[Tensor] = []
        self._weights_form: Any = None
        self._watch: Watch | None = None
        self._has_run = self._needs_rehearsal = self._has_given_up = False
        self.ran_eagerly = True
        """Whether the latest call ran Python, which may have changed what other graphs read."""

    def refresh(self) -> None:
        """Pick up the tensors that the module holds now, and go eager if a Python value changed."""
        self._latest = None
        if not self.enabled:
            return
        self._tensors = self._weights.read()
        if (form := list(map(_weight_form, self._tensors))) != self._weights_form:
            self._weights_form, self._programs = form, {}
        if any(map(backend.has_gradient_hooks, self._tensors)):
            self._give_up("a parameter has a gradient hook, which a graph would leave out")
        elif self._watch and (changed := self._watch.changed()):
            self._give_up(
                f"{changed} changed during the run, and compiled code would keep the old value. "
                "Make it a Scheduled option or a buffer"
            )

    def state_dict(self) -> dict[str, bool]:
        return {"has_run": self._has_run, "has_given_up": self._has_given_up}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        """Be eager or compiled just where the saved run would have been, as they round apart."""
        self._has_run = self._needs_rehearsal = state["has_run"]
        if self.enabled and state["has_given_up"]:
            self._give_up("it did so before the run was resumed")

    def __call__(self, *arguments: Nest) -> Nest:
        if self._latest:
            program, flatten, is_tensor = self._latest
            return program([*compress(flatten(arguments), is_tensor), *self._tensors])
        if not (found := self._program_for(arguments)):
            return self._call_eagerly(arguments)
        leaves = flatten_params(arguments)
        is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]
        if self._steady:
            has_distributions = any(isinstance(x, Distribution) for x in nest.flatten(arguments))
            flatten = flatten_params if has_distributions else nest.flatten  # which is faster
            self._latest = found, flatten, is_tensor
        return found([*compress(leaves, is_tensor), *self._tensors])

    def bound(self, *arguments: Nest) -> Callable[[], Nest]:
        """The call on these very tensors, as a function that costs next to nothing to repeat.

        Write new values into the arguments between its calls. Each call may overwrite the results
        of the one before. It is good until the next `refresh`.
        """
        repeat: Callable[[], Nest] | None = None

        def call() -> Nest:
            nonlocal repeat
            if repeat:
                return repeat()
            if not (program := self._program_for(arguments)):
                return self._call_eagerly(arguments)
            repeat = program.bind(
                [*filter(torch.is_tensor, flatten_params(arguments)), *self._tensors]
            )
            return repeat()

        return call

    def _program_for(self, arguments: Nest) -> "_Program | None":
        """The one for arguments of this form, which is compiled if it is new; None means eager."""
        if not (self.enabled and self._has_run):
            return None
        leaves = flatten_params(arguments)
        # Values other than tensors are constants of the graph.
        signature = tuple(_form(leaf) if isinstance(leaf, Tensor) else id(leaf) for leaf in leaves)
        if signature not in self._programs:
            try:
                self._programs[signature] = self._compile(arguments)
            except Exception as error:
                self._give_up(_reason(error))
                return None
        self.ran_eagerly = False
        return self._programs[signature]

    def _call_eagerly(self, arguments: Nest) -> Nest:
        result = self._function(*arguments)
        self._has_run = self.ran_eagerly = True
        self.refresh()
        return result

    def _give_up(self, reason: str) -> None:
        self.enabled, self._has_given_up = False, True
        warnings.warn(f"{self.name} runs eagerly: {reason}.", CompileWarning, stacklevel=1)

    def _compile(self, arguments: Nest) -> "_Program":
        if len(self._programs) == _MAX_VARIANTS:
            raise UnfaithfulError("its arguments keep changing in shape, or hold Python values")
        start, roots = time.perf_counter(), [self._module, *self._runs]
        if self._needs_rehearsal:  # for the lazy state that the first call, elsewhere, created
            rehearse(lambda: self._function(*arguments), arguments, self._weights)
            self._needs_rehearsal = False
        roots += [leaf for leaf in flatten_params(arguments) if not isinstance(leaf, Tensor)]
        watch = Watch(roots, tracing=True)
        try:
            # What no watch can see, such as the clock or a fresh generator, makes traces differ.
            program, again = (_Program(self._function, self._weights, arguments) for _ in range(2))
            if changed := watch.changed():
                raise UnfaithfulError(
                    f"it changes {changed}, which compiled code would do only once. Keep what "
                    "changes in the state or a buffer, and draw random numbers from torch"
                )
        finally:
            watch.undo()
        if not program.equals(again):
            raise UnfaithfulError(
                "two traces of it differ, so it reads a Python value that changes"
            )
        program.compile()
        audit(self._function, arguments, program, self._weights)
        self._watch = Watch(roots)
        self.seconds += time.perf_counter() - start
        return program


class _Program:
    """One trace, for arguments of one shape."""

    def __init__(self, function: Callable[..., Nest], weights: Weights, arguments: Nest) -> None:
        # Kept, because the signature knows values other than tensors only by their identity.
        self._others = [leaf for leaf in flatten_params(arguments) if not isinstance(leaf, Tensor)]
        leaves, pack = flatten_params(arguments), params_packer(arguments)
        is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]

        def flat_function(*flat: Tensor) -> list[Tensor]:
            given, others = iter(flat), iter(self._others)
            traced = pack(next(given if wanted else others) for wanted in is_tensor)
            before, own = flatten_params(traced), list(given)
            with weights.replaced(own):
                result = function(*traced)
                # `self.buffer = ...` is a write as well. The new value may be another's old one.
                pairs = zip(own, weights.read(), strict=True)
                for old, new in [(old, new.clone()) for old, new in pairs if new is not old]:
                    old.copy_(new)
            if list(map(id, before)) != list(map(id, flatten_params(traced))):
                raise UnfaithfulError("it replaces a value inside one of its arguments")
            results = flatten_params(result)
            self._pack_result = params_packer(result)
            self._constants = [(i, r) for i, r in enumerate(results) if not isinstance(r, Tensor)]
            return [leaf for leaf in results if isinstance(leaf, Tensor)]

        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)] + weights.read()
        with opaque_scans() as self._scans:
            self._graph = backend.Graph(flat_function, inputs)

    def equals(self, other: "_Program") -> bool:
        ours, theirs = self._graph, other._graph
        same_code = ours.code == theirs.code and self._constants == other._constants
        return same_code and all(map(torch.equal, ours.captured, theirs.captured))

    def compile(self) -> None:
        for body in self._scans:
            body.compiled  # noqa: B018
        self._run = self._graph.compile()

    def __call__(self, tensors: list[Tensor]) -> Nest:
        return self._packed(self._run(tensors + self._graph.captured))

    def bind(self, tensors: list[Tensor]) -> Callable[[], Nest]:
        if not (bound := self._run.bind(tensors + self._graph.captured)):
            return lambda: self(tensors)
        run, result = bound[0], self._packed(bound[1])

        def repeat() -> Nest:
            run()
            return result

        return repeat

    def _packed(self, results: list[Any]) -> Nest:
        for position, constant in self._constants:
            results.insert(position, constant)
        return self._pack_result(iter(results))


def _reason(error: Exception) -> str:
    if isinstance(error, UnfaithfulError):
        return str(error)
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)
    ]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    if backend.reads_a_value(error):
        return f"it needs a tensor's value in Python{where}, as `.item()` and `if tensor` do"
    return f"it could not be compiled{where} ({type(error).__name__}: {str(error).strip()[:300]})"
