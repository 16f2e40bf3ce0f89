"""Rewards for resembling recorded episodes: GAIL (Ho and Ermon 2016) and AIRL (Fu et al. 2018)."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, softplus

from alfcore import nest
from alfcore.algorithms.base.algorithm import Algorithm
from alfcore.algorithms.composed.parts import RewardPart
from alfcore.algorithms.q_learning.ddpg import DDPG
from alfcore.algorithms.toolkit.protocols import HasActionDistribution, HasGamma
from alfcore.nest import Nest
from alfcore.networks import LeafEncoders
from alfcore.options import Count, NonNegative, Positive
from alfcore.specs import Pointers, clip_to_spec
from alfcore.steps import AlgStep, Experience, LossInfo
from alfcore.updates import Replay


class Discriminator(RewardPart):
    """The base of rewards that learn to tell recorded transitions from the controller's own."""

    learns_from: ClassVar = "both"
    omitted_options: ClassVar = {"memory", "memory_size", "sequence_length"}
    omitted_options |= {"epochs", "gamma"}  # it takes the controller's

    updates_per_step: Positive = 1 / 16
    """Updates for each transition that is collected."""
    replay_size: Count = 16_384
    """How many of the controller's steps it keeps, unless the controller has a replay buffer."""
    use_action: bool = True
    """Let the discriminator see the action too, and not just the observation."""
    ignore: Sequence[str] = ()
    """Paths of the observation in which the controller may differ from the data."""
    entropy_weight: NonNegative = 0.0
    """The weight of a bonus for the entropy of the discriminator's prediction."""
    input_noise: NonNegative = 0.0
    """The standard deviation of noise in training, on normalised observations and raw actions."""

    def build(self) -> None:
        super().build()
        spec = self.percept_spec.observation
        self.observations = LeafEncoders(spec, self.encoders, ignore=self.ignore)
        self._pointers = Pointers(spec, self.action_spec)
        self.actions = LeafEncoders(self._pointers.chosen_spec) if self.use_action else None
        self.feature_size = self.observations.output_spec.numel
        self.input_size = self.feature_size + (
            self.actions.output_spec.numel if self.actions else 0
        )

    def adapt_to(self, controller: Algorithm) -> None:
        if isinstance(controller, HasGamma):
            self.gamma = controller.gamma

    def source(self) -> Replay:
        usual = Replay(self.batch_size, self.updates_per_step, replay_size=self.replay_size)
        return dataclasses.replace(usual, warmup_steps=0, data_share=0.5)

    def encode(self, experience: Experience) -> tuple[Tensor, Tensor]:
        """The features of each observation; and of each transition, which are one row fewer."""
        observation = self.percept(experience.time_step).observation
        features = self._noisy(self.observations(observation)[0])
        if not self.actions:
            return features, features[:-1]
        taken = clip_to_spec(experience.action, self.action_spec)
        action, _ = self.actions(self._pointers.chosen(observation, taken))
        return features, torch.cat([features, self._noisy(action)], -1)[:-1]

    def classification_loss(self, logit: Tensor, is_recorded: Tensor) -> Tensor:
        """The cross-entropy of the logit that a transition is recorded, less the entropy bonus."""
        loss = binary_cross_entropy_with_logits(logit, is_recorded.float(), reduction="none")
        return loss - self.entropy_weight * (softplus(logit) - logit.sigmoid() * logit)

    def train_result(
        self, state: Nest, loss: Tensor, logit: Tensor, is_recorded: Tensor
    ) -> AlgStep:
        """The result of `train_step`, from the `[T - 1, B]` loss and logit of each transition."""
        metrics = {"accuracy": (logit > 0) == is_recorded}
        return AlgStep(
            (), state, LossInfo(*nest.map_structure(_padded, ({"verdict": loss}, metrics)))
        )

    def _noisy(self, features: Tensor) -> Tensor:
        if not (self.training and self.input_noise):
            return features
        return features + self.input_noise * torch.randn_like(features)


