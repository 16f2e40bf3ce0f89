"""Acting in an environment to gather experience."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.distributions import RandomActions
from alfcore.environments import AlfEnvironment
from alfcore.environments.base import (
    BrokenStateError,
    NotResumableError,
    generators_of,
    handling_state,
)
from alfcore.environments.functional import FunctionalBatch
from alfcore.environments.gym.recorder import StepRecorder, can_record
from alfcore.environments.tensor.simulator import TensorSimulator, stack_outcomes
from alfcore.nest import Nest
from alfcore.nest.structure import Packer
from alfcore.networks.network import device_of, mode
from alfcore.options import Count
from alfcore.options.checking import check_option
from alfcore.seeding import seed_for_rows, seeded
from alfcore.specs.distribution_spec import flatten_params, map_params, params_packer
from alfcore.steps import Experience, TimeStep, is_eager, valid_mask
from alfcore.storage import files
from alfcore.tracing import Compiled, InnerSteps, Unroll, can_compile
from alfcore.training.acting.backlog import REPLAY_SLACK, Backlog
from alfcore.training.checks import require_match, require_step
from alfcore.training.episodes import EpisodeSummary, EpisodeTracker


class Collector:
    """Runs `rollout_step` in an environment, which it resets, on the algorithm's device.

    Episodes and the algorithm's state carry on from one call of `collect` to the next. A
    functional environment steps in the policy's graph, on its device and with its noise.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        env: AlfEnvironment,
        *,
        compile: bool = False,
        debug: bool = False,
    ) -> None:
        require_match(algorithm, env)
        if env.players == 2 and not algorithm.plays_both_seats:
            raise ValueError(
                f"The environment is a game for two, but {type(algorithm).__name__} would count "
                "the rewards of both as its own. Use AlphaZero or MuZero."
            )
        self.algorithm, self.env, self._debug = algorithm, env, debug
        self.steps = 0
        """The valid transitions collected so far."""
        self.episodes: list[EpisodeSummary] = []
        """The episodes that ended during the latest `collect`."""
        name = f"{type(algorithm).__name__}.rollout_step"
        enabled = compile and not debug and can_compile()
        self._device = device_of(algorithm)
        self._functional = env if isinstance(env, FunctionalBatch) else None
        runs: list[Any] = [algorithm.rollout_step]
        if self._functional:
            rules = self._functional.rules.to(self._device)
            runs += [rules.reset, rules.step, rules.observe, rules.player, rules.env_info]
        self._random_actions = RandomActions(algorithm.observation_spec, algorithm.action_spec)
        self.act = Compiled(self._act, algorithm, name, runs, enabled)
        parts = algorithm.modules() if any(map(is_eager, runs)) else ()
        inner = [m for part in parts if isinstance(part, Algorithm) for m in part.inner_steps()]
        self.inner = InnerSteps(inner, enabled)
        self._pack_choice: Packer | None = None
        self._choices: list[Tensor] | None = None
        """The latest stacks of actions and infos, which show the form of the next."""
        self._has_warned = False
        self.restart()

    @property
    def was_disturbed(self) -> bool:
        """Whether something else has stepped or reset the environment since the last `collect`."""
        return self.env.current_time_step() is not self._time_step

    def restart(self, seed: int | None = None) -> None:
        """Start a new episode in every row, from `seed` if one is given."""
        if seed is not None:
            self.env.seed(seed_for_rows(seed, self.env.batch_size))
        self._tracker = EpisodeTracker(self.env)
        self._state = self.algorithm.initial_state(self.env.batch_size)
        self._time_step = self.env.reset()
        self._backlog = None
        if isinstance(self.env, TensorSimulator):
            is_off_policy = all(phase.source.replay for phase in self.algorithm.phases())
            slack = REPLAY_SLACK if is_off_policy else 0
            self._backlog = Backlog(self.env.batch_size, slack, self._device)
        self._pack_given, self._pack_state = map(params_packer, (self._given(), self._state))

    def collect(self, unroll_length: int, *, randomly: bool = False) -> Experience:
        """Step each row `unroll_length` times, and return `[unroll_length + 1, B]`.

        The final row only bootstraps: its action is never carried out, and its time step is the
        first of the next call. With `randomly`, random legal actions replace the algorithm's. A
        tensor simulator may take fewer steps, and its columns be padded with LAST.
        """
        unroll_length = check_option("unroll_length", unroll_length, Count)
        if self.was_disturbed:
            raise RuntimeError(
                "Something else has stepped or reset the collector's environment, or the simulator "
                "behind it. Evaluate on a separate one."
            )
        with mode(self.algorithm, training=False), torch.no_grad():
            self.act.refresh()
            step = partial(self._act, randomly=True) if randomly else self.act
            act = self.inner.offered_to(step)
            if self._backlog:
                experience = self._unroll_without_pauses(act, unroll_length, self._backlog)
            elif self._functional:
                experience = self._unroll_together(act, unroll_length, self._functional)
            elif can_record(self.env) and self._device.type == "cpu":
                experience = self._unroll_in_arrays(act, unroll_length)
            else:
                experience = self._unroll(act, unroll_length)
        if not self._backlog:
            self.episodes = self._tracker.update(nest.index(experience.time_step, slice(1, None)))
        experience = with_validity(experience)
        self.steps += int(experience.valid.sum())
        return experience

    def example(self) -> Experience:
        """One row, `[1, B]`, like those that `collect` gives. Nothing is stepped."""
        with mode(self.algorithm, training=False), torch.no_grad(), seeded(None, self._device):
            _, row = self._act_once(self._act)
        return self._stacked([row])

    def take_metrics(self) -> dict[str, float]:
        """What the environment has logged since the last call, under the names of a record."""
        return {f"env/{name}": value for name, value in self.env.take_logs().items()}

    def state_dict(self) -> dict[str, Any]:
        """The episodes under way; or, under "obstacle", why the environment cannot be saved."""
        try:
            with handling_state("saving"):
                # A trial, as a part that cannot be stored would stop the whole checkpoint.
                files.dumps(env := self.env.state_dict())
        except NotResumableError as error:
            if isinstance(error, BrokenStateError) and not self._has_warned:
                self._has_warned = True
                message = f"A resumed run will start new episodes, as {error}."
                warnings.warn(message, stacklevel=1)
            return {"steps": self.steps, "obstacle": str(error)}
        carried = flatten_params((self._time_step, self._state))
        return {
            "steps": self.steps,
            "env": env,
            "generators": generators_of(self.env).state_dict(),
            "carried": carried,
            "tracker": self._tracker.state_dict(),
            **({"backlog": self._backlog.state_dict()} if self._backlog else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on with the saved episodes, or raise a `NotResumableError`."""
        self.steps = int(state["steps"])
        if "obstacle" in state:
            raise NotResumableError(state["obstacle"])
        like = self._time_step, self._state
        ours, saved = flatten_params(like), state["carried"]
        if [leaf.shape for leaf in ours] != [leaf.shape for leaf in saved]:
            raise NotResumableError("the environment's steps differ in shape from those saved")
        with handling_state("restoring"):
            self.env.load_state_dict(state["env"])
        if state.get("generators"):
            generators_of(self.env).load_state_dict(state["generators"])
        self._tracker.load_state_dict(state["tracker"])
        if self._backlog:
            self._backlog.load_state_dict(state["backlog"])
        moved = (leaf.to(own.device) for leaf, own in zip(saved, ours, strict=True))
        self._time_step, self._state = params_packer(like)(moved)
        self.env.continue_from(self._time_step)

    def _given(self) -> tuple[Nest, Nest, TimeStep]:
        """What `_act` takes: the state, the world of a functional environment, and the step."""
        world = self._functional.world if self._functional else ()
        return self._state, world, self._on_device(self._time_step)

    def _act(self, *given: Tensor, randomly: bool = False) -> list[Tensor]:
        """From the leaves of `_given`, those of the next state, and of the action and the info.

        With a functional environment, the next world and time step follow the state.
        """
        state, world, time_step = self._pack_given(iter(given))
        step = self.algorithm.rollout_step(time_step, state)
        if self._debug or self._pack_choice is None:
            require_step(step, self.algorithm, self.env.batch_size, self.act.name)
        action = step.output
        if randomly:
            action = self._random_actions(time_step.observation, self.env.batch_size)
        self._pack_choice = self._pack_choice or params_packer((action, step.info))
        advanced = self._functional.advance(world, time_step, action) if self._functional else ()
        return flatten_params((step.state, advanced, action, step.info))

    def _act_once(self, act: Callable[..., Any]) -> tuple[tuple[Nest, Nest], list[Tensor]]:
        """The action and the next state; and the row to store, flat so that no step repacks it."""
        given = flatten_params(self._given())
        results = iter(act(*given))
        state = self._pack_given(results)[0] if self._functional else self._pack_state(results)
        choice = list(results)
        action, _ = self._pack_choice(iter(choice))  # type: ignore[misc]
        return (action, state), [*given, *choice]

    def _stacked(self, rows: list[list[Tensor]]) -> Experience:
        return self._experience(map(torch.stack, zip(*rows, strict=True)))

    def _experience(self, stacks: Iterable[Tensor]) -> Experience:
        """From the stacks of what `_act` was given, and then of its actions and infos."""
        stacks = iter(stacks)
        state, _, time_step = self._pack_given(stacks)
        action, info = self._pack_choice(stacks)  # type: ignore[misc]
        return Experience(time_step, action, info, state)

    def _unroll(self, act: Callable[..., Any], unroll_length: int) -> Experience:
        rows = []
        for time in range(unroll_length + 1):
            (action, state), row = self._act_once(act)
            rows.append(row)
            if time < unroll_length:
                self._time_step, self._state = self.env.step(action), state
                self._tracker.observe(self._time_step.step_type.tolist())
        return self._stacked(rows)

    def _unroll_in_arrays(self, act: Callable[..., Any], unroll_length: int) -> Experience:
        """For Gymnasium's environments, which write to the very stacks that the policy reads."""
        recorder = StepRecorder(self.env, unroll_length)  # type: ignore[arg-type]
        inputs, height = nest.flatten(recorder.steps), unroll_length + 1
        unroll = Unroll(act, flatten_params(self._state), inputs, height, self._choices)
        unroll.take(0)
        leaves = len(nest.flatten(self.env.action_spec()))
        actions = [stack.numpy() for stack in unroll.outputs[:leaves]]
        try:
            with recorder:
                for row in range(1, height):
                    self._tracker.observe(recorder.take(actions))
                    unroll.take(row)
        finally:
            self._time_step = self.env.current_time_step()
            self._state = self._pack_state(iter(unroll.state_at(recorder.row)))
        self._choices = unroll.outputs
        return self._experience([*(s[:height] for s in unroll.states), *inputs, *unroll.outputs])

    def _unroll_together(
        self, act: Callable[..., Any], unroll_length: int, env: FunctionalBatch
    ) -> Experience:
        height = unroll_length + 1
        given, start = flatten_params(self._given()), len(flatten_params(self._state))
        world = range(start, start + len(nest.flatten(env.world)))  # which may be large
        unroll = Unroll(act, given, [], height, self._choices, forgets=world)
        unroll.take_all()
        self._state, env.world, self._time_step = self._pack_given(
            iter(unroll.state_at(unroll_length))
        )
        env.continue_from(self._time_step)
        self._choices = unroll.outputs
        experience = self._experience([*(s[:height] for s in unroll.states), *unroll.outputs])
        env.check(experience.time_step)
        return experience

    def _unroll_without_pauses(
        self, act: Callable[..., Any], unroll_length: int, backlog: Backlog
    ) -> Experience:
        """For a simulator, whose rows go from LAST to FIRST without waiting for the others."""
        env: TensorSimulator = self.env  # type: ignore[assignment]
        rows, outcomes = [], []
        while True:
            (action, state), row = self._act_once(act)
            rows.append(row)
            if backlog.is_full(unroll_length):
                break
            outcomes.append(env._advance(action))
            self._time_step, self._state = env.skip_last(), state
            backlog.note(self._time_step.step_type)
        acted, lasts, self.episodes = self._stacked(rows), None, []
        if outcomes:
            outcome = nest.to_device(stack_outcomes(outcomes), self._device)
            before = nest.index(acted.time_step.observation, slice(-1))
            steps = env._result(outcome, before, nest.index(acted.time_step, slice(1, None)))
            self.episodes = self._tracker.update(steps, outcome.success)
            lasts = self._last_entries(steps, acted.state)
        return backlog.rollout(unroll_length, acted, lasts)

    def _last_entries(self, steps: TimeStep, states: Nest) -> Experience | None:
        """The LAST steps with the policy's info, such as their values. One call serves them all."""
        times, rows = steps.is_last().nonzero().unbind(1)
        if not len(times):
            return None
        last = nest.index(steps, (times, rows))
        state = map_params(lambda leaf: leaf[times + 1, rows], states)
        action, _, info = self.algorithm.rollout_step(last, state)
        return Experience(last, action, info, state)

    def _on_device(self, time_step: TimeStep) -> TimeStep:
        is_there = time_step.step_type.device == self._device
        return time_step if is_there else time_step.to(self._device)


def with_validity(rollout: Experience) -> Experience:
    """The rollout with its `valid` mask, and a `weight` of 1 for every step."""
    valid = valid_mask(rollout.time_step.step_type)
    return rollout._replace(valid=valid, weight=torch.ones_like(valid, dtype=torch.float32))
