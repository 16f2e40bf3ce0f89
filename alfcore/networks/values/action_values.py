"""Q-values for any nest of actions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from alfcore import nest
from alfcore.distributions import Categorical
from alfcore.distributions.discrete import is_index
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.networks.backbones import Backbone, Layers, build_backbone
from alfcore.networks.heads import require_choices
from alfcore.networks.inputs.encoders import flatten_leaf
from alfcore.networks.layers import Activation, Noisy, run_layers
from alfcore.networks.network import is_intercepted
from alfcore.networks.pointers import KEY_SIZE, ItemScores, Keyed, require_keyed, without_keys
from alfcore.networks.values.value_heads import ScalarValue, ValueHead
from alfcore.specs import BoundedTensorSpec, PointerSpec, TensorSpec
from alfcore.specs.tensor_spec import as_operand, to_unit

_MAX_COMBINATIONS = 1024


class Values(NamedTuple):
    """A critic's outputs: `base`, plus one branch's entry for each discrete element of the action.

    M is the axis of the ensemble's members. The `shape` of the value head, if any, follows it.
    """

    base: Tensor
    """`[M, *batch]`."""
    branches: list[Tensor]
    """For each discrete leaf, `[M, *batch, *leaf shape, num_choices]`."""

    def expected(self, chances: Sequence[Tensor]) -> Tensor:
        """The mean, `[M, *batch]`, when the choices have these chances: one-hot for an action."""
        pairs = zip(self.branches, chances, strict=True)
        return sum(((q * p).flatten(self.base.ndim).sum(-1) for q, p in pairs), self.base)


class ActionValues(nn.Module):
    """An ensemble of Q-networks that value any nest of actions, given an observation's features.

    Continuous leaves of the action are inputs. Each discrete element has a branch with an output
    for each choice, and the branches of the chosen values are added. The branch of a `PointerSpec`
    scores each item by its key, so the features must then be `Keyed`.

    Args:
        input_size: The width of the features.
        action_spec: The actions to value.
        hidden_sizes: The widths of each member's layers.
        activation: What follows each layer.
        members: How many Q-networks there are. Results have an axis for them, M, in front.
        dueling: Centre each branch around a separate value of the observation (Wang et al. 2016).
        backbone: Builds each member's layers, in place of the plain ones.
        head: What the outputs mean. By default each is an expected return.
        noisy: Make the linear layers `Noisy`, wherever they stand in an `nn.Sequential`.

    Examples:
        >>> import torch
        >>> from alfcore.specs import BoundedTensorSpec
        >>> spec = {"gear": BoundedTensorSpec((), torch.int64, 0, 4), "gas": BoundedTensorSpec(1)}
        >>> action = {"gear": torch.tensor([0, 3, 4]), "gas": torch.zeros(3, 1)}
        >>> ActionValues(8, spec, members=2).of(torch.zeros(3, 8), action).shape
        torch.Size([2, 3])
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
        backbone: Backbone | None = None,
        head: ValueHead | None = None,
        noisy: bool = False,
    ) -> None:
        super().__init__()
        self.action_spec, self.specs = action_spec, nest.flatten(action_spec)
        self.head = head or ScalarValue()
        self.discrete = [
            require_choices(spec, join_path("action", path))
            for path, spec in nest.flatten_with_path(action_spec)
            if spec.is_discrete
        ]
        self._lists_combinations = bool(self.discrete) and not self.head.is_linear
        if self._lists_combinations:
            self._require_few_combinations()
        self.dueling = dueling or not self.discrete
        self._plain = [spec for spec in self.discrete if not isinstance(spec, PointerSpec)]
        self._sizes = [1] * self.dueling + [s.numel * s.num_choices for s in self._plain]
        self._has_floats = len(self.discrete) < len(self.specs)
        is_one_choice = self._plain == [action_spec] and not action_spec.shape
        self._has_one_branch = is_one_choice and is_index(action_spec) and members == 1
        inputs = input_size + sum(spec.numel for spec in self.specs if spec.is_continuous)
        width, self._pointers = math.prod(self.head.shape), len(self.discrete) - len(self._plain)
        outputs = width * sum(self._sizes) + self._pointers * KEY_SIZE
        self.members = nn.ModuleList()
        for _ in range(members):
            layers = build_backbone(inputs, hidden_sizes, activation, backbone, gain=None)
            layers.append(nn.Linear(layers.output_size, outputs))
            self.members.append(Layers(*(map(_with_noise, layers) if noisy else layers)))
        if len([*self.parameters()]) < sum(len([*member.parameters()]) for member in self.members):
            raise ValueError("backbone must build a new module at each call, but repeats one.")
        if self._pointers:
            self.scores: Any = nn.ModuleList(
                nn.ModuleList(ItemScores(width, gain=0.1) for _ in range(members))
                for _ in range(self._pointers)
            )

    def forward(self, features: Any, action: Nest = None) -> Values:
        """The base and the branches, for `[*batch, input_size]` features.

        Only the continuous leaves of `action` are read, so without those it may be left out. They
        may have more dimensions in front, for several candidates.
        """
        if self._pointers:
            features, keys = require_keyed(features, "ActionValues")
        outputs = self._run_members(features, action)
        if self._pointers:  # the last outputs are their queries
            own = outputs.shape[-1] - self._pointers * KEY_SIZE
            outputs, *queries = outputs.split([own, *[KEY_SIZE] * self._pointers], -1)
        if self.head.shape:
            outputs = outputs.unflatten(-1, (*self.head.shape, sum(self._sizes))).movedim(-2, 1)
        parts = [outputs] if len(self._sizes) == 1 else [*outputs.split_with_sizes(self._sizes, -1)]
        base = parts.pop(0).squeeze(-1) if self.dueling else outputs.new_zeros(outputs.shape[:-1])
        branches = list(map(self._branch, parts, self._plain))
        if self._pointers:  # which are not centred, as that mean would count the padding
            plain, scored = iter(branches), map(self._item_values, self.scores, queries, keys)
            branches = [
                next(scored if isinstance(s, PointerSpec) else plain) for s in self.discrete
            ]
        return Values(base, branches)

    def chances(self, action: Nest) -> list[Tensor]:
        """What `Values.expected` takes, from discrete leaves that are values or distributions."""
        leaves = zip(self.specs, nest.flatten(action), strict=True)
        return [_chances(spec, leaf) for spec, leaf in leaves if spec.is_discrete]

    def outputs(self, features: Tensor | Keyed, action: Nest) -> Tensor:
        """What the head reads as the return of an action, `[M, *batch, *head.shape]`.

        A discrete leaf of the action may be a `Categorical`, which is averaged over exactly.
        """
        if is_table(self) and _is_choice_for(features, action):
            return q_table(self, features).gather(1, action.reshape(-1, 1)).view(1, *action.shape)
        values, chances = self(features, action), self.chances(action)
        if self._lists_combinations and not all(map(torch.is_tensor, nest.flatten(action))):
            return self.head.mix(self._of_combinations(values), self._combined(chances, torch.mul))
        return self._head_last(values.expected(chances))

    def of(self, features: Tensor | Keyed, action: Nest) -> Tensor:
        """Q(s, a), the mean of `outputs`, `[M, *batch]`."""
        return self.head.mean(self.outputs(features, action))

    def maximize(
        self, features: Tensor | Keyed, floats: Sequence[Tensor], masks: Sequence[Tensor | None]
    ) -> tuple[Nest, Tensor]:
        """Complete an action with the best legal discrete leaves, by the members' mean Q.

        Args:
            features: `[*batch, input_size]`.
            floats: The continuous leaves of the action, in order.
            masks: For every leaf of the action its mask or `None`, as `ActionMasks` gives them.

        Returns:
            The action, and the `outputs` for it.
        """
        if is_table(self) and masks[0] is None:
            highest, choice = q_table(self, features).max(1)
            batch = without_keys(features).shape[:-1]
            return choice.view(batch), highest.view(1, *batch)
        leaves = self._with_floats(floats)
        values, masks = self(features, leaves), self._of_discrete(masks)
        choose = self._best_combination if self._lists_combinations else self._best_of_each_branch
        choices = iter(choose(values, masks))
        leaves = [next(choices) if leaf is None else leaf for leaf in leaves]
        outputs = self._head_last(values.expected(self.chances(leaves)))
        return nest.pack_sequence_as(self.action_spec, leaves), outputs

    def soft_maximum(
        self, features: Tensor | Keyed, floats: Sequence[Tensor], masks: Sequence[Tensor | None]
    ) -> Tensor:
        """Each member's log sum exp Q over all legal choices of the discrete leaves, `[M, *batch]`.

        The arguments are those of `maximize`. Without discrete leaves, this is Q.
        """
        values = self(features, self._with_floats(floats))
        penalties = self._penalties(values, self._of_discrete(masks))
        if self._lists_combinations:
            q = self.head.mean(self._of_combinations(values))
            return (q + self._combined(penalties, torch.add)).logsumexp(-1)
        # Q is a sum over the elements of the action, and so is its log sum exp.
        total = self.head.mean(self._head_last(values.base))
        for branch, penalty in zip(values.branches, penalties, strict=True):
            of_elements = (self.head.mean(self._head_last(branch)) + penalty).logsumexp(-1)
            total = total + of_elements.reshape(*total.shape, -1).sum(-1)
        return total

    def soft_policy(
        self, features: Tensor | Keyed, masks: Sequence[Tensor | None], temperature: float
    ) -> list[Categorical]:
        """For each leaf of a discrete action, the softmax of Q / `temperature` under its mask."""
        base, branches = self(features)
        policy = []
        for branch, spec, mask in zip(branches, self.discrete, masks, strict=True):
            outputs = self._head_last(base[(..., *[None] * (spec.ndim + 1))] + branch)
            policy.append(_masked(self.mean(outputs) / temperature, spec, mask))
        return policy

    def continuous_inputs(self, action: Nest) -> list[Tensor]:
        """The continuous leaves of an action, each as a vector from -1 to 1, `[*batch, size]`."""
        leaves = zip(self.specs, nest.flatten(action), strict=True)
        return [_unit(spec, leaf) for spec, leaf in leaves if spec.is_continuous]

    def mean(self, outputs: Tensor) -> Tensor:
        """The members' mean Q, from `[M, *batch, *head.shape]` to `[*batch]`."""
        means = self.head.mean(outputs)
        return means[0] if means.shape[0] == 1 else means.mean(0)

    def _with_floats(self, floats: Sequence[Tensor]) -> list[Any]:
        """The leaves of an action: these continuous ones, and None for each discrete one."""
        given = iter(floats)
        return [next(given) if spec.is_continuous else None for spec in self.specs]

    def _of_discrete(self, masks: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [mask for mask, spec in zip(masks, self.specs, strict=True) if spec.is_discrete]

    def _penalties(self, values: Values, masks: Sequence[Tensor | None]) -> list[Tensor]:
        """For each branch, 0 for a legal choice and else -1e9, `[*batch, *leaf shape, choices]`."""
        first = (0,) * (1 + len(self.head.shape))
        return [
            _masked(torch.zeros_like(branch[first]), spec, mask).logits
            for branch, spec, mask in zip(values.branches, self.discrete, masks, strict=True)
        ]

    def _run_members(self, features: Tensor, action: Nest) -> Tensor:
        """The outputs of the last layers, `[M, *batch, size]`."""
        floats = self.continuous_inputs(action) if self._has_floats else []
        batch = floats[0].shape[:-1] if floats else features.shape[:-1]
        if len(batch) < features.ndim:
            inputs = (torch.cat([features, *floats], -1) if floats else features).flatten(0, -2)
            each = [member(inputs) for member in self.members]
        else:
            each = [_of_candidates(member, features, floats) for member in self.members]
        outputs = torch.stack(each) if len(each) > 1 else each[0]
        return outputs.view(len(each), *batch, outputs.shape[-1])

    def _branch(self, part: Tensor, spec: BoundedTensorSpec) -> Tensor:
        branch = part.unflatten(-1, (*spec.shape, spec.num_choices)) if spec.shape else part
        return branch - branch.mean(-1, keepdim=True) if self.dueling else branch

    def _item_values(self, members: nn.ModuleList, queries: Tensor, keys: Tensor) -> Tensor:
        """The branch of a pointer, `[M, *head.shape, *batch, N]`."""
        values = torch.stack([member(q, keys) for member, q in zip(members, queries, strict=True)])
        return values.movedim(-1, 1) if self.head.shape else values.squeeze(-1)

    def _head_last(self, outputs: Tensor) -> Tensor:
        return outputs.movedim(1, -1) if self.head.shape else outputs

    def _best_of_each_branch(self, values: Values, masks: Sequence[Tensor | None]) -> list[Tensor]:
        """With a linear head Q is a sum over the branches, so each has its own best choice."""
        branches = zip(map(self._head_last, values.branches), self.discrete, masks, strict=True)
        return [_masked(self.mean(branch), spec, mask).mode for branch, spec, mask in branches]

    def _best_combination(self, values: Values, masks: Sequence[Tensor | None]) -> list[Tensor]:
        q = self.mean(self._of_combinations(values))
        best = (q + self._combined(self._penalties(values, masks), torch.add)).argmax(-1)
        # The number of a combination has a digit for each element, and the last changes fastest.
        leaves = []
        for spec in reversed(self.discrete):
            places = spec.num_choices ** torch.arange(spec.numel - 1, -1, -1, device=best.device)
            digits = (best.unsqueeze(-1) // places % spec.num_choices).view(best.shape + spec.shape)
            leaves.append((digits + as_operand(spec.minimum, digits)).to(spec.dtype))
            best = best // spec.num_choices**spec.numel
        return leaves[::-1]

    def _of_combinations(self, values: Values) -> Tensor:
        """The outputs for all J combinations of choices, `[M, *batch, J, *head.shape]`."""
        return self._head_last(values.base[..., None] + self._combined(values.branches, torch.add))

    def _combined(
        self, tables: Sequence[Tensor], join: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """From `[..., *leaf shape, num_choices]` for each discrete leaf to `[..., J]`."""
        elements = [
            element
            for table, spec in zip(tables, self.discrete, strict=True)
            for element in flatten_leaf(table.movedim(-1, 0), spec.ndim).movedim(0, -1).unbind(-2)
        ]
        return functools.reduce(
            lambda so_far, element: join(so_far[..., None], element[..., None, :]).flatten(-2),
            elements,
        )

    def _require_few_combinations(self) -> None:
        count = math.prod(spec.num_choices**spec.numel for spec in self.discrete)
        if count > _MAX_COMBINATIONS and sum(spec.numel for spec in self.discrete) > 1:
            raise ValueError(
                f"{type(self.head).__name__} values every combination of the discrete choices, and "
                f"there are {count:,}, more than {_MAX_COMBINATIONS:,}. Use QuantileValue."
            )


def is_table(values: ActionValues) -> bool:
    """Whether `q_table` can stand in for `forward`, as in plain DQN, in far fewer operations.

    That takes one member with one number for each choice of one action, and no subclass or hook.
    """
    is_usual = type(values) is ActionValues and type(values.head) is ScalarValue
    return values._has_one_branch and is_usual and not is_intercepted(values)


def q_table(values: ActionValues, features: Any) -> Tensor:
    """The Q of each choice, `[rows, num_choices]`, with the batch as one dimension."""
    [member] = values.members
    table: Tensor = member(features.flatten(0, -2))
    if values.dueling:
        base, branch = table.split_with_sizes(values._sizes, -1)
        table = base + (branch - branch.mean(-1, keepdim=True))
    return table


def _with_noise(layer: nn.Module) -> nn.Module:
    """A linear layer, and those in any `nn.Sequential` of a block, as `Noisy` ones."""
    for stack in [part for part in layer.modules() if isinstance(part, nn.Sequential)]:
        for position, inner in enumerate(stack):
            if isinstance(inner, nn.Linear):
                stack[position] = Noisy(inner)
    return Noisy(layer) if isinstance(layer, nn.Linear) else layer


def _is_choice_for(features: Any, action: Nest) -> bool:
    """Whether the action is one int64 for each row of features, and not a distribution."""
    is_long = isinstance(action, Tensor) and action.dtype == torch.int64
    return is_long and action.shape == features.shape[:-1]


def _masked(values: Tensor, spec: BoundedTensorSpec, mask: Tensor | None) -> Categorical:
    return Categorical(values, spec, None if mask is None else mask.expand_as(values))


def _of_candidates(member: Any, features: Tensor, floats: list[Tensor]) -> Any:
    """A member's outputs for several actions at each observation, `[candidates * batch, size]`."""
    (first, *others), size, actions = member, features.shape[-1], torch.cat(floats, -1)
    if type(first) is not nn.Linear:
        repeated = features.expand(*actions.shape[:-1], size)
        return member(torch.cat([repeated, actions], -1).flatten(0, -2))
    # The features pass through a linear first layer once, and not once for each candidate.
    shared = linear(features, first.weight[:, :size], first.bias)
    hidden = (shared + linear(actions, first.weight[:, size:])).flatten(0, -2)
    return run_layers(others, hidden)


def _unit(spec: TensorSpec, leaf: Tensor) -> Tensor:
    """A leaf as a vector, from -1 to 1 where it has bounds."""
    if isinstance(spec, BoundedTensorSpec):
        center, radius = spec.center_and_radius()
        leaf = to_unit(leaf, center, np.asarray(radius + (radius == 0)))
    return flatten_leaf(leaf, spec.ndim).float()


def _chances(spec: Any, leaf: Tensor | Categorical) -> Tensor:
    if not isinstance(leaf, Tensor):
        return leaf.probs
    index = leaf if is_index(spec) else leaf.long() - as_operand(spec.minimum, leaf.long())
    return (index[..., None] == torch.arange(spec.num_choices, device=leaf.device)).float()
