"""REPS (Peters et al. 2010) and QREPS (Bas-Serrano et al. 2021), from samples.

Episodes end, so the measure over steps has no fixed mass: the duals hold exp(eta d) / eta, and not
its logarithm. What flows into a state is whatever makes the rollout itself feasible.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms.base.actor_critic import ActorCritic, ActorCriticState, Estimates
from alfcore.algorithms.toolkit.option_groups import RolloutOptions
from alfcore.distributions import Categorical, compute_entropy, compute_kl, compute_log_probability
from alfcore.nest import Nest
from alfcore.networks import ActionValues, EncodingNetwork, without_keys
from alfcore.options import Count, Positive
from alfcore.specs import Pointers, clip_to_spec
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import LinearSchedule, Phase, Rollout, Scheduled

_STEEPEST = 5.0


class REPS(RolloutOptions, ActorCritic):
    """Relative entropy policy search: it imitates its own steps, weighted by exp(eta TD error).

    It is on-policy, and takes continuous, discrete and mixed actions.
    """

    omitted_options: ClassVar = {"share_features", "gae_lambda", "value_weight"}

    learning_rate: Scheduled = Scheduled(LinearSchedule(3e-3))
    eta: Positive = 50.0
    """How far an iteration moves: the inverse weight of the relative entropy, in scaled rewards."""
    epochs: Count = 10
    """Passes over each rollout, for the dual and then again for the policy."""

    def values(
        self, experience: Experience, state: ActorCriticState
    ) -> tuple[Tensor, Tensor, Nest]:
        """Each step's V, the baseline of its TD error (V or Q), and the critic's memory."""
        features, memory = self.critic_features(experience.time_step, state)
        value = self.value_head(features)
        return value, value, memory

    def train_step(self, experience: Experience, state: ActorCriticState) -> AlgStep:
        """The loss of the dual problem, which trains the value function."""
        value, baseline, memory = self.values(experience, state)
        reward, onwards = self._outcome(experience.time_step, value)
        scaled = self.eta * (error := reward + onwards - baseline)
        # Beyond a point the exponential goes on as its tangent, and so cannot overflow.
        mass = scaled.clamp_max(_STEEPEST).exp() + math.exp(_STEEPEST) * (scaled - _STEEPEST).relu()
        info = LossInfo(
            {"dual": (mass - 1) / self.eta + value - onwards}, {"td_error": error.abs()}
        )
        return AlgStep(state=state._replace(critic=memory), info=info)

    def weigh(self, experience: Experience) -> Experience:
        """Put each step's weight for imitation into `extras`. The weights average 1."""
        value, baseline, _ = self.values(experience, nest.index(experience.state, 0))
        logits = self.eta * self.preference(experience.time_step, value, baseline)
        logits = torch.where(experience.valid, logits.clamp_max(_STEEPEST), -1e9)
        weights = logits.flatten().softmax(0).view_as(logits) * experience.valid.sum()
        return experience._replace(extras=weights)

    def preference(self, steps: TimeStep, value: Tensor, baseline: Tensor) -> Tensor:
        """The exponent of a step's weight, over eta: here its TD error."""
        reward, onwards = self._outcome(steps, value)
        return reward + onwards - baseline

    def policy_loss(self, experience: Experience, policy: Nest) -> LossInfo:
        # The weight 1 of the old policy is taken exactly, as a divergence, and not from samples.
        kl, entropy = compute_kl(experience.rollout_info.policy, policy), compute_entropy(policy)
        loss = kl - (experience.extras - 1) * compute_log_probability(
            policy, experience.action
        ).clamp_min(-20)
        losses = {"policy": loss, "entropy": -self.entropy_weight * entropy}
        return LossInfo(losses, {"kl": kl, "entropy": entropy})

    def phases(self) -> list[Phase]:
        window = self.sequence_length if self.memory else 1
        source = Rollout(self.unroll_length, self.epochs, self.batch_size, window)
        dual, policy = (
            self.update_for(self.parameters_apart_from(self.actor)),
            self.update_for([self.actor]),
        )
        return [
            self.phase(name="dual", source=source, updates=[dual], preprocess=None),
            self.phase(
                name="policy",
                step=self.policy_step,
                source=source,
                updates=[policy],
                preprocess=self.weigh,
            ),
        ]

    def _outcome(self, steps: TimeStep, value: Tensor) -> tuple[Tensor, Tensor]:
        """The reward of each step's action, and the discounted value that it leads to."""
        reward = self.scaled_reward(self.with_scalar_reward(steps))
        return reward.roll(-1, 0), (self.gamma * steps.discount * value).roll(-1, 0)


class QREPS(REPS):
    """REPS with Q-values: V is their soft maximum, and the policy follows exp(eta (Q - V)).

    It is on-policy, and takes continuous, discrete and mixed actions.
    """

    action_samples: Count = 8
    """How many continuous actions are drawn for the soft maximum. Discrete ones are all counted."""

    def build_networks(self) -> None:
        super().build_networks()
        del self.value_head
        if Pointers(self.observation_spec, self.action_spec):  # Q needs the items' keys
            options = self.encoder_options() | self.backbone_options(critic=True)
            self.critic = EncodingNetwork(self.percept_spec, pointers=self.action_spec, **options)
        size, layers = self.critic.output_size, self.hidden_sizes[-1:]  # type: ignore[union-attr]
        has_floats = any(spec.is_continuous for spec in nest.flatten(self.action_spec))
        self.q = ActionValues(size, self.action_spec, layers if has_floats else (), self.activation)

    def estimate(
        self, time_step: TimeStep, state: ActorCriticState
    ) -> tuple[Estimates, ActorCriticState]:
        policy, actor = self.actor(self.percept(time_step), state.actor, time_step.is_first())
        features, critic = self.critic_features(time_step, state)
        estimates = Estimates(policy, self.soft_value(features, policy))
        return estimates, state._replace(actor=actor, critic=critic)

    def values(
        self, experience: Experience, state: ActorCriticState
    ) -> tuple[Tensor, Tensor, Nest]:
        features, memory = self.critic_features(experience.time_step, state)
        [q] = self.q.of(features, clip_to_spec(experience.action, self.action_spec))
        return self.soft_value(features, experience.rollout_info.policy), q, memory

    def soft_value(self, features: Tensor, policy: Nest) -> Tensor:
        """V = log E[exp(eta Q)] / eta, over the actions of `policy`."""
        leaves = zip(nest.flatten(policy), self.q.specs, strict=True)
        drawn = [
            None if s.is_discrete else s.clip(p.sample((self.action_samples,))) for p, s in leaves
        ]
        [logit], branches = self.q(features, drawn)
        logit, choices = (
            self.eta * logit,
            (p for p in nest.flatten(policy) if isinstance(p, Categorical)),
        )
        for [branch], choice in zip(branches, choices, strict=True):
            each = (choice.log_probs + self.eta * branch).logsumexp(-1)
            logit = logit + each.reshape(*logit.shape, -1).sum(-1)
        if logit.ndim == without_keys(features).ndim:
            logit = logit.logsumexp(0) - math.log(self.action_samples)
        return logit / self.eta  # type: ignore[no-any-return]

    def preference(self, steps: TimeStep, value: Tensor, baseline: Tensor) -> Tensor:
        return baseline - value
