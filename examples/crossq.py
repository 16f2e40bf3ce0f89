from functools import partial

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms import SAC
from alfcore.nest import Nest
from alfcore.networks import MLP
from alfcore.options import Count
from alfcore.updates import Phase


class CrossQ(SAC):
    """SAC with batch normalisation in the critic, and no target network (Bhatt et al. 2024)."""

    critic_backbone = MLP((256, 256), norm="batch")
    target_rate: None = None
    # As in the paper. With SAC's values, the actor sticks to its bounds while Q is still wrong.
    optimizer = partial(torch.optim.Adam, betas=(0.5, 0.999))
    learning_rate, temperature = 1e-3, 1.0
    batch_size = 128
    actor_delay: Count = 3
    """Updates of the critic for each update of the actor."""

    def q_outputs(
        self, features: Tensor, action: Nest, next_features: Tensor, next_action: Nest
    ) -> tuple[Tensor, Tensor]:
        """One pass values both halves, so that both are normalised by the same statistics."""
        drawn = [leaf if torch.is_tensor(leaf) else leaf.sample() for leaf in next_action]
        actions = nest.concatenate([nest.flatten(action), drawn])
        outputs = self.critic.values.outputs(torch.cat([features, next_features]), actions)
        return outputs.chunk(2, dim=1)

    def phases(self) -> list[Phase]:
        critic = self.update_for([self.critic], ["critic"])
        others = self.parameters_apart_from(self.critic)
        actor = self.update_for(others, ["actor", "temperature"], every=self.actor_delay)
        return [self.phase(source=self.replay(), updates=[critic, actor])]
