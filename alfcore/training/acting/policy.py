"""A trained algorithm as a function from one observation to one action."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms import Algorithm, HasActionDistribution, HasValue
from alfcore.distributions import compute_log_probability
from alfcore.environments.gym.wrappers import STEP_INDEX, with_step_index
from alfcore.environments.leaves import ObservationReader, leaves_of
from alfcore.nest import Nest
from alfcore.networks.network import mode
from alfcore.options import Count
from alfcore.options.checking import check_option
from alfcore.seeding import RandomState, drawing_from, seeded
from alfcore.specs import Agents, clip_to_spec
from alfcore.specs.padded import Padding
from alfcore.specs.spaces import cast_to_space, gym_space_from_tensor_spec, leaf_spaces
from alfcore.specs.values import clipped_zeros
from alfcore.steps import StepType, TimeStep, restart
from alfcore.steps.experience import is_eager
from alfcore.training.acting.by_agent import ByAgent
from alfcore.training.resources import move


class Decision(NamedTuple):
    """What `Policy.decide` gives. For a batch, each field has a row for each observation.

    Attributes:
        action: As the policy gives it.
        value: The return that the algorithm expects, or None if it has no estimate.
        log_prob: The action's log-probability, or None if its policy is no distribution.
    """

    action: Nest
    value: Any
    log_prob: Any


class _Rows(NamedTuple):
    """What a policy carries from call to call, `[B, ...]`."""

    state: Nest
    action: Nest
    reward: Tensor
    """The sum since the last decision."""
    calls: Tensor
    """Since the episode began."""


class Policy:
    """An algorithm as a function from one Gymnasium observation to one Gymnasium action.

    It holds the algorithm's recurrent state, so call `reset` before each episode. With the
    argument `reset`, a call takes a batch, whose rows are separate episodes. Observations may
    lack the leaves that are `critic_only`, and the `step_index`. Sequences and graphs need no
    padding. With several agents, it maps a dict or a tuple of their observations to one of their
    actions, and needs no global state.

    Args:
        algorithm: The algorithm, which acts with `predict_step`.
        explore: Act with `rollout_step`, as in training.
        seed: Seeds the policy's sampling. With `None`, it draws from torch's global generator.
        action_space: Cast actions to this space's dtypes. By default floats are float32.
        device: Move the algorithm to this device first.
        action_repeat: Give each action for this many calls, as `make_env`'s option of that name
            holds it. Call the policy at every step of the plain environment.

    Examples:
        >>> import alfcore, gymnasium
        >>> from alfcore.algorithms import PPO
        >>> env, gym_env = alfcore.make_env("CartPole-v1"), gymnasium.make("CartPole-v1")
        >>> policy = alfcore.Policy(PPO(env.observation_spec(), env.action_spec()))
        >>> observation, _ = gym_env.reset(seed=0)
        >>> policy(observation) in gym_env.action_space
        True
    """

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        explore: bool = False,
        seed: int | None = 0,
        action_space: gymnasium.Space[Any] | None = None,
        device: str | torch.device | None = None,
        action_repeat: int = 1,
    ) -> None:
        self.action_repeat: int = check_option("action_repeat", action_repeat, Count)
        check_option("algorithm", algorithm, Algorithm)
        self.algorithm, self._device = algorithm, move(algorithm, device)
        self._act = algorithm.rollout_step if explore else algorithm.predict_step
        self._reader = ObservationReader(
            algorithm.observation_spec, algorithm.action_spec, algorithm.critic_only
        )
        self._actions = leaves_of(algorithm.action_spec, "action")
        own_space = gym_space_from_tensor_spec(algorithm.action_spec)
        self._spaces = leaf_spaces(own_space if action_space is None else action_space)
        agents = Agents(algorithm.observation_spec, algorithm.action_spec)
        self._by_agent = ByAgent(agents, algorithm.critic_only) if agents else None
        self._seeds = None if seed is None else np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        """Clear the recurrent state and the previous action, to start new episodes."""
        self._rows: _Rows | None = None

    def __call__(
        self, observation: Nest, info: Any = None, *, reward: Any = 0.0, reset: Any = None
    ) -> Nest:
        """Return the action for one observation, or with `reset` for a batch, as numpy values.

        Args:
            observation: As a Gymnasium environment gives it. A batch is a list of those, or a nest
                of `[B, ...]` arrays as from a vector environment.
            info: The environment's, if it holds the action mask. For a batch, a list of those or a
                dict of arrays.
            reward: That of the previous action, if the algorithm reads rewards while it acts.
            reset: For a batch, a flag for each row, which is true where an episode starts.
        """
        action, *_ = self._advance(observation, info, reward, reset)
        return self._gym_action(action, observation, is_batch=reset is not None)

    @torch.no_grad()
    def decide(
        self, observation: Nest, info: Any = None, *, reward: Any = 0.0, reset: Any = None
    ) -> Decision:
        """As a call of the policy, with the value and the action's log-probability."""
        action, time_step, state = self._advance(observation, info, reward, reset)
        algorithm, value, log_prob = self.algorithm, None, None
        # A search for the value draws noise, which must not change the actions that follow.
        with seeded(0, self._device), mode(algorithm, training=False):
            if isinstance(algorithm, HasValue):
                value = algorithm.value(time_step, state)
            if isinstance(algorithm, HasActionDistribution):
                policy, _ = algorithm.action_distribution(time_step, state)
                log_prob = compute_log_probability(policy, action)
        row = 0 if reset is None else slice(None)
        numbers = (x if x is None else x.numpy(force=True)[row] for x in (value, log_prob))
        return Decision(self._gym_action(action, observation, reset is not None), *numbers)

    @torch.no_grad()
    def _advance(
        self, observation: Nest, info: Any, reward: Any, reset: Any
    ) -> tuple[Nest, TimeStep, Nest]:
        """The action, the step, and the state that went into it. All are batches."""
        rows = self._start_rows(reset)
        observations, infos = [observation], [info]
        if reset is not None:
            observations, infos = (_each_row(x, len(rows.calls)) for x in (observation, info))
        if self._by_agent:
            observations = list(map(self._by_agent.observation, observations, infos))
            reward = self._by_agent.reward(reward)
        action_spec, is_first = self.algorithm.action_spec, rows.calls == 0
        time_step = restart(self._read(observations, infos, rows), action_spec, batched=True)
        time_step, total = time_step.to(self._device), rows.reward
        if not is_first.all():
            given = _read_reward(reward, len(is_first)).to(self._device)
            total = nest.where(is_first, torch.zeros_like(given), _added(total, given))
            step_type = torch.where(is_first, StepType.FIRST, StepType.MID).int()
            time_step = time_step._replace(
                step_type=step_type, reward=total, prev_action=rows.action
            )
        action, state, is_due = rows.action, rows.state, rows.calls % self.action_repeat == 0
        if is_due.any():
            with self._own_noise(), mode(self.algorithm, training=False):
                chosen, after, _ = self._act(time_step, state)
            new = clip_to_spec(chosen, action_spec), after, torch.zeros_like(total)
            action, state, total = (
                new if is_due.all() else nest.where(is_due, new, (action, state, total))
            )
        self._rows = _Rows(state, action, total, rows.calls + 1)
        return action, time_step, rows.state

    def _start_rows(self, reset: Any) -> _Rows:
        """What is carried, with a fresh start for each row that begins an episode."""
        flags = np.zeros(1, bool) if reset is None else np.asarray(reset)
        if flags.ndim != 1 or not len(flags) or flags.dtype.kind not in "biu":
            raise ValueError(f"reset must hold a flag for each row, but is {reset!r:.60}.")
        rows, size, device = self._rows, len(flags), self._device
        if rows and len(rows.calls) != size:
            raise ValueError(
                f"The policy has {len(rows.calls)} rows, not {size}. Call reset() first."
            )
        if rows and not flags.any():
            return rows
        action = clipped_zeros(self.algorithm.action_spec, size, device)
        reward = torch.zeros_like(rows.reward) if rows else torch.zeros(size, device=device)
        calls = torch.zeros(size, dtype=torch.int64, device=device)
        fresh = _Rows(self.algorithm.initial_state(size), action, reward, calls)
        return nest.where(torch.tensor(flags, device=device).bool(), fresh, rows) if rows else fresh

    def _gym_action(self, action: Nest, observation: Nest, is_batch: bool) -> Nest:
        arrays = nest.flatten(nest.tensor_to_array(action))
        for leaf, array in zip(self._actions, arrays, strict=True):
            if faults := leaf.faults(array):
                raise FloatingPointError(f"The policy's {next(iter(faults.values()))}")
        arrays = arrays if is_batch else [array[0] for array in arrays]
        leaves = map(cast_to_space, arrays, nest.flatten(self._spaces))
        action = nest.pack_sequence_as(self.algorithm.action_spec, leaves)
        if not self._by_agent:
            return action
        return (self._by_agent.actions if is_batch else self._by_agent.action)(action, observation)

    @contextlib.contextmanager
    def _own_noise(self) -> Iterator[None]:
        if self._seeds is None:
            yield
            return
        seed = int(self._seeds.integers(2**63))
        with drawing_from(noise := RandomState(self._device, seed)):
            yield
        # A pure step that has drawn nothing never will, so other threads need not be disturbed.
        if not is_eager(self._act) and noise.equals(RandomState(self._device, seed)):
            self._seeds = None

    def _read(self, observations: list[Nest], infos: list[Any], rows: _Rows) -> Nest:
        arrays = [clipped_zeros(leaf.spec, len(infos)).numpy() for leaf in self._reader.leaves]
        for row, (observation, info) in enumerate(zip(observations, infos, strict=True)):
            if _has_step_index(self.algorithm.observation_spec) and not _has_step_index(
                observation
            ):
                observation = with_step_index(
                    observation, int(rows.calls[row]) // self.action_repeat
                )
            try:
                self._reader.write(arrays, row, observation, info)
            except ValueError as error:
                raise ValueError(f"{error}{_hint(observation)}") from None
        batch = nest.pack_sequence_as(
            self.algorithm.observation_spec, map(torch.from_numpy, arrays)
        )
        if self._reader.faults(arrays, StepType.MID):
            # Specs do not tell a Box from categories. A single integer is mostly a Discrete.
            specs = Padding(self.algorithm.observation_spec).unpadded_specs()
            self._reader.clip(arrays, [bool(spec.shape) for spec in specs])
            if faults := self._reader.faults(arrays, StepType.MID):
                raise ValueError(next(iter(faults.values())))
        return batch


