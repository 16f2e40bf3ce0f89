"""The updates of one phase."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.data import Dataset, Ring
from alfcore.nest import Nest
from alfcore.networks.network import device_of, mode
from alfcore.networks.weights import Weights
from alfcore.seeding import RandomState
from alfcore.specs.distribution_spec import map_params
from alfcore.steps import Experience
from alfcore.training import debugging, losses
from alfcore.training.episodes import means
from alfcore.training.feeds import Batch, RolloutFeed
from alfcore.training.ranks import Ranks
from alfcore.training.replay_feed import ReplayFeed
from alfcore.training.tracing import Compiled
from alfcore.updates import Objective, Phase, Replay, Update, UpdateRule
from alfcore.updates.rules import Outcome, total_norm


class _Scalars(NamedTuple):
    names: tuple[str, ...]
    values: Tensor


class _Group:
    """The parameters that one `Update` trains, and its rule."""

    def __init__(self, algorithm: Algorithm, update: Update) -> None:
        chosen = {
            id(parameter)
            for part in update.trains
            for parameter in (part.parameters() if isinstance(part, nn.Module) else [part])
        }
        named = {name: p for name, p in algorithm.named_parameters() if id(p) in chosen}
        self.names = [name for name, parameter in named.items() if parameter.requires_grad]
        if len(named) < len(chosen) or not self.names:
            raise ValueError(
                f"An Update must train parameters of {type(algorithm).__name__}, at least one of "
                "them not frozen, and nothing else."
            )
        self.rule = update.rule
        self.weights = Weights(algorithm, [named[name] for name in self.names])

    def direction(
        self, loss_names: list[str], outcome: Outcome, evaluate: Callable[[], Outcome]
    ) -> list[Tensor]:
        """The rule's direction. `evaluate` runs the step again, and gave `outcome`."""

        def evaluate_at(parameters: Sequence[Tensor]) -> Outcome:
            with self.weights.replaced(parameters):
                return evaluate()

        parameters = dict(zip(self.names, self.weights.read(), strict=True))
        parts = self.rule.direction(Objective(parameters, loss_names, outcome, evaluate_at))
        return [part.detach() if part.requires_grad else part for part in parts]


