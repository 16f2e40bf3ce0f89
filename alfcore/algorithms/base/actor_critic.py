"""What the on-policy algorithms share: a policy, a value function, and advantages."""

import abc
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from alfcore import ops
from alfcore.algorithms.base.declared import group_option
from alfcore.algorithms.base.neural import Neural
from alfcore.algorithms.toolkit.option_groups import CriticOptions, SoftReturnOptions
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
    Heads,
    Projection,
    RewardNormalizer,
    without_keys,
)
from alfcore.options import Fraction, NonNegative
from alfcore.specs import clip_to_spec
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import Scheduled


class ActorCriticState(NamedTuple):
    """What an `ActorCritic` carries: its networks' memories, and the return that scales rewards."""

    actor: Nest = ()
    critic: Nest = ()
    running_return: Any = ()


class Estimates(NamedTuple):
    """The outputs of an `ActorCritic`'s networks, for a step or a sequence."""

    policy: Nest
    """A nest of distributions."""
    value: Any = ()
    features: Any = ()
    """The actor's features, for auxiliary losses. They are not stored."""
    noise: Any = ()
    """Any noise that the networks drew while acting, which training needs again."""


class Advantages(NamedTuple):
    """What an `ActorCritic` adds to a rollout as its `extras`. Each field is `[T, B]`."""

    advantage: Tensor
    value: Tensor
    """The target for the critic: its own value plus the advantage."""
    log_prob: Tensor
    """The log-probability of the action, under the policy that chose it."""


