"""The interface of every environment."""

import abc
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.options import Count, Whole
from alfcore.options.checking import check_option
from alfcore.seeding import GlobalGenerators
from alfcore.specs import TensorSpec
from alfcore.specs.values import require_tensor_specs
from alfcore.steps import TimeStep, time_step_spec
from alfcore.steps.time_step import SCALAR_REWARD


class NotResumableError(Exception):
    """An environment's state cannot be saved or restored. The message is a clause that says why."""


class BrokenStateError(NotResumableError):
    """The environment offers its state, but saving or restoring that has failed."""


@contextmanager
def handling_state(doing: str) -> Iterator[None]:
    """Whatever goes wrong in the block costs the episodes under way, and never the run."""
    try:
        yield
    except NotResumableError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".rstrip(".")
        raise BrokenStateError(f"{doing} the environment's state raised {reason:.300}") from error


class AlfEnvironment(abc.ABC):
    """The base of all environments: a batch of B copies that takes and returns tensors.

    Each row runs FIRST, MID, ..., LAST and starts over. The action for a row that is on LAST is
    ignored. A subclass defines `_reset` and `_step`. `reset` and `step` copy what passes through
    them, so it may reuse its buffers and write to the action, but not to `current_time_step()`.

    Args:
        observation_spec: The nest of specs of one observation.
        action_spec: The nest of specs of one action.
        reward_spec: The spec of one reward.
        env_info_spec: The nest of specs of `TimeStep.env_info`.
        batch_size: The number of copies, B.
        seed: The seed of the first reset.
    """

    auto_reset = True
    """Whether FIRST follows LAST, as training and evaluation need."""
    players = 1
    """With 2, `env_info["player"]` says who is to move, and a reward goes to the last mover."""
    render_mode: str | None = None
    """What `render` gives, in Gymnasium's terms, such as "rgb_array"."""
    frame_stacks: Mapping[str, int] | None = None
    """Where a preset stacks frames in the observation, as the replay's `frame_stacks` takes it."""
    time_limit: int | None = None
    """The most steps that an episode can have, where that is known."""
    may_terminate = True
    """False where it is known that only the time limit ends an episode."""
    _needs_copies = True
    """Our own subclasses write to no tensor that they take or have returned."""
    _render_fps = 30.0
    _is_normalized = False
    """Whether a wrapper scales observations by statistics that no policy holds."""
    _stands_in = False
    """Whether actors step copies of it, while it stays idle."""
    _called: frozenset[str] = frozenset()
    """The methods that `call` has run."""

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
        if not nest.flatten(action_spec):
            raise ValueError("The action is empty. Give it at least one leaf, such as a Discrete.")
        self.batch_size: int = check_option("batch_size", batch_size, Count)
        self.remake: partial[AlfEnvironment] | None = None
        """Builds another like this one, with `make_env` options changed, if it can be built."""
        self._spec = time_step_spec(observation_spec, action_spec, reward_spec, env_info_spec)
        self._global_generators = GlobalGenerators()
        self.seed(seed)

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> TimeStep:
        """Start an episode in every row. Without a seed, continue the random stream."""

    @abc.abstractmethod
    def _step(self, action: Nest) -> TimeStep:
        """Advance the rows that are live, and restart those that are on LAST."""

    def seed(self, seed: int | None) -> None:
        """Abandon the current episodes, and make the next reset start from `seed`."""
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
        """Start an episode in every row, and return the FIRST steps."""
        self._claim_simulators()
        if self._next_seed is not None:
            self._global_generators.seed(self._next_seed)
        try:
            time_step = self._reset(self._next_seed)
        except Exception as error:
            self._name_arguments(error)
            raise
        self._time_step = _copied(time_step) if self._needs_copies else time_step
        self._next_seed = None
        return self._time_step

    def step(self, action: Nest) -> TimeStep:
        """Apply actions, `[B, ...]`, and return the next steps, or reset if not yet started."""
        if self._time_step is None:
            return self.reset()
        try:
            self._time_step = (
                _copied(self._step(_copied(action))) if self._needs_copies else self._step(action)
            )
        except Exception as error:
            self._name_arguments(error)
            raise
        return self._time_step

    def current_time_step(self) -> TimeStep:
        """Return the latest `TimeStep`, resetting first if there is none."""
        return self.reset() if self._time_step is None else self._time_step

    def skip_last(self) -> TimeStep:
        """Move each row that is on LAST to its next FIRST, if it cannot wait for that a step.

        Only a tensor simulator has such rows. Returns the step to act on.
        """
        return self.current_time_step()

    def take_logs(self) -> dict[str, float]:
        """Return the means of what the environment has logged since the last call, by name."""
        return {}

    def state_dict(self) -> Any:
        """Return all that later steps depend on, as plain data and tensors, for an exact resume."""
        raise NotResumableError(f"{type(self).__name__} has no state_dict and load_state_dict")

    def load_state_dict(self, state: Any) -> None:
        """Restore what `state_dict` returned, in an environment that has been reset."""
        raise NotResumableError(f"{type(self).__name__} has no load_state_dict")

    def continue_from(self, time_step: TimeStep) -> None:
        """Make `time_step` the current one, after the state has been set by other means."""
        self._time_step = time_step

    def is_success(self, row: int) -> bool | None:
        """Return whether the episode that just ended in `row` succeeded, or `None` if unknown."""
        return None

    def unwrapped_return(self, row: int) -> float | None:
        """Return what the episode that just ended in `row` paid before any wrapper, if known."""
        return None

    def observation_spec(self) -> Nest:
        """Return the nest of specs of an observation, without the batch dimension."""
        return self._spec.observation

    def action_spec(self) -> Nest:
        """Return the nest of specs of an action, without the batch dimension."""
        return self._spec.prev_action

    def reward_spec(self) -> TensorSpec:
        """Return the spec of a reward, without the batch dimension."""
        return self._spec.reward  # type: ignore[no-any-return]

    def env_info_spec(self) -> Nest:
        """Return the nest of specs of `TimeStep.env_info`, which is `()` if there is none."""
        return self._spec.env_info

    def time_step_spec(self) -> TimeStep:
        """Return a `TimeStep` that holds the spec of each field."""
        return self._spec

    def render(self) -> Any:
        """Return an image of the first row, or `None` if the environment cannot draw one."""
        return None

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each Gymnasium copy or its wrappers, and return the results by row."""
        raise no_copies(self)

    def get_attr(self, name: str) -> list[Any]:
        """Return an attribute of each Gymnasium copy or its wrappers, by row."""
        raise no_copies(self)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an existing attribute of each Gymnasium copy. A run saves it, and resumes with it.

        As in Gymnasium, a list or a tuple holds one value for each row. Any other value goes to
        all rows.
        """
        raise no_copies(self)

    def close(self) -> None:  # noqa: B027
        """Release the environment's resources; closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _render_rows(self) -> Sequence[Any]:
        """An image of each row that can be drawn."""
        return [self.render()]

    def _assigned_attributes(self) -> dict[str, list[Any]]:
        """By name, the values that `set_attr` has last given to the rows."""
        return {}

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        self._stands_in = True
        try:
            yield
        finally:
            self._stands_in = False

    def _stepped_objects(self) -> Sequence[Any]:
        """The objects in this process that hold the episodes under way."""
        return [self]

    def _claim_simulators(self) -> None:
        """End the episodes of any other batch over the same simulators, so that it cannot go on."""
        for simulator in self._stepped_objects():
            if (other := _USERS.get(id(simulator), self)) is not self:
                other._time_step = None
            _USERS[id(simulator)] = self

    def _name_arguments(self, error: Exception) -> None:
        """A constructor often takes a bad argument, and only a later call trips over it."""
        if self.remake and (kwargs := self.remake.keywords.get("env_kwargs")):
            error.add_note(f"The environment is {call_text(self.remake.keywords['env'], kwargs)}.")


# By id, the batch that has last reset each simulator. That batch keeps the simulator alive.
_USERS: weakref.WeakValueDictionary[int, AlfEnvironment] = weakref.WeakValueDictionary()


def no_copies(batch: Any) -> TypeError:
    return TypeError(
        "call, get_attr and set_attr need separate Gymnasium environments, but "
        f"{type(batch).__name__} steps all its rows as one."
    )


def share_a_simulator(one: AlfEnvironment, other: AlfEnvironment) -> bool:
    return not {*map(id, one._stepped_objects())}.isdisjoint(map(id, other._stepped_objects()))


def generators_of(env: AlfEnvironment | None) -> GlobalGenerators:
    """What `env` draws from `np.random` and `random` in a run or an evaluation.

    Each seeded reset seeds it.
    """
    return env._global_generators if env else GlobalGenerators()


def call_text(source: Any, kwargs: Any) -> str:
    """An id or a factory with its arguments, as an error shows them."""
    if not isinstance(kwargs, Mapping):
        kwargs = {"env_kwargs": kwargs}  # one for each copy
    arguments = ", ".join(f"{name}={value!r:.40}" for name, value in kwargs.items())
    return f"{getattr(source, '__name__', source)!s:.80}({arguments})"


def _copied(values: Nest) -> Nest:
    def copy(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) else leaf

    return nest.fast_map_structure(copy, values)
