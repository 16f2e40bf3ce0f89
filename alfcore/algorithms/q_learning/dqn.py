"""Deep Q-networks (Mnih et al. 2015), and QT-Opt (Kalashnikov et al. 2018)."""

import math
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from alfcore.algorithms.base.declared import group_option
from alfcore.algorithms.base.greedy import QLearning
from alfcore.algorithms.toolkit.critic import Critic
from alfcore.algorithms.toolkit.option_groups import ActionOptimizerOptions, ValueHeadOptions
from alfcore.nest import Nest
from alfcore.networks import ScalarValue, mode
from alfcore.options import Count, Positive, Rate
from alfcore.steps import AlgStep, Experience


class State(NamedTuple):
    """The memories of the trained network and of its target."""

    online: Any
    target: Any


class DQN(ValueHeadOptions, QLearning):
    """Deep Q-learning, with one branch of values for each element of a discrete action.

    It is off-policy. By default it is double and dueling, with 3-step returns.

    Example:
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

    @override
    def build(self) -> None:
        super().build()
        self.target = self.build_target(self.critic)
        self.train_state_spec = State(self.state_spec, self.state_spec)

    @override
    def build_critic(self, **options: Any) -> Critic:
        head = group_option(self, ValueHeadOptions, "value_head")
        if head and self.huber_delta:
            raise ValueError("huber_delta is for the default value_head. Give it to your own head.")
        head = head or ScalarValue(self.huber_delta or math.inf)
        return super().build_critic(**{"head": head} | options)

    @override
    def initial_train_state(self, stored: Nest, batch_size: int) -> State:
        return State(stored, stored)

    value = QLearning.best_value

    @override
    def train_step(self, experience: Experience, state: State) -> AlgStep:
        batch, critic, target = self.transitions(experience), self.critic, self.target.network
        with torch.no_grad(), mode(critic if self.double_q else target, training=False):
            next_features, target_state = batch.next_features(target.encoder, state.target)
            if self.double_q:
                own_features, _ = batch.next_features(critic.encoder, state.online)
                next_action, _ = self.best(critic, own_features, batch.next_observation)
                next_outputs = target.values.outputs(next_features, next_action)
            else:
                _, next_outputs = self.best(target, next_features, batch.next_observation)
        features, online_state = batch.features(critic.encoder, state.online)
        outputs = critic.values.outputs(features, batch.action)
        info = critic.loss(outputs, critic.bellman_target(batch, next_outputs), name="value")
        return AlgStep(features, State(online_state, target_state), info)


class QTOpt(ActionOptimizerOptions, DQN):
    """Double Q-learning in which an optimiser finds the best continuous action.

    It is off-policy, has no actor, and takes continuous, discrete and mixed actions.
    """

    n_step: Count = 1
    updates_per_step: Positive | None = 0.5