class PhaseRunner:
    """One phase. Each update is two graphs: one finds the directions, and one applies them.

    Only the second writes weights, so a non-finite loss is caught while they are still good.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        phase: Phase,
        ring: Ring | None,
        data: Dataset | None,
        ranks: Ranks,
        compile: bool,
        debug: bool,
    ) -> None:
        self.phase, self.updates = phase, 0
        self._algorithm, self._ranks, self._debug = algorithm, ranks, debug
        self.groups = [_Group(algorithm, update) for update in phase.updates]
        self.states = [group.rule.initial_state(group.weights.read()) for group in self.groups]
        self._buffers = Weights(algorithm, list(algorithm.buffers()))
        name = f"{type(algorithm).__name__}.{getattr(phase.step, '__name__', phase.name)}"
        rules = [group.rule for group in self.groups]
        # The gradients of shares add up to that of the whole. Other directions need the whole.
        splits = all(type(rule).direction is UpdateRule.direction for rule in rules)
        sharing = ranks if splits else Ranks(alone=True)
        self.feed: Any = (
            ReplayFeed(algorithm, phase, phase.source, sharing, ring, data)
            if ring is not None and isinstance(phase.source, Replay)
            else RolloutFeed(phase, phase.source, sharing)  # type: ignore[arg-type]
        )
        reading: list[Any] = [
            phase.step,
            algorithm.initial_train_state,
            *(rule.direction for rule in rules),
        ]
        reading += [self.feed.preprocess] if isinstance(self.feed, ReplayFeed) else []
        writing = [phase.after_update, *(rule.apply for rule in rules)]
        self.find = Compiled(self._find, algorithm, name, reading, compile)
        self.apply = Compiled(
            self._apply, algorithm, f"The update after {name}", writing, compile, steady=True
        )

    def run(self, new: Experience | int, random: np.random.Generator) -> dict[str, float]:
        """The updates that new experience earns, or that many steps of data alone."""
        phase = self.phase
        records: list[dict[str, float]] = []
        batches = self.feed.batches(new, random)
        with mode(self._algorithm, training=True), self._keeping_buffers_finite():
            for batch in batches:
                if not records or self.apply.ran_eagerly:
                    self.find.refresh()
                noise = RandomState(device_of(self._algorithm)) if self._debug else None
                directions, scalars, priorities = self.find(batch)
                if self._ranks.size > 1:
                    directions, scalars = self._pooled(directions, scalars, batch.valid.sum())
                record = dict(zip(scalars.names, scalars.values.tolist(), strict=True))
                if problem := self._non_finite(record):
                    raise FloatingPointError(f"{problem} {self._explain(batch, noise)}")
                if self.feed.wants_priorities:
                    self.feed.report(priorities)
                if phase.stop and phase.stop(record):
                    return means([*records, record])
                if not records or self.find.ran_eagerly:
                    self.apply.refresh()
                self.apply(directions, self.states)
                records.append(record)
                self.updates += 1
        return means(records)

    def state_dict(self) -> dict[str, Any]:
        pairs = zip(self.groups, self.states, strict=True)
        return {
            "updates": self.updates,
            "feed": self.feed.state_dict(),
            "trains": [group.names for group in self.groups],
            "rules": [group.rule.save(state) for group, state in pairs],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pairs = zip(self.groups, state["rules"], strict=True)
        self.states = [group.rule.restore(saved, group.weights.read()) for group, saved in pairs]
        self.updates = state["updates"]
        self.feed.load_state_dict(state["feed"])

    def _pooled(self, directions: Nest, scalars: _Scalars, count: Tensor) -> tuple[Nest, _Scalars]:
        """The means over all ranks' valid steps."""
        *parts, values = self._ranks.mean([*nest.flatten(directions), scalars.values], count)
        values[scalars.names.index("gradient_norm")] = total_norm(parts)
        return nest.pack_sequence_as(directions, parts), scalars._replace(values=values)

    def _find(self, given: Batch) -> tuple[Nest, _Scalars, Nest]:
        (batch, state), rows = self._start(self.feed.prepare(given)), self.feed.trained_rows

        def evaluate() -> Outcome:
            return losses.reduce(self.phase.step(batch, state), batch, rows)

        with torch.enable_grad():
            outcome, directions = evaluate(), []
            scalars = {f"loss/{name}": loss for name, loss in outcome.losses.items()}
            scalars |= outcome.metrics
            wanted = [update.losses for update in self.phase.updates]
            chosen = losses.assign_losses(wanted, list(outcome.losses))
            for group, names in zip(self.groups, chosen, strict=True):
                directions.append(group.direction(names, outcome, evaluate))
                if self._debug:
                    own = {name: outcome.losses[name] for name in names}
                    scalars |= debugging.gradient_norms(own, group.weights.read())
        scalars["gradient_norm"] = total_norm([part for parts in directions for part in parts])
        priorities: Nest = ()
        if self.feed.wants_priorities:
            priorities = losses.window_priorities(outcome.priority, batch.valid, rows)
        return directions, _Scalars(tuple(scalars), torch.stack(list(scalars.values()))), priorities

    def _start(self, batch: Experience) -> tuple[Experience, Nest]:
        """The batch after its burn-in, and the state that it starts from."""
        stored, burn_in = map_params(lambda leaf: leaf[0], batch.state), self.feed.burn_in
        state = self._algorithm.initial_train_state(stored, batch.valid.shape[1])
        if not burn_in:
            return batch, state
        with mode(self._algorithm, training=False):
            state = self.phase.step(map_params(lambda leaf: leaf[:burn_in], batch), state).state
        rest = map_params(lambda leaf: leaf[burn_in:], batch._replace(state=()))
        return rest, state

    def _apply(self, directions: list[list[Tensor]], states: list[Nest]) -> tuple[()]:
        for group, direction, state in zip(self.groups, directions, states, strict=True):
            group.rule.apply(group.weights.read(), direction, state)
        if self.phase.after_update:
            self.phase.after_update()
        return ()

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

    def _non_finite(self, record: dict[str, float]) -> str | None:
        for name, value in record.items():
            if not math.isfinite(value) and (name.startswith("loss/") or name == "gradient_norm"):
                return (
                    f"{name} of {self.find.name} is {value} in update {self.updates + 1}, "
                    "which was not applied."
                )
        return None

    def _explain(self, batch: Batch, noise: RandomState | None) -> str:
        """Where an update went wrong, found by running it again on the same noise."""
        if noise is None:
            return "debug=True finds where that starts."
        noise.restore()
        inputs = {
            "experience": self.feed.prepare(batch),
            "weights": dict(self._algorithm.named_parameters()),
        }
        return debugging.first_non_finite(inputs, lambda: self.find(batch))