def _has_step_index(observation: Nest) -> bool:
    return isinstance(observation, Mapping) and STEP_INDEX in observation


def _each_row(batch: Any, size: int) -> list[Any]:
    """A list is one item a row. Anything else is a nest of arrays whose first axis is the row."""
    if batch is None:
        return [None] * size
    sizes = (
        {len(batch)} if isinstance(batch, list) else {np.shape(x)[:1] for x in nest.flatten(batch)}
    )
    if sizes - {size, (size,)}:
        raise ValueError(
            f"reset has {size} flags, but the batch has not as many rows: {batch!r:.100}"
        )
    return batch if isinstance(batch, list) else [nest.index(batch, row) for row in range(size)]


def _read_reward(reward: Any, size: int) -> Tensor:
    """`[B]`, or `[B, parts]` for a vector reward. One number stands for all rows."""
    array = np.asarray(reward)
    fits = array.ndim == 0 or size in (1, len(array))
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all() or not fits:
        raise ValueError(f"reward must be finite numbers for each row, but is {reward!r:.60}.")
    rows = np.full(size, array) if array.ndim == 0 else array.reshape(size, -1)
    return torch.from_numpy(rows.astype(np.float32).reshape(size, -1)).squeeze(1)


def _added(total: Tensor, reward: Tensor) -> Tensor:
    """The total is a scalar 0 until the first reward has shown its shape."""
    return total + reward if total.shape == reward.shape else reward


def _hint(observation: Any) -> str:
    """For the whole result of `reset` or `step`, given in the observation's place."""
    if not (
        isinstance(observation, tuple) and observation and isinstance(observation[-1], Mapping)
    ):
        return ""
    return {
        2: " This looks like the result of reset. Write: observation, info = env.reset()",
        5: " This looks like the result of step. Pass only its first item.",
    }.get(len(observation), "")
