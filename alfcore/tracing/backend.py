"""All that tracing and compiling need of torch's unstable entry points.

They are imported late, so that a torch in which they have moved still trains, eagerly.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from alfcore.tracing import cuda_graphs, kernels, native
from alfcore.tracing.executable import Executable, Kernel

FlatFunction = Callable[..., Sequence[Tensor]]

_INDUCTOR_OPTIONS = {
    "size_asserts": False,  # the caller has matched the shapes
    "fallback_random": True,  # torch's own generator, so a seed gives the same noise as eagerly
    "reorder_for_locality": torch.__version__ >= "2.13",  # before, it also reorders random draws
}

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
    return None if _is_interpreting.get() or kernels.compiler() else _inductor_problem()


@functools.cache
def _inductor_problem() -> str | None:
    """Inductor knows further compilers, such as Microsoft's."""
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler

        get_cpp_compiler()
    except ImportError as error:
        return f"torch {torch.__version__} lacks an entry point that compiling needs ({error})"
    except Exception:
        return "there is no working C++ compiler"
    return None


class Graph:
    """The tensor operations of one call of `function(*inputs)`, gradients included.

    Other tensors that the function reads are `captured`. They become inputs too, so the compiled
    graph sees what is written to them later.
    """

    def __init__(self, function: FlatFunction, inputs: Sequence[Tensor]) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.utils._python_dispatch import _disable_current_modes

        def run(*tensors: Tensor) -> list[Tensor]:
            with _TraceableForms():
                return list(function(*tensors))

        # An outer trace may be under way, of which this one must not become a part.
        with _disable_current_modes(), _tracing_flags(), FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [_blank_like(tensor).requires_grad_(tensor.requires_grad) for tensor in inputs]
            self._module = make_fx(run)(*fakes)
        self.written = [position for position, fake in enumerate(fakes) if fake._version]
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
                node.meta["writes"] = _written_by(node)
            return native.Program(native.lower(module.graph, examples), _cache())
        kernel = _by_inductor(module, examples)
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
        graph.eliminate_dead_code()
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


def _by_inductor(module: torch.fx.GraphModule, examples: list[Any]) -> Kernel:
    import torch._inductor

    with torch.no_grad(), _tracing_flags():
        compiled = torch._inductor.compile(module, examples, _INDUCTOR_OPTIONS)
    return lambda inputs: compiled(*inputs)


def _cache() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir(), "alfcore")


def _written_by(node: torch.fx.Node) -> list[torch.fx.Node]:
    """The arguments that an operation declares that it writes to."""
    written: list[torch.fx.Node] = []
    schema = getattr(node.target, "_schema", None)
    for position, parameter in enumerate(schema.arguments if schema else ()):
        if parameter.alias_info and parameter.alias_info.is_write:
            is_positional = position < len(node.args)
            given = node.args[position] if is_positional else node.kwargs.get(parameter.name)
            torch.fx.map_arg(given, written.append)
    return written


@contextmanager
def _tracing_flags() -> Iterator[None]:
    """Turn off what reads a tensor's value: optimizers' step counts, distributions' checks."""
    before = torch.compiler._is_compiling_flag, Distribution._validate_args
    torch.compiler._is_compiling_flag, Distribution._validate_args = True, False
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag, Distribution._validate_args = before


class _TraceableForms(TorchFunctionMode):
    """Rewrites what optimizers and users commonly do, but a trace would miss or refuse."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(func, "__self__", None) is vars(torch._C.TensorBase)["data"]:
            alias = args[0].detach()
            return alias.copy_(args[1].detach()) if len(args) > 1 else alias
        # torch reads a tensor that is given as `alpha=` or `value=` into a number.
        if getattr(func, "__name__", "").rstrip("_") in ("add", "sub", "addcmul", "addcdiv"):
            for name in ("alpha", "value"):
                if isinstance(kwargs.get(name), Tensor):
                    args = (args[0], args[1] * kwargs.pop(name), *args[2:])
        return func(*args, **kwargs)


def reads_a_value(error: Exception) -> bool:
    """Whether a trace failed because the function needs to know what is in a tensor."""
    return type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException")


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def version_of(tensor: Tensor) -> int:
    """A number that grows with each write to the tensor."""
    return tensor._version


@contextmanager
def observing_operations(observe: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """Call `observe(operation, arguments, result)` for each operation, backward ones too."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Observer(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **kwargs or {})
            observe(func, args, result)
            return result

    with Observer():  # type: ignore[no-untyped-call]
        yield
