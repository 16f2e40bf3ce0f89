"""Uniformly random actions."""

import torch

from alfcore import nest
from alfcore.distributions.discrete import Categorical
from alfcore.nest import Nest
from alfcore.specs import ActionMasks, BoundedTensorSpec, TensorSpec


class RandomActions:
    """Draws actions of `action_spec` uniformly, among those that the `action_mask` allows.

    The mask is found through `observation_spec`. A float that lacks a bound is exponential from its
    one bound, or standard normal if it has none.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        self._spec, self._masks = action_spec, ActionMasks(observation_spec, action_spec)

    def __call__(self, observation: Nest, batch_size: int) -> Nest:
        """Return random legal actions, `[batch_size, ...]`, for a batch of observations."""
        device = nest.flatten(observation)[0].device

        def draw(spec: TensorSpec, mask: torch.Tensor | None) -> torch.Tensor:
            if not (spec.is_discrete and isinstance(spec, BoundedTensorSpec)):
                # A spec draws in float64, which Apple's GPUs lack.
                return spec.sample(batch_size, device=device if device.type != "mps" else None).to(
                    device
                )
            logits = torch.zeros((batch_size, *spec.shape, spec.num_choices), device=device)
            return Categorical(logits, spec, mask).sample()

        leaves = map(draw, nest.flatten(self._spec), self._masks(observation))
        return nest.pack_sequence_as(self._spec, leaves)
