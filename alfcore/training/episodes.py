"""Returns, lengths and infos of whole episodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alfcore import nest
from alfcore.environments import AlfEnvironment
from alfcore.steps import StepType, TimeStep


class Episode(NamedTuple):
    row: int
    total_reward: float
    """Summed over the steps, and over the parts of a vector reward."""
    length: int
    details: dict[str, float]
    """Success, each part of a vector reward, and the sum and last value of each info."""


class EpisodeTracker:
    """Follows the steps of an environment, and hands over each episode as it ends."""

    def __init__(self, env: AlfEnvironment) -> None:
        self._env = env
        self._paths = [path for path, _ in nest.flatten_with_path(env.env_info_spec())]
        specs = nest.flatten((env.reward_spec(), env.env_info_spec()))
        self._sums = [np.zeros((env.batch_size, *spec.shape)) for spec in specs]
        self._latest = [np.zeros_like(total) for total in self._sums]
        self.lengths = [0] * env.batch_size

    def update(self, time_step: TimeStep) -> list[Episode]:
        """Take in the step that the environment just returned."""
        leaves = [time_step.reward, *nest.flatten(time_step.env_info)]
        self._latest = [leaf.numpy(force=True) for leaf in leaves]
        for total, values in zip(self._sums, self._latest, strict=True):
            total += values
        ended = []
        for row, step_type in enumerate(time_step.step_type.tolist()):
            if step_type == StepType.FIRST:
                self.lengths[row] = 0
                for total in self._sums:
                    total[row] = 0
            else:
                self.lengths[row] += 1
            if step_type == StepType.LAST:
                ended.append(self.episode(row, self._env.is_success(row)))
        return ended

    def episode(self, row: int, is_success: bool | None = None) -> Episode:
        """The episode of one row, as far as it has got."""
        reward = self._sums[0][row]
        details = _entries("return", reward) if reward.ndim else {}
        for path, total, last in zip(self._paths, self._sums[1:], self._latest[1:], strict=True):
            details |= _entries(f"info/{path}/sum", total[row]) | _entries(
                f"info/{path}/last", last[row]
            )
        if is_success is not None:
            details["success"] = float(is_success)
        return Episode(row, float(reward.sum()), self.lengths[row], details)


def _entries(name: str, values: Any) -> dict[str, float]:
    if not values.ndim:
        return {name: float(values)}
    return {f"{name}/{index}": float(value) for index, value in enumerate(values.flat)}


def summarize(episodes: Sequence[Episode]) -> dict[str, float]:
    """The mean return, length and details."""
    return means([{"return": e.total_reward, "length": e.length, **e.details} for e in episodes])


def means(records: Sequence[dict[str, float]]) -> dict[str, float]:
    """The mean of each entry, over the records that have it."""
    columns: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.items():
            columns.setdefault(name, []).append(value)
    return {name: sum(column) / len(column) for name, column in columns.items()}
