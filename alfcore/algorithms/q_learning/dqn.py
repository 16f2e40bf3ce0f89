"""Deep Q-networks (Mnih et al. 2015), Rainbow, and QT-Opt (Kalashnikov et al. 2018)."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from alfcore import nest
from alfcore.algorithms.base.declared import group_option
from alfcore.algorithms.base.greedy import QLearning
from alfcore.algorithms.toolkit.critic import Critic
from alfcore.algorithms.toolkit.option_groups import (
    RewardOptions,
    TargetOptimizerOptions,
    ValueHeadOptions,
)
from alfcore.algorithms.toolkit.transitions import Transitions
from alfcore.distributions import compute_entropy, compute_log_probability
from alfcore.nest import Nest
from alfcore.networks import (
    CategoricalValue,
    NamedValueHead,
    Noisy,
    ScalarValue,
    mode,
    train_mode_for,
)
from alfcore.options import Count, Fraction, NonNegative, Positive, Rate
from alfcore.steps import AlgStep, Experience, TimeStep
from alfcore.updates import Scheduled

_LOWEST_BONUS = -1.0  # of Munchausen's log-probability term, as in the paper


class State(NamedTuple):
    """The memories of the trained network and of its target."""

    online: Any
    target: Any


class DQN(ValueHeadOptions, RewardOptions, QLearning):
    """Deep Q-learning, with one branch of values for each element of a discrete action.

    It is off-policy. By default it is double and dueling, with 3-step returns.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("CartPole-v1", num_envs=4, seed=0)
        >>> specs = env.observation_spec(), env.action_spec()
        >>> agent = DQN(*specs, value_head="quantile", warmup_steps=100)
        >>> run = alfcore.train(agent, env, steps=200, progress=False)
        >>> run.metrics["train/loss/value"] > 0
        True
    """

    n_step: Count = 3
    target_rate: Rate | None = 0.02
    huber_delta: Positive | None = None
    """Use the Huber loss: errors beyond this size count linearly, and not by their square."""
    double_q: bool = True
    """Choose the next action with the trained network, and value it with the target network."""
    noisy: bool = False
    """Explore by learned noise on the weights of the Q-network. Then set epsilon to 0."""
    munchausen: Fraction = 0.0
    """The weight of Munchausen's bonus, usually 0.9. Above 0, the target is that of a softmax
    policy in place of the best action's, and the action's log-probability is added to it."""
    munchausen_temperature: Positive = 0.03
    """The temperature of that policy, which suits rewards of about 1."""

    @override
    def build(self) -> None:
        super().build()
        if self.munchausen:
            kind, instead = "discrete actions for munchausen", "SAC"
            self.require_actions(kind, lambda leaf: leaf.is_discrete, instead)
        self.target = self.build_target(self.critic)
        self.train_state_spec = State(self.state_spec, self.state_spec)

    @override
    def build_critic(self, **options: Any) -> Critic:
        head = group_option(self, ValueHeadOptions, "value_head")
        if head and self.huber_delta:
            raise ValueError("huber_delta is for the default value_head. Give it to your own head.")
        head = head or ScalarValue(self.huber_delta or math.inf)
        return super().build_critic(**{"head": head, "noisy": self.noisy} | options)

    @override
    def initial_train_state(self, stored: Nest, batch_size: int) -> State:
        return State(stored, stored)

    value = QLearning.best_value

    @override
    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        if not self.noisy:
            return super().rollout_step(time_step, state)
        with train_mode_for(Noisy, self.critic):
            return super().rollout_step(time_step, state)

    @override
    def train_step(self, experience: Experience, state: State) -> AlgStep:
        batch, critic, target = self.transitions(experience), self.critic, self.target.network
        with torch.no_grad(), mode(critic if self.double_q else target, training=False):
            next_features, target_state = batch.next_features(target.encoder, state.target)
            bonus = None
            if self.munchausen:
                batch.reward = batch.reward + self._munchausen_bonus(batch, state.target)
                next_policy = self._soft_policy(next_features, batch.next_observation)
                next_outputs = target.values.outputs(next_features, next_policy)
                bonus = self.munchausen_temperature * compute_entropy(next_policy)
            elif self.double_q:
                own_features, _ = batch.next_features(critic.encoder, state.online)
                next_action, _ = self.best_for_target(critic, own_features, batch.next_observation)
                next_outputs = target.values.outputs(next_features, next_action)
            else:
                _, next_outputs = self.best_for_target(
                    target, next_features, batch.next_observation
                )
        features, online_state = batch.features(critic.encoder, state.online)
        outputs = critic.values.outputs(features, batch.action)
        info = critic.loss(outputs, critic.bellman_target(batch, next_outputs, bonus), name="value")
        return AlgStep(features, State(online_state, target_state), info)

    def _munchausen_bonus(self, batch: Transitions, target_state: Nest) -> Tensor:
        """It is 0 for the best action, and lowers the others' targets (Vieillard et al. 2020)."""
        features, _ = batch.features(self.target.network.encoder, target_state)
        policy = self._soft_policy(features, batch.observation)
        log_prob = compute_log_probability(policy, nest.flatten(batch.action))
        return self.munchausen * (self.munchausen_temperature * log_prob).clamp_min(_LOWEST_BONUS)

    def _soft_policy(self, features: Tensor, observation: Nest) -> Nest:
        values = self.target.network.values
        return values.soft_policy(features, self.masks(observation), self.munchausen_temperature)


class Rainbow(DQN):
    """DQN with prioritised replay, a categorical value and noisy layers (Hessel et al. 2018).

    It is off-policy. Its rewards are scaled, so the value's range needs no setting.
    """

    value_head: NamedValueHead | None = CategoricalValue(-5, 5, atoms=51)
    normalize_rewards: bool = True
    priorities: Literal["proportional", "rank"] | None = "proportional"
    priority_alpha: NonNegative = 0.5
    noisy: bool = True
    epsilon: Scheduled = Scheduled(0.0, Fraction)


class QTOpt(TargetOptimizerOptions, DQN):
    """Double Q-learning in which an optimiser finds the best continuous action.

    It is off-policy, has no actor, and takes continuous, discrete and mixed actions.
    """

    n_step: Count = 1
    updates_per_step: Positive | None = 0.5
