"""SAC with normalised networks: CrossQ, XQC and SimbaV2. They differ from it only in settings."""

from collections.abc import Sequence
from functools import partial

import torch

from alfcore.algorithms.q_learning.sac import SAC
from alfcore.networks import MLP, Backbone, CategoricalValue, NamedValueHead, Spherical
from alfcore.options import Count, Positive, Rate
from alfcore.updates import LinearSchedule, Scheduled


class CrossQ(SAC):
    """SAC with batch normalisation in the critic, and no target network (Bhatt et al. 2024).

    It is off-policy, and takes continuous, discrete and mixed actions with finite bounds.
    """

    hidden_sizes: Sequence[Count] = (128, 128)
    critic_backbone: Backbone | None = MLP(norm="batch")
    target_rate: Rate | None = None
    actor_delay: Count = 3
    batch_size: Count = 128
    # As in the paper. With SAC's values, the actor sticks to its bounds while Q is still wrong.
    optimizer = partial(torch.optim.Adam, betas=(0.5, 0.999))
    learning_rate: Scheduled = Scheduled(1e-3)
    temperature: Positive = 1.0


class SimbaV2(SAC):
    """SAC whose features and weights have length 1, with a categorical critic (Lee et al. 2025).

    It is off-policy, and takes continuous, discrete and mixed actions with finite bounds.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("Pendulum-v1", seed=0)
        >>> agent = SimbaV2(env.observation_spec(), env.action_spec(), warmup_steps=122)
        >>> alfcore.train(agent, env, steps=128, progress=False).learner.updates  # 2 a step
        12
    """

    hidden_sizes: Sequence[Count] = (128,)
    backbone: Backbone | None = Spherical(expansion=2)
    value_head: NamedValueHead | None = CategoricalValue(-5, 5, atoms=51)
    normalize_rewards: bool = True
    batch_size: Count = 64
    updates_per_step: Positive | None = 2.0
    actor_delay: Count = 2
    target_rate: Rate | None = 0.02
    learning_rate: Scheduled = Scheduled(LinearSchedule(2e-3, 1e-4))
    temperature: Positive = 0.01
    continuous_entropy: float = -0.5


class XQC(SimbaV2):
    """SAC with batch normalisation, unit weights and a categorical critic (Palenicek et al. 2025).

    It is off-policy, and takes continuous, discrete and mixed actions with finite bounds.
    """

    hidden_sizes: Sequence[Count] = (128, 128)
    backbone: Backbone | None = MLP(norm="batch", unit_weights=True)
    batch_size: Count = 128
    updates_per_step: Positive | None = None
    actor_delay: Count = 3
