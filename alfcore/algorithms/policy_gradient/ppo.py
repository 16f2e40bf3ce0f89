"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Mapping

from alfcore import ops
from alfcore.algorithms.base.actor_critic import ActorCritic
from alfcore.algorithms.toolkit.option_groups import RolloutOptions
from alfcore.distributions import compute_kl, compute_log_probability
from alfcore.nest import Nest
from alfcore.options import NonNegative, Positive
from alfcore.steps import Experience, LossInfo
from alfcore.updates import LinearSchedule, Phase, Rollout, Scheduled


class PPO(RolloutOptions, ActorCritic):
    """Proximal policy optimisation: epochs of clipped policy-gradient steps on each rollout.

    It is on-policy, and takes continuous, discrete and mixed actions.

    Example:
        >>> import alfcore
        >>> env = alfcore.make_env("CartPole-v1", num_envs=8, seed=0)
        >>> agent = PPO(env.observation_spec(), env.action_spec(), memory="gru", epochs=1)
        >>> run = alfcore.train(agent, env, steps=500, progress=False)
        >>> run.metrics["episode/return"] > 0
        True
    """

    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    entropy_weight: Scheduled = Scheduled(LinearSchedule(0.02))
    clip: Scheduled = Scheduled(0.2)
    """How far from 1 the probability ratio may move before it gains nothing."""
    kl_weight: NonNegative = 0.0
    """The weight of a penalty on the KL divergence from the policy that acted."""
    max_kl: Positive | None = None
    """Stop training on a rollout once the KL divergence exceeds this."""
    normalize_advantages: bool = True
    """Standardise the advantages of each rollout."""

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

    def phases(self) -> list[Phase]:
        window = self.sequence_length if self.memory else 1
        source = Rollout(self.unroll_length, self.epochs, self.batch_size, window, bootstrap=False)
        return [self.phase(source=source, stop=self._moved_too_far if self.max_kl else None)]

    def _moved_too_far(self, metrics: Mapping[str, float]) -> bool:
        return self.max_kl is not None and metrics["kl"] > self.max_kl
