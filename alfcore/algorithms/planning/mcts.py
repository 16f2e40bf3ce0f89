"""Monte Carlo tree search over known rules (Coulom 2006; Kocsis and Szepesvari 2006)."""

from collections.abc import Callable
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
from alfcore.steps import TimeStep, compiled_form, is_eager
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
        return self._node(*compiled_form(self._move)(state, action))

    def inner_steps(self) -> list[Callable[..., Nest]]:
        """A playout stops when all games have ended, so only the parts of a node are pure."""
        return [] if is_eager(self.successor) else [self._move, self._random_move, self._edges]

    def phases(self) -> list[Phase]:
        return []

    def _node(self, world: Nest, observation: Nest, facts: dict[str, Any]) -> Node:
        value = self._playout(world, facts["player"], ~facts["terminated"])
        edges = compiled_form(self._edges)(observation, value)
        return Node(world, value=value, **edges, **facts)

    def _edges(self, observation: Nest, value: Tensor) -> dict[str, Any]:
        """The fields of a node that describe its edges, under a uniform prior."""
        if self.all_actions:
            logits = value.new_zeros(len(value), self.all_actions.count)
            return {"prior_logits": logits, "legal": self.all_actions.legal(observation)}
        draws = [self.random_actions(observation, len(value)) for _ in range(self.draws)]
        actions = nest.stack(draws, 1)
        return {"prior_logits": logits_of_draws(actions), "actions": actions}

    def _playout(self, world: Nest, player: Tensor, is_live: Tensor) -> Tensor:
        total, mover = torch.zeros_like(is_live, dtype=torch.float32), player
        random_move = compiled_form(self._random_move)
        for time in range(self.playout_steps):
            if not is_live.any():
                break
            reward, world, mover, is_live = random_move(player, world, mover, is_live)
            total = total + self.gamma**time * reward
        return total

    def _move(self, world: Nest, action: Nest) -> tuple[Nest, Nest, dict[str, Tensor]]:
        world, facts = follow_rules(self.rules, world, action)
        return world, self.rules.observe(world), facts

    def _random_move(
        self, player: Tensor, world: Nest, mover: Tensor, is_live: Tensor
    ) -> tuple[Tensor, Nest, Tensor, Tensor]:
        """The reward for `player`, and then the next `world`, `mover` and `is_live`."""
        action = self.random_actions(self.rules.observe(world), len(player))
        world, facts = follow_rules(self.rules, world, action)
        reward = torch.where(mover == player, facts["reward"], -facts["reward"])
        reward = torch.where(is_live, reward, 0.0)
        return reward, world, facts["player"], is_live & ~facts["terminated"]
