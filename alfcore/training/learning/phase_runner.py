"""The updates of one phase: which are due on each batch, and what happens between their graphs."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.nest import Nest
from alfcore.networks import Weights, mode
from alfcore.networks.network import device_of
from alfcore.seeding import RandomState
from alfcore.tracing import Compiled
from alfcore.training.episodes import means
from alfcore.training.learning import debugging
from alfcore.training.learning.update_step import (
    Execution,
    ParameterGroup,
    Plan,
    Scalars,
    UpdateStep,
)
from alfcore.training.ranks import Ranks
from alfcore.updates import Feed, Iteration, Phase
from alfcore.updates.rules import total_norm


class PhaseRunner:
    """Takes the batches of a phase from its feed, and makes the updates that are due on each."""

    def __init__(
        self,
        algorithm: Algorithm,
        phase: Phase,
        feed: Feed,
        ranks: Ranks,
        execution: Execution,
    ) -> None:
        self.phase, self.feed = phase, feed
        self.updates = self.batches = 0
        self._algorithm, self._ranks, self._execution = algorithm, ranks, execution
        self._buffers = Weights(algorithm, list(algorithm.buffers()))
        self.groups = [
            ParameterGroup(algorithm, update, execution.brake) for update in phase.updates
        ]
        self._periods = sorted({update.every for update in phase.updates})
        self._steps: dict[Plan, UpdateStep] = {}
        self._schedule: dict[tuple[int, ...], list[UpdateStep]] = {}
        """For each set of periods that can fall due together, what is done with the batch."""
        for count in range(len(self._periods) + 1):
            for periods in itertools.combinations(self._periods, count):
                due = self._due_periods(math.lcm(*periods))
                self._schedule[due] = [self._step_for(plan) for plan in self._plans(due)]
        if (phase.stop or feed.wants_priorities) and not any(
            step.is_main for step in self._steps.values()
        ):
            raise ValueError(
                "Priorities and `stop` go by the phase's own step, but no Update runs that. "
                "Leave out the `step` of one."
            )
        is_one_call = all(step.prepare and step.find.enabled for step in self._steps.values())
        self._takes_blocks = is_one_call and not phase.stop and ranks.size == 1
        self._fresh: set[Compiled] = set()
        """The graphs that have been refreshed since Python code last ran."""

    @property
    def graphs(self) -> list[Compiled]:
        return [graph for step in self._steps.values() for graph in (step.find, step.apply)]

    def run(self, iteration: Iteration) -> dict[str, float]:
        """Make an iteration's updates, and return the means of their losses and metrics."""
        records: list[dict[str, float]] = []
        batches = self._batches(iteration)
        self._fresh.clear()
        written: dict[UpdateStep, tuple[Nest, Callable[[], Nest]]] = {}
        with mode(self._algorithm, training=True), self._keeping_buffers_finite():
            for batch, row in batches:
                steps = self._schedule[self._due_periods(self.batches + 1)]
                if steps and not steps[0].prepare:
                    batch = self.feed.prepare(batch)
                for step in steps:
                    directions, record = self._find(step, batch, row)
                    records.append(record)
                    if step.is_main and self.phase.stop and self.phase.stop(record):
                        return means(records)
                    # Compiled, `find` overwrites its directions, and `apply` stays bound to them.
                    if step not in written or written[step][0] is not directions:
                        written[step] = directions, step.applying(directions)
                    self._call(step.apply, written[step][1])
                    self.updates += 1
                self.batches += 1
        return means(records)

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "batches": self.batches,
            "feed": self.feed.state_dict(),
            "trains": [group.names for group in self.groups],
            "rules": [group.rule.save(group.state) for group in self.groups],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, names, saved in zip(self.groups, state["trains"], state["rules"], strict=True):
            group.restore(names, saved)
        self.updates = state["updates"]
        self.batches = int(state.get("batches", self.updates))  # once, each batch had one update
        self.feed.load_state_dict(state["feed"])

    def _batches(self, iteration: Iteration) -> Iterator[tuple[Any, int | None]]:
        """Each batch with None, or a block of batches with each of its rows."""
        if self._takes_blocks and (blocks := self.feed.blocks(iteration)) is not None:
            return ((block, row) for block in blocks for row in range(len(block.valid)))
        return ((batch, None) for batch in self.feed.batches(iteration))

    def _due_periods(self, batch_number: int) -> tuple[int, ...]:
        return tuple(period for period in self._periods if batch_number % period == 0)

    def _plans(self, periods: tuple[int, ...]) -> list[Plan]:
        plans = []
        for step, positions in self.phase.calls():
            groups = tuple(self.groups[position] for position in positions)
            if due := tuple(group for group in groups if group.update.every in periods):
                plans.append(Plan(step, groups, due, None))
        if plans:
            plans[-1] = plans[-1]._replace(after_update=self.phase.after_update)
        return plans

    def _step_for(self, plan: Plan) -> UpdateStep:
        if plan not in self._steps:
            owner = getattr(plan.step, "__self__", self._algorithm)
            name = f"{type(owner).__name__}.{getattr(plan.step, '__name__', self.phase.name)}"
            if variants := sum(known.step == plan.step for known in self._steps):
                name += f" (variant {variants + 1})"
            self._steps[plan] = UpdateStep(
                self._algorithm, self.phase, plan, self.feed, name, self._execution
            )
        return self._steps[plan]

    def _call(self, graph: Compiled, call: Callable[[], Nest]) -> Nest:
        if graph not in self._fresh:
            graph.refresh()
            self._fresh.add(graph)
        result = call()
        if graph.ran_eagerly:  # which may have changed what the other graphs read
            self._fresh = {graph}
        return result

    def _find(self, step: UpdateStep, batch: Any, row: int | None) -> tuple[Nest, dict[str, float]]:
        """The directions and the metrics of an update, which are checked to be finite."""
        noise = RandomState(device_of(self._algorithm)) if self._execution.debug else None
        call = partial(step.find, batch) if row is None else partial(step.find.on_row, batch, row)
        directions, scalars, priorities = self._call(step.find, call)
        if self._ranks.size > 1:
            directions, scalars = self._pooled(directions, scalars, step, batch.valid.sum())
        record = dict(zip(scalars.names, scalars.values.tolist(), strict=True))
        for name, value in record.items():
            if not math.isfinite(value) and (name.startswith("loss/") or name == step.norm_name):
                raise FloatingPointError(
                    f"{name} of {step.find.name} is {value} in update {self.updates + 1}, "
                    f"which was not applied. {self._explain(step, batch, noise)}"
                )
        if isinstance(priorities, Tensor):
            self.feed.report(priorities.clone())  # the next call overwrites them
        return directions, record

    def _pooled(
        self, directions: Nest, scalars: Scalars, step: UpdateStep, count: Tensor
    ) -> tuple[Nest, Scalars]:
        """The means over all ranks' valid steps."""
        *parts, values = self._ranks.mean([*nest.flatten(directions), scalars.values], count)
        values[scalars.names.index(step.norm_name)] = total_norm(parts)
        return nest.pack_sequence_as(directions, parts), scalars._replace(values=values)

    @contextmanager
    def _keeping_buffers_finite(self) -> Iterator[None]:
        """A failed update has already written to buffers, such as BatchNorm's. Repair those."""
        saved = [buffer.clone() for buffer in self._buffers.read()]
        try:
            yield
        except FloatingPointError:
            for buffer, good in zip(self._buffers.read(), saved, strict=True):
                if not buffer.isfinite().all():
                    buffer.copy_(good)
            raise

    def _explain(self, step: UpdateStep, batch: Any, noise: RandomState | None) -> str:
        """Where an update went wrong, found by running it again on the same noise."""
        if noise is None:
            return "debug=True finds where that starts."
        noise.restore()
        inputs = {
            "experience": step.prepare(batch) if step.prepare else batch,
            "weights": dict(self._algorithm.named_parameters()),
        }
        return debugging.first_non_finite(inputs, lambda: step.find(batch))
