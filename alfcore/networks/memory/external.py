"""Memory as rows that are read by content (Wayne et al. 2018), and a core that uses it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alfcore.networks.memory.recurrent import LSTM, Core
from alfcore.options import Count
from alfcore.options.checking import check_option
from alfcore.specs import TensorSpec

_FORBIDDEN = -1e9
# What all keys of a reader add to usage in a step. Two readers still stay well below 1.
_WEAR = 0.25


class MemoryState(NamedTuple):
    rows: Any
    """`[B, size, dim]`."""
    usage: Any
    """`[B, size]`. It is 0 for a row that has never been written."""


class MemoryWithUsage(nn.Module):
    """A content-addressed memory of `size` rows of `dim` numbers, which overwrites the least used.

    It holds nothing itself: each method takes a state of `state_spec`, and returns the next.
    """

    def __init__(self, dim: int, size: int) -> None:
        super().__init__()
        self.dim, self.size = check_option("dim", dim, Count), check_option("size", size, Count)
        self.state_spec = MemoryState(TensorSpec((size, dim)), TensorSpec(size))

    def read(
        self, state: MemoryState, keys: Tensor, scale: Tensor | float = 1.0, wear: float = 1.0
    ) -> tuple[Tensor, MemoryState]:
        """Return what each key reads, `[B, K, dim]`, and the state with its usage updated.

        A key reads the mean of the written rows, weighted by softmax(scale x cosine similarity).

        Args:
            state: The rows and their usage.
            keys: `[B, K, dim]`.
            scale: The inverse temperature, a number or `[B, K, 1]`.
            wear: A row's usage grows by its weights times this. If the reads between two writes add
                1 or more, the newest row stays the least used, and a full memory learns nothing.
        """
        is_written = state.usage[:, None] > 0
        similarity = _unit(keys) @ _unit(state.rows).transpose(1, 2)
        weights = torch.where(is_written, scale * similarity, _FORBIDDEN).softmax(-1) * is_written
        usage = state.usage + wear * weights.detach().sum(1)
        return weights @ state.rows, state._replace(usage=usage)

    def write(self, state: MemoryState, content: Tensor) -> MemoryState:
        """Return the state with usage decayed, and `content`, `[B, dim]`, in the least used row."""
        is_chosen = torch.arange(self.size, device=content.device) == state.usage.argmin(1, True)
        rows = torch.where(is_chosen[..., None], content[:, None], state.rows)
        return MemoryState(rows, torch.where(is_chosen, 1.0, (1 - 1 / self.size) * state.usage))


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


class ReaderState(NamedTuple):
    lstm: Any
    readout: Any


class Reader(nn.Module):
    """An LSTM controller that reads a `MemoryWithUsage`, and sees its last readout as an input.

    Args:
        input_size: The size of the input vector.
        memory: The memory to read.
        size: The width of the LSTM. `output_size` is `size + keys * memory.dim`.
        keys: The number of read heads.
    """

    def __init__(self, input_size: int, memory: MemoryWithUsage, size: int, keys: int) -> None:
        super().__init__()
        self.memory, readout = memory, TensorSpec(keys * memory.dim)
        self.lstm = LSTM(TensorSpec(input_size + readout.numel), size)
        self.keys = nn.Linear(size, keys * (memory.dim + 1))
        self.output_size = size + readout.numel
        self.state_spec = ReaderState(self.lstm.state_spec, readout)

    def forward(
        self, inputs: Tensor, state: ReaderState, memory: MemoryState
    ) -> tuple[Tensor, ReaderState, MemoryState]:
        """Take one step from `inputs`, `[B, input_size]`, and the reader's and memory's states.

        Returns the LSTM's output joined to the readout, `[B, output_size]`, and both next states.
        """
        gates = self.lstm.prepare(torch.cat([inputs, state.readout], -1))
        hidden, lstm = self.lstm.step(gates, state.lstm)
        keys = self.keys(hidden).unflatten(-1, (-1, self.memory.dim + 1))
        sharpness = 5 * nn.functional.softplus(keys[..., :1])
        readout, memory = self.memory.read(memory, keys[..., 1:], sharpness, _WEAR / keys.shape[1])
        state = ReaderState(lstm, readout.flatten(1))
        return torch.cat([hidden, state.readout], -1), state, memory


class ExternalMemory(Core):
    """A recurrent core whose LSTM reads an external memory and writes one row at each step.

    Args:
        input_spec: The spec of the input vector.
        size: The width of the LSTM. The output has `size + read_keys * dim` features.
        rows: The number of rows in the memory.
        dim: The size of a row.
        read_keys: The number of read heads.
    """

    def __init__(
        self,
        input_spec: TensorSpec,
        size: int = 64,
        rows: int = 32,
        dim: int = 16,
        read_keys: int = 2,
    ) -> None:
        super().__init__(input_spec)
        self.memory = MemoryWithUsage(dim, rows)
        self.reader = Reader(input_spec.numel, self.memory, size, read_keys)
        self.content = nn.Linear(input_spec.numel + self.reader.output_size, dim)
        self.output_spec = TensorSpec(self.reader.output_size)
        self.state_spec = self.reader.state_spec, self.memory.state_spec

    def step(self, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        output, reader, memory = self.reader(inputs, *state)
        content = self.content(torch.cat([inputs, output], -1)).tanh()
        return output, (reader, self.memory.write(memory, content))
