"""Q-functions that are fitted to whole episodes, as compared by Quillen et al. (2018)."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from alfcore import nest, ops
from alfcore.algorithms.base.greedy import QLearning
from alfcore.algorithms.toolkit.option_groups import (
    ActionOptimizerOptions,
    TargetOptimizerOptions,
    ValueHeadOptions,
)
from alfcore.nest import Nest
from alfcore.networks import mode
from alfcore.options import Count, Fraction, Rate
from alfcore.specs import TensorSpec
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import LinearSchedule, Scheduled

# Whole episodes need neither bootstrapping nor windows.
_UNUSED = {"n_step", "target_rate", "target_every", "sequence_length", "burn_in", "state_stride"}


class MonteCarloQ(TargetOptimizerOptions, ValueHeadOptions, QLearning):
    """Q-learning by regression on the return that followed each action.

    It has no actor, takes continuous, discrete and mixed actions, and needs episodes that end.
    """

    omitted_options: ClassVar = _UNUSED
    replays_whole_episodes: ClassVar = True

    batch_size: Count = 256
    """Rows in a minibatch. Its episodes are padded to a power of two that holds the longest."""

    value = QLearning.best_value

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        steps = self.with_scalar_reward(experience.time_step)
        features, state = self.critic.encoder(self.percept(steps), state, steps.is_first())
        return AlgStep(features, state, self.loss(experience._replace(time_step=steps), features))

    def loss(self, episodes: Experience, features: Tensor) -> LossInfo:
        """The critic's loss on episodes with a scalar reward, given its features of each step."""
        critic = self.critic
        outputs = critic.values.outputs(features, episodes.action)
        with torch.no_grad(), mode(critic, training=False):
            returns = self.returns(episodes, features)
        return critic.loss(outputs, critic.head.target_for(returns), "value")

    def returns(self, episodes: Experience, features: Tensor) -> Tensor:
        """What Q is fitted to, `[T, B]`, given the critic's features of each step."""
        _, best = self.best_for_target(self.critic, features, episodes.time_step.observation)
        return self.discounted(episodes.time_step, self.critic.values.mean(best))

    def discounted(self, steps: TimeStep, best_value: Tensor) -> Tensor:
        """The returns. A truncated episode ends on the best value of its final observation."""
        terms = steps.reward, best_value, steps.step_type, steps.discount
        return ops.discounted_return(*terms, self.gamma)


class CorrectedMonteCarloQ(MonteCarloQ):
    """Monte Carlo Q-learning whose returns are corrected by the advantages of the later actions.

    It has no actor, takes continuous, discrete and mixed actions, and needs episodes that end.
    """

    target_rate: Rate | None = 0.005
    target_every: Count = 1
    correction: Scheduled = Scheduled(LinearSchedule(0.0, 1.0), Fraction)
    """The weight of the later actions' advantages in the return. At 0 this is MonteCarloQ."""

    def build(self) -> None:
        super().build()
        # Errors of the advantages add up along an episode, and would feed on themselves.
        self.target = self.build_target(self.critic)

    def returns(self, episodes: Experience, features: Tensor) -> Tensor:
        """y[t] = r[t] + sum over k > t of gamma^(k - t) (r[k] - A[k])."""
        steps, target = episodes.time_step, self.target.network
        features, _ = target.encoder(self.percept(steps), (), steps.is_first())
        [value] = target.values.of(features, episodes.action)
        _, best = self.best_for_target(target, features, steps.observation)
        best_value = target.values.mean(best)
        # The optimiser may miss the action that was taken, but no advantage is above 0.
        advantage = self.correction * (value - best_value).clamp_max(0)
        corrected = steps._replace(reward=steps.reward - advantage.roll(1, 0))
        return self.discounted(corrected, best_value).add(advantage)


class SupervisedQ(ActionOptimizerOptions, QLearning):
    """Q is the logit of an episode's success, given the mean of its actions from there on.

    It has no actor, takes continuous, discrete and mixed actions, and needs episodes that end.
    """

    omitted_options: ClassVar = {*_UNUSED, "gamma"}
    replays_whole_episodes: ClassVar = True
    skipped_checks: ClassVar = {"truncation", "learning"}  # it has neither values nor returns

    batch_size: Count = 256
    """Rows in a minibatch. Its episodes are padded to a power of two that holds the longest."""
    success_return: float = 0.0
    """An episode whose rewards add up to more than this is a success."""

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        steps = self.with_scalar_reward(experience.time_step)
        features, state = self.critic.encoder(self.percept(steps), state, steps.is_first())
        return AlgStep(features, state, self.loss(experience._replace(time_step=steps), features))

    def loss(self, episodes: Experience, features: Tensor) -> LossInfo:
        """The cross-entropy of success, weighted so that both outcomes count the same."""
        steps, valid = episodes.time_step, episodes.valid

        def onwards(rewards: Tensor) -> Tensor:
            zeros, ones = torch.zeros_like(rewards), torch.ones_like(steps.discount)
            return ops.discounted_return(rewards, zeros, steps.step_type, ones, 1.0)

        remaining = onwards(torch.ones_like(steps.reward)).clamp_min(1)

        def relabelled(spec: TensorSpec, leaf: Tensor) -> Tensor:
            if spec.is_discrete:  # which has no mean
                return leaf
            return onwards(leaf.roll(1, 0)) / remaining.reshape(*valid.shape, *[1] * spec.ndim)

        action = nest.map_structure(relabelled, self.action_spec, episodes.action)
        [logit] = self.critic.values.of(features, action)
        goes_on = (~steps.is_first()).float()
        goes_on[0] = 0
        so_far = ops.running_sum(goes_on * steps.reward, goes_on)
        success = so_far + onwards(steps.reward) > self.success_return
        successes, failures = (valid & success).sum(), (valid & ~success).sum()
        balance = torch.where(successes > 0, successes / failures.clamp_min(1), 1.0)
        error = binary_cross_entropy_with_logits(logit, success.float(), reduction="none")
        metrics = {"accuracy": (logit > 0) == success}
        return LossInfo({"success": torch.where(success, 1.0, balance) * error}, metrics, error)
