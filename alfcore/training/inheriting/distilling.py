"""Teaching a policy to choose the actions of another, whose networks differ."""

import math
from typing import Any

import torch
from torch import Tensor

from alfcore import nest, ops
from alfcore.algorithms import Agent, Algorithm
from alfcore.distributions import Categorical, DiagonalNormal, SquashedNormal, get_mode
from alfcore.nest import Nest
from alfcore.networks import NormalHead, UnitLinear, mode
from alfcore.specs import BoundedTensorSpec, TensorSpec, clip_to_spec
from alfcore.specs.tensor_spec import as_operand
from alfcore.steps import Experience, TimeStep
from alfcore.training.inheriting.copying import controller_of
from alfcore.training.learning.annotating import act_along

_LABELLED_STEPS, _BATCH_STEPS, _WINDOW = 16_384, 256, 32
_LEARNING_RATE = 3e-3
_SPREAD, _SQUASHED_SPREAD = 0.7, 1.5
"""Of the student's continuous actions: in half ranges, and before tanh. With less, a new critic
cannot tell the good actions from the bad, and misleads the actor."""
_FURTHEST = 0.9
"""Of a squashed action from the middle, in half ranges. Nearer to a bound, noise would vanish."""
_SPREAD_WEIGHT, _SMOOTHING = 0.01, 0.05


def distil(teacher: Algorithm, student: Algorithm, seen: list[TimeStep], updates: int) -> None:
    """Fit the student's actor to the teacher's likeliest actions around some `[T, B]` steps."""
    is_recurrent = any(nest.flatten(_memory_of(each)) for each in (teacher, student))
    steps = _windows_around(seen, student.observation_spec, _WINDOW if is_recurrent else 1)
    length, count = steps.step_type.shape
    controller: Any = controller_of(student)
    with torch.no_grad(), mode(teacher, training=False):
        wanted = _likeliest_actions(teacher, steps)
        steps = _as_the_controller_sees(student, steps)
    parameters = [p for p in controller.actor.parameters() if p.requires_grad]
    unit_layers = [part for part in controller.actor.modules() if isinstance(part, UnitLinear)]
    optimizer, width = torch.optim.Adam(parameters, fused=True), _BATCH_STEPS // length
    with mode(student, training=False), torch.enable_grad():
        for update in range(updates):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - update / updates)
            columns = torch.randint(count, [width], device=steps.step_type.device)
            batch, actions = nest.index((steps, wanted), (slice(None), columns))
            policy, _ = controller.action_distribution(batch, controller.initial_state(width))
            leaves = map(nest.flatten, (student.action_spec, policy, actions))
            loss = torch.stack(list(map(_imitation_loss, *leaves))).sum(0)
            ops.masked_mean(loss, ~batch.is_last()).backward(inputs=parameters)
            optimizer.step()
            optimizer.zero_grad()
            for layer in unit_layers:
                layer.project()


def widen(algorithm: Algorithm) -> None:
    """Let normal policies explore again. A clone's is only as wide as its errors were."""
    for head in algorithm.modules():
        if isinstance(head, NormalHead):
            head.log_scale.data.clamp_(min=math.log(_SPREAD))


def _memory_of(algorithm: Algorithm) -> Nest:
    """Its state, without the sums and the noise that some algorithms carry beside a memory."""
    state = algorithm.state_spec
    return state.actor if hasattr(state, "actor") else state


def _windows_around(seen: list[TimeStep], spec: Nest, window: int) -> TimeStep:
    """Random windows of the steps, with noise on their observations.

    The teacher can be asked about any observation, so a few episodes teach much more than
    themselves (Galashov et al. 2022).
    """
    steps = nest.concatenate(seen)
    length, width = steps.step_type.shape
    window, device = min(window, length), steps.step_type.device
    pixels = sum(leaf.numel for leaf in nest.flatten(spec))
    count = max(min(_LABELLED_STEPS, 2**26 // pixels) // window, 1)
    starts = torch.randint(length - window + 1, [count], device=device)
    rows = starts + torch.arange(window, device=device)[:, None]
    windows = nest.index(steps, (rows, torch.randint(width, [count], device=device)))
    strength = torch.rand(count, device=device).square()  # of each window: mostly little

    def with_noise(leaf_spec: TensorSpec, leaf: Tensor, every: Tensor) -> Tensor:
        if not leaf_spec.is_continuous:
            return leaf
        spread = every.flatten(0, 1).std(0, correction=0)
        noise = torch.randn_like(leaf) * spread * strength.view(-1, *[1] * leaf_spec.ndim)
        return leaf_spec.clip(leaf + noise)

    observation = nest.map_structure(with_noise, spec, windows.observation, steps.observation)
    return windows._replace(observation=observation)  # type: ignore[no-any-return]


def _likeliest_actions(teacher: Algorithm, steps: TimeStep) -> Nest:
    state, actions = teacher.initial_state(steps.step_type.shape[1]), []
    for step in nest.unstack(steps):
        action, state, _ = teacher.predict_step(step, state)
        actions.append(clip_to_spec(action, teacher.action_spec))
    return nest.stack(actions)


def _as_the_controller_sees(algorithm: Algorithm, steps: TimeStep) -> TimeStep:
    if not isinstance(algorithm, Agent):
        return steps
    valid = ~steps.is_last()
    action = nest.map_structure(lambda leaf: leaf.roll(-1, 0), steps.prev_action)
    start = algorithm.initial_state(valid.shape[1])
    acted = act_along(algorithm, Experience(steps, action, valid=valid), start)
    seen = algorithm.experience_of("controller", acted).time_step
    return _as_the_controller_sees(algorithm.parts.controller, seen)


def _imitation_loss(spec: TensorSpec, policy: Any, action: Tensor) -> Tensor:
    """Of one leaf, `[T, B]`. It keeps the policy wide enough to go on exploring."""
    if spec.is_discrete:
        keeps_choices = policy.kl_from_uniform() if isinstance(policy, Categorical) else 0.0
        return _SMOOTHING * keeps_choices - policy.log_prob(action)  # type: ignore[no-any-return]
    radius = 1.0
    if isinstance(spec, BoundedTensorSpec):
        center, half_range = spec.center_and_radius()
        radius = as_operand(half_range + (half_range == 0), action)
        if isinstance(policy, SquashedNormal):
            middle = as_operand(center, action)
            action = middle + radius * ((action - middle) / radius).clamp(-_FURTHEST, _FURTHEST)
    error: Tensor = ((get_mode(policy) - action) / radius).square()
    if isinstance(policy, DiagonalNormal | SquashedNormal):
        wanted = _SPREAD * radius if isinstance(policy, DiagonalNormal) else _SQUASHED_SPREAD
        error = error + _SPREAD_WEIGHT * (policy.scale / wanted).log().square()
    return error.reshape(*policy.batch_shape, -1).sum(-1)
