"""Environments that are pure functions over a state nest, and the adapter that runs them."""

import abc
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.environments.base import AlfEnvironment
from alfcore.environments.leaves import ObservationReader, leaves_of
from alfcore.nest import Nest
from alfcore.options.checking import check_option
from alfcore.seeding import RandomState, drawing_from
from alfcore.specs import BoundedTensorSpec, TensorSpec, clip_to_spec, validate
from alfcore.specs.values import clipped_zeros, outer_shape
from alfcore.steps import StepType, TimeStep
from alfcore.steps.time_step import PLAYER, SCALAR_REWARD

_PLAYER_SPEC = BoundedTensorSpec((), torch.int64, 0, 1)


class Transition(NamedTuple):
    """The result of a functional step: the next `state`, `reward` and `terminated`, `[B, ...]`."""

    state: Nest
    reward: Tensor
    terminated: Tensor


class FunctionalEnvironment(nn.Module, abc.ABC):
    """The base of batched environments that are pure torch functions of a state.

    A subclass sets `observation_spec` and `action_spec`, and defines `reset` and `step`. It may set
    `reward_spec`, `env_info_spec`, `max_episode_steps` and `players`. Its methods must not write to
    `self` or their arguments, branch on a tensor's value, or draw random numbers outside torch.
    `make_env` adds the time limit and the restarts, training can compile the environment together
    with the policy, and planners can use it as their model.

    Examples:
        >>> import alfcore, torch
        >>> from alfcore.environments import FunctionalEnvironment, Transition
        >>> from alfcore.specs import BoundedTensorSpec, TensorSpec
        >>> class Walk(FunctionalEnvironment):
        ...     observation_spec, action_spec = TensorSpec(()), BoundedTensorSpec(())
        ...     def reset(self, batch_size):
        ...         return torch.zeros(batch_size, device=self.device)
        ...     def step(self, state, action):
        ...         return Transition(state + action, -action, state + action >= 1)
        >>> env = alfcore.make_env(Walk, num_envs=2)
        >>> _ = env.reset()
        >>> env.step(torch.tensor([0.5, 1.0])).is_last()
        tensor([False,  True])
    """

    observation_spec: Nest
    action_spec: Nest
    reward_spec: TensorSpec = SCALAR_REWARD
    env_info_spec: Nest = ()
    max_episode_steps: int | None = None
    players: int = 1
    """With 2 it is a zero-sum game, which defines `player`. A reward is the mover's."""
    _anchor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """The device on which `reset` must create its tensors."""
        return self._anchor.device

    @abc.abstractmethod
    def reset(self, batch_size: int) -> Nest:
        """Return `batch_size` initial states, as a nest of `[B, ...]`."""

    @abc.abstractmethod
    def step(self, state: Nest, action: Nest) -> Transition:
        """Return the `Transition` that follows states and actions, both `[B, ...]`.

        Actions are inside their bounds. The result for a state whose episode has ended is ignored.
        """

    def observe(self, state: Nest) -> Nest:
        """Return the observations of a batch of states, which by default are the states."""
        return state

    def player(self, state: Nest) -> Tensor:
        """Return who is to move, 0 or 1, as int64 `[B]`; a two-player game must define this."""
        if self.players == 2:
            raise NotImplementedError(
                f"{type(self).__name__} is for two, so it must define player."
            )
        leaf = nest.flatten(state)[0]
        return torch.zeros(len(leaf), dtype=torch.int64, device=leaf.device)

    def env_info(self, state: Nest) -> Nest:
        """Return the `env_info` of a batch of states, which must fit `env_info_spec`."""
        return ()

    def state_from(self, observation: Nest) -> Nest:
        """Invert `observe`, so that a planner can start from a batch of observations."""
        if type(self).observe is not FunctionalEnvironment.observe:
            raise NotImplementedError(f"Planning over {type(self).__name__} needs its state_from.")
        return observation

    def render(self, state: Nest) -> Any:
        """Return an image of one unbatched state, or `None` if the environment cannot draw it."""
        return None


class World(NamedTuple):
    state: Nest
    elapsed: Tensor
    """The steps of the episode so far."""


