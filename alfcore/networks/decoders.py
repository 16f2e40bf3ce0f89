"""From features back to the leaves of an observation."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from torch import Tensor, nn

from alfcore import nest
from alfcore.distributions import Categorical
from alfcore.nest import Nest
from alfcore.networks.heads import Projection
from alfcore.networks.inputs.encoders import flatten_leaf, is_bytes, leaf_kind
from alfcore.networks.layers import Activation, mlp
from alfcore.networks.network import as_network
from alfcore.options.checking import suggest
from alfcore.specs import TensorSpec
from alfcore.specs.masks import is_for_networks
from alfcore.specs.padded import require_unpadded

Decoders: TypeAlias = Mapping[str, nn.Module | Callable[[TensorSpec], nn.Module]] | None
"""By the path of a leaf, a module from features to its shape, or a function of the features' spec.

For categories it gives logits, in one more dimension.
"""


class LeafDecoders(nn.Module):
    """Decodes features into each leaf of an observation, apart from the action masks.

    Args:
        input_size: The number of features.
        spec: The observation's nest of specs.
        hidden_sizes: The hidden layers of the default decoder, an MLP.
        activation: The activation of those layers.
        decoders: Replacements by leaf path: modules, or functions of the features' spec. Each
            outputs its leaf's shape, with a last dimension of logits for a categorical leaf.
    """

    def __init__(
        self,
        input_size: int,
        spec: Nest,
        hidden_sizes: Sequence[int] = (64,),
        activation: Activation = "relu",
        decoders: Decoders = None,
    ) -> None:
        super().__init__()
        require_unpadded(spec, "A decoder")
        leaves, decoders = dict(nest.flatten_with_path(spec)), decoders or {}
        self.specs = {p: s for p, s in leaves.items() if is_for_networks(p)} or leaves
        for path in decoders.keys() - self.specs.keys():
            raise ValueError(f"There is no leaf {path!r} to decode. {suggest(path, self.specs)}")
        self.decoders = nn.ModuleList()
        for path, leaf in self.specs.items():
            shape = (*leaf.shape, *([leaf.num_choices] if leaf_kind(leaf) == "category" else []))
            if path in decoders:
                decoder = decoders[path]
            else:
                decoder = mlp(input_size, hidden_sizes, activation)
                decoder.append(Projection([input_size, *hidden_sizes][-1], shape, 0.1))
            network = as_network(decoder, TensorSpec(input_size))
            if network.output_spec != TensorSpec(shape):
                raise ValueError(
                    f"The decoder of {path!r} must give shape {shape}, not {network.output_spec}."
                )
            self.decoders.append(network)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """Return each leaf's logits if categorical, or else its mean (bytes as 0 to 1), by path."""
        pairs = zip(self.specs, self.decoders, strict=True)
        return {path: decoder(features)[0] for path, decoder in pairs}

    def losses(self, features: Tensor, observation: Nest) -> dict[str, Tensor]:
        """Return each leaf's cross-entropy or half its squared error, `[*batch]`, by path."""
        targets, losses = dict(nest.flatten_with_path(observation)), {}
        for path, decoded in self(features).items():
            spec, target = self.specs[path], targets[path]
            if leaf_kind(spec) == "category":
                losses[path] = -Categorical(decoded, spec).log_prob(target)
            else:
                error = decoded - (target / 255 if is_bytes(spec) else target.float())
                losses[path] = flatten_leaf(error.square(), spec.ndim).sum(-1) / 2
        return losses
