"""Monte Carlo tree search over known rules (Coulom 2006; Kocsis and Szepesvari 2006)."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms.base.searching import Searching, follow_rules
from alfcore.algorithms.toolkit.option_groups import Rules
from alfcore.distributions import RandomActions
from alfcore.nest import Nest
from alfcore.options import Count, Whole
from alfcore.search import Node, Selection, logits_of_draws
from alfcore.steps import TimeStep
from alfcore.updates import Phase


class MCTS(Searching):
    """Tree search over the environment's rules. It has no network, and nothing to learn.

    It plays games for one or two, and needs their rules as `model`.
    """

    omitted_options: ClassVar = {"learning_rate", "optimizer", "max_grad_norm"}

    model: Rules = None
    """The rules to plan with. The command passes those of its environment."""
    simulations: Count = 100
    selection: Literal["puct", "gumbel"] | Selection = "puct"
    playout_steps: Whole = 16
    """A new node is valued by the return of up to this many random moves."""

    def build(self) -> None:
        self.rules = self.build_rules(self.model)
        self.random_actions = RandomActions(self.observation_spec, self.action_spec)
        self.build_search()

    def root(self, time_step: TimeStep, state: Nest) -> tuple[Node, Nest]:
        world = self.rules.state_from(time_step.observation)
        facts = {"player": self.rules.player(world), "terminated": time_step.discount == 0}
        return self._node(world, time_step.observation, facts), state

    def successor(self, state: Nest, action: Nest) -> Node:
        state, facts = follow_rules(self.rules, state, action)
        return self._node(state, self.rules.observe(state), facts)

    def phases(self) -> list[Phase]:
        return []

    def _node(self, world: Nest, observation: Nest, facts: dict[str, Any]) -> Node:
        value = self._playout(world, facts["player"], ~facts["terminated"])
        if self.all_actions:
            logits = value.new_zeros(len(value), self.all_actions.count)
            return Node(world, logits, value, legal=self.all_actions.legal(observation), **facts)
        draws = [self.random_actions(observation, len(value)) for _ in range(self.draws)]
        actions = nest.stack(draws, 1)
        return Node(world, logits_of_draws(actions), value, actions=actions, **facts)

    def _playout(self, world: Nest, player: Tensor, is_live: Tensor) -> Tensor:
        total, mover = torch.zeros_like(is_live, dtype=torch.float32), player
        for time in range(self.playout_steps):
            if not is_live.any():
                break
            action = self.random_actions(self.rules.observe(world), len(total))
            world, facts = follow_rules(self.rules, world, action)
            reward = torch.where(mover == player, facts["reward"], -facts["reward"])
            total = total + self.gamma**time * torch.where(is_live, reward, 0.0)
            is_live, mover = is_live & ~facts["terminated"], facts["player"]
        return total
