"""The base of the algorithms that learn Q-values from a replay buffer."""

import abc
from typing import Annotated, Any, ClassVar

from torch import nn
from typing_extensions import override

from alfcore.algorithms.base.replaying import Replaying
from alfcore.algorithms.base.value_based import ValueBased
from alfcore.algorithms.toolkit.critic import Critic as Critic  # saved runs may name it here
from alfcore.algorithms.toolkit.transitions import Transitions
from alfcore.data import Hindsight
from alfcore.networks import Target
from alfcore.networks.network import has_batch_norm
from alfcore.networks.weights import parts_of
from alfcore.options import Count, Named, Rate
from alfcore.steps import Experience
from alfcore.updates import Replay


class OffPolicy(Replaying, ValueBased):
    """The base of algorithms that learn Q-values from n-step transitions, with target networks.

    A subclass calls `build_critic` and `build_target` in `build`, and takes each batch apart with
    `transitions`. `QLearning` and `QActorCritic` also bring the acting.
    """

    only_for_training: ClassVar = {*Replaying.only_for_training, "hindsight"}

    search_space: ClassVar = {"target_rate": [0.005, 0.02, 0.05]}

    target_rate: Rate | None = 0.005
    """How far a target network moves towards the trained one at each move. 1 is a hard copy, and
    with None there is no target network."""
    target_every: Count = 1
    """Updates between the moves of the target networks."""
    hindsight: Annotated[Hindsight, Named(future=Hindsight)] | None = None
    """Hindsight experience replay: replay episodes with the goals that they achieved. "future", or
    the bare flag, takes the reward function from a goal environment."""

    @abc.abstractmethod
    @override
    def build(self) -> None:
        super().build()

    def build_target(self, network: nn.Module) -> Target[Any]:
        """A target network for `network`, as `target_rate` and `target_every` describe it."""
        if self.target_rate is None and self.target_every != 1:
            raise ValueError("target_every is set, but with target_rate=None there is no target.")
        return Target(network, self.target_rate, self.target_every)

    def transitions(self, experience: Experience) -> Transitions:
        """A replayed batch as n-step transitions, with scalar rewards and normalised inputs."""
        steps = self.with_scalar_reward(experience.time_step)
        parts = steps, self.percept(steps), experience.action, self.gamma, self.n_step
        needs_stand_ins = len(steps.step_type) > self.n_step + 1 and has_batch_norm(self)
        return Transitions(*parts, experience.valid if needs_stand_ins else None)

    @override
    def after_update(self) -> None:
        """Move each `Target` that the algorithm holds, at any depth."""
        for module in parts_of(self):
            if isinstance(module, Target):
                module.follow()

    @override
    def replay(self, **changes: Any) -> Replay:
        return super().replay(**{"hindsight": self.hindsight} | changes)