class FunctionalBatch(AlfEnvironment):
    """A `FunctionalEnvironment` with its current state, a time limit and restarts."""

    world: World
    _needs_copies = False

    def __init__(
        self,
        rules: FunctionalEnvironment,
        batch_size: int = 1,
        seed: int | None = None,
        max_episode_steps: int | None = None,
    ) -> None:
        specs = rules.observation_spec, rules.action_spec, rules.reward_spec
        self.players = check_option("players", rules.players, Literal[1, 2])
        env_info_spec = self._with_player(rules.env_info_spec, lambda: _PLAYER_SPEC)
        super().__init__(*specs, env_info_spec, batch_size=batch_size, seed=seed)
        self.rules, self.time_limit = rules, max_episode_steps or rules.max_episode_steps
        if type(rules).render is not FunctionalEnvironment.render:
            self.render_mode = getattr(rules, "render_mode", "rgb_array")
        self._reader = ObservationReader(rules.observation_spec, rules.action_spec)
        [self._reward] = leaves_of(rules.reward_spec, "reward")
        self._noise = RandomState(rules.device, torch.Generator().seed())

    def advance(self, world: World, time_step: TimeStep, action: Nest) -> tuple[World, TimeStep]:
        """One step of every row, as a pure function. It draws from torch's global generator."""
        action = clip_to_spec(action, self.action_spec())
        state, reward, terminated = self.rules.step(world.state, action)
        if reward.shape != time_step.reward.shape or terminated.shape != world.elapsed.shape:
            raise ValueError(
                f"{type(self.rules).__name__}.step gave a reward of shape {tuple(reward.shape)} "
                f"and terminated of {tuple(terminated.shape)} for a batch of {self.batch_size}."
            )
        elapsed = world.elapsed + 1
        ended = terminated | (elapsed >= self.time_limit) if self.time_limit else terminated
        step_type = torch.where(ended, StepType.LAST, StepType.MID).int()
        stepped = TimeStep(step_type, reward.float(), (~terminated).float(), prev_action=action)
        return self._shown(
            *nest.where(time_step.is_last(), self._start(), (World(state, elapsed), stepped))
        )

    def check(self, steps: TimeStep) -> None:
        """Refuse `[T, B]` steps with a NaN, an integer out of range or an empty mask."""
        leaves = steps.step_type, steps.reward, *nest.flatten(steps.observation)
        step_type, reward, *observation = (x.flatten(0, 1).numpy(force=True) for x in leaves)
        if faults := self._reader.faults(observation, step_type) or self._reward.faults(reward):
            place, problem = min(faults.items())
            raise ValueError(f"Environment {place % self.batch_size}: {problem}")

    def state_dict(self) -> dict[str, Any]:
        world, noise = nest.flatten(self.world), self._noise.state_dict()
        return {"world": world, "noise": noise, "rules": self.rules.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = nest.to_device(state["world"], self.rules.device)
        self.world = nest.pack_sequence_as(self.world, saved)
        self._noise.load_state_dict(state["noise"])
        self.rules.load_state_dict(state["rules"])

    def render(self) -> Any:
        return self.rules.render(nest.index(self.world.state, 0))

    def _render_rows(self) -> list[Any]:
        return [self.rules.render(state) for state in nest.unstack(self.world.state)]

    def _reset(self, seed: int | None) -> TimeStep:
        if seed is not None or self._noise.device != self.rules.device:
            self._noise = RandomState(self.rules.device, seed)
        with drawing_from(self._noise), torch.no_grad():
            self.world, time_step = self._shown(*self._start())
        outer_shape(time_step, self.time_step_spec(), "time_step")
        self.check(nest.index(time_step, None))
        return time_step

    def _step(self, action: Nest) -> TimeStep:
        before = self.current_time_step()
        action = nest.to_device(nest.array_to_tensor(action), self.rules.device)
        action = nest.map_structure(_clip_floats, self.action_spec(), action)
        validate(action, self.action_spec(), self.batch_size, name="action")
        with drawing_from(self._noise), torch.no_grad():
            self.world, time_step = self.advance(self.world, before, action)
        self.check(nest.index(time_step, None))
        return time_step

    def _start(self) -> tuple[World, TimeStep]:
        size, device = self.batch_size, self.rules.device
        zeros = torch.zeros(size, dtype=torch.int32, device=device)
        action = clipped_zeros(self.action_spec(), size, device)
        first = TimeStep(zeros, self.reward_spec().zeros(size, device), zeros + 1.0, (), action)
        return World(self.rules.reset(size), zeros), first

    def _shown(self, world: World, time_step: TimeStep) -> tuple[World, TimeStep]:
        return world, time_step._replace(
            observation=self.rules.observe(world.state),
            env_id=torch.arange(self.batch_size, dtype=torch.int32, device=self.rules.device),
            env_info=self._with_player(
                self.rules.env_info(world.state), lambda: self.rules.player(world.state).long()
            ),
        )

    def _with_player(self, info: Nest, player: Callable[[], Any]) -> Nest:
        return dict(info) | {PLAYER: player()} if self.players == 2 else info


def _clip_floats(spec: TensorSpec, leaf: Tensor) -> Tensor:
    is_float = spec.is_continuous and leaf.is_floating_point()
    return spec.clip(leaf.to(spec.dtype)) if is_float else leaf
