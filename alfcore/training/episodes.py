"""Returns, lengths and infos of whole episodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alfcore import nest
from alfcore.environments import AlfEnvironment
from alfcore.steps import StepType, TimeStep
from alfcore.steps.time_step import PLAYER


class EpisodeSummary(NamedTuple):
    row: int
    total_reward: float
    """Summed over the steps, and over the parts of a vector reward."""
    length: int
    details: dict[str, float]
    """Success, each part of a vector reward, and the sum and last value of each info."""


class EpisodeTracker:
    """Follows an environment from its reset, and hands over the episodes that end.

    `observe` sees each step as it comes, and is cheap. `update` then adds up many steps at once.
    """

    def __init__(self, env: AlfEnvironment) -> None:
        self._env = env
        self._paths = [path for path, _ in nest.flatten_with_path(env.env_info_spec())]
        specs = nest.flatten((env.reward_spec(), env.env_info_spec()))
        self._sums = [np.zeros((env.batch_size, *spec.shape)) for spec in specs]
        self._latest = [np.zeros_like(total) for total in self._sums]
        self._successes: list[bool | None] = []
        self.lengths = np.zeros(env.batch_size, np.int64)
        """Of the episodes under way."""

    def observe(self, time_step: TimeStep) -> None:
        """Note what the environment can tell only right after returning a step."""
        step_types = time_step.step_type.tolist()
        if StepType.LAST in step_types:
            ended = (row for row, step_type in enumerate(step_types) if step_type == StepType.LAST)
            self._successes += map(self._env.is_success, ended)

    def update(self, steps: TimeStep) -> list[EpisodeSummary]:
        """Take in the steps observed since the last update, `[T, B]`."""
        step_type, *columns = nest.flatten(
            nest.tensor_to_array((steps.step_type, steps.reward, steps.env_info))
        )
        counts = step_type != StepType.FIRST
        starts, ended = np.zeros_like(self.lengths), []
        endings = np.argwhere(step_type == StepType.LAST).tolist()
        successes = self._successes or [None] * len(endings)
        for (time, row), is_success in zip(endings, successes, strict=True):
            span = slice(starts[row], time + 1), row
            self.lengths[row] += np.count_nonzero(counts[span])
            for total, latest, column in zip(self._sums, self._latest, columns, strict=True):
                total[row] += column[span].sum(0, np.float64)
                latest[row] = column[time, row]
            ended.append(self.end(row, is_success))
            starts[row] = time + 1
        rest = np.arange(len(step_type))[:, None] >= starts
        self.lengths += (counts & rest).sum(0)
        for total, latest, column in zip(self._sums, self._latest, columns, strict=True):
            total += column.sum(
                0, np.float64, where=np.expand_dims(rest, tuple(range(2, column.ndim)))
            )
            latest[...] = column[-1]
        self._successes = []
        return ended

    def state_dict(self) -> list[np.ndarray]:
        return [self.lengths, *self._sums, *self._latest]

    def load_state_dict(self, state: list[np.ndarray]) -> None:
        for array, saved in zip(self.state_dict(), state, strict=True):
            array[...] = saved

    def end(self, row: int, is_success: bool | None = None) -> EpisodeSummary:
        """Close the episode of one row, as far as it has got."""
        reward = self._sums[0][row]
        details = _entries("return", reward) if reward.ndim else {}
        for path, total, last in zip(self._paths, self._sums[1:], self._latest[1:], strict=True):
            if path == PLAYER and self._env.players == 2:
                continue
            details |= _entries(f"info/{path}/sum", total[row])
            details |= _entries(f"info/{path}/last", last[row])
        if is_success is None and "info/is_success/last" in details:
            is_success = details["info/is_success/last"] > 0
        if is_success is not None:
            details["success"] = float(is_success)
        episode = EpisodeSummary(row, float(reward.sum()), int(self.lengths[row]), details)
        for total in (self.lengths, *self._sums):
            total[row] = 0
        return episode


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
