"""The gated transformer of Parisotto et al. (2020), over a window that is kept in the state."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks.memory.recurrent import GRU, starting_state
from alfcore.networks.network import Network
from alfcore.options import Count
from alfcore.options.checking import checked
from alfcore.specs import TensorSpec


class Window(NamedTuple):
    inputs: Any
    """The inputs of each layer, `[B, window, size]`, the oldest first."""
    is_filled: Any
    """`[B, window]`, true for the steps of this episode."""


class Transformer(Network):
    """A gated transformer (Parisotto et al. 2020) that keeps a window of past steps as its state.

    It is called like a `Core`, but a sequence takes one pass, with no loop over time.

    Args:
        input_spec: The spec of the input vector.
        size: The width of the layers and of the output, a multiple of `heads`.
        window: How many earlier steps each layer attends to, within the episode.
        layers: The number of layers.
        heads: The number of attention heads.
    """

    @checked
    def __init__(
        self,
        input_spec: TensorSpec,
        size: Count = 64,
        window: Count = 32,
        layers: Count = 1,
        heads: Count = 4,
    ) -> None:
        if size % heads:
            raise ValueError(f"A Transformer's size, {size}, must be a multiple of {heads} heads.")
        state_spec = Window((TensorSpec((window, size)),) * layers, TensorSpec(window, torch.bool))
        super().__init__(input_spec, TensorSpec(size), state_spec)
        self.window, self.embedding = window, nn.Linear(input_spec.numel, size)
        self.layers = nn.ModuleList(_Layer(size, window, heads) for _ in range(layers))

    def forward(
        self, inputs: Tensor, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        state = starting_state(self, inputs, state, first)
        if inputs.ndim == 2:
            output, state = self(inputs[None], state, None if first is None else first[None])
            return output[0], state
        window, features = self.window, self.embedding(inputs.transpose(0, 1))
        first = torch.zeros_like(inputs[..., 0], dtype=torch.bool) if first is None else first
        # Episodes are numbered from that of the state. An empty place belongs to none.
        own = first.long().cumsum(0).transpose(0, 1)
        episode = torch.cat([state.is_filled.long() - 1, own], 1)
        places = torch.arange(window + len(inputs), device=inputs.device)
        age = places[window:, None] - places
        is_seen = (own[..., None] == episode[:, None]) & (age >= 0) & (age <= window)
        is_kept, kept = episode[:, -window:] == own[:, -1:], []
        for layer, before in zip(self.layers, nest.flatten(state.inputs), strict=True):
            joined = torch.cat([before, features], 1)
            kept.append(joined[:, -window:] * is_kept[..., None])
            features = layer(joined, is_seen, age.clamp(0, window))
        return features.transpose(0, 1), Window(tuple(kept), is_kept)


class _Layer(nn.Module):
    def __init__(self, size: int, window: int, heads: int) -> None:
        super().__init__()
        self.window, self.heads, self.norm = window, heads, nn.LayerNorm(size)
        self.query, self.key = nn.Linear(size, size), nn.Linear(size, size, bias=False)
        self.value = nn.Linear(size, size)
        self.ages = nn.Parameter(torch.randn(heads, size // heads, window + 1))
        self.feed_forward = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.ReLU())
        self.attention_gate, self.feed_forward_gate = _Gate(size), _Gate(size)

    def forward(self, joined: Tensor, is_seen: Tensor, age: Tensor) -> Any:
        """From `[B, window + T, size]` to `[B, T, size]`. `age` is `[T, window + T]`."""
        normed = self.norm(joined)
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normed[:, self.window :]), self.key(normed), self.value(normed))
        )
        scores = query @ key.transpose(2, 3)
        scores = scores + (query @ self.ages).gather(-1, age.expand_as(scores))
        scores = torch.where(is_seen[:, None], scores * query.shape[-1] ** -0.5, -1e9)
        attended = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
        features = self.attention_gate(joined[:, self.window :], attended)
        return self.feed_forward_gate(features, self.feed_forward(features))


class _Gate(nn.Module):
    """A GRU's step in place of a residual sum. At first it lets most of the stream pass."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gru = GRU(TensorSpec(size), size)
        nn.init.constant_(self.gru.from_input.bias[size : 2 * size], 2.0)

    def forward(self, stream: Tensor, update: Tensor) -> Tensor:
        return self.gru.step(self.gru.prepare(update), stream)[0]