class ActorCritic(CriticOptions, Neural):
    """The base of on-policy algorithms with an actor, a value function and advantages (GAE).

    A subclass defines `policy_loss`, and may extend `loss`.
    """

    search_space: ClassVar = {
        "gae_lambda": [0.8, 0.9, 0.95, 0.98],
        "entropy_weight": [0.0, 0.002, 0.02],
    }

    gae_lambda: Fraction = 0.95
    """The lambda of generalised advantage estimation: from more bias (0) to more variance (1)."""
    value_weight: NonNegative = 0.5
    """The weight of the critic's squared error."""
    entropy_weight: Scheduled = Scheduled(0.0)
    """The weight of the entropy bonus."""
    heads: Heads = "normal"
    """The distribution of continuous actions. From Python, also heads by action path."""
    share_features: bool = False
    """Put the value head on the actor's features, in place of a second network."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of their discounted sum."""

    def build(self) -> None:
        self.require_density(self.heads)
        backbone = group_option(self, CriticOptions, "critic_backbone")
        for name, value in {"critic_only": self.critic_only, "critic_backbone": backbone}.items():
            if self.share_features and value:
                raise ValueError(f"{name} needs a separate critic, but share_features is set.")
        super().build()
        self.reward_normalizer = RewardNormalizer(self.gamma) if self.normalize_rewards else None
        self._entropy_reward = group_option(self, SoftReturnOptions, "entropy_reward")
        self.build_networks()
        # A separate critic without state can wait, and value the whole rollout in one pass.
        self._values_while_acting = self.share_features or self.memory is not None
        if self.normalize_rewards:
            self.state_spec = self.state_spec._replace(running_return=RewardNormalizer.state_spec)

    def build_networks(self) -> None:
        """Create `actor`, `critic` (unless features are shared), `value_head` and `state_spec`."""
        inputs, options = self.percept_spec, self.encoder_options()
        self.actor = ActorDistributionNetwork(
            inputs, self.action_spec, heads=self.heads, ignore=self.critic_only, **options
        )
        options |= self.backbone_options(critic=True)
        self.critic = None if self.share_features else EncodingNetwork(inputs, **options)
        self.value_head = Projection((self.critic or self.actor.encoder).output_size, (), 1.0)
        self.state_spec = ActorCriticState(
            self.actor.state_spec, self.critic.state_spec if self.critic else ()
        )

    def estimate(
        self, time_step: TimeStep, state: ActorCriticState
    ) -> tuple[Estimates, ActorCriticState]:
        """Run the networks on a step, `[B]`, or a sequence, `[T, B]`."""
        inputs, first = self.percept(time_step), time_step.is_first()
        encoded, actor_state = self.actor.encoder(inputs, state.actor, first)
        features = without_keys(encoded)
        critic_features, critic_state = (
            self.critic(inputs, state.critic, first) if self.critic else (features, ())
        )
        policy = self.actor.heads(encoded, inputs.observation)
        state = state._replace(actor=actor_state, critic=critic_state)
        return Estimates(policy, self.value_head(critic_features), features), state

    def rollout_step(self, time_step: TimeStep, state: ActorCriticState) -> AlgStep:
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

    def action_distribution(
        self, time_step: TimeStep, state: ActorCriticState
    ) -> tuple[Nest, ActorCriticState]:
        """The policy for a step or a sequence, and the next state."""
        estimates, state = self.estimate(time_step, state)
        return estimates.policy, state

    def predict_step(self, time_step: TimeStep, state: ActorCriticState) -> AlgStep:
        policy, memory = self.actor(self.percept(time_step), state.actor, time_step.is_first())
        return AlgStep(
            clip_to_spec(get_mode(policy), self.action_spec), state._replace(actor=memory)
        )

    def value(self, time_step: TimeStep, state: ActorCriticState) -> Tensor:
        """The return that the algorithm expects from a step, `[B]`."""
        scale = self.reward_normalizer.returns.deviation if self.reward_normalizer else 1
        return scale * self.estimate(time_step, state)[0].value  # type: ignore[no-any-return]

    def preprocess_experience(self, experience: Experience) -> Experience:
        steps = self.with_scalar_reward(experience.time_step)
        policy, value, *_ = experience.rollout_info
        if not self._values_while_acting and self.critic:
            value = self.value_head(self.critic(self.percept(steps))[0])
        if self._entropy_reward:
            entropy = compute_entropy(policy).roll(1, 0)  # a reward is for the row before
            steps = steps._replace(reward=steps.reward + self._entropy_reward * entropy)
        advantage = self.advantage(steps, value)
        log_prob = compute_log_probability(policy, experience.action)
        return experience._replace(extras=Advantages(advantage, value + advantage, log_prob))

    def scaled_reward(self, steps: TimeStep) -> Tensor:
        """The scalar rewards of `steps`, in the units of the critic."""
        return self.reward_normalizer(steps.reward) if self.reward_normalizer else steps.reward  # type: ignore[no-any-return]

    def advantage(self, steps: TimeStep, value: Tensor) -> Tensor:
        """The generalised advantages of a `[T, B]` sequence with scalar rewards."""
        terms = self.scaled_reward(steps), value, steps.step_type, steps.discount
        return ops.generalized_advantage(*terms, self.gamma, self.gae_lambda)

    def train_step(self, experience: Experience, state: ActorCriticState) -> AlgStep:
        estimates, state = self.estimate(experience.time_step, state)
        return AlgStep(state=state, info=self.loss(experience, estimates))

    def policy_step(self, experience: Experience, state: ActorCriticState) -> AlgStep:
        """The step of a phase that trains the actor alone."""
        steps = experience.time_step
        policy, memory = self.actor(self.percept(steps), state.actor, steps.is_first())
        return AlgStep((), state._replace(actor=memory), self.policy_loss(experience, policy))

    def critic_features(self, steps: TimeStep, state: ActorCriticState) -> tuple[Tensor, Nest]:
        """The output and the memory of a separate critic."""
        return self.critic(self.percept(steps), state.critic, steps.is_first())  # type: ignore[misc]

    def loss(self, experience: Experience, estimates: Estimates) -> LossInfo:
        """All losses and metrics, each `[T, B]`."""
        entropy = compute_entropy(estimates.policy)
        error = estimates.value - experience.extras.value
        info = self.policy_loss(experience, estimates.policy).with_losses(
            value=self.value_weight * error.square(), entropy=-self.entropy_weight * entropy
        )
        return info.with_metrics(entropy=entropy)

    @abc.abstractmethod
    def policy_loss(self, experience: Experience, policy: Nest) -> LossInfo:
        """The losses of the present `policy`, and any metrics, each `[T, B]`.

        `experience.extras` holds the `Advantages`: `advantage`, and the `log_prob` that the action
        had when it was taken. In a subclass of PPO, `max_kl` needs a metric named "kl".
        """

    def after_iteration(self, experience: Experience) -> None:
        super().after_iteration(experience)
        if self.reward_normalizer:
            steps = self.with_scalar_reward(experience.time_step)
            self.reward_normalizer.update(
                steps, experience.state.running_return[0], experience.valid
            )
