"""One call of a step on a batch, and the updates that it serves, as two graphs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.nest import Nest
from alfcore.networks import UnitLinear, Weights, mode
from alfcore.networks.values.targets import moving_targets_once
from alfcore.specs import map_params
from alfcore.steps import Experience
from alfcore.tracing import Compiled
from alfcore.training.learning import debugging, losses
from alfcore.training.learning.autocast import WideLayersInBfloat16
from alfcore.training.learning.brake import Brake, slowed
from alfcore.updates import Feed, Objective, Phase, Update
from alfcore.updates.phases import Step
from alfcore.updates.rules import Outcome, total_norm


class Scalars(NamedTuple):
    """Losses and metrics in one tensor, so that reading them waits for the device only once."""

    names: tuple[str, ...]
    values: Tensor


class ParameterGroup:
    """The parameters that one `Update` trains, and the state of its rule."""

    def __init__(self, algorithm: Algorithm, update: Update, brake: Brake | None = None) -> None:
        chosen = {
            id(parameter)
            for part in update.trains
            for parameter in (part.parameters() if isinstance(part, nn.Module) else [part])
        }
        named = {name: p for name, p in algorithm.named_parameters() if id(p) in chosen}
        names = [name for name, parameter in named.items() if parameter.requires_grad]
        if len(named) < len(chosen) or not names:
            raise ValueError(
                f"An Update must train parameters of {type(algorithm).__name__}, at least one of "
                "them not frozen, and nothing else."
            )
        self._algorithm, self.update, self.rule = algorithm, update, update.rule
        self._braked = brake.parameters if brake else set()
        self._order_by(names)
        self.state = self.rule.initial_state(self.weights.read())
        layers = (part for part in algorithm.modules() if isinstance(part, UnitLinear))
        self._unit_layers = [x for x in layers if id(x.weight) in chosen and x.weight.requires_grad]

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

    def apply(self, direction: list[Tensor], state: Nest, pace: Any = ()) -> None:
        parameters = self.weights.read()
        with slowed([parameters[position] for position in self._slowed], pace):
            self.rule.apply(parameters, direction, state)
        for layer in self._unit_layers:
            layer.project()

    def restore(self, names: list[str], saved: object) -> None:
        """Take up a rule's state that was saved for the same parameters, in the order `names`."""
        self._order_by(names)
        self.state = self.rule.restore(saved, self.weights.read())

    def _order_by(self, names: list[str]) -> None:
        self.names = names
        parameters = list(map(self._algorithm.get_parameter, names))
        self.weights = Weights(self._algorithm, parameters)
        self._slowed = [position for position, p in enumerate(parameters) if p in self._braked]


class Execution(NamedTuple):
    """How updates are carried out. `Learner` describes each field."""

    compile: bool
    debug: bool
    autocast: bool
    brake: Brake | None = None


class Plan(NamedTuple):
    """What an `UpdateStep` does."""

    step: Step
    groups: tuple[ParameterGroup, ...]
    """All that this call of the step serves. Each of its losses must belong to one."""
    due: tuple[ParameterGroup, ...]
    """Those that are updated."""
    after_update: Callable[[], None] | None
    """The phase's, if this is the last call on its batch."""