class GAIL(Discriminator):
    """Generative adversarial imitation: it pays for steps that look recorded.

    As that pay is positive, a termination leads to an absorbing state, which is classified too and
    pays for ever (Kostrikov et al. 2019). So merely staying alive gains nothing.
    """

    input_noise: NonNegative = 0.2
    task_weight: NonNegative = 0.0
    """Above 0, pay this times the environment's reward, plus log sigmoid of the logit."""

    def build(self) -> None:
        super().build()
        self.judge = self.scalar_network(self.input_size + 1)

    def adapt_to(self, controller: Algorithm) -> None:
        super().adapt_to(controller)
        if self.gamma == 1:
            raise ValueError("GAIL's absorbing state pays for ever, so it needs a gamma below 1.")

    def logits(self, experience: Experience) -> tuple[Tensor, Tensor]:
        """That of each transition, `[T - 1, B]`; and that of the absorbing state, `[1, 1]`."""
        _, inputs = self.encode(experience)
        absorbing = torch.cat(
            [inputs.new_zeros(1, 1, self.input_size), inputs.new_ones(1, 1, 1)], -1
        )
        return self.judge(nn.functional.pad(inputs, (0, 1))), self.judge(absorbing)

    def reward(self, experience: Experience) -> Tensor:
        steps = self.with_scalar_reward(experience.time_step)
        step, absorbing = map(logsigmoid if self.task_weight else softplus, self.logits(experience))
        earned = step + (steps.discount[1:] == 0) * absorbing * self.gamma / (1 - self.gamma)
        return _padded(earned).roll(1, 0) + self.task_weight * steps.reward  # type: ignore[no-any-return]

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        (logit, absorbing), is_recorded = self.logits(experience), experience.is_recorded()[:-1]
        is_absorbed = experience.time_step.discount[1:] == 0
        loss = self.classification_loss(logit, is_recorded)
        loss = loss + is_absorbed * self.classification_loss(
            absorbing.expand_as(logit), is_recorded
        )
        return self.train_result(state, loss, logit, is_recorded)


class AIRL(Discriminator):
    """Adversarial inverse reinforcement learning: it learns a reward that explains the data.

    The logit is f - log pi(a | s), and the controller is paid f = r(s) + gamma h(s') - h(s).
    """

    reads_policy: ClassVar = True
    omitted_options: ClassVar = {"reward_weights"}

    use_action: bool = False
    """Let f be one network of the observation and the action, without the shaping h."""

    def build(self) -> None:
        super().build()
        self.gain = self.scalar_network(self.input_size)
        self.potential = None if self.use_action else self.scalar_network(self.feature_size)

    def adapt_to(self, controller: Algorithm) -> None:
        super().adapt_to(controller)
        has_density = isinstance(controller, HasActionDistribution) and not isinstance(
            controller, DDPG
        )
        if not (has_density or self.is_frozen):
            raise ValueError(
                f"AIRL needs a distribution of actions, which {type(controller).__name__} lacks. "
                "Use SAC or PPO as the controller."
            )

    def reward(self, experience: Experience) -> Tensor:
        return _padded(self.advantage(experience)).roll(1, 0)

    def advantage(self, experience: Experience) -> Tensor:
        """f of each transition, `[T - 1, B]`."""
        features, inputs = self.encode(experience)
        gain: Tensor = self.gain(inputs)
        if self.potential is None:
            return gain
        potential, discount = self.potential(features), experience.time_step.discount[1:]
        return gain + self.gamma * discount * potential[1:] - potential[:-1]  # type: ignore[no-any-return]

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        logit = self.advantage(experience) - experience.extras[:-1]
        is_recorded = experience.is_recorded()[:-1]
        return self.train_result(
            state, self.classification_loss(logit, is_recorded), logit, is_recorded
        )


def _padded(transitions: Tensor) -> Tensor:
    """With a row of zeros for the final step, which starts no transition."""
    return torch.cat([transitions, transitions.new_zeros(1, transitions.shape[1])])
