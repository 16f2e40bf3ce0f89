"""Tracing through torch's unstable entry points. Those of the compiler are in `kernels`.

They are imported late, so that a torch in which they have moved still trains, eagerly.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from alfcore.tracing import cuda_graphs, kernels

FlatFunction = Callable[..., Sequence[Tensor]]

# Up to this many multiplications, a fused loop beats calling the BLAS library.
_SMALL_PRODUCT = 2**15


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
    return None if _is_interpreting.get() else kernels.compiler_problem()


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
            self._module = make_fx(run, _DECOMPOSITIONS)(*fakes)
        self.written = [position for position, fake in enumerate(fakes) if fake._version]
        """The positions of the inputs that the function writes to."""
        self.captured = self._lift_constants()
        self._inputs = [*fakes, *self.captured]
        self._used, self._outputs = self._simplify()
        self.code = f"{self._module.code}{self._used}{self._outputs}{describe(self._inputs)}"
        """Equal for graphs that compute the same from their inputs."""

    @property
    def is_random(self) -> bool:
        tags = (getattr(node.target, "tags", ()) for node in self._module.graph.nodes)
        return any(torch.Tag.nondeterministic_seeded in node_tags for node_tags in tags)

    def compile(self) -> Callable[[list[Tensor]], list[Tensor]]:
        """A fast function of `[*inputs, *captured]`."""
        used, outputs = self._used, self._outputs
        if all(node.op != "call_function" for node in self._module.graph.nodes):
            return lambda inputs: [inputs[position] for position in outputs]
        written = [(position, used.index(position)) for position in self.written]
        kernel = self._kernel([packed_at for _, packed_at in written])

        def run(inputs: list[Tensor]) -> list[Tensor]:
            packed = list(map(Tensor.contiguous, map(inputs.__getitem__, used)))
            known = [*inputs, *kernel(packed.copy())]
            for position, packed_at in written:
                if packed[packed_at] is not inputs[position]:
                    inputs[position].copy_(packed[packed_at])
            return list(map(known.__getitem__, outputs))

        return run

    def _kernel(self, written: list[int]) -> kernels.Kernel:
        if _is_interpreting.get():
            return lambda inputs: self._module(*inputs)
        examples = [_blank_like(self._inputs[position]) for position in self._used]
        with torch.no_grad(), _tracing_flags():
            kernel = kernels.build(self._module, examples, self.code)
        # A recording leaves out what the CPU does, and would repeat its first result.
        values = [*examples, *(node.meta.get("val") for node in self._module.graph.nodes)]
        on_gpu = examples and all(value.is_cuda for value in values if isinstance(value, Tensor))
        return cuda_graphs.Recorded(kernel, written) if on_gpu else kernel

    def _lift_constants(self) -> list[Tensor]:
        graph, placeholders = self._module.graph, {}
        captured: list[Tensor] = []
        first = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first):
            for node in graph.find_nodes(op="get_attr"):
                if node.target not in placeholders:
                    placeholders[node.target] = graph.placeholder(f"captured_{len(captured)}")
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

    def _simplify(self) -> tuple[list[int], list[int]]:
        """Drop unused inputs, and outputs that repeat, because each costs time at every call.

        Returns the positions of the inputs that remain, and those of the function's results in
        `[*inputs, *outputs that remain]`.
        """
        graph = self._module.graph
        for node in reversed(graph.nodes):
            if getattr(node.target, "namespace", None) == "profiler":
                graph.erase_node(node)
            elif node.target is torch.ops.aten.lift_fresh_copy.default:
                node.target = torch.ops.aten.clone.default
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        [output] = graph.find_nodes(op="output")
        results = list(output.args[0])
        known = list(dict.fromkeys([*placeholders, *results]))
        # An output that is a view would be rebuilt in Python after every call.
        dense: Any = {"memory_format": torch.contiguous_format}
        with graph.inserting_before(output):
            copies = [
                graph.call_function(torch.ops.aten.clone.default, (node,), dense)
                for node in known[len(placeholders) :]
            ]
        output.args = (tuple(copies),)
        graph.set_codegen(torch.fx.graph.CodeGen())
        graph.eliminate_dead_code()
        used = [position for position, node in enumerate(placeholders) if node.users]
        for node in placeholders:
            node.meta.clear()  # or Inductor would prefer these to the examples that it is given
            if not node.users:
                graph.erase_node(node)
        self._module.recompile()
        return used, [known.index(node) for node in results]


def describe(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in tensors]


def _blank_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _small_mm(left: Tensor, right: Tensor) -> Any:
    if not left.is_cpu or left.numel() * right.shape[1] > _SMALL_PRODUCT:
        return NotImplemented
    return (left[:, None] * right.t()).sum(-1, dtype=left.dtype)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    """BLAS would first copy the bias into every row. Apart, it is fused with what follows."""
    return NotImplemented if scales or not left.is_cpu else bias + left.mm(right)


_DECOMPOSITIONS: dict[Any, Any] = {
    torch.ops.aten.mm.default: _small_mm,
    torch.ops.aten.addmm.default: _addmm,
}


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
