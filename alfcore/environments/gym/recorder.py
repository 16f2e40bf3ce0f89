"""Stepping Gymnasium environments straight into the storage of a rollout."""

import torch

from alfcore import nest
from alfcore.environments.base import AlfEnvironment
from alfcore.environments.gym.gym_wrapper import Arrays, DrivenEnvironment
from alfcore.steps import TimeStep


def can_record(env: AlfEnvironment) -> bool:
    """Whether a `StepRecorder` does all that `env.step` would. A subclass may do more."""
    methods = [getattr(method, "__func__", None) for method in (env.step, env._step)]
    return methods == [AlfEnvironment.step, DrivenEnvironment._step]


class StepRecorder:
    """Takes steps in arrays alone, as making tensors would cost more than a simple environment.

    Leave its `with` block to make the latest step the environment's current one.

    Attributes:
        steps: `[length + 1, B]`. Row 0 is the environment's current step, and `take` fills more.
    """

    def __init__(self, env: DrivenEnvironment, length: int) -> None:
        self._env, self.row = env, 0
        now = env.current_time_step()
        self.steps: TimeStep = nest.fast_map_structure(
            lambda leaf: leaf.new_empty(length + 1, *leaf.shape), now
        )
        for stack, leaf in zip(nest.flatten(self.steps), nest.flatten(now), strict=True):
            stack[0] = leaf
        self.steps.env_id[:] = now.env_id
        *scalars, observation, action, _, info = self.steps
        self._observation, self._actions = _arrays(observation), _arrays(action)
        exchange = env._exchange
        given = exchange.step_type, exchange.reward, exchange.discount
        stacks = [*_arrays(scalars), *self._observation, *_arrays(info)]
        self._copies = list(
            zip(stacks, [*given, *exchange.observation, *exchange.info], strict=True)
        )

    def __enter__(self) -> "StepRecorder":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._env._name_arguments(error)
        latest = nest.fast_map_structure(lambda stack: stack[self.row].clone(), self.steps)
        AlfEnvironment.continue_from(self._env, latest)  # the exchange already holds it

    def take(self, actions: Arrays) -> list[int]:
        """Apply the latest row of each stack of actions, and return the next step's types."""
        env, row = self._env, self.row + 1
        chosen = (stack[row - 1] for stack in actions)
        applied = list(map(env._as_batch, env._action_leaves, chosen))
        env._advance(applied, self._observation_before)
        for stack, batch in zip(self._actions, applied, strict=True):
            stack[row] = batch
        for stack, array in self._copies:
            stack[row] = array
        self.row = row
        return env._exchange.step_type.tolist()  # type: ignore[no-any-return]

    def _observation_before(self) -> Arrays:
        return [stack[self.row] for stack in self._observation]


def _arrays(tensors: nest.Nest) -> Arrays:
    return list(map(torch.Tensor.numpy, nest.flatten(tensors)))
