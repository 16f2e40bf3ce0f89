"""What the on-policy algorithms share: a policy, a value function, and advantages."""

import abc
from typing import Any, NamedTuple

from torch import Tensor

from alfcore import ops
from alfcore.algorithms.neural import Neural
from alfcore.distributions import (
    compute_entropy,
    compute_log_probability,
    get_mode,
    sample_action_distribution,
)
from alfcore.nest import Nest
from alfcore.networks import (
    ActorDistributionNetwork,
    EncodingNetwork,
    RewardNormalizer,
)
from alfcore.networks.heads import Heads, Projection
from alfcore.options import Fraction, NonNegative
from alfcore.specs import clip_to_spec
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import Scheduled


class State(NamedTuple):
    actor: Nest = ()
    critic: Nest = ()
    running_return: Any = ()


class Estimates(NamedTuple):
    """What the networks make of a step or a sequence."""

    policy: Nest
    """A nest of distributions."""
    value: Any = ()
    features: Any = ()
    """The actor's, for auxiliary losses. They are not stored."""
    noise: Any = ()
    """Any that the networks drew, which training needs again."""


class Targets(NamedTuple):
    """The `extras` of an experience."""

    advantage: Tensor
    value: Tensor
    log_prob: Tensor
    """Of the action, under the policy that chose it."""


class ActorCritic(Neural):
    """A subclass defines `policy_loss`, and may extend `loss`."""

    gae_lambda: Fraction = 0.95
    """Trades the bias of advantages (0) against their variance (1)."""
    value_weight: NonNegative = 0.5
    """The weight of the critic's squared error."""
    entropy_weight: Scheduled = Scheduled(0.0)
    """The weight of the entropy bonus."""
    heads: Heads = "normal"
    """The distribution of continuous actions. From Python, also heads by action path."""
    share_features: bool = False
    """Put the value head on the actor's features, in place of a second network."""
    normalize_rewards: bool = True
    """Divide rewards by the running deviation of their discounted sum."""

    def build(self) -> None:
        self.require_density(self.heads)
        if self.share_features and self.critic_only:
            raise ValueError("critic_only needs a separate critic, but share_features is set.")
        super().build()
        self.reward_normalizer = RewardNormalizer(self.gamma) if self.normalize_rewards else None
        self.build_networks()
        # A separate critic without state can wait, and judge the whole rollout in one pass.
        self._values_while_acting = self.share_features or self.memory is not None
        if self.normalize_rewards:
            self.state_spec = self.state_spec._replace(running_return=RewardNormalizer.state_spec)

    def build_networks(self) -> None:
        inputs, options = self.percept_spec, self.encoder_options()
        self.actor = ActorDistributionNetwork(
            inputs, self.action_spec, heads=self.heads, ignore=self.critic_only, **options
        )
        self.critic = None if self.share_features else EncodingNetwork(inputs, **options)
        self.value_head = Projection((self.critic or self.actor.encoder).output_spec.numel, (), 1.0)
        self.state_spec = State(
            self.actor.state_spec, self.critic.state_spec if self.critic else ()
        )

    def estimate(self, time_step: TimeStep, state: State) -> tuple[Estimates, State]:
        """Run the networks on a step, `[B]`, or a sequence, `[T, B]`."""
        inputs, first = self.percept(time_step), time_step.is_first()
        features, actor_state = self.actor.encoder(inputs, state.actor, first)
        judged, critic_state = (
            self.critic(inputs, state.critic, first) if self.critic else (features, ())
        )
        policy = self.actor.heads(features, inputs.observation)
        state = state._replace(actor=actor_state, critic=critic_state)
        return Estimates(policy, self.value_head(judged), features), state

    def rollout_step(self, time_step: TimeStep, state: State) -> AlgStep:
        if self._values_while_acting:
            (policy, value, _, noise), state = self.estimate(time_step, state)
        else:
            policy, value, noise = self.actor(self.percept(time_step))[0], (), ()
        if self.reward_normalizer:
            total = self.reward_normalizer.accumulate(
                self.with_scalar_reward(time_step), state.running_return
            )
            state = state._replace(running_return=total)
        return AlgStep(
            sample_action_distribution(policy), state, Estimates(policy, value, (), noise)
        )

    def action_distribution(self, time_step: TimeStep, state: State) -> tuple[Nest, State]:
        estimates, state = self.estimate(time_step, state)
        return estimates.policy, state

    def predict_step(self, time_step: TimeStep, state: State) -> AlgStep:
        policy, memory = self.actor(self.percept(time_step), state.actor, time_step.is_first())
        return AlgStep(
            clip_to_spec(get_mode(policy), self.action_spec), state._replace(actor=memory)
        )

    def value(self, time_step: TimeStep, state: State) -> Tensor:
        """The return that the algorithm expects from a step, `[B]`."""
        scale = self.reward_normalizer.returns.deviation if self.reward_normalizer else 1
        return scale * self.estimate(time_step, state)[0].value  # type: ignore[no-any-return]

    def preprocess_experience(self, experience: Experience) -> Experience:
        steps = self.with_scalar_reward(experience.time_step)
        policy, value, *_ = experience.rollout_info
        if not self._values_while_acting and self.critic:
            value = self.value_head(self.critic(self.percept(steps))[0])
        advantage = self.advantage(steps, value)
        log_prob = compute_log_probability(policy, experience.action)
        return experience._replace(extras=Targets(advantage, value + advantage, log_prob))

    def scaled_reward(self, steps: TimeStep) -> Tensor:
        """A scalar reward, in the units of the critic."""
        return self.reward_normalizer(steps.reward) if self.reward_normalizer else steps.reward  # type: ignore[no-any-return]

    def advantage(self, steps: TimeStep, value: Tensor) -> Tensor:
        terms = self.scaled_reward(steps), value, steps.step_type, steps.discount
        return ops.generalized_advantage(*terms, self.gamma, self.gae_lambda)

    def train_step(self, experience: Experience, state: State) -> AlgStep:
        estimates, state = self.estimate(experience.time_step, state)
        return AlgStep(state=state, info=self.loss(experience, estimates))

    def policy_step(self, experience: Experience, state: State) -> AlgStep:
        """The step of a phase that trains the actor alone."""
        steps = experience.time_step
        policy, memory = self.actor(self.percept(steps), state.actor, steps.is_first())
        return AlgStep((), state._replace(actor=memory), self.policy_loss(experience, policy))

    def critic_features(self, steps: TimeStep, state: State) -> tuple[Tensor, Nest]:
        """The output and the memory of a separate critic."""
        return self.critic(self.percept(steps), state.critic, steps.is_first())  # type: ignore[misc]

    def loss(self, experience: Experience, estimates: Estimates) -> LossInfo:
        """All losses and metrics, each `[T, B]`."""
        entropy = compute_entropy(estimates.policy)
        error = estimates.value - experience.extras.value
        info = self.policy_loss(experience, estimates.policy).with_losses(
            value=self.value_weight * error.square(), entropy=-self.entropy_weight * entropy
        )
        return info._replace(metrics={**info.metrics, "entropy": entropy})

    @abc.abstractmethod
    def policy_loss(self, experience: Experience, policy: Nest) -> LossInfo:
        """The losses that move `policy` towards the actions with an advantage."""

    def after_iteration(self, experience: Experience) -> None:
        super().after_iteration(experience)
        if self.reward_normalizer:
            steps = self.with_scalar_reward(experience.time_step)
            self.reward_normalizer.update(
                steps, experience.state.running_return[0], experience.valid
            )
