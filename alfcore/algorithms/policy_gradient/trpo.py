"""Trust region policy optimisation (Schulman et al. 2015)."""

from alfcore import ops
from alfcore.algorithms.base.actor_critic import ActorCritic, Estimates
from alfcore.algorithms.toolkit.option_groups import RolloutOptions, SoftReturnOptions
from alfcore.distributions import compute_entropy, compute_kl, compute_log_probability
from alfcore.nest import Nest
from alfcore.options import Count, NonNegative, Positive
from alfcore.steps import Experience, LossInfo
from alfcore.updates import Phase, Rollout, TrustRegion, Update


class TRPO(SoftReturnOptions, RolloutOptions, ActorCritic):
    """Trust region policy optimisation: one natural-gradient step on each rollout.

    It is on-policy, and takes continuous, discrete and mixed actions.
    """

    max_kl: Positive = 0.01
    """The KL divergence that a step may reach."""
    solver_iterations: Count = 10
    """Iterations of the conjugate gradient method."""
    damping: NonNegative = 0.1
    """A number that is added to the diagonal of the Fisher matrix."""
    epochs: Count = 10
    """The critic's passes over each rollout."""
    batch_size: Count = 256
    """Transitions in a minibatch of the critic."""

    def build(self) -> None:
        if self.share_features:
            raise ValueError("share_features would let the critic move TRPO's policy. Use PPO.")
        super().build()

    def policy_loss(self, experience: Experience, policy: Nest) -> LossInfo:
        targets, entropy = experience.extras, compute_entropy(policy)
        log_ratio = compute_log_probability(policy, experience.action) - targets.log_prob
        advantage = ops.standardize(targets.advantage, experience.valid)
        gain = ops.probability_ratio(log_ratio) * advantage
        kl = compute_kl(experience.rollout_info.policy, policy)
        losses = {"policy": -gain, "entropy": -self.entropy_weight * entropy}
        return LossInfo(losses, {"kl": kl, "entropy": entropy})

    def loss(self, experience: Experience, estimates: Estimates) -> LossInfo:
        """The critic's losses."""
        error = estimates.value - experience.extras.value
        return LossInfo({"value": self.value_weight * error.square()})

    def phases(self) -> list[Phase]:
        window = self.sequence_length if self.memory else 1
        whole = Rollout(self.unroll_length, window=window, bootstrap=False)
        parts = Rollout(self.unroll_length, self.epochs, self.batch_size, window, bootstrap=False)
        rule = TrustRegion(self.max_kl, self.solver_iterations, self.damping)
        others = self.parameters_apart_from(self.actor)
        return [
            self.phase(
                name="actor",
                step=self.policy_step,
                source=whole,
                updates=[Update(rule, [self.actor])],
            ),
            self.phase(name="critic", source=parts, updates=[self.update_for(others)]),
        ]
