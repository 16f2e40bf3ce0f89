"""Compiling the pure functions that eager code calls many times, as a search calls its model."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from alfcore.nest import Nest
from alfcore.steps.inner import offering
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
    """The compiled forms of methods of modules, which `compiled_form` finds only on request.

    The modules never hold them, so they are evaluated, copied and saved as they would be without.
    """

    def __init__(self, methods: Sequence[Any], enabled: bool) -> None:
        self.graphs = [Compiled(m, m.__self__, _name_of(m), [m], enabled) for m in methods]
        self._methods = methods

    def offered_to(self, function: Callable[..., Nest]) -> Callable[..., Nest]:
        """`function`, finding the compiled forms. Ask anew whenever other code has had a turn."""
        for graph in self.graphs:
            graph.refresh()
        pairs = zip(self._methods, self.graphs, strict=True)
        forms = {method: graph for method, graph in pairs if graph.enabled}
        return offering(forms)(function) if forms else function


def _name_of(method: Any) -> str:
    return f"{type(method.__self__).__name__}.{method.__name__.lstrip('_')}"
