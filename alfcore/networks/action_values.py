"""Q-values for any nest of actions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from alfcore import nest
from alfcore.distributions import Categorical
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.networks.encoders import flatten_leaf
from alfcore.networks.heads import require_choices
from alfcore.networks.layers import Activation, mlp
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.specs.tensor_spec import as_operand


class Values(NamedTuple):
    """Q(s, a) = base + the sum, over the discrete elements of a, of their choice's branch value.

    The members of an ensemble stand on a leading axis, M.
    """

    base: Tensor
    """`[M, *batch]`."""
    branches: list[Tensor]
    """For each discrete leaf, `[M, *batch, *shape, num_choices]`."""

    def expected(self, chances: Sequence[Tensor]) -> Tensor:
        """The mean of Q, `[M, *batch]`, when choices have these chances: one-hot for an action."""
        pairs = zip(self.branches, chances, strict=True)
        return sum(((q * p).flatten(self.base.ndim).sum(-1) for q, p in pairs), self.base)


class ActionValues(nn.Module):
    """`members` layered heads that value an action, given the features of an observation.

    Continuous leaves of the action are inputs, and discrete ones have an output for each choice.
    With `dueling` (Wang et al. 2016) each element's outputs are centred, around a separate base.
    """

    def __init__(
        self,
        input_size: int,
        action_spec: Nest,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: Activation = "relu",
        *,
        members: int = 1,
        dueling: bool = True,
    ) -> None:
        super().__init__()
        self.specs = nest.flatten(action_spec)
        self.discrete = [
            require_choices(spec, join_path("action", path))
            for path, spec in nest.flatten_with_path(action_spec)
            if spec.is_discrete
        ]
        self.dueling = dueling or not self.discrete
        self._sizes = [int(self.dueling), *(s.numel * s.num_choices for s in self.discrete)]
        inputs = input_size + sum(spec.numel for spec in self.specs if spec.is_continuous)
        self.members = nn.ModuleList(
            mlp(inputs, hidden_sizes, activation, gain=None).append(
                nn.Linear([inputs, *hidden_sizes][-1], sum(self._sizes))
            )
            for _ in range(members)
        )

    def forward(self, features: Tensor, action: Nest = None) -> Values:
        """Only the continuous leaves of `action` are read, so without those it may be left out.

        They may have more dimensions in front, for several candidates.
        """
        leaves = zip(self.specs, nest.flatten(action), strict=action is not None)
        floats = [_unit(spec, leaf) for spec, leaf in leaves if spec.is_continuous]
        batch = floats[0].shape[:-1] if floats else features.shape[:-1]
        if len(batch) < features.ndim:
            inputs = (torch.cat([features, *floats], -1) if floats else features).flatten(0, -2)
            outputs = [member(inputs) for member in self.members]
        else:
            outputs = [_of_candidates(member, features, floats) for member in self.members]
        base, *parts = torch.stack(outputs).unflatten(1, batch).split(self._sizes, -1)
        pairs = zip(parts, self.discrete, strict=True)
        branches = [part.unflatten(-1, (*spec.shape, spec.num_choices)) for part, spec in pairs]
        if self.dueling:
            branches = [branch - branch.mean(-1, keepdim=True) for branch in branches]
        return Values(base.sum(-1), branches)

    def chances(self, action: Nest) -> list[Tensor]:
        """What `Values.expected` takes, from discrete leaves that are values or policies."""
        leaves = zip(self.specs, nest.flatten(action), strict=True)
        return [_chances(spec, leaf) for spec, leaf in leaves if spec.is_discrete]

    def of(self, features: Tensor, action: Nest) -> Tensor:
        """Q(s, a), `[members, *batch]`. A discrete leaf may be a distribution, to average over."""
        return self(features, action).expected(self.chances(action))  # type: ignore[no-any-return]


def _of_candidates(member: Any, features: Tensor, floats: list[Tensor]) -> Any:
    """The features pass through the first layer once, and not once for each candidate."""
    (first, *others), size = member, features.shape[-1]
    shared = linear(features, first.weight[:, :size], first.bias)
    hidden = (shared + linear(torch.cat(floats, -1), first.weight[:, size:])).flatten(0, -2)
    for layer in others:
        hidden = layer(hidden)
    return hidden


def _unit(spec: TensorSpec, leaf: Tensor) -> Tensor:
    """A leaf as a vector, from -1 to 1 where it has bounds."""
    if isinstance(spec, BoundedTensorSpec):
        center, radius = spec.center_and_radius()
        leaf = (leaf - as_operand(center, leaf)) / as_operand(radius + (radius == 0), leaf)
    return flatten_leaf(leaf, spec.ndim).float()


def _chances(spec: Any, leaf: Tensor | Categorical) -> Tensor:
    if not isinstance(leaf, Tensor):
        return leaf.probs
    index = leaf.long() - as_operand(spec.minimum, leaf.long())
    return (index[..., None] == torch.arange(spec.num_choices, device=leaf.device)).float()  # type: ignore[no-any-return]
