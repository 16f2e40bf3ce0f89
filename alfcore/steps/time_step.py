"""What an environment returns."""

from typing import Any, Final, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.specs.values import clipped_zeros

SCALAR_REWARD = TensorSpec(())
PLAYER = "player"
"""The key of `env_info` under which a two-player environment says who is to move, 0 or 1."""


class StepType:
    """The position of a step in its episode, `FIRST`, `MID` or `LAST`, as plain integers."""

    FIRST: Final = 0
    MID: Final = 1
    LAST: Final = 2


class TimeStep(NamedTuple):
    """One step of a batch of environments, `[B, ...]`, or a sequence of steps, `[T, B, ...]`.

    Attributes:
        step_type: `StepType.FIRST`, `MID` or `LAST`, as int32.
        reward: The reward that resulted from `prev_action`. It is 0 on a FIRST step.
        discount: Multiplies the value of `observation` in a target. It is 0 if the episode
            terminated, and normally 1 otherwise, even if the episode was truncated.
        observation: A nest of tensors. A LAST step holds the true final observation.
        prev_action: The action that led to this step. On a FIRST step it is the nearest to zero.
        env_id: The index of the environment in its batch, as int32.
        env_info: A nest of further values from the environment, or `()`.

    Examples:
        >>> import alfcore
        >>> step = alfcore.make_env("CartPole-v1", num_envs=2, seed=0).reset()
        >>> step.is_first(), step.observation.shape
        (tensor([True, True]), torch.Size([2, 4]))
    """

    step_type: Any = ()
    reward: Any = ()
    discount: Any = ()
    observation: Nest = ()
    prev_action: Nest = ()
    env_id: Any = ()
    env_info: Nest = ()

    def is_first(self) -> Tensor:
        """Return a boolean tensor that is true where a step starts an episode."""
        return self.step_type == StepType.FIRST  # type: ignore[no-any-return]

    def is_mid(self) -> Tensor:
        """Return a boolean tensor that is true where a step neither starts nor ends an episode."""
        return self.step_type == StepType.MID  # type: ignore[no-any-return]

    def is_last(self) -> Tensor:
        """Return a boolean tensor that is true where an episode terminated or was truncated."""
        return self.step_type == StepType.LAST  # type: ignore[no-any-return]

    def to(self, device: torch.device | str) -> Self:
        """Return the step with all its tensors on `device`."""
        return nest.to_device(self, device)  # type: ignore[no-any-return]

    def cpu(self) -> Self:
        """Return the step with all its tensors on the CPU."""
        return self.to("cpu")


def time_step_spec(
    observation_spec: Nest,
    action_spec: Nest,
    reward_spec: TensorSpec = SCALAR_REWARD,
    env_info_spec: Nest = (),
) -> TimeStep:
    """Return a `TimeStep` that holds the spec of each field."""
    return TimeStep(
        step_type=BoundedTensorSpec((), torch.int32, StepType.FIRST, StepType.LAST),
        reward=reward_spec,
        discount=BoundedTensorSpec((), torch.float32, 0, 1),
        observation=observation_spec,
        prev_action=action_spec,
        env_id=TensorSpec((), torch.int32),
        env_info=env_info_spec,
    )


def restart(
    observation: Nest,
    action_spec: Nest,
    reward_spec: TensorSpec = SCALAR_REWARD,
    *,
    batched: bool = False,
    env_info: Nest = (),
) -> TimeStep:
    """Return the FIRST `TimeStep` of an episode, with reward 0 and discount 1.

    The fields are numpy arrays or tensors, as `observation` is. `action_spec` and `reward_spec`
    shape the zero action and reward. With `batched`, the observation's first axis is the batch.
    """
    leaf = nest.flatten(observation)[0]
    outer = (len(leaf),) if batched else ()
    zeros = clipped_zeros(action_spec, outer), reward_spec.zeros(outer)
    action, reward = (
        nest.to_device(zeros, leaf.device)
        if isinstance(leaf, Tensor)
        else nest.tensor_to_array(zeros)
    )
    return _build(StepType.FIRST, observation, action, reward, 1.0, reward_spec, env_info)


def transition(
    observation: Nest,
    prev_action: Nest,
    reward: Any,
    reward_spec: TensorSpec = SCALAR_REWARD,
    *,
    discount: Any = 1.0,
    env_info: Nest = (),
) -> TimeStep:
    """Return a MID `TimeStep`, in which `prev_action` has led to `observation` and `reward`.

    A leading dimension of `reward` beyond the shape of `reward_spec` is the batch. The values are
    all from numpy or all from torch. `termination` and `truncation` take the same values.
    """
    return _build(StepType.MID, observation, prev_action, reward, discount, reward_spec, env_info)


def termination(
    observation: Nest,
    prev_action: Nest,
    reward: Any,
    reward_spec: TensorSpec = SCALAR_REWARD,
    *,
    env_info: Nest = (),
) -> TimeStep:
    """Return a LAST `TimeStep` with discount 0, for an episode that reached a terminal state."""
    return _build(StepType.LAST, observation, prev_action, reward, 0.0, reward_spec, env_info)


def truncation(
    observation: Nest,
    prev_action: Nest,
    reward: Any,
    reward_spec: TensorSpec = SCALAR_REWARD,
    *,
    discount: Any = 1.0,
    env_info: Nest = (),
) -> TimeStep:
    """Return a LAST `TimeStep` that keeps its discount, so values bootstrap at a time limit."""
    return _build(StepType.LAST, observation, prev_action, reward, discount, reward_spec, env_info)


def _build(
    step_type: int,
    observation: Nest,
    prev_action: Nest,
    reward: Any,
    discount: Any,
    reward_spec: TensorSpec,
    env_info: Nest,
) -> TimeStep:
    given = TimeStep((), reward, discount, observation, prev_action, (), env_info)
    leaves = nest.flatten_with_path(given)
    tensors = {path: leaf for path, leaf in leaves if isinstance(leaf, Tensor)}
    arrays = [path for path, leaf in leaves if isinstance(leaf, np.ndarray | np.generic)]
    if tensors and arrays:
        raise TypeError(
            f"{next(iter(tensors))} is from torch, but {arrays[0]} is from numpy. "
            "Convert one with nest.array_to_tensor or nest.tensor_to_array."
        )
    device = next((tensor.device for tensor in tensors.values()), None)
    reward, discount = (
        torch.as_tensor(value, dtype=torch.float32, device=device) for value in (reward, discount)
    )
    outer = reward.shape[: max(reward.ndim - reward_spec.ndim, 0)]
    if len(outer) > 1 or reward.shape[len(outer) :] != reward_spec.shape:
        raise ValueError(f"reward has shape {tuple(reward.shape)}, but its spec is {reward_spec}.")
    for path, leaf in leaves:
        if (
            outer
            and path.startswith(("observation", "prev_action"))
            and np.shape(leaf)[:1] != outer
        ):
            raise ValueError(
                f"{path} has shape {tuple(np.shape(leaf))}, but reward is a batch of {outer[0]}."
            )
    made = {
        "step_type": torch.full(outer, step_type, dtype=torch.int32, device=device),
        "reward": reward,
        "discount": discount.expand(outer).clone(),
        "env_id": torch.arange(outer.numel(), dtype=torch.int32, device=device).reshape(outer),
    }
    return given._replace(**(made if tensors else nest.tensor_to_array(made)))
