"""A tensor simulator as an `AlfEnvironment`."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alfcore import nest
from alfcore.distributions import RandomActions
from alfcore.environments.base import AlfEnvironment, NotResumableError
from alfcore.environments.tensor import contract
from alfcore.environments.tensor.reader import Reader
from alfcore.nest import Nest
from alfcore.nest.structure import packer
from alfcore.seeding import RandomState, drawing_from
from alfcore.specs import ActionMasks
from alfcore.specs.spaces import observation_spec_of, tensor_spec_from_gym_space
from alfcore.specs.values import clipped_zeros
from alfcore.steps import StepType, TimeStep
from alfcore.storage import Stateful


class Outcome(NamedTuple):
    """What one step of the simulator gave, `[B, ...]`, apart from the next observation."""

    action: Nest
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    final: Nest
    """The observation for the rows that have ended, or `()` if the simulator gives none."""
    success: Any
    """Whether those rows have succeeded, or `()` if the simulator does not say."""


class TensorSimulator(AlfEnvironment):
    """A batch that takes and returns tensors, and resets its finished rows inside `step`.

    `make_env` builds one around a simulator with Isaac Lab's contract. Its tensors stay on their
    device. No row can sit a step out, so call `skip_last` after each `step`, as evaluation does. A
    row that is left on LAST spends its next episode's first step idle.

    Args:
        simulator: It has `num_envs`, `single_observation_space` and `single_action_space`.
        seed: The seed of the first reset.
        drop: Dotted paths of observation leaves to leave out.

    Attributes:
        simulator: The simulator itself, such as for a curriculum.
    """

    _needs_copies = False

    def __init__(self, simulator: Any, seed: int | None = None, drop: Sequence[str] = ()) -> None:
        seen = observation_spec_of(contract.attribute(simulator, "single_observation_space"), drop)
        done = tensor_spec_from_gym_space(contract.attribute(simulator, "single_action_space"))
        size = contract.attribute(simulator, "num_envs")
        super().__init__(seen, done, batch_size=size, seed=seed)
        self.simulator = simulator
        self.render_mode = contract.attribute(simulator, "render_mode")
        self.time_limit = contract.attribute(simulator, "max_episode_length")
        self._reader, self._pack_action = Reader(self.time_step_spec(), size), packer(done)
        self._device = torch.device(contract.attribute(simulator, "device") or "cpu")
        self._noise = RandomState(self._device, torch.Generator().seed())
        """What the simulator draws from torch's generators. A collector gives it the run's own."""
        self._live: TimeStep
        """Where the simulator stands: FIRST in the rows that it has just reset, and else MID."""
        self._successes: list[bool] | None = None
        self._logs: dict[str, tuple[Tensor | float, int]] = {}
        self._has_warned = self._is_closed = False

    def skip_last(self) -> TimeStep:
        self.current_time_step()
        self._time_step = self._live
        return self._live

    def is_success(self, row: int) -> bool | None:
        return None if self._successes is None else self._successes[row]

    def take_logs(self) -> dict[str, float]:
        logs, self._logs = self._logs, {}
        return {name: float(total) / count for name, (total, count) in logs.items()}

    def continue_from(self, time_step: TimeStep) -> None:
        super().continue_from(time_step)
        if not time_step.is_last().any():
            self._live = time_step

    def state_dict(self) -> dict[str, Any]:
        own, noise = self._stateful().state_dict(), self._noise.state_dict()
        return {"own": own, "noise": noise, "live": nest.flatten(self._live)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stateful().load_state_dict(nest.to_device(state["own"], self._device))
        self._noise.load_state_dict(state["noise"])
        self._live = nest.pack_sequence_as(self._live, nest.to_device(state["live"], self._device))

    def render(self) -> Any:
        image = self.simulator.render() if self.render_mode else None
        if isinstance(image, Tensor):  # ManiSkill draws all rows
            image = (image[0] if image.ndim == 4 else image).numpy(force=True)
        return image

    def close(self) -> None:
        if not self._is_closed and hasattr(self.simulator, "close"):
            self._is_closed = True
            self.simulator.close()

    def _stepped_objects(self) -> Sequence[Any]:
        return [self, getattr(self.simulator, "unwrapped", self.simulator)]

    def _stateful(self) -> Any:
        inner = getattr(self.simulator, "unwrapped", self.simulator)
        if not isinstance(inner, Stateful):
            raise NotResumableError(f"{type(inner).__name__} has no state_dict and load_state_dict")
        return inner

    def _reset(self, seed: int | None) -> TimeStep:
        if seed is not None:
            self._noise = RandomState(self._noise.device, seed)
        with drawing_from(self._noise), torch.no_grad():
            observation = self._reader.observation(self.simulator.reset(seed=seed)[0])
        size, self._device, self._logs = self.batch_size, nest.flatten(observation)[0].device, {}
        zeros = torch.zeros(size, device=self._device)
        idle = clipped_zeros(self.action_spec(), size, self._device)
        self._idle = nest.flatten(idle)
        env_id = torch.arange(size, dtype=torch.int32, device=self._device)
        self._live = TimeStep(zeros.int(), zeros, zeros + 1, observation, idle, env_id)
        self._reader.require_sound(self._live)
        return self._live

    def _step(self, action: Nest) -> TimeStep:
        was_last, before = self.current_time_step().is_last(), self._live
        with drawing_from(self._noise), torch.no_grad():
            if was_last.any():
                action = self._pack_action(iter(self._reader.action(action, self._device)))
                action = nest.where(was_last, self._idle_action(), action)
            outcome = self._advance(action)
        step = self._result(outcome, before.observation, self._live)
        self._successes = outcome.success.tolist() if isinstance(outcome.success, Tensor) else None
        if was_last.any():
            zeros, idle = torch.zeros_like(step.reward), self._pack_action(iter(self._idle))
            first = self._live._replace(step_type=zeros.int(), reward=zeros, prev_action=idle)
            step, self._live = (nest.where(was_last, first, each) for each in (step, self._live))
        return step

    def _idle_action(self) -> Nest:
        specs = self.observation_spec(), self.action_spec()
        if ActionMasks(*specs):
            return RandomActions(*specs)(self._live.observation, self.batch_size)
        return self._pack_action(iter(self._idle))

    def _advance(self, action: Nest) -> Outcome:
        """Step the simulator from `_live`. This only copies, and leaves the rest to `_result`."""
        read, applied = self._reader, self._reader.action(action, self._device)
        observation, reward, *flags, extras = self.simulator.step(
            self._pack_action(map(torch.clone, applied))
        )
        reward, (terminated, truncated) = read.reward(reward), read.flags(flags)
        goes_on = ~(terminated | truncated)
        prev_action = (
            torch.where(goes_on.view(-1, *[1] * (leaf.ndim - 1)), leaf, idle)
            for leaf, idle in zip(applied, self._idle, strict=True)
        )
        self._live = TimeStep(
            goes_on.int(),  # FIRST is 0, and MID is 1
            reward * goes_on,
            self._live.discount,
            read.observation(observation),
            self._pack_action(prev_action),
            self._live.env_id,
        )
        for name, value in contract.logged_numbers(extras):
            total, count = self._logs.get(name, (0.0, 0))
            self._logs[name] = total + value, count + 1
        final = contract.final_observation(extras)
        return Outcome(
            self._pack_action(iter(applied)),
            reward,
            terminated,
            truncated,
            () if final is None else read.observation(final),
            contract.successes(extras, self.batch_size),
        )

    def _result(self, outcome: Outcome, before: Nest, live: TimeStep) -> TimeStep:
        """The MID and LAST steps that led from the observations `before` to `live`, once checked.

        All are `[B, ...]`, or `[T, B, ...]` for many steps at once.
        """
        terminated, ended = outcome.terminated, outcome.terminated | outcome.truncated
        step = live._replace(reward=outcome.reward, prev_action=outcome.action)
        self._reader.require_sound(step)
        step = step._replace(step_type=ended.int() + StepType.MID, discount=(~terminated).float())
        if not nest.flatten(outcome.final):
            if not self._has_warned and (ended & ~terminated).any():
                self._warn_of_no_final_observation()
            return step._replace(observation=nest.where(ended, before, live.observation))
        # Nothing bootstraps from a terminal observation, so a NaN in it can become a zero.
        mended = nest.map_structure(lambda leaf: leaf.nan_to_num(0, 0, 0), outcome.final)
        final = nest.where(terminated, mended, outcome.final)
        step = step._replace(observation=nest.where(ended, final, live.observation))
        self._reader.require_sound(step)
        return step

    def _warn_of_no_final_observation(self) -> None:
        self._has_warned = True
        warnings.warn(
            "The simulator gives no final observation, so a time limit bootstraps from the last "
            "one that was seen. For the exact value, put the observations from before the reset "
            'in extras["final_obs"].',
            stacklevel=1,
        )


def stack_outcomes(outcomes: Sequence[Outcome]) -> Outcome:
    """`[T, B, ...]`. A simulator may give an extra only when a row ends, so others stand in."""
    fields = []
    for values in zip(*outcomes, strict=True):
        given = next((value for value in values if not _is_absent(value)), ())
        leaves = (nest.flatten(given if _is_absent(value) else value) for value in values)
        fields.append(packer(given)(map(torch.stack, zip(*leaves, strict=True))))
    return Outcome(*fields)


def _is_absent(value: Any) -> bool:
    return type(value) is tuple and not value
