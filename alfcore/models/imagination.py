"""Rollouts in a model, which branch off from real steps."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from alfcore import nest
from alfcore.distributions import sample_action_distribution
from alfcore.environments import FunctionalEnvironment
from alfcore.models.world_model import Belief, WorldModel
from alfcore.nest import Nest
from alfcore.specs import clip_to_spec
from alfcore.steps import Experience, StepType, TimeStep


def model_state(model: FunctionalEnvironment, steps: TimeStep, memory: Nest = ()) -> Nest:
    """The state of a model at a real step, from which it can step on.

    Args:
        model: A `WorldModel`, or true rules that define `state_from`.
        steps: One step, `[B]`; or a sequence, `[T, B]`, for the state at its last step.
        memory: The memory of a recurrent model before `steps`. By default it is empty.
    """
    is_sequence = steps.step_type.ndim == 2
    if not isinstance(model, WorldModel):
        return model.state_from(nest.index(steps.observation, -1 if is_sequence else ...))
    state = model.perceive(steps.observation, steps.prev_action, memory, steps.is_first())
    if not is_sequence:
        return state
    return Belief(nest.index(state.observation, -1), state.features[-1], state.memory)


def imagine(
    model: FunctionalEnvironment,
    real: Experience,
    branch: int,
    policy: Callable[[TimeStep, Nest], tuple[Nest, Nest]],
    reward_weights: Sequence[float] | None = None,
) -> Experience:
    """A copy of real experience in which, from one row on, a policy acts in a model.

    Args:
        model: A `WorldModel`, or true rules that define `state_from`.
        real: `[T, B]`. The policy starts from the `state` of its first row.
        branch: The first row whose action is the policy's.
        policy: Maps a step or a sequence, and a state, to distributions and the next state.
        reward_weights: Those of a vector reward, whose weighted sum a learned model predicts.
    """
    steps, actions = nest.unstack(real.time_step)[: branch + 1], nest.unstack(real.action)
    state = nest.index(real.state, 0)
    if branch and nest.flatten(state):
        _, state = policy(nest.index(real.time_step, slice(branch)), state)
    world = model_state(model, nest.index(real.time_step, slice(branch + 1)))
    for row in range(branch, len(actions) - 1):
        step = steps[-1]
        distributions, state = policy(step, state)
        actions[row] = sample_action_distribution(distributions)
        clipped = clip_to_spec(actions[row], model.action_spec)
        world, reward, terminated = model.step(world, clipped)
        if predicts_scalar_reward(model):
            reward = _as_vector_reward(reward.float(), step.reward, reward_weights)
        after = step._replace(
            step_type=torch.where(terminated, StepType.LAST, StepType.MID).int(),
            reward=reward.float(),
            discount=(~terminated).float(),
            observation=model.observe(world),
            prev_action=clipped,
        )
        steps.append(nest.where(step.is_last(), step, after))
    imagined = nest.stack(steps)
    valid = real.valid & ~imagined.is_last()
    return real._replace(time_step=imagined, action=nest.stack(actions), valid=valid)


def predicts_scalar_reward(model: FunctionalEnvironment) -> bool:
    """Whether this is a learned model that predicts the weighted sum of a reward's parts."""
    return isinstance(model, WorldModel) and not model.reward_spec.shape


def _as_vector_reward(total: Tensor, like: Tensor, weights: Sequence[float] | None) -> Tensor:
    """A reward of the real one's shape whose weighted sum is `total`."""
    factors = like.new_tensor(weights or [1.0] * like[0].numel())
    return (total[:, None] * factors / factors.square().sum()).view_as(like)
