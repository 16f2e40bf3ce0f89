"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for the lag of its actors."""

from typing import ClassVar

from alfcore import ops
from alfcore.algorithms.base.actor_critic import ActorCritic, Advantages, Estimates
from alfcore.distributions import compute_log_probability
from alfcore.nest import Nest
from alfcore.options import Count, Positive
from alfcore.steps import Experience, LossInfo
from alfcore.updates import LinearSchedule, Phase, Rollout, Scheduled


class IMPALA(ActorCritic):
    """An actor-critic whose V-trace targets allow for rollouts of a slightly older policy.

    It is on-policy, and takes continuous, discrete and mixed actions. It is meant for `actors`.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("CartPole-v1", num_envs=8, seed=0)
        >>> agent = IMPALA(env.observation_spec(), env.action_spec())
        >>> alfcore.train(agent, env, steps=200, progress=False).metrics["train/ratio"] > 0
        True
    """

    corrects_for_lag: ClassVar = True

    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    entropy_weight: Scheduled = Scheduled(LinearSchedule(0.01))
    unroll_length: Count = 16
    """Steps of each environment between updates."""
    epochs: Count = 2
    """Updates on each rollout. V-trace is worked out anew for each."""
    max_ratio: Positive = 1.0
    """The cap on V-trace's probability ratios."""

    def preprocess_experience(self, experience: Experience) -> Experience:
        """The advantages depend on the present weights, and so wait for `loss`."""
        log_prob = compute_log_probability(experience.rollout_info.policy, experience.action)
        return experience._replace(extras=log_prob)

    def loss(self, experience: Experience, estimates: Estimates) -> LossInfo:
        steps, acted = self.with_scalar_reward(experience.time_step), experience.extras
        log_ratio = compute_log_probability(estimates.policy, experience.action).detach() - acted
        value = estimates.value.detach()
        terms = self.scaled_reward(steps), value, steps.step_type, steps.discount, self.gamma
        target = ops.vtrace(*terms, log_ratio, self.gae_lambda, self.max_ratio)
        experience = experience._replace(extras=Advantages(target - value, target, acted))
        ratio = log_ratio.exp().clamp_max(self.max_ratio)
        return super().loss(experience, estimates).with_metrics(ratio=ratio)

    def policy_loss(self, experience: Experience, policy: Nest) -> LossInfo:
        log_prob = compute_log_probability(policy, experience.action)
        return LossInfo({"policy": -log_prob * experience.extras.advantage})

    def phases(self) -> list[Phase]:
        return [self.phase(source=Rollout(self.unroll_length, self.epochs))]
