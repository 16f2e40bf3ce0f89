"""The edges of a node: all actions of a discrete spec, or some drawn from a policy."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.distributions import Categorical, compute_log_probability
from alfcore.nest import Nest
from alfcore.specs import ActionMasks, BoundedTensorSpec
from alfcore.specs.masks import choices_per_element


def count_actions(action_spec: Nest) -> float:
    """How many different actions there are. It is infinite if a leaf is continuous or unbounded."""
    specs = nest.flatten(action_spec)
    if not all(spec.is_discrete and isinstance(spec, BoundedTensorSpec) for spec in specs):
        return math.inf
    return math.prod(size for spec in specs for size in _sizes(spec))


class AllActions(nn.Module):
    """Enumerates the actions of a nest of bounded discrete specs, from 0 to `count - 1`.

    The last element varies fastest. `observation_spec` is needed to find the action masks.
    """

    _choices: Tensor
    _minima: Tensor

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        super().__init__()
        if count_actions(action_spec) == math.inf:
            raise ValueError(f"Only bounded integers can be listed, but got {action_spec}.")
        self._spec, self._specs = action_spec, nest.flatten(action_spec)
        self._masks = ActionMasks(observation_spec, action_spec)
        self._widths = [spec.numel for spec in self._specs]
        sizes = [size for spec in self._specs for size in _sizes(spec)]
        minima = [np.broadcast_to(spec.minimum, spec.shape).ravel() for spec in self._specs]
        self.count = math.prod(sizes)
        choices = torch.from_numpy(np.indices(sizes).reshape(len(sizes), -1).T.copy())
        self.register_buffer("_choices", choices, persistent=False)
        self.register_buffer("_minima", torch.tensor(np.concatenate(minima)).long(), False)

    def forward(self, numbers: Tensor) -> Nest:
        """Return the nest of actions, `[..., *shape]`, that have the given numbers, `[...]`."""
        parts = (self._choices[numbers] + self._minima).split(self._widths, -1)
        leaves = (
            part.reshape((*numbers.shape, *spec.shape)).to(spec.dtype)
            for part, spec in zip(parts, self._specs, strict=True)
        )
        return nest.pack_sequence_as(self._spec, leaves)

    def log_probs(self, distributions: Nest) -> Tensor:
        """Return each action's log-probability under a nest of distributions, `[..., count]`."""
        first, *others = nest.flatten(distributions)
        if isinstance(first, Categorical) and not (others or first.event_shape):
            return first.log_probs
        numbers = torch.arange(self.count, device=self._choices.device)
        numbers = numbers.expand(*first.batch_shape, -1).movedim(-1, 0)
        return compute_log_probability(distributions, self(numbers)).movedim(0, -1)

    def legal(self, observation: Nest) -> Tensor | tuple[()]:
        """Return which actions the observation allows, `[..., count]`, or `()` without a mask."""
        legal: Tensor | None = None
        choices = self._choices.split(self._widths, -1)
        for mask, spec, own in zip(self._masks(observation), self._specs, choices, strict=True):
            if mask is not None:
                places = own + spec.num_choices * torch.arange(spec.numel, device=own.device)
                allowed = mask.flatten(-spec.ndim - 1)[..., places].all(-1)
                legal = allowed if legal is None else legal & allowed
        return () if legal is None else legal


def sample_candidates(distributions: Nest, count: int) -> tuple[Nest, Tensor]:
    """Draw `count` candidate actions for each of B search nodes (Hubert et al. 2021).

    `distributions` is a nest with batch shape `[B]`. The result is the `actions` of a `Node`,
    `[B, count, ...]`, and its `prior_logits`, `[B, count]`.
    """
    actions = nest.map_structure(lambda p: p.sample((count,)).transpose(0, 1), distributions)
    return actions, logits_of_draws(actions)


def logits_of_draws(actions: Nest) -> Tensor:
    """Return the prior logits, `[B, K]`, of K sampled actions, a nest of `[B, K, ...]`.

    The first occurrence of an action gets the log of how often it was drawn. Its repeats get -inf,
    so that a search gives each distinct action one edge.
    """
    flat = [leaf.reshape(*leaf.shape[:2], -1) for leaf in nest.flatten(actions)]
    same = torch.stack([(leaf[:, :, None] == leaf[:, None]).all(-1) for leaf in flat]).all(0)
    return (same.sum(-1) * ~same.tril(-1).any(-1)).log()


def _sizes(spec: BoundedTensorSpec) -> list[int]:
    return np.broadcast_to(choices_per_element(spec), spec.shape).ravel().tolist()  # type: ignore[no-any-return]
