"""Actions drawn with no policy at all."""

import torch

from alfcore import nest
from alfcore.distributions.discrete import Categorical
from alfcore.nest import Nest
from alfcore.specs import ActionMasks, BoundedTensorSpec, TensorSpec


class RandomActions:
    """Draws actions uniformly from those that an observation's masks allow.

    A float without finite bounds is drawn as its spec's `sample` does.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        self._spec, self._masks = action_spec, ActionMasks(observation_spec, action_spec)

    def __call__(self, observation: Nest, batch_size: int) -> Nest:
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
