"""Advantage actor-critic (Mnih et al. 2016), with all environments in step."""

from alfcore.algorithms.base.actor_critic import ActorCritic
from alfcore.algorithms.toolkit.option_groups import SoftReturnOptions
from alfcore.distributions import compute_log_probability
from alfcore.nest import Nest
from alfcore.options import Count
from alfcore.steps import Experience, LossInfo
from alfcore.updates import LinearSchedule, Phase, Rollout, Scheduled


class A2C(SoftReturnOptions, ActorCritic):
    """Advantage actor-critic: one policy-gradient step on each short rollout.

    It is on-policy, and takes continuous, discrete and mixed actions.
    """

    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    unroll_length: Count = 8
    """Steps of each environment between updates."""

    def policy_loss(self, experience: Experience, policy: Nest) -> LossInfo:
        log_prob = compute_log_probability(policy, experience.action)
        return LossInfo({"policy": -log_prob * experience.extras.advantage})

    def phases(self) -> list[Phase]:
        return [self.phase(source=Rollout(self.unroll_length, bootstrap=False))]