class UpdateStep:
    """`find` gives the directions, and `apply` writes them.

    In between, a loss that is not finite can be caught while the weights are still good.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        phase: Phase,
        plan: Plan,
        feed: Feed,
        name: str,
        execution: Execution,
    ) -> None:
        self.plan, self._algorithm, self._debug = plan, algorithm, execution.debug
        self._precision = WideLayersInBfloat16 if execution.autocast else nullcontext
        self._pace = execution.brake.pace if execution.brake else ()
        self.is_main = plan.step == phase.step
        """Whether it runs the phase's own step, which gives the priorities and can stop it."""
        self.norm_name = "gradient_norm"
        if not self.is_main:
            self.norm_name += f"/{getattr(plan.step, '__name__', 'step')}"
        self._burn_in, self._rows = phase.source.burn_in, feed.trained_rows
        self._wants_priorities = feed.wants_priorities and self.is_main
        self._initial_state = phase.initial_state or algorithm.initial_train_state
        # Several calls must see one batch, noise included, so the runner prepares that for them.
        self.prepare = feed.prepare if len(phase.calls()) == 1 else None
        hooks = [*(group.update.after_update for group in plan.due), plan.after_update]
        self._hooks = [hook for hook in hooks if hook]
        reading: list[object] = [plan.step, self._initial_state]
        reading += [group.rule.direction for group in plan.due]
        reading += [feed.preprocess] if self.prepare else []
        writing = [*self._hooks, *(group.rule.apply for group in plan.due)]
        compile = execution.compile
        self.find = Compiled(self._find, algorithm, name, reading, compile, reuses_results=True)
        self.apply = Compiled(self._apply, algorithm, f"The update after {name}", writing, compile)

    def applying(self, directions: Nest) -> Callable[[], Nest]:
        """The call of `apply` on these directions."""
        return self.apply.bound(directions, [group.state for group in self.plan.due], self._pace)

    def _find(self, given: Experience) -> tuple[Nest, Scalars, Nest]:
        batch, state = self._start(self.prepare(given) if self.prepare else given)

        def evaluate() -> Outcome:
            with self._precision():
                step = self.plan.step(batch, state)
            return losses.reduce(step, batch, self._rows)

        with torch.enable_grad():
            outcome, directions = evaluate(), []
            updates = [group.update for group in self.plan.groups]
            assigned = losses.assign_losses(updates, list(outcome.losses))
            names_of = dict(zip(self.plan.groups, assigned, strict=True))
            # A graph drops the work for the losses that are not due, as nothing reads them.
            due = {name for group in self.plan.due for name in names_of[group]}
            scalars = {f"loss/{name}": x for name, x in outcome.losses.items() if name in due}
            scalars |= outcome.metrics
            for group in self.plan.due:
                directions.append(group.direction(names_of[group], outcome, evaluate))
                if self._debug:
                    own = {name: outcome.losses[name] for name in names_of[group]}
                    scalars |= debugging.gradient_norms(own, group.weights.read())
        scalars[self.norm_name] = total_norm([part for parts in directions for part in parts])
        priorities: Nest = ()
        if self._wants_priorities:
            priorities = losses.window_priorities(outcome.priority, batch.valid, self._rows)
            if len(priorities) != (windows := given.valid.shape[1]):  # a column for each agent
                priorities = priorities.view(windows, -1).amax(1)
        return directions, Scalars(tuple(scalars), torch.stack(list(scalars.values()))), priorities

    def _start(self, batch: Experience) -> tuple[Experience, Nest]:
        """The batch after its burn-in, and the state that it starts from."""
        stored, burn_in = map_params(lambda leaf: leaf[0], batch.state), self._burn_in
        state = self._initial_state(stored, batch.valid.shape[1])
        if not burn_in:
            return batch, state
        with mode(self._algorithm, training=False):
            state = self.plan.step(map_params(lambda leaf: leaf[:burn_in], batch), state).state
        rest = map_params(lambda leaf: leaf[burn_in:], batch._replace(state=()))
        return rest, state

    def _apply(self, directions: list[list[Tensor]], states: list[Nest], pace: Any) -> tuple[()]:
        # A rule that runs eagerly may keep what it gets, which a compiled `find` would overwrite.
        if not (self.find.ran_eagerly or torch.compiler.is_compiling()):
            directions = nest.fast_map_structure(torch.clone, directions)
        for group, direction, state in zip(self.plan.due, directions, states, strict=True):
            group.apply(direction, state, pace)
        with moving_targets_once():
            for hook in self._hooks:
                hook()
        return ()
