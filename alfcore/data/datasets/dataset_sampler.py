"""Drawing windows from a dataset, as a `Sampler` does from a replay buffer."""

from typing import Any, Literal

import numpy as np
import torch

from alfcore.data.datasets.dataset import Dataset
from alfcore.data.replay.priorities import Priorities
from alfcore.data.replay.sampler import Draw, room_for
from alfcore.data.replay.stores import Array
from alfcore.steps import Experience


class DatasetSampler:
    """Draws windows within single episodes. A draw's columns are episode numbers.

    A draw's starts are the first steps that train, so the burn-in lies before them.
    """

    def __init__(
        self,
        dataset: Dataset,
        window: int = 1,
        *,
        burn_in: int = 0,
        lookahead: int = 1,
        whole_episodes: bool = False,
        priorities: Literal["proportional", "rank"] | None = None,
        priority_alpha: float = 0.6,
    ) -> None:
        self.dataset, self.burn_in, self._lookahead = dataset, burn_in, lookahead
        self.window = max(window, room_for(dataset.lengths.max())) if whole_episodes else window
        self._edges = (
            np.arange(len(dataset) + 1) if whole_episodes else dataset.window_edges(window)
        )
        self._earliest = 0 if whole_episodes else 1 - window
        self._priorities = priorities and Priorities(
            int(self._edges[-1]), priorities, priority_alpha
        )
        self._layout = [
            dataset.fingerprint,
            self._earliest,
            whole_episodes,
            priorities,
            priority_alpha,
        ]
        if self._priorities:
            self._priorities.add(np.arange(self._edges[-1]))

    def draw(self, count: int, random: np.random.Generator, priority_beta: float = 1.0) -> Draw:
        if self._priorities:
            numbers = self._priorities.draw(count, random)
            weights = self._priorities.weights(numbers, priority_beta)
        else:
            numbers, weights = random.integers(self._edges[-1], size=count), np.ones(count)
        episodes = self._edges.searchsorted(numbers, "right") - 1
        starts = numbers - self._edges[episodes] + self._earliest
        return Draw(starts, episodes, weights.astype(np.float32))

    def read(self, draw: Draw) -> Experience:
        batch = self.dataset.windows(*draw[:2], self.window, self.burn_in, self._lookahead)
        return batch._replace(weight=batch.weight * torch.from_numpy(draw.weights))

    def observed_later(
        self, path: str, draw: Draw, horizon: int, random: np.random.Generator
    ) -> Array:
        now = np.maximum(draw.starts, 0)
        choices = np.minimum(self.dataset.lengths[draw.columns] - now, horizon)
        return self.dataset.observed(path, now + 1 + random.integers(choices), draw.columns)

    def update(self, draw: Draw, priorities: Array) -> None:
        if self._priorities:
            numbers = self._edges[draw.columns] + draw.starts - self._earliest
            self._priorities.update(numbers, priorities)

    def state_dict(self) -> dict[str, Any]:
        tree = self._priorities and self._priorities.state_dict()
        return {"layout": self._layout, "priorities": tree}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up saved priorities, unless the data or its windows have changed since."""
        if self._priorities and state["layout"] == self._layout:
            self._priorities.load_state_dict(state["priorities"])
