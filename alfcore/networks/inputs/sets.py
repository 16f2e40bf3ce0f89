"""Encoders of sets and graphs. Each gives features for every item, which are then pooled."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks.inputs.encoders import default_encoder
from alfcore.networks.layers import mlp, orthogonal
from alfcore.networks.network import Network, NetworkLike, Stateless, as_network, device_of, mode
from alfcore.networks.pointers import KEY_SIZE, Keyed
from alfcore.options import Count, Whole
from alfcore.options.checking import check_option
from alfcore.specs import PaddedGraph, PaddedSet, TensorSpec, sample_from_spec
from alfcore.specs.padded import Padded, item_spec, items_of


class _ItemLeaves(nn.Module):
    """The default encodings of an item's leaves, joined: `[..., N, size]`."""

    def __init__(self, padded_spec: Nest) -> None:
        super().__init__()
        encoders = list(map(default_encoder, nest.flatten(item_spec(padded_spec))))
        self.encoders = nn.ModuleList(encoders)
        self.size = sum(encoder.output_spec.numel for encoder in encoders)

    def forward(self, items: Nest) -> Tensor:
        pairs = zip(self.encoders, nest.flatten(items), strict=True)
        return torch.cat([encoder(leaf)[0] for encoder, leaf in pairs], -1)


class SetEncoder(nn.Module):
    """The default encoder of a set: the same layers for each item (Zaheer et al. 2017, Deep Sets).

    Args:
        spec: The set's spec.
        size: The number of features of each item.
        layers: How many layers there are.
    """

    def __init__(self, spec: PaddedSet, size: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.items = _ItemLeaves(check_option("spec", spec, PaddedSet).items)
        sizes = [check_option("size", size, Count)] * check_option("layers", layers, Count)
        self.layers = mlp(self.items.size, sizes, "relu")

    def forward(self, inputs: PaddedSet) -> Any:
        """Map a batch of sets to the features of their items, `[B, N, size]`."""
        return self.layers(self.items(inputs.items))


class GraphEncoder(nn.Module):
    """The default encoder of a graph: message passing (Gilmer et al. 2017).

    In each round a node takes in the mean message of its incoming edges and, apart from that, of
    its outgoing ones. A message is made of the other node and the edge's features. A node starts
    from its own features and its two degrees.

    Args:
        spec: The graph's spec.
        size: The number of features of each node.
        rounds: How many edges away a node's features can see.
    """

    def __init__(self, spec: PaddedGraph, size: int = 64, rounds: int = 3) -> None:
        super().__init__()
        size, rounds = check_option("size", size, Count), check_option("rounds", rounds, Whole)
        self.nodes = _ItemLeaves(check_option("spec", spec, PaddedGraph).nodes)
        self.edges = _ItemLeaves(spec.edges) if nest.flatten(spec.edges) else None
        self.start = mlp(self.nodes.size + 2, [size], "relu")
        edge_size = self.edges.size if self.edges else 0
        self.rounds = nn.ModuleList(_Round(size, edge_size) for _ in range(rounds))

    def forward(self, inputs: PaddedGraph) -> Any:
        """Map a batch of graphs to the features of their nodes, `[B, N, size]`."""
        nodes, real = self.nodes(inputs.nodes), inputs.edge_mask[..., None, None].float()
        # An edge works both ways: with each of its ends as the receiver, and the other the sender.
        receivers = inputs.edge_links.unsqueeze(-1)
        blank = nodes.new_zeros(*nodes.shape[:2], 2, 1)
        degrees = blank.scatter_add(1, receivers, real.expand_as(receivers))
        nodes = self.start(torch.cat([nodes, degrees.squeeze(-1).log1p()], -1))
        edges = self.edges(inputs.edges) if self.edges else None
        shares = real / degrees.gather(1, receivers).clamp_min(1)
        for layer in self.rounds:
            nodes = layer(nodes, edges, receivers, shares)
        return nodes


class _Round(nn.Module):
    def __init__(self, size: int, edge_size: int) -> None:
        super().__init__()
        self.sent = orthogonal(nn.Linear(size, 2 * size), 1.0)
        self.edge = orthogonal(nn.Linear(edge_size, 2 * size), 1.0) if edge_size else None
        self.update, self.norm = mlp(3 * size, [size], "relu"), nn.LayerNorm(size)

    def forward(self, nodes: Tensor, edges: Any, receivers: Tensor, shares: Tensor) -> Any:
        """`receivers`, and the `shares` that messages have in their means, are `[B, E, 2, 1]`."""
        sent = self.sent(nodes).unflatten(-1, (2, -1))
        receivers = receivers.expand(-1, -1, -1, nodes.shape[-1])
        messages = sent.gather(1, receivers.flip(2))
        if self.edge:
            messages = messages + self.edge(edges).unflatten(-1, (2, -1))
        received = torch.zeros_like(sent).scatter_add(1, receivers, shares * messages.relu())
        return self.norm(nodes + self.update(torch.cat([nodes, received.flatten(-2)], -1)))


class _EdgeIndexed(nn.Module):
    """Calls a module as torch_geometric does, on all the graphs of a batch as one.

    Shapes stay fixed: the padding's edges are loops on one more node, which is then left out.
    """

    def __init__(self, module: nn.Module, spec: PaddedGraph) -> None:
        super().__init__()
        self.module, self.nodes = module, _ItemLeaves(spec.nodes)
        has_edges = nest.flatten(spec.edges) and _takes(module, "edge_attr")
        self.edges = _ItemLeaves(spec.edges) if has_edges else None
        self.to(device_of(module))
        if self._mixes_graphs(spec):
            raise ValueError(
                f"{type(module).__name__} lets nodes affect each other without an edge, as "
                "BatchNorm, GraphNorm and torch_geometric's LayerNorm do. That would count the "
                "padding and the other graphs of a batch. Use torch.nn.LayerNorm."
            )

    def forward(self, inputs: PaddedGraph) -> Any:
        nodes = self.nodes(inputs.nodes)
        graphs, limit = nodes.shape[:2]
        starts = limit * torch.arange(graphs, device=nodes.device)[:, None, None]
        spare = starts[-1] + limit
        links = torch.where(inputs.edge_mask.unsqueeze(-1), inputs.edge_links + starts, spare)
        x = nn.functional.pad(nodes.flatten(0, 1), (0, 0, 0, 1))
        edges = {"edge_attr": self.edges(inputs.edges).flatten(0, 1)} if self.edges else {}
        output = self.module(x, edge_index=links.flatten(0, 1).T, **edges)
        if output.ndim != 2 or output.shape[0] != x.shape[0]:
            raise ValueError(
                f"{type(self.module).__name__} must give features for each node, [nodes, size], "
                f"but for {len(x)} nodes it gave {tuple(output.shape)}. alfcore pools them."
            )
        return output[:-1].unflatten(0, (graphs, limit))

    @torch.no_grad()
    def _mixes_graphs(self, spec: PaddedGraph) -> bool:
        # The trial runs in eval mode, which would hide a BatchNorm.
        if any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in self.modules()):
            return True
        graphs = sample_from_spec(spec, 4, torch.Generator().manual_seed(0))
        graphs = nest.map_structure(lambda leaf: leaf.to(device_of(self)), graphs)
        with mode(self, training=False):
            alone, among_others = self(nest.index(graphs, slice(1))), self(graphs)[:1]
        return not torch.allclose(alone, among_others, rtol=1e-3, atol=1e-3)


