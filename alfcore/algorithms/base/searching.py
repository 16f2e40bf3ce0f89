"""What the algorithms that act by tree search share."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from alfcore import nest, ops, search
from alfcore.algorithms.base.algorithm import Algorithm, NeedsModelError
from alfcore.algorithms.base.checks import as_rules
from alfcore.algorithms.toolkit.option_groups import Rules
from alfcore.distributions import compute_log_probability
from alfcore.environments import FunctionalEnvironment
from alfcore.nest import Nest
from alfcore.options import Count, Fraction, Positive
from alfcore.search import AllActions, Node, SearchResult, Selection
from alfcore.search.candidates import count_actions
from alfcore.specs import clip_to_spec
from alfcore.steps import AlgStep, TimeStep, compiled_form, eager, is_eager
from alfcore.steps.time_step import PLAYER
from alfcore.updates import Scheduled

_MOST_LISTED, _USUAL_CANDIDATES = 512, 16


class Findings(NamedTuple):
    """The result of a search at its root: the policy and the value. It is the `info` of acting."""

    policy: Tensor
    """`[..., A]`, over the root's edges."""
    value: Tensor
    actions: Nest = ()
    """`[..., A, ...]`, if the edges were sampled."""


class Searching(Algorithm):
    """The base of algorithms that act by Monte Carlo tree search.

    A subclass calls `build_search` in `build`, and defines `root` and `successor`. A compiled run
    compiles these two, so they are pure steps, or are marked `@eager`.
    """

    plays_both_seats: ClassVar = True

    gamma: Fraction = 0.99
    """The discount factor."""
    simulations: Count = 32
    """Simulations of the tree search for each action that is taken."""
    eval_simulations: Count | None = None
    """Simulations for each action in evaluation. None means as many as in training."""
    selection: Literal["puct", "gumbel"] | Selection = "gumbel"
    """The rule of the search. From Python, also a search.PUCT or search.Gumbel with settings."""
    least_range: Positive = 0.1
    """With "gumbel", Q-values that lie closer together than this are not stretched apart."""
    eval_least_range: Positive | None = None
    """The least_range of evaluation. None means that of training."""
    temperature: Scheduled = Scheduled(0.0)
    """Above 0, explore by drawing from the search's policy to the power of 1 / temperature."""
    candidates: Count | None = None
    """Sample this many actions at each node. None means all, or 16 if there are over 512."""

    def build_search(self) -> None:
        """Set up the selection rule, and either list all actions or prepare to sample them."""
        self._selection = self._rule(self.least_range)
        self._eval_selection = self._rule(self.eval_least_range or self.least_range)
        lists = self.candidates is None and count_actions(self.action_spec) <= _MOST_LISTED
        self.all_actions = AllActions(self.observation_spec, self.action_spec) if lists else None
        self.draws = self.candidates or _USUAL_CANDIDATES

    def build_rules(self, model: Rules) -> FunctionalEnvironment:
        """The `model` option as an environment, checked against the specs."""
        if model is None:
            raise NeedsModelError(
                f"{type(self).__name__} plans with the rules of its environment. Pass them as "
                "model=, such as 'alfcore/TicTacToe' or a FunctionalEnvironment, or use MuZero."
            )
        rules = as_rules(self, model)
        self.model_players = rules.players
        if any(map(is_eager, (rules.state_from, rules.step, rules.observe, rules.player))):
            self.eager_methods |= {"root", "successor"}
        return rules

    @abc.abstractmethod
    def root(self, time_step: TimeStep, state: Nest) -> tuple[Node, Nest]:
        """Where a search starts, and the algorithm's next state."""

    @abc.abstractmethod
    def successor(self, state: Nest, action: Nest) -> Node:
        """The node that follows a node's state, by an action that is inside its bounds."""

    def next_node(self, state: Nest, edge: Nest) -> Node:
        """The model of the search: the `successor` by the action of an edge."""
        return self.successor(state, self._action(edge))

    def inner_steps(self) -> list[Callable[..., Nest]]:
        return [self.root] if is_eager(self.successor) else [self.root, self.next_node]

    @eager
    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        root, state = compiled_form(self.root)(time_step, state)
        result = self.search(root, time_step, explore=True)
        return AlgStep(self._action(result.action), state, Findings(*result[1:3], root.actions))

    @eager
    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        root, state = self.root(time_step, state)
        result = self.search(root, time_step, evaluating=True)
        return AlgStep(self._action(result.action), state)

    def value(self, time_step: TimeStep, state: Nest) -> Tensor:
        """The return that a search expects, `[B]`."""
        return self.search(self.root(time_step, state)[0], time_step).value

    def search(
        self, root: Node, time_step: TimeStep, *, explore: bool = False, evaluating: bool = False
    ) -> SearchResult:
        """Search from the root of a step. Where no move follows, the value is 0."""
        ended = time_step.discount == 0
        legal = self.all_actions.legal(time_step.observation) if self.all_actions else ()
        if isinstance(legal, Tensor):
            ended = ended | ~legal.any(-1)
        return search.mcts(
            root._replace(terminated=ended),
            compiled_form(self.next_node),
            (evaluating and self.eval_simulations) or self.simulations,
            self._eval_selection if evaluating else self._selection,
            gamma=self.gamma,
            explore=explore,
            temperature=float(self.temperature) if explore else 0.0,
        )

    def node(self, state: Nest, policy: Nest, value: Tensor, **others: Any) -> Node:
        """A node whose edges come from a nest of distributions."""
        if self.all_actions:
            return Node(state, self.all_actions.log_probs(policy), value, **others)
        actions, logits = search.sample_candidates(policy, self.draws)
        return Node(state, logits, value, actions=actions, **others)

    def imitation_loss(self, policy: Nest, found: Findings) -> Tensor:
        """The cross-entropy of a policy with that of the search."""
        if self.all_actions:
            log_probs = self.all_actions.log_probs(policy)
        else:
            drawn = nest.map_structure(lambda a: a.movedim(found.value.ndim, 0), found.actions)
            log_probs = compute_log_probability(policy, drawn).movedim(0, -1)
        return -torch.where(found.policy > 0, found.policy * log_probs, 0.0).sum(-1)

    def _rule(self, least_range: float) -> Selection:
        rules = {"puct": search.PUCT(), "gumbel": search.Gumbel(least_range=least_range)}
        return rules[self.selection] if isinstance(self.selection, str) else self.selection

    def _action(self, edge: Nest) -> Nest:
        return self.all_actions(edge) if self.all_actions else clip_to_spec(edge, self.action_spec)


def signed_discount(time_step: TimeStep) -> Tensor:
    """The discounts of a `[T, B]` sequence, negative where the turn has passed to the opponent."""
    if not isinstance(time_step.env_info, dict) or PLAYER not in time_step.env_info:
        return time_step.discount  # type: ignore[no-any-return]
    player = time_step.env_info[PLAYER]
    return torch.where(player == player.roll(1, 0), time_step.discount, -time_step.discount)


def follow_rules(
    rules: FunctionalEnvironment, state: Nest, action: Nest, weights: Sequence[float] | None = None
) -> tuple[Nest, dict[str, Tensor]]:
    """Step the rules. Returns the next state, and its `Node`'s reward, terminated and player.

    `weights` weigh the parts of a vector reward.
    """
    state, reward, terminated = rules.step(state, action)
    total = ops.scalar_reward(reward.float(), 1, weights)
    return state, {"reward": total, "terminated": terminated, "player": rules.player(state)}
