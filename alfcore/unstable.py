"""All that alfcore uses of torch's private and unstable names.

Each is looked up when it is needed. In a torch where one has moved, a run is slower but right: a
graph that cannot be built runs eagerly, and a layer that may have hooks is called the usual way.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

_INDUCTOR_OPTIONS = {
    "size_asserts": False,  # the caller has matched the shapes
    "fallback_random": True,  # torch's own generator, so a seed gives the same noise as eagerly
    "reorder_for_locality": torch.__version__ >= "2.13",  # before, it also reorders random draws
}


def traced(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    """The ATen operations of a call, and the tensors without values that stood in for `inputs`."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._python_dispatch import _disable_current_modes

    def run(*tensors: Tensor) -> list[Tensor]:
        with _TraceableForms():
            return list(function(*tensors))

    # An outer trace may be under way, of which this one must not become a part.
    with _disable_current_modes(), _tracing_flags(), FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [
            torch.empty(x.shape, dtype=x.dtype, device=x.device).requires_grad_(x.requires_grad)
            for x in inputs
        ]
        return make_fx(run)(*fakes), fakes


@functools.cache
def inductor_problem() -> str | None:
    """Why Inductor cannot compile, if that is so. It knows Microsoft's compiler too."""
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler

        get_cpp_compiler()
    except ImportError as error:
        return f"torch {torch.__version__} lacks an entry point that compiling needs ({error})"
    except Exception:
        return "there is no working C++ compiler"
    return None


def by_inductor(module: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """The compiled graph, which takes a list of tensors like the examples."""
    import torch._inductor

    with torch.no_grad(), _tracing_flags():
        compiled = torch._inductor.compile(module, examples, _INDUCTOR_OPTIONS)
    return lambda inputs: compiled(*inputs)


def inductor_cache() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def written_by(node: torch.fx.Node) -> list[torch.fx.Node]:
    """The arguments that an operation writes to."""
    written: list[torch.fx.Node] = []
    schema = getattr(node.target, "_schema", None)
    for position, parameter in enumerate(schema.arguments if schema else ()):
        if parameter.alias_info and parameter.alias_info.is_write:
            is_positional = position < len(node.args)
            given = node.args[position] if is_positional else node.kwargs.get(parameter.name)
            torch.fx.map_arg(given, written.append)
    is_batch_norm = node.target is torch.ops.aten.native_batch_norm.default
    if is_batch_norm and node.args[5]:  # in training it moves its statistics, and does not say so
        torch.fx.map_arg(node.args[3:5], written.append)
    return written


@contextmanager
def _tracing_flags() -> Iterator[None]:
    """Turn off what reads a tensor's value: optimizers' step counts, distributions' checks."""
    session = getattr(torch.compiler, "_compile_session_context", _compile_session_of_torch_2_11)
    before, Distribution._validate_args = Distribution._validate_args, False
    try:
        with session():
            yield
    finally:
        Distribution._validate_args = before


@contextmanager
def _compile_session_of_torch_2_11() -> Iterator[None]:
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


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


def has_hooks(module: nn.Module) -> bool:
    """Whether calling a module may run a hook, of its own or a global one."""
    try:
        forward = module._forward_pre_hooks or module._forward_hooks
        backward = module._backward_pre_hooks or module._backward_hooks
        return bool(forward or backward or nn.modules.module._has_any_global_hook())
    except AttributeError:
        return True


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimizer's `step` may run a hook, of its own or a global one."""
    try:
        optimizers = sys.modules[torch.optim.Optimizer.__module__]
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        shared = optimizers._global_optimizer_pre_hooks or optimizers._global_optimizer_post_hooks
        return bool(own or shared)
    except AttributeError:
        return True


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy tensors of one dtype, on a GPU with one launch."""
    torch._foreach_copy_(targets, sources)
