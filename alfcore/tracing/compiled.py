"""A function of nests, traced and compiled where that is safe, and eager where it is not."""

import operator
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from alfcore import unstable
from alfcore.nest import Nest
from alfcore.networks.weights import Weights
from alfcore.specs.distribution_spec import flatten_params, map_params
from alfcore.steps.experience import is_eager
from alfcore.tracing import backend
from alfcore.tracing.audit import UnfaithfulError, audit, rehearse, tensors_in
from alfcore.tracing.native import Binding, Stack
from alfcore.tracing.trace import BoundCall, Trace, form_of
from alfcore.tracing.watch import Watch

_MAX_VARIANTS = 4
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
        reuses_results: A call may overwrite the results of the one before, which is quicker.
        may_be_impure: The function has made no promise, so running it eagerly needs no warning.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        module: nn.Module,
        name: str,
        runs: Sequence[Any],
        enabled: bool,
        reuses_results: bool = False,
        may_be_impure: bool = False,
    ) -> None:
        self._reuses_results, self._warns = reuses_results, not may_be_impure
        self._latest: BoundCall | None = None
        self.name, self.seconds = name, 0.0
        self.enabled = enabled and not any(map(is_eager, runs))
        self._function, self._module, self._runs = function, module, runs
        self._traces: dict[Any, Trace] = {}
        self._weights = Weights(module)
        self._tensors: list[Tensor] = []
        self._weights_form: Any = None
        self._watch: Watch | None = None
        self._has_run = self._needs_rehearsal = self._has_given_up = False
        self.ran_eagerly = True
        """Whether the latest call ran Python, which may have changed what other graphs read."""

    def refresh(self) -> None:
        """Pick up the tensors that the module holds now, and go eager if a Python value changed."""
        if not self.enabled:
            return
        before, self._tensors = self._tensors, self._weights.read()
        if (form := list(map(_weight_form, self._tensors))) != self._weights_form:
            self._weights_form, self._traces, self._latest = form, {}, None
        has_same_tensors = all(map(operator.is_, before, self._tensors))
        if self._latest and not (has_same_tensors and self._latest.binding.is_current):
            self._latest = None
        if any(map(unstable.has_gradient_hooks, self._tensors)):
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
        self._latest = None
        if self.enabled and state["has_given_up"]:
            self._give_up("it did so before the run was resumed")

    def __call__(self, *arguments: Nest) -> Nest:
        return self._call(arguments, self._reuses_results)

    def bound(self, *arguments: Nest) -> Callable[[], Nest]:
        """The call on these very tensors, as a function that costs next to nothing to repeat.

        Write new values into the arguments between its calls. Each call may overwrite the results
        of the one before.
        """
        return partial(self._call, arguments, True)

    def on_row(self, stacks: Nest, row: int) -> Nest:
        """The call on one row of a nest of `[K, ...]` stacks, which is cheap for the next rows.

        Each call may overwrite the results of the one before.
        """
        if self._is_bound_to(stacks, by_rows=True):
            return self._latest(row)  # type: ignore[misc]
        argument = map_params(operator.itemgetter(row), stacks)
        trace = self._trace_for((argument,))
        if trace and (binding := trace.bind([*map(Stack, tensors_in(stacks)), *self._tensors])):
            self._latest = BoundCall(trace, binding, stacks, by_rows=True)
            return self._latest(row)
        return self(argument)

    def over_rows(self, stacks: list[Tensor], into: list[Stack]) -> Binding | None:
        """For a function of plain tensors: a quick call on one row of each stack, if there is one.

        It takes the number of the row, and writes the results to that row of the stacks `into`.
        """
        trace = self._trace_for(tuple(stack[0] for stack in stacks))
        return trace.bind([*map(Stack, stacks), *self._tensors], into) if trace else None

    def _call(self, arguments: Nest, binds: bool) -> Nest:
        if binds and self._is_bound_to(arguments, by_rows=False):
            return self._latest()  # type: ignore[misc]
        if not (trace := self._trace_for(arguments)):
            return self._call_eagerly(arguments)
        tensors = tensors_in(arguments) + self._tensors
        if binds and (binding := trace.bind(tensors)):
            self._latest = BoundCall(trace, binding, arguments, by_rows=False)
            return self._latest()
        return trace(tensors)

    def _is_bound_to(self, arguments: Nest, by_rows: bool) -> bool:
        """Whether the latest binding holds these arguments, or has now taken them."""
        latest = self._latest
        if latest and latest.by_rows == by_rows:
            if latest.arguments is arguments or latest.take(arguments):
                return True
            self._latest = None  # it may have taken some
        return False

    def _trace_for(self, arguments: Nest) -> Trace | None:
        """The one for arguments of this form, which is compiled if it is new; None means eager."""
        if not (self.enabled and self._has_run):
            return None
        leaves = flatten_params(arguments)
        # Values other than tensors are constants of the graph.
        signature = tuple(form_of(x) if isinstance(x, Tensor) else id(x) for x in leaves)
        if signature not in self._traces:
            try:
                self._traces[signature] = self._compile(arguments)
            except Exception as error:
                self._give_up(_reason(error))
                return None
        self.ran_eagerly = False
        return self._traces[signature]

    def _call_eagerly(self, arguments: Nest) -> Nest:
        result = self._function(*arguments)
        self._has_run = self.ran_eagerly = True
        self._latest = None
        self.refresh()
        return result

    def _give_up(self, reason: str) -> None:
        self.enabled, self._has_given_up, self._latest = False, True, None
        if self._warns:
            warnings.warn(f"{self.name} runs eagerly: {reason}.", CompileWarning, stacklevel=1)

    def _compile(self, arguments: Nest) -> Trace:
        if len(self._traces) == _MAX_VARIANTS:
            raise UnfaithfulError("its arguments keep changing in shape, or hold Python values")
        start, roots = time.perf_counter(), [self._module, *self._runs]
        if self._needs_rehearsal:  # for the lazy state that the first call, elsewhere, created
            rehearse(lambda: self._function(*arguments), arguments, self._weights)
            self._needs_rehearsal = False
        roots += [leaf for leaf in flatten_params(arguments) if not isinstance(leaf, Tensor)]
        watch = Watch(roots, tracing=True)
        try:
            trace = Trace(self._function, self._weights, arguments)
            _require_unchanged(watch)
            trace.compile()  # which goes on in the background
            again = Trace(self._function, self._weights, arguments)
            _require_unchanged(watch)
        finally:
            watch.undo()
        # What no watch can see, such as the clock or a fresh generator, makes traces differ.
        if not trace.equals(again):
            raise UnfaithfulError(
                "two traces of it differ, so it reads a Python value that changes"
            )
        audit(self._function, arguments, trace, self._weights)
        self._watch = Watch(roots)
        self.seconds += time.perf_counter() - start
        return trace


def _require_unchanged(watch: Watch) -> None:
    if changed := watch.changed():
        raise UnfaithfulError(
            f"it changes {changed}, which compiled code would do only once. Keep what changes in "
            "the state or a buffer, and draw random numbers from torch"
        )


def _reason(error: Exception) -> str:
    if isinstance(error, UnfaithfulError):
        return str(error)
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parent), unstable.__file__)
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)
    ]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    if unstable.reads_a_value(error):
        return f"it needs a tensor's value in Python{where}, as `.item()` and `if tensor` do"
    return f"it could not be compiled{where} ({type(error).__name__}: {str(error).strip()[:300]})"
