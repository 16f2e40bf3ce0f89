"""The `memory` option."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from torch import nn

from alfcore.networks.memory.external import ExternalMemory
from alfcore.networks.memory.recurrent import GRU, LSTM
from alfcore.networks.memory.transformer import Transformer
from alfcore.networks.network import Network
from alfcore.specs import TensorSpec

Memory: TypeAlias = (
    Literal["lstm", "gru", "transformer", "external"] | Callable[[TensorSpec], Network] | None
)
"""The name of a core, or a function that builds one from the spec of its input."""

_CORES: dict[str, Callable[[TensorSpec, int], Network]] = {
    "lstm": LSTM,
    "gru": GRU,
    "transformer": Transformer,
    "external": ExternalMemory,
}


def make_core(memory: Memory, input_spec: TensorSpec, size: int) -> Network:
    if isinstance(memory, str) and memory in _CORES:
        return _CORES[memory](input_spec, size)
    is_factory = callable(memory) and not isinstance(memory, nn.Module)
    core = memory(input_spec) if is_factory else None  # type: ignore[misc, operator]
    if not isinstance(core, Network):
        raise ValueError(
            f"memory must be one of {list(_CORES)}, or a function that builds a Core from the spec "
            f"of its input, such as the Core's class, but got {memory!r}."
        )
    return core
