"""A traced graph, and the choice of what compiles it."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from alfcore import unstable
from alfcore.tracing import cuda_graphs, kernels, native
from alfcore.tracing.executable import Executable, Kernel

FlatFunction = Callable[..., Sequence[Tensor]]

_is_interpreting = ContextVar("is_interpreting", default=False)


@contextmanager
def interpreting() -> Iterator[None]:
    """Inside the block, graphs are run as they were traced, which needs no compiler."""
    token = _is_interpreting.set(True)
    try:
        yield
    finally:
        _is_interpreting.reset(token)


def toolchain_problem() -> str | None:
    """Why nothing can be compiled on this machine, if that is so."""
    return None if _is_interpreting.get() or kernels.compiler() else unstable.inductor_problem()


class Graph:
    """The tensor operations of one call of `function(*inputs)`, gradients included.

    Other tensors that the function reads are `captured`. They become inputs too, so the compiled
    graph sees what is written to them later.
    """

    def __init__(self, function: FlatFunction, inputs: Sequence[Tensor]) -> None:
        self._module, fakes = unstable.traced(function, inputs)
        self.written = [n for n, fake in enumerate(fakes) if unstable.version_of(fake)]
        """The positions of the inputs that the function writes to."""
        self.captured = self._lift_constants()
        self._inputs = [*fakes, *self.captured]
        self._used = self._simplify()
        self.code = f"{self._module.code}{self._used}{describe(self._inputs)}"
        """Equal for graphs that compute the same from their inputs."""

    @property
    def is_random(self) -> bool:
        tags = (getattr(node.target, "tags", ()) for node in self._module.graph.nodes)
        return any(torch.Tag.nondeterministic_seeded in node_tags for node_tags in tags)

    def compile(self) -> Executable:
        """A fast function of `[*inputs, *captured]`."""
        return Executable(self._kernel(), self._used, self.written)

    def _kernel(self) -> Kernel:
        module, nodes = self._module, self._module.graph.nodes
        if _is_interpreting.get() or all(node.op != "call_function" for node in nodes):
            return lambda inputs: module(*inputs)
        examples = [_blank_like(self._inputs[position]) for position in self._used]
        values = [*examples, *(node.meta.get("val") for node in nodes)]
        devices = {value.device.type for value in values if isinstance(value, Tensor)}
        if devices == {"cpu"} and kernels.compiler():
            for node in nodes:
                node.meta["writes"] = unstable.written_by(node)
            cache = unstable.inductor_cache() / "alfcore"
            return native.Program(native.lower(module.graph, examples), cache)
        kernel = unstable.by_inductor(module, examples)
        # A recording leaves out what the CPU does, and would repeat its first result.
        if examples and devices == {"cuda"}:
            return cuda_graphs.Recorded(kernel, list(map(self._used.index, self.written)))
        return kernel

    def _lift_constants(self) -> list[Tensor]:
        graph, placeholders = self._module.graph, {}
        captured: list[Tensor] = []
        first = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first):
            for node in graph.find_nodes(op="get_attr"):
                if node.target not in placeholders:
                    placeholders[node.target] = graph.placeholder(f"captured_{len(captured)}")
                    placeholders[node.target].meta.update(node.meta)
                    captured.append(operator.attrgetter(node.target)(self._module))
                node.replace_all_uses_with(placeholders[node.target])
        for node in graph.find_nodes(op="get_attr"):
            graph.erase_node(node)
        self._module._buffers.clear()  # or Inductor would make further inputs of them
        self._module._parameters.clear()
        if not all(isinstance(value, Tensor) for value in captured):
            raise TypeError(
                "it uses an object, such as a torch.Generator, that a graph cannot hold"
            )
        return captured

    def _simplify(self) -> list[int]:
        """Drop unused inputs, as each costs time at every call. Returns the others' positions."""
        graph = self._module.graph
        for node in reversed(graph.nodes):
            if getattr(node.target, "namespace", None) == "profiler":
                graph.erase_node(node)
            elif node.target is torch.ops.aten.lift_fresh_copy.default:
                node.target = torch.ops.aten.clone.default
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        [output] = graph.find_nodes(op="output")
        # A result that is an input, or a view of one, would change with that.
        dense: Any = {"memory_format": torch.contiguous_format}
        copies = []
        with graph.inserting_before(output):
            for node in output.args[0]:
                copies.append(graph.call_function(torch.ops.aten.clone.default, (node,), dense))
                copies[-1].meta["val"] = node.meta["val"]
        output.args = (tuple(copies),)
        graph.set_codegen(torch.fx.graph.CodeGen())
        graph.eliminate_dead_code(lambda node: node.is_impure() or bool(unstable.written_by(node)))
        used = [position for position, node in enumerate(placeholders) if node.users]
        for node in placeholders:
            node.meta.clear()  # or Inductor would prefer these to the examples that it is given
            if not node.users:
                graph.erase_node(node)
        self._module.recompile()
        return used


def describe(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in tensors]


def _blank_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
