"""Games in which a fixed opponent plays the other side."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.distributions import RandomActions
from alfcore.environments import AlfEnvironment
from alfcore.nest import Nest
from alfcore.networks.network import device_of, mode
from alfcore.specs import Agents, TensorSpec
from alfcore.steps import TimeStep
from alfcore.steps.time_step import PLAYER
from alfcore.training.checks import require_match

Opponent: TypeAlias = Literal["random"] | Algorithm | Callable[[TimeStep], Nest]
"""An algorithm sees every step. A function gets only the rows in which it is to move."""

OPPONENT_REWARD = "opponent_reward"


class Match(AlfEnvironment):
    """A two-player game against a fixed opponent, with rewards from the caller's point of view.

    On the opponent's turns, its action replaces the caller's. Episode k of row r is number
    `r + k B`, and the caller is player 0 in the even ones.
    """

    _needs_copies = False

    def __init__(self, game: AlfEnvironment, opponent: Opponent) -> None:
        if game.players != 2:
            raise ValueError(
                "An opponent needs an environment for two players, or of several agents."
            )
        if isinstance(opponent, Algorithm):
            require_match(opponent, game)
        specs = game.observation_spec(), game.action_spec(), game.reward_spec()
        super().__init__(*specs, game.env_info_spec(), batch_size=game.batch_size)
        self.players, self._game, self._opponent = 2, game, opponent
        self._random = RandomActions(*specs[:2])
        self._seats = torch.arange(self.batch_size) % 2
        self._state: Nest = ()

    def _reset(self, seed: int | None) -> TimeStep:
        if isinstance(self._opponent, Algorithm):
            self._state = self._opponent.initial_state(self.batch_size)
        return self._game.reset()

    def _step(self, action: Nest) -> TimeStep:
        before = self._game.current_time_step()
        seats = self._seats.to(before.step_type.device)
        theirs = (before.env_info[PLAYER] != seats) & ~before.is_last()
        action = nest.map_structure(lambda leaf: leaf.to(seats.device, copy=True), action)
        if theirs.any() or nest.flatten(self._state):
            nest.assert_same_structure(action, reply := self._reply(before, theirs))
            for leaf, moves in zip(nest.flatten(action), nest.flatten(reply), strict=True):
                leaf[theirs] = torch.as_tensor(moves).to(leaf)
        after = self._game.step(action)
        self._seats = (seats + self.batch_size * after.is_last()) % 2
        return after._replace(reward=nest.where(theirs, -after.reward, after.reward))

    def _reply(self, time_step: TimeStep, rows: torch.Tensor) -> Any:
        if isinstance(self._opponent, Algorithm):
            with mode(self._opponent, training=False):
                seen = time_step.to(device_of(self._opponent))
                action, self._state, _ = self._opponent.predict_step(seen, self._state)
            return nest.index(nest.to_device(action, rows.device), rows)
        own = nest.index(time_step, rows)
        if self._opponent == "random":
            return self._random(own.observation, len(own.step_type))
        reply = self._opponent(own)
        return reply if nest.is_nested(self.action_spec()) else torch.as_tensor(reply)


class TeamMatch(AlfEnvironment):
    """A game of several agents, in which a fixed opponent plays all sides but the caller's.

    The reward is the sum over the caller's side, and the info has the mean of the other sides'
    sums. Without a `team`, the caller takes the sides in turn, from episode to episode.
    """

    _needs_copies = False

    def __init__(self, game: AlfEnvironment, opponent: Opponent, team: str | None) -> None:
        specs = game.observation_spec(), game.action_spec()
        self._agents = agents = Agents(*specs)
        if len(agents.sides) < 2 or game.reward_spec().shape != (len(agents.names),):
            raise ValueError("An opponent needs two or more agents, with a reward for each.")
        if isinstance(opponent, Algorithm):
            require_match(opponent, game)
        info_spec = {OPPONENT_REWARD: TensorSpec(())}
        super().__init__(*specs, env_info_spec=info_spec, batch_size=game.batch_size)
        sides = list(agents.sides.values()) if team is None else [agents.members(team)]
        self._sides = torch.tensor([[name in side for name in agents.names] for side in sides])
        side_of = {name: own for own in agents.sides.values() for name in own}
        self._rivals = torch.tensor(
            [[not {*side_of[name]} & {*side} for name in agents.names] for side in sides]
        )
        self._other_sides = len(agents.sides) - 1
        self._game, self._opponent, self._random = game, opponent, RandomActions(*specs)
        self._episodes = torch.arange(self.batch_size)
        self._state: Nest = ()

    def _reset(self, seed: int | None) -> TimeStep:
        if isinstance(self._opponent, Algorithm):
            self._state = self._opponent.initial_state(self.batch_size)
        return self._scored(self._game.reset())

    def _step(self, action: Nest) -> TimeStep:
        reply = self._reply(self._game.current_time_step())
        action, reply = nest.to_device((action, nest.array_to_tensor(reply)), "cpu")
        flags = self._ours().split([len(names) for names in self._agents.kinds.values()], 1)
        each = zip(self._agents.kinds, flags, strict=True)
        joint = {kind: nest.where(is_ours, action[kind], reply[kind]) for kind, is_ours in each}
        after = self._scored(self._game.step(joint))
        self._episodes += self.batch_size * after.is_last().cpu()
        return after

    def _ours(self) -> torch.Tensor:
        """The caller's agents, `[B, N]`."""
        return self._sides[self._episodes % len(self._sides)]

    def _scored(self, step: TimeStep) -> TimeStep:
        rivals = self._rivals[self._episodes % len(self._rivals)]
        own = (step.reward * self._ours().to(step.reward.device)).sum(1)
        theirs = (step.reward * rivals.to(step.reward.device)).sum(1) / self._other_sides
        return step._replace(reward=own, env_info={OPPONENT_REWARD: theirs})

    def _reply(self, time_step: TimeStep) -> Nest:
        if isinstance(self._opponent, Algorithm):
            with mode(self._opponent, training=False):
                seen = time_step.to(device_of(self._opponent))
                action, self._state, _ = self._opponent.predict_step(seen, self._state)
            return action
        if self._opponent == "random":
            return self._random(time_step.observation, self.batch_size)
        return self._opponent(time_step)
