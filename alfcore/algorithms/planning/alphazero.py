"""AlphaZero (Silver et al. 2018), by default with the search of Danihelka et al. (2022)."""

from collections.abc import Sequence
from typing import Any, ClassVar

from alfcore import nest, ops
from alfcore.algorithms.base.replaying import Replaying
from alfcore.algorithms.base.searching import Searching, follow_rules, signed_discount
from alfcore.algorithms.toolkit.option_groups import Rules
from alfcore.nest import Nest
from alfcore.networks import ActorDistributionNetwork, Heads, ScalarHead, without_keys
from alfcore.options import Count, Positive, Whole
from alfcore.search import Node
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import LinearSchedule, Scheduled


class AlphaZero(Searching, Replaying):
    """Tree search over the environment's rules, guided by a network that learns from it.

    It plays games for one or two, and needs their rules as `model`.
    """

    omitted_options: ClassVar = {"critic_only", "memory", "memory_size"}
    omitted_options |= {"sequence_length", "burn_in", "state_stride"}

    model: Rules = None
    """The rules to plan with. The command passes those of its environment."""
    simulations: Count = 16
    eval_simulations: Count | None = 100
    hidden_sizes: Sequence[Count] = (128, 128)
    heads: Heads = "squashed"
    """The distribution of continuous actions. From Python, also heads by action path."""
    value_limit: Positive = 2000.0
    """The largest absolute value of a return that the network can predict."""
    learning_rate: Scheduled = Scheduled(LinearSchedule(3e-3))
    least_range: Positive = 2.0
    eval_least_range: Positive | None = 0.3
    temperature: Scheduled = Scheduled(1.0)
    n_step: Count = 3
    updates_per_step: Positive | None = 1 / 32
    warmup_steps: Whole = 0
    replay_size: Count | None = 100_000

    def build(self) -> None:
        super().build()
        self.rules = self.build_rules(self.model)
        options = self.encoder_options()
        self.actor = ActorDistributionNetwork(
            self.percept_spec.observation, self.action_spec, heads=self.heads, **options
        )
        self.value_head = ScalarHead(self.actor.feature_size, self.value_limit)
        self.build_search()

    def root(self, time_step: TimeStep, state: Nest) -> tuple[Node, Nest]:
        world = self.rules.state_from(time_step.observation)
        return self._node(world, time_step.observation, player=self.rules.player(world)), state

    def successor(self, state: Nest, action: Nest) -> Node:
        state, facts = follow_rules(self.rules, state, action, self.reward_weights)
        return self._node(state, self.rules.observe(state), **facts)

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        steps, found = self.with_scalar_reward(experience.time_step), experience.rollout_info
        terms = steps.reward, found.value, steps.step_type, signed_discount(steps)
        wanted = ops.n_step_return(*terms, self.gamma, self.n_step)
        observation, found, wanted = nest.index(
            (steps.observation, found, wanted), slice(-self.n_step)
        )
        features, policy = self._predict(observation)
        losses = {
            "policy": self.imitation_loss(policy, found),
            "value": self.value_head.loss(features, wanted),
        }
        error = (self.value_head(features) - wanted).abs()
        return AlgStep(features, state, LossInfo(losses, {"value_error": error}, error))

    def _predict(self, observation: Nest) -> tuple[Any, Nest]:
        seen = self.normalizer(observation) if self.normalizer else observation
        features, _ = self.actor.encoder(seen)
        return without_keys(features), self.actor.heads(features, observation)

    def _node(self, world: Nest, observation: Nest, **facts: Any) -> Node:
        features, policy = self._predict(observation)
        return self.node(world, policy, self.value_head(features), **facts)
