"""AlphaZero (Silver et al. 2018), by default with the search of Danihelka et al. (2022)."""

from collections.abc import Sequence
from typing import Any, ClassVar

from alfcore import nest, ops
from alfcore.algorithms.replaying import Replaying
from alfcore.algorithms.searching import Rules, Searching, follow_rules, signed_discount
from alfcore.nest import Nest
from alfcore.networks import ActorDistributionNetwork, ScalarHead
from alfcore.networks.heads import Heads
from alfcore.options import Count, Positive, Whole
from alfcore.search import Node
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import LinearSchedule, Scheduled


class AlphaZero(Searching, Replaying):
    """Tree search over the environment's rules, guided by a network that learns from it."""

    omitted_options: ClassVar = {*Replaying.memory_options, "critic_only"}

    model: Rules = None
    """The rules to plan with. The command passes those of its environment."""
    simulations: Count = 16
    eval_simulations: Count | None = 100
    hidden_sizes: Sequence[Count] = (128, 128)
    heads: Heads = "squashed"
    """The distribution of continuous actions. From Python, also heads by action path."""
    value_limit: Positive = 2000.0
    """The largest return, in size, that the network can give."""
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
        features, policy = self._judge(observation)
        losses = {
            "policy": self.imitation_loss(policy, found),
            "value": self.value_head.loss(features, wanted),
        }
        error = (self.value_head(features) - wanted).abs()
        return AlgStep(features, state, LossInfo(losses, {"value_error": error}, error))

    def _judge(self, observation: Nest) -> tuple[Any, Nest]:
        seen = self.normalizer(observation) if self.normalizer else observation
        features, _ = self.actor.encoder(seen)
        return features, self.actor.heads(features, observation)

    def _node(self, world: Nest, observation: Nest, **facts: Any) -> Node:
        features, policy = self._judge(observation)
        return self.node(world, policy, self.value_head(features), **facts)
