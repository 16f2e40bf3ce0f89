"""Uniformly random actions."""

import torch
from torch import Tensor

from alfcore import nest
from alfcore.distributions.discrete import Categorical, is_index
from alfcore.nest import Nest
from alfcore.nest.structure import packer
from alfcore.specs import ActionMasks, BoundedTensorSpec, TensorSpec


class RandomActions:
    """Draws actions of `action_spec` uniformly, among those that the `action_mask` allows.

    The mask is found through `observation_spec`. A float that lacks a bound is exponential from its
    one bound, or standard normal if it has none.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        self._spec, self._masks = action_spec, ActionMasks(observation_spec, action_spec)
        is_one_choice = isinstance(action_spec, BoundedTensorSpec) and is_index(action_spec)
        self._plain_shape = None
        """The shape of the scores for the commonest action: one leaf of indices, with no mask."""
        if is_one_choice and not self._masks:
            self._plain_shape = (*action_spec.shape, action_spec.num_choices)

    def __call__(self, observation: Nest, batch_size: int) -> Nest:
        """Return random legal actions, `[batch_size, ...]`, for a batch of observations."""
        device = nest.flatten(observation)[0].device
        if self._plain_shape:
            return torch.rand((batch_size, *self._plain_shape), device=device).argmax(-1)
        pairs = zip(nest.flatten(self._spec), self._masks(observation), strict=True)
        return packer(self._spec)(_draw(spec, mask, batch_size, device) for spec, mask in pairs)


def _draw(spec: TensorSpec, mask: Tensor | None, batch_size: int, device: torch.device) -> Tensor:
    if spec.is_discrete and isinstance(spec, BoundedTensorSpec):
        # Each legal choice is equally likely to get the highest score.
        scores = torch.rand((batch_size, *spec.shape, spec.num_choices), device=device)
        return Categorical(scores, spec, mask).mode
    # A spec draws in float64, which Apple's GPUs lack.
    return spec.sample(batch_size, device=device if device.type != "mps" else None).to(device)
