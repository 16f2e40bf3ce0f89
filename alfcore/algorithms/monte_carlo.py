"""Q-functions that are fitted to whole episodes, as compared by Quillen et al. (2018)."""

import abc
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from alfcore import nest, ops
from alfcore.algorithms.greedy import Greedy
from alfcore.nest import Nest
from alfcore.networks import Target
from alfcore.networks.network import mode
from alfcore.ops.returns import running_sum
from alfcore.options import Count, Fraction
from alfcore.specs import TensorSpec
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import LinearSchedule, Replay, Scheduled


class Episodic(Greedy):
    omitted_options: ClassVar = {"n_step", "target_rate", "target_every"}
    omitted_options |= {"sequence_length", "burn_in", "state_stride"}

    batch_size: Count = 256
    """Rows in a minibatch. Its episodes are padded to a power of two that holds the longest."""

    def replay(self, **changes: Any) -> Replay:
        return super().replay(**{"whole_episodes": True} | changes)

    def windows(self) -> dict[str, Any]:
        return {"state_stride": None}  # an episode starts from no memory

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        steps = self.with_scalar_reward(experience.time_step)
        features, state = self.critic.encoder(self.percept(steps), state, steps.is_first())
        return AlgStep(features, state, self.loss(experience._replace(time_step=steps), features))

    @abc.abstractmethod
    def loss(self, episodes: Experience, features: Tensor) -> LossInfo:
        """Of episodes with a scalar reward, given the critic's features of each step."""


class MonteCarloQ(Episodic):
    """Regression on the return that followed each action."""

    value = Greedy.best_value

    def loss(self, episodes: Experience, features: Tensor) -> LossInfo:
        [value] = self.critic.values.of(features, episodes.action)
        with torch.no_grad(), mode(self.critic, training=False):
            wanted = self.returns(episodes, features)
        error = value - wanted
        return LossInfo({"value": error.square() / 2}, {"value": value}, error.abs())

    def returns(self, episodes: Experience, features: Tensor) -> Tensor:
        _, best = self.best(self.critic, features, episodes.time_step.observation)
        return self.discounted(episodes.time_step, best)

    def discounted(self, steps: TimeStep, best: Tensor) -> Tensor:
        """A truncated episode ends on the best value of its final observation."""
        terms = steps.reward, best, steps.step_type, steps.discount
        return ops.discounted_return(*terms, self.gamma)


class CorrectedMonteCarloQ(MonteCarloQ):
    """Monte Carlo returns, with what the later actions gave away added back."""

    omitted_options: ClassVar = Episodic.omitted_options - {"target_rate", "target_every"}

    correction: Scheduled = Scheduled(LinearSchedule(0.0, 1.0), Fraction)
    """The weight of those advantages; 0 is MonteCarloQ."""

    def build(self) -> None:
        super().build()
        # Errors of the advantages add up along an episode, and would feed on themselves.
        self.target = Target(self.critic, self.target_rate, self.target_every)

    def returns(self, episodes: Experience, features: Tensor) -> Tensor:
        """y[t] = r[t] + sum over k > t of gamma^(k - t) (r[k] - A[k])."""
        steps, target = episodes.time_step, self.target.network
        features, _ = target.encoder(self.percept(steps), (), steps.is_first())
        [value] = target.values.of(features, episodes.action)
        _, best = self.best(target, features, steps.observation)
        # The optimiser may miss the action that was taken, but no advantage is above 0.
        advantage = self.correction * (value - best).clamp_max(0)
        corrected = steps._replace(reward=steps.reward - advantage.roll(1, 0))
        return self.discounted(corrected, best).add(advantage)


class SupervisedQ(Episodic):
    """Q is the logit of an episode's success, given the mean of its actions from there on."""

    omitted_options: ClassVar = {*Episodic.omitted_options, "gamma"}
    skipped_checks: ClassVar = {"truncation", "learning"}  # it has neither values nor returns

    success_return: float = 0.0
    """An episode whose rewards add up to more than this is a success."""

    def loss(self, episodes: Experience, features: Tensor) -> LossInfo:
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
        so_far = running_sum(goes_on * steps.reward, goes_on)
        success = so_far + onwards(steps.reward) > self.success_return
        successes, failures = (valid & success).sum(), (valid & ~success).sum()
        balance = torch.where(successes > 0, successes / failures.clamp_min(1), 1.0)
        error = binary_cross_entropy_with_logits(logit, success.float(), reduction="none")
        metrics = {"accuracy": (logit > 0) == success}
        return LossInfo({"success": torch.where(success, 1.0, balance) * error}, metrics, error)
