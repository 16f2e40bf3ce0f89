"""Returns, lengths and infos of whole episodes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from alfcore import nest
from alfcore.environments import AlfEnvironment
from alfcore.specs import Agents
from alfcore.steps import StepType, TimeStep
from alfcore.steps.time_step import PLAYER


class EpisodeSummary(NamedTuple):
    row: int
    total_reward: float
    """Summed over the steps, and over the parts of a vector reward."""
    length: int
    details: dict[str, float]
    """Success, the score, each part of a vector reward, and the sum and last value of each info."""


class EpisodeTracker:
    """Follows an environment from its reset, and hands over the episodes that end.

    `observe` sees each step as it comes, and is cheap. `update` then adds up many steps at once.
    """

    def __init__(self, env: AlfEnvironment) -> None:
        self._env, self._agents = env, Agents(env.observation_spec(), env.action_spec())
        self._paths = [path for path, _ in nest.flatten_with_path(env.env_info_spec())]
        specs = nest.flatten((env.reward_spec(), env.env_info_spec()))
        self._sums = [np.zeros((env.batch_size, *spec.shape)) for spec in specs]
        self._latest = [np.zeros_like(total) for total in self._sums]
        self._outcomes: list[dict[str, float]] = []
        self.lengths = np.zeros(env.batch_size, np.int64)
        """Of the episodes under way."""

    def observe(self, step_types: list[int]) -> None:
        """Note what the environment can tell only right after returning a step of these types."""
        if StepType.LAST in step_types:
            ended = (row for row, step_type in enumerate(step_types) if step_type == StepType.LAST)
            self._outcomes += map(self._outcome, ended)

    def update(self, steps: TimeStep, successes: Any = ()) -> list[EpisodeSummary]:
        """Take in the steps since the last update, `[T, B]`.

        Where those were not observed, `successes` may give a flag for each.
        """
        step_type, *columns = nest.flatten(
            nest.tensor_to_array((steps.step_type, steps.reward, steps.env_info))
        )
        is_last, counts = step_type == StepType.LAST, (step_type != StepType.FIRST).astype(np.int64)
        for latest, column in zip(self._latest, columns, strict=True):
            latest[...] = column[-1]
        totals = zip([self.lengths, *self._sums], [counts, *columns], strict=True)
        lengths, *sums = _add_by_episode(totals, is_last)
        rows, finals = is_last.nonzero()[1].tolist(), [column[is_last] for column in columns]
        if len(successes):
            flags = nest.tensor_to_array(successes)[is_last].tolist()
            self._outcomes = [{"success": float(flag)} for flag in flags]
        details, self._outcomes = self._outcomes or [{} for _ in rows], []
        if self._paths or sums[0].ndim > 1:
            each = zip(zip(*sums, strict=True), zip(*finals, strict=True), details, strict=True)
            details = [self._details(*episode) for episode in each]
        returns = sums[0].sum(tuple(range(1, sums[0].ndim))).tolist()
        return list(map(EpisodeSummary, rows, returns, lengths.tolist(), details))

    def state_dict(self) -> list[np.ndarray]:
        return [self.lengths, *self._sums, *self._latest]

    def load_state_dict(self, state: list[np.ndarray]) -> None:
        for array, saved in zip(self.state_dict(), state, strict=True):
            array[...] = saved

    def end(self, row: int) -> EpisodeSummary:
        """Close the episode of one row, as far as it has got."""
        sums, finals = ([array[row] for array in arrays] for arrays in (self._sums, self._latest))
        details = self._details(sums, finals, {})
        episode = EpisodeSummary(row, float(sums[0].sum()), int(self.lengths[row]), details)
        for total in (self.lengths, *self._sums):
            total[row] = 0
        return episode

    def _outcome(self, row: int) -> dict[str, float]:
        outcome = {"success": self._env.is_success(row), "score": self._env.unwrapped_return(row)}
        return {name: float(value) for name, value in outcome.items() if value is not None}

    def _details(
        self, sums: Sequence[Any], finals: Sequence[Any], outcome: dict[str, float]
    ) -> dict[str, float]:
        """Of one episode, from the sums and the final values of its reward and its infos."""
        details = self._returns(sums[0]) if sums[0].ndim else {}
        for path, total, last in zip(self._paths, sums[1:], finals[1:], strict=True):
            if path == PLAYER and self._env.players == 2:
                continue
            details |= _entries(f"info/{path}/sum", total)
            details |= _entries(f"info/{path}/last", last)
        if "info/is_success/last" in details:
            details["success"] = float(details["info/is_success/last"] > 0)
        return details | outcome

    def _returns(self, parts: np.ndarray) -> dict[str, float]:
        """Of each part of a vector reward; or of each agent and team, and the agents' mean."""
        if parts.shape != (len(self._agents.names),):
            return _entries("return", parts)
        own = dict(zip(self._agents.names, parts.tolist(), strict=True))
        teams = self._agents.teams if len(self._agents.teams) > 1 else {}
        own |= {team: sum(own[name] for name in names) for team, names in teams.items()}
        named = {f"return/{name}": total for name, total in own.items()}
        return named | {"return_per_agent": float(parts.mean())}


def _add_by_episode(
    totals: Iterable[tuple[np.ndarray, np.ndarray]], is_last: np.ndarray
) -> Iterator[np.ndarray]:
    """Add `[T, B]` values to running totals, `[B]`, which start again after each LAST step.

    Yields the totals of the episodes that have ended, in the order of their ends.
    """
    if not is_last.any():
        for total, values in totals:
            total += values.sum(0, total.dtype)
            yield total[:0]
        return
    # With the columns laid end to end, each piece of an episode is one span.
    length, ends_episode = len(is_last), is_last.T.ravel()
    ends_column = np.arange(ends_episode.size) % length == length - 1
    ends = np.flatnonzero(ends_episode | ends_column)
    starts = np.concatenate([[0], ends[:-1] + 1])
    is_whole = ends_episode[ends]
    order = np.argsort(ends[is_whole] % length, kind="stable")
    for total, values in totals:
        flat = values.swapaxes(0, 1).reshape(-1, *values.shape[2:])
        spans = np.add.reduceat(flat, starts, dtype=total.dtype)
        spans[starts % length == 0] += total
        total[...] = spans[ends_column[ends]]
        total[is_last[-1]] = 0
        yield spans[is_whole][order]


def _entries(name: str, values: Any) -> dict[str, float]:
    if not values.ndim:
        return {name: float(values)}
    return {f"{name}/{index}": float(value) for index, value in enumerate(values.flat)}


def summarize(episodes: Sequence[EpisodeSummary]) -> dict[str, float]:
    """The mean return, length and details."""
    # Some environments speak of success only when they have it.
    default = {"success": 0.0} if any("success" in e.details for e in episodes) else {}
    return means(
        [{"return": e.total_reward, "length": e.length} | default | e.details for e in episodes]
    )


def means(records: Sequence[dict[str, float]]) -> dict[str, float]:
    """The mean of each entry, over the records that have it."""
    columns: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.items():
            columns.setdefault(name, []).append(value)
    return {name: sum(column) / len(column) for name, column in columns.items()}
