"""The interface of every environment."""

import abc
from functools import partial
from typing import Any, Self

from alfcore.nest import Nest
from alfcore.options import Count, Whole, check_option
from alfcore.specs import TensorSpec
from alfcore.specs.values import require_tensor_specs
from alfcore.steps import TimeStep, time_step_spec
from alfcore.steps.time_step import SCALAR_REWARD


class NotResumableError(Exception):
    """An environment's state cannot be saved or restored. The message is a clause that says why."""


class AlfEnvironment(abc.ABC):
    """A batch of environments that takes and returns tensors, `[B, ...]`.

    Each row runs FIRST, MID, ..., LAST and starts over. The action for a row that is on LAST is
    ignored. A subclass defines `_reset` and `_step`, and never writes to a tensor it has returned.
    """

    auto_reset = True
    """Whether FIRST follows LAST, as training and evaluation need."""
    players = 1
    """With 2, `env_info["player"]` is who is to move, and a reward is that of who has moved."""

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        reward_spec: TensorSpec = SCALAR_REWARD,
        env_info_spec: Nest = (),
        *,
        batch_size: int = 1,
        seed: int | None = None,
    ) -> None:
        require_tensor_specs(observation_spec, "observation_spec")
        require_tensor_specs(action_spec, "action_spec")
        self.batch_size: int = check_option("batch_size", batch_size, Count)
        self.remake: partial[AlfEnvironment] | None = None
        """Builds another like this one, with `make_env` options changed, if it can be built."""
        self._spec = time_step_spec(observation_spec, action_spec, reward_spec, env_info_spec)
        self.seed(seed)

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> TimeStep:
        """Start an episode in every row. Without a seed, continue the random stream."""

    @abc.abstractmethod
    def _step(self, action: Nest) -> TimeStep:
        """Advance the rows that are live, and restart those that are on LAST."""

    def seed(self, seed: int | None) -> None:
        """End the current episodes. The next reset starts from `seed`."""
        self._next_seed: int | None = check_option("seed", seed, Whole | None)
        self._time_step: TimeStep | None = None

    @property
    def needs_seed(self) -> bool:
        """Whether the environment has neither been given a seed nor been started."""
        return self._next_seed is None and self._time_step is None

    @property
    def next_seed(self) -> int | None:
        """The seed that the next reset starts from, if there is one."""
        return self._next_seed

    def reset(self) -> TimeStep:
        """Start an episode in every row."""
        self._time_step, self._next_seed = self._reset(self._next_seed), None
        return self._time_step

    def step(self, action: Nest) -> TimeStep:
        """Apply a batch of actions. Before the first reset, this resets instead."""
        if self._time_step is None:
            return self.reset()
        self._time_step = self._step(action)
        return self._time_step

    def current_time_step(self) -> TimeStep:
        """The step last returned, after a reset if there is none."""
        return self.reset() if self._time_step is None else self._time_step

    def state_dict(self) -> Any:
        """All that later steps depend on, as plain data and tensors. Exact resume needs it."""
        raise NotResumableError(f"{type(self).__name__} has no state_dict and load_state_dict")

    def load_state_dict(self, state: Any) -> None:
        """Return to such a state. The environment has been reset."""
        raise NotResumableError(f"{type(self).__name__} has no load_state_dict")

    def continue_from(self, time_step: TimeStep) -> None:
        """Make `time_step` the current one, after the state has been set by other means."""
        self._time_step = time_step

    def is_success(self, row: int) -> bool | None:
        """Whether the episode that just ended in `row` succeeded, if the environment says."""
        return None

    def observation_spec(self) -> Nest:
        return self._spec.observation

    def action_spec(self) -> Nest:
        return self._spec.prev_action

    def reward_spec(self) -> TensorSpec:
        return self._spec.reward  # type: ignore[no-any-return]

    def env_info_spec(self) -> Nest:
        return self._spec.env_info

    def time_step_spec(self) -> TimeStep:
        return self._spec

    def render(self) -> Any:
        """A picture of the first row, if the environment can draw one."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the environment holds. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
