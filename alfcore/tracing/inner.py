"""Compiling the pure functions that eager code calls many times, as a search calls its model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from alfcore.nest import Nest
from alfcore.tracing.compiled import Compiled, can_compile


def compile_model(model: Callable[..., Nest], module: nn.Module | None = None) -> Compiled:
    """Compile the model of `search.mcts`. Do it once, and pass the result to every search.

    The model must be pure, as a step must, and searches may have at most four batch sizes.
    Otherwise it runs eagerly, with a `CompileWarning`.

    Args:
        model: Maps states and actions to a `Node`.
        module: Holds the model's weights. It is needed if they are replaced, and not only written.
    """
    name = getattr(model, "__qualname__", type(model).__name__)
    return Compiled(model, nn.Module() if module is None else module, name, [model], can_compile())


class InnerSteps:
    """The compiled forms of some methods of modules, which stand in for them only on request.

    So the modules stay as they are for evaluation, copying and saving.
    """

    def __init__(self, methods: Sequence[Any], enabled: bool) -> None:
        self._methods = methods
        self.graphs = [Compiled(m, m.__self__, _name_of(m), [m], enabled) for m in methods]

    def inside(self, function: Callable[..., Nest]) -> Callable[..., Nest]:
        """`function`, with its calls of the methods compiled. Ask anew after other code has run."""
        if not any(graph.enabled for graph in self.graphs):
            return function
        with self._standing_in():
            for graph in self.graphs:
                graph.refresh()
        return self._standing_in()(function)

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        for method, graph in zip(self._methods, self.graphs, strict=True):
            vars(method.__self__)[method.__name__] = graph
        try:
            yield
        finally:
            for method in self._methods:
                del vars(method.__self__)[method.__name__]


def _name_of(method: Any) -> str:
    return f"{type(method.__self__).__name__}.{method.__name__.lstrip('_')}"
