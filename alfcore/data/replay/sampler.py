"""Drawing windows from a ring."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from alfcore.data.replay.priorities import Priorities
from alfcore.data.replay.ring import Ring
from alfcore.data.replay.stores import Array
from alfcore.options import Count, NonNegative, Whole
from alfcore.options.checking import checked
from alfcore.steps import Experience, StepType


class Draw(NamedTuple):
    """N windows of a ring. Each field is `[N]`."""

    starts: Array
    columns: Array
    weights: Array


def room_for(steps: int) -> int:
    """A window for episodes this long. As a power of two it seldom changes, and so do graphs."""
    return 1 << (int(steps) - 1).bit_length()


class Sampler:
    """Draws windows of `burn_in + window + lookahead` rows, of which the middle ones are trained.

    A window never spans the write head, and always has a step to train on. One that crosses
    an episode's end goes on with the next, whose FIRST step resets memory and cuts returns.

    Args:
        ring: What to draw from. It may grow between draws.
        window: The rows that are trained on.
        burn_in: Rows before those, which only warm up memory.
        lookahead: Rows after those, which only bootstrap.
        whole_episodes: Each window is one episode that has ended, padded with its LAST step.
            `window` grows to hold the longest.
        priorities: Draw windows by priority, and not uniformly.
        priority_alpha: The exponent of the priorities.
    """

    @checked
    def __init__(
        self,
        ring: Ring,
        window: Count = 1,
        *,
        burn_in: Whole = 0,
        lookahead: Count = 1,
        whole_episodes: bool = False,
        priorities: Literal["proportional", "rank"] | None = None,
        priority_alpha: NonNegative = 0.6,
    ) -> None:
        self._stride = ring.state_stride or 1
        if whole_episodes and (burn_in or self._stride > 1):
            raise ValueError("whole_episodes takes neither burn_in nor a state_stride above 1.")
        self.ring, self.burn_in, self.window = ring, burn_in, window
        self._lookahead = lookahead
        self._whole_episodes, self.is_prioritized = whole_episodes, priorities is not None
        self._settings = (priorities, priority_alpha) if priorities else ("proportional", 0.0)
        # Where most rows start no window, equal priorities find the few that do.
        self._has_tree = self.is_prioritized or whole_episodes
        self._priorities: Priorities | None = None
        self._known = range(0)
        """The starts that the priorities know of."""
        self._settled = self._surveyed = 0
        """All episodes that start before the first of these rows ended before the second."""

    @property
    def count(self) -> int:
        """About how many windows it can draw from."""
        return len(self._starts()) * self.ring.width

    def draw(
        self, count: int, random: np.random.Generator, priority_beta: float = 1.0
    ) -> Draw | None:
        """Choose `count` windows for `read`, or `None` if the ring has none yet.

        `priority_beta` is the exponent of their importance weights.
        """
        starts, width = self._starts(), self.ring.width
        if not starts:
            return None
        if self._has_tree:
            priorities = self._updated_priorities(starts)
            if priorities.is_empty:
                return None
            slots = priorities.draw(count, random)
            slots = slots if self.is_prioritized else random.permutation(slots)  # they come sorted
            rows = starts[0] + (slots // width - starts[0]) % self.ring.height
            return Draw(
                rows, slots % width, priorities.weights(slots, priority_beta).astype(np.float32)
            )
        chosen = np.zeros(0, np.int64)
        while len(chosen) < count:
            places = random.integers(len(starts) * width, size=count + count // 4 + 8)
            fit = self._can_start(starts[0] + places // width * self._stride, places % width)
            if not fit.any() and not self._can_start(*self._grid(starts)).any():
                return None
            chosen = np.concatenate([chosen, places[fit]])[:count]
        rows = starts[0] + chosen // width * self._stride
        return Draw(rows, chosen % width, np.ones(count, np.float32))

    def read(self, draw: Draw) -> Experience:
        """The windows, `[burn_in + window + lookahead, N]`, with `valid` and `weight`."""
        offsets = np.arange(self._span)[:, None]
        rows = draw.starts + offsets
        if self._whole_episodes:
            written = np.minimum(rows, self.ring.stop - 1)
            ends = (self.ring.step_types(written, draw.columns) == StepType.LAST).argmax(0)
            rows = np.minimum(rows, draw.starts + ends)
        batch = self.ring.read(rows, draw.columns)
        if self._whole_episodes and isinstance(reward := batch.time_step.reward, torch.Tensor):
            reward[torch.from_numpy(offsets > ends)] = 0
        is_trained = (offsets >= self.burn_in) & (offsets < self.burn_in + self.window)
        valid = is_trained & (batch.time_step.step_type.numpy() != StepType.LAST)
        weight = draw.weights[None].repeat(len(rows), 0)
        return batch._replace(valid=torch.from_numpy(valid), weight=torch.from_numpy(weight))

    def observed_later(
        self, path: str, draw: Draw, horizon: int, random: np.random.Generator
    ) -> Array:
        """A leaf of the observation, from up to `horizon` steps into each window's episode."""
        ring, now = self.ring, draw.starts + self.burn_in
        later = now + np.arange(1, horizon + 1)[:, None]
        is_over = (ring.step_types(later, draw.columns) == StepType.FIRST) | (later >= ring.stop)
        choices = np.where(is_over.any(0), is_over.argmax(0), horizon).clip(1)
        return ring.observed(path, now + 1 + random.integers(choices), draw.columns)

    def fit_window(self) -> int:
        """Widen the window to the episodes that have ended since the last call, and return it."""
        ring = self.ring
        if self._whole_episodes and self._surveyed != ring.stop:
            rows = np.arange(min(max(self._settled, ring.start), ring.stop - 1), ring.stop)[:, None]
            step_types = ring.step_types(rows, np.arange(ring.width))
            begun = np.maximum.accumulate(np.where(step_types == StepType.FIRST, rows, -1))
            is_last, is_known = step_types == StepType.LAST, begun >= 0
            longest = (rows - begun)[is_last & is_known].max(initial=1)
            self.window = self.window if longest <= self.window else room_for(longest)
            self._settled = int(begun[-1, is_known[-1] & ~is_last[-1]].min(initial=ring.stop))
            self._surveyed = ring.stop
        return self.window

    def update(self, draw: Draw, priorities: Array) -> None:
        """Give drawn windows new priorities, `[N]`. Those overwritten since are passed over."""
        tree, kept = self._updated_priorities(self._starts()), draw.starts >= self.ring.start
        tree.update(self._slots(draw.starts[kept], draw.columns[kept]), priorities[kept])

    def state_dict(self) -> dict[str, Any]:
        """The priorities, as plain data and arrays."""
        known = self._known.start, self._known.stop
        tree = self._priorities and self._priorities.state_dict()
        return {"layout": self._layout(), "known": known, "priorities": tree}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up saved priorities. If windows have changed since, all start equal again."""
        if state["priorities"] and state["layout"] == self._layout():
            self._updated_priorities(range(0)).load_state_dict(state["priorities"])
            self._known = range(state["known"][0], state["known"][1], self._stride)

    def _layout(self) -> list[Any]:
        span = None if self._whole_episodes else self._span
        return [self.ring.height, span, self.burn_in, *self._settings]

    @property
    def _span(self) -> int:
        return self.burn_in + self.window + self._lookahead

    def _starts(self) -> range:
        first = self.ring.start + -self.ring.start % self._stride
        if self._whole_episodes:
            self.fit_window()
            return range(first, max(self._settled, first))
        if self.ring.stop and self.ring.height < self._span + self._stride - 1:
            raise ValueError(
                f"A replay of {self.ring.height} steps for each environment cannot hold a window "
                f"of {self._span}. Raise replay_size."
            )
        return range(first, self.ring.stop - self._span + 1, self._stride)

    def _can_start(self, starts: Array, columns: Array) -> Array:
        if self._stride > 1 and self.window > 1:  # no other window may cover its later rows
            return np.ones(len(starts), bool)
        step_types = self.ring.step_types(starts + self.burn_in, columns)
        return step_types == StepType.FIRST if self._whole_episodes else step_types != StepType.LAST  # type: ignore[no-any-return]

    def _updated_priorities(self, starts: range) -> Priorities:
        """The priorities, less the windows that have left the ring, and with those that are new."""
        if self._priorities is None:
            self._priorities = Priorities(self.ring.height * self.ring.width, *self._settings)
        if starts != self._known:
            known, step = self._known, self._stride
            gone = range(known.start, min(known.stop, starts.start), step)
            self._priorities.remove(self._slots(*self._grid(gone)))
            new = self._grid(
                range(max(known[-1] + step if known else 0, starts.start), starts.stop, step)
            )
            self._priorities.add(self._slots(*new)[self._can_start(*new)])
            self._known = starts
        return self._priorities

    def _grid(self, starts: range) -> tuple[Array, Array]:
        rows, width = np.arange(starts.start, starts.stop, starts.step), self.ring.width
        return rows.repeat(width), np.tile(np.arange(width), len(rows))

    def _slots(self, starts: Array, columns: Array) -> Array:
        return starts % self.ring.height * self.ring.width + columns  # type: ignore[no-any-return]