def _takes(module: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(module.forward).parameters


class _Pooled(Network):
    """The mean and the maximum of the items' features, and the log of their number."""

    def __init__(self, encoder: Network, spec: Padded, is_target: bool) -> None:
        size = encoder.output_spec.shape[1]
        super().__init__(spec, TensorSpec(2 * size + 1), encoder.state_spec)
        self.encoder = encoder
        self.keys = orthogonal(nn.Linear(size, KEY_SIZE), 1.0) if is_target else None

    def forward(
        self, inputs: Padded, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        mask = items_of(inputs).mask.unsqueeze(-1)
        items, count = torch.where(mask, self.encoder(inputs)[0], 0.0), mask.float().sum(-2)
        largest = torch.where(count > 0, torch.where(mask, items, -torch.inf).amax(-2), 0.0)
        pooled = torch.cat([items.sum(-2) / count.clamp_min(1), largest, count.log1p()], -1)
        return Keyed(pooled, (self.keys(items),)) if self.keys else pooled, ()


def padded_encoder(spec: Padded, source: NetworkLike | None, is_target: bool) -> Network:
    """The encoder of a set or a graph. For the target of a pointer, its output is `Keyed`."""
    if source is None:
        source = SetEncoder(spec) if isinstance(spec, PaddedSet) else GraphEncoder(spec)
    module = source if isinstance(source, nn.Module) else source(spec)
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected {source} to build a torch.nn.Module, but got {module!r}.")
    if _takes(module, "edge_index"):
        graph = check_option("The input of an encoder that takes edge_index", spec, PaddedGraph)
        encoder: Network = Stateless(_EdgeIndexed(module, graph), spec)
    else:
        encoder = as_network(module, spec)
    limit = items_of(spec).mask.numel
    if getattr(encoder.output_spec, "shape", ())[:-1] == (limit,):
        return _Pooled(encoder, spec, is_target)
    if is_target:
        raise ValueError(
            f"An action points into the input of {type(module).__name__}, so that must give "
            f"features for each item, [B, {limit}, size], but gives {encoder.output_spec}."
        )
    return encoder
