"""Scoring the items of a set one by one, as pointer networks do (Vinyals et al. 2015)."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from alfcore.distributions import Categorical
from alfcore.networks.layers import mlp, orthogonal
from alfcore.specs import PointerSpec

KEY_SIZE = 64


class Keyed(NamedTuple):
    """What an encoder with `pointers` gives: its features, and a key for each item to choose from.

    Attributes:
        features: `[..., size]`, the same for any order of the items.
        keys: For each `PointerSpec` leaf of the action, `[..., N, 64]`.
    """

    features: Any
    keys: tuple[Any, ...]


def without_keys(features: Tensor | Keyed) -> Tensor:
    """Return an encoder's features, `[..., size]`, whether or not they are `Keyed`."""
    return features.features if isinstance(features, Keyed) else features


def require_keyed(features: Any, who: str) -> Keyed:
    if not isinstance(features, Keyed):
        raise ValueError(
            f"{who} has an action that points to an item, so it needs Keyed features. Build their "
            "EncodingNetwork with pointers=action_spec."
        )
    return features


class ItemScores(nn.Module):
    """`size` numbers for each item, from its key and a query. All items share the weights."""

    def __init__(self, size: int, gain: float) -> None:
        super().__init__()
        last = orthogonal(nn.Linear(KEY_SIZE, size), gain)
        self.layers = mlp(KEY_SIZE, [KEY_SIZE], "relu").append(last)

    def forward(self, query: Tensor, keys: Tensor) -> Any:
        """From `[..., KEY_SIZE]` and `[..., N, KEY_SIZE]` to `[..., N, size]`."""
        return self.layers((query.unsqueeze(-2) + keys).relu())


class PointerHead(nn.Module):
    """Maps `input_size` features and the items' keys to a policy over the items that `spec` names.

    It is the default head of a `PointerSpec`. Its weights do not depend on the number of items.
    """

    def __init__(self, input_size: int, spec: PointerSpec) -> None:
        super().__init__()
        if not isinstance(spec, PointerSpec):
            raise ValueError(f"A pointer head needs a PointerSpec, but got {spec}. Set points_to.")
        self.spec, self.query = spec, orthogonal(nn.Linear(input_size, KEY_SIZE), 1.0)
        self.scores = ItemScores(1, gain=0.01)

    def forward(self, features: Tensor, mask: Tensor | None, keys: Tensor) -> Categorical:
        """Return the distribution over the items in `mask`, `[..., N]`, by their `keys`."""
        return Categorical(self.scores(self.query(features), keys).squeeze(-1), self.spec, mask)
