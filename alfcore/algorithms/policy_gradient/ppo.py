"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from alfcore import nest, ops
from alfcore.algorithms.base.actor_critic import ActorCritic, Estimates
from alfcore.algorithms.toolkit.option_groups import RolloutOptions, SoftReturnOptions
from alfcore.distributions import Categorical, compute_kl, compute_log_probability
from alfcore.nest import Nest
from alfcore.networks import PopArt
from alfcore.options import Fraction, NonNegative, Positive
from alfcore.steps import Experience, LossInfo
from alfcore.updates import LinearSchedule, Optimize, Phase, Rollout, Scheduled, Update

_RATE_CHANGE, _MOST_RATE_CHANGE = 1.5, 10.0


class PPO(SoftReturnOptions, RolloutOptions, ActorCritic):
    """Proximal policy optimisation: epochs of clipped policy-gradient steps on each rollout.

    It is on-policy, and takes continuous, discrete and mixed actions.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("CartPole-v1", num_envs=8, seed=0)
        >>> agent = PPO(env.observation_spec(), env.action_spec(), memory="gru", epochs=1)
        >>> run = alfcore.train(agent, env, steps=500, progress=False)
        >>> run.metrics["episode/return"] > 0
        True
    """

    corrects_for_lag: ClassVar = True
    earlier_defaults: ClassVar = {1: {"barrier": 0.0, "gae_lambda": 0.95}}

    search_space: ClassVar = {"clip": [0.1, 0.2, 0.3]}

    # Once a task is solved, a lower lambda lets the critic's errors lead the policy astray.
    gae_lambda: Fraction = 0.98
    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    entropy_weight: Scheduled = Scheduled(LinearSchedule(0.02))
    clip: Scheduled = Scheduled(0.2)
    """How far from 1 the probability ratio may move before it gains nothing."""
    kl_weight: NonNegative = 0.0
    """The weight of a penalty on the KL divergence from the policy that acted."""
    max_kl: Positive | None = None
    """Stop training on a rollout once the KL divergence exceeds this."""
    desired_kl: Positive | None = None
    """Steer the learning rate so that training on a rollout moves the policy by this KL divergence.
    The rate stays within a factor of 10 of `learning_rate`."""
    barrier: NonNegative = 1.0
    """The weight of a penalty that keeps every discrete choice in use, as a multiple of
    `entropy_weight`. The entropy alone cannot bring back a choice that has become rare."""
    normalize_advantages: bool = True
    """Standardise the advantages of each rollout."""
    normalize_values: bool = False
    """Let the critic learn its targets standardised by their running statistics."""

    def build(self) -> None:
        super().build()
        if self.normalize_values:
            self.value_head: Any = PopArt(self.value_head)
        self.rate_factor = nn.Buffer(torch.ones(())) if self.desired_kl else None

    def preprocess_experience(self, experience: Experience) -> Experience:
        experience = super().preprocess_experience(experience)
        if not self.normalize_advantages:
            return experience
        advantage = ops.standardize(experience.extras.advantage, experience.valid)
        return experience._replace(extras=experience.extras._replace(advantage=advantage))

    def policy_loss(self, experience: Experience, policy: Nest) -> LossInfo:
        targets = experience.extras
        log_ratio = compute_log_probability(policy, experience.action) - targets.log_prob
        ratio = ops.probability_ratio(log_ratio)
        losses = {"policy": ops.clipped_surrogate_loss(ratio, targets.advantage, self.clip)}
        if self.kl_weight:
            losses["kl"] = self.kl_weight * compute_kl(experience.rollout_info.policy, policy)
        metrics = {"kl": ratio - 1 - log_ratio, "clip_fraction": (ratio - 1).abs() > self.clip}
        return LossInfo(losses, metrics)

    def loss(self, experience: Experience, estimates: Estimates) -> LossInfo:
        info = super().loss(experience, estimates)
        choices = [leaf for leaf in nest.flatten(estimates.policy) if isinstance(leaf, Categorical)]
        if self.barrier and choices:
            barrier = self.barrier * sum(leaf.kl_from_uniform() for leaf in choices)
            info = info.with_losses(entropy=info.losses["entropy"] + self.entropy_weight * barrier)
        if isinstance(self.value_head, PopArt):
            info = info.with_losses(value=info.losses["value"] / self.value_head.deviation.square())
        return info

    def after_iteration(self, experience: Experience) -> None:
        # These come first, as the normalisers are still those that the rollout was trained with.
        if isinstance(self.value_head, PopArt):
            targets = self.preprocess_experience(experience).extras.value
            self.value_head.update(targets[experience.valid])
        if self.rate_factor is not None and self.desired_kl:
            _steer(self.rate_factor, self._kl_since(experience) / self.desired_kl)
        super().after_iteration(experience)

    def update_for(
        self,
        trains: Sequence[nn.Module | Tensor],
        losses: Sequence[str] | None = None,
        **fields: Any,
    ) -> Update:
        rule = Optimize(self.learning_rate, self.optimizer, self.max_grad_norm, self.rate_factor)
        return Update(rule, trains, losses, **fields)

    def logged_learning_rates(self) -> dict[str, float]:
        factor = 1.0 if self.rate_factor is None else float(self.rate_factor)
        return {name: factor * rate for name, rate in super().logged_learning_rates().items()}

    def phases(self) -> list[Phase]:
        window = self.sequence_length if self.memory else 1
        source = Rollout(self.unroll_length, self.epochs, self.batch_size, window, bootstrap=False)
        return [self.phase(source=source, stop=self._moved_too_far if self.max_kl else None)]

    def _moved_too_far(self, metrics: Mapping[str, float]) -> bool:
        return self.max_kl is not None and metrics["kl"] > self.max_kl

    def _kl_since(self, rollout: Experience) -> Tensor:
        """How far the policy has moved from the one that collected the rollout."""
        policy, _ = self.action_distribution(rollout.time_step, nest.index(rollout.state, 0))
        return ops.masked_mean(compute_kl(rollout.rollout_info.policy, policy), rollout.valid)


def _steer(rate_factor: Tensor, share_of_desired: Tensor) -> None:
    """Raise the rate if the policy has moved less than half as far as wanted, or the reverse."""
    direction = (share_of_desired < 0.5).float() - (share_of_desired > 2).float()
    rate_factor.mul_(_RATE_CHANGE**direction).clamp_(1 / _MOST_RATE_CHANGE, _MOST_RATE_CHANGE)
