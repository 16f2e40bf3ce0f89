"""From a traced graph to machine code, through Inductor's unstable entry points.

Inductor spends seconds on a graph that it has compiled before. So the library that it builds is
kept under a hash of the graph, and a later process loads that without importing the compiler.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]
"""Takes contiguous tensors of the shapes that it was built for, in a list that it may empty."""

_OPTIONS = {
    "size_asserts": False,  # the caller has matched the shapes
    "fallback_random": True,  # torch's own generator, so a seed gives the same noise as eagerly
    "reorder_for_locality": torch.__version__ >= "2.13",  # before, it also reorders random draws
    "pattern_matcher": False,  # it would join a product and its bias again
    "cpp.use_decompose_tanh": True,
    "cpp.enable_tiling_heuristics": False,  # they leave a layer with few inputs unvectorised
    "cpp.enable_floating_point_contract_flag": "fast",
}


@functools.cache
def compiler_problem() -> str | None:
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler

        get_cpp_compiler()
    except ImportError as error:
        return f"torch {torch.__version__} lacks an entry point that compiling needs ({error})"
    except Exception:
        return "there is no working C++ compiler"
    return None


def build(module: torch.fx.GraphModule, examples: list[Any], identity: str) -> Kernel:
    """Compile a graph, or load it if one with this `identity` has been compiled here before."""
    import torch._inductor

    on_cpu = all(example.is_cpu for example in examples)
    options = _OPTIONS | {"cpp_wrapper": on_cpu}
    pointer = _pointer(f"{identity}{options}") if on_cpu else None
    # Loading uses private names of torch's. If they have moved, Inductor still has its own way.
    with contextlib.suppress(OSError, ValueError, ImportError, AttributeError):
        if pointer:
            return _load(pointer.parents[1] / pointer.read_text())
    return _Unwrapped(torch._inductor.compile(module, examples, options), pointer)


class _Unwrapped:
    """Calls what Inductor gave, and after the first call its bare kernel, if it can.

    The layers around a kernel cost as much as a small one does. They are skipped if that call shows
    them to pass the very same tensors in and out.
    """

    def __init__(self, compiled: Callable[..., Any], pointer: Path | None) -> None:
        self._compiled, self._pointer = compiled, pointer
        self._call: Kernel = self._first_call

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._call(inputs)

    def _first_call(self, inputs: list[Tensor]) -> Any:
        from torch._inductor.output_code import CompiledFxGraph

        calls, call = [], CompiledFxGraph.__call__

        def noted(graph: Any, given: Any) -> Any:
            calls.append((graph, list(given), results := call(graph, given)))
            return results

        CompiledFxGraph.__call__ = noted  # type: ignore[method-assign, assignment]
        try:
            outputs = self._compiled(*inputs)
        finally:
            CompiledFxGraph.__call__ = call  # type: ignore[method-assign]
        self._call = lambda inputs: self._compiled(*inputs)
        for graph, given, results in calls[-1:]:
            passes = [list(map(id, tensors)) for tensors in (given, results, inputs, outputs)]
            if passes[:2] == passes[2:]:
                self._call = self._keep(graph) or graph.current_callable
        return outputs

    def _keep(self, graph: Any) -> Kernel | None:
        """Note where the graph's library is, if that needs nothing else of Inductor's."""
        if not self._pointer or graph.constants or '"inductor::' in graph.source_code:
            return None
        with contextlib.suppress(OSError, ValueError, LookupError, AttributeError, ImportError):
            entry = graph.current_callable.__globals__["inductor_entry"]
            library = Path(entry.__self__.__file__).relative_to(self._pointer.parents[1])
            self._pointer.parent.mkdir(exist_ok=True)
            draft = self._pointer.with_suffix(f".{os.getpid()}")
            draft.write_text(str(library))
            draft.replace(self._pointer)
            return _with_tensors(entry)
        return None


def _pointer(identity: str) -> Path:
    """The file, in Inductor's cache, that names the library of a graph."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    # A library is built for this very processor, and for a number of threads.
    processor = getattr(torch.cpu, "get_capabilities", platform.uname)()
    setting = (
        (sys.version, torch.__version__, torch.version.git_version),
        sorted(processor.items()) if hasattr(processor, "items") else processor,
        (torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()),
        (torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()),
        sorted(item for item in os.environ.items() if _steers_inductor(item[0])),
    )
    return Path(cache_dir(), "alfcore", hashlib.sha256(f"{identity}{setting}".encode()).hexdigest())


def _steers_inductor(name: str) -> bool:
    return name == "CXX" or (name.startswith("TORCHINDUCTOR_") and not name.endswith("CACHE_DIR"))


def _load(library: Path) -> Kernel:
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)  # it reads this on loading
    name = f"{library.stem}.inductor_entry_cpp"
    if (spec := importlib.util.spec_from_file_location(name, library)) is None:
        raise ImportError(f"{library} is no library.")
    return _with_tensors(importlib.util.module_from_spec(spec).inductor_entry_cpp)


def _with_tensors(entry: Callable[[Any], Any]) -> Kernel:
    to_handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
    to_tensors = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
    return lambda inputs: to_tensors(entry(to_handles(inputs)))
