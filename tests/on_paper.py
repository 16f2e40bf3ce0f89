"""Batches and weights so plain that a loss can be worked out on paper."""

import math

import pytest
import torch

from alfcore import Experience, TimeStep, nest
from alfcore.specs import BoundedTensorSpec, TensorSpec

SEEN = TensorSpec(1)
CHOICE = BoundedTensorSpec((), torch.int64, 0, 1)
DIAL = BoundedTensorSpec(1, torch.float32, 1, 5)  # critics read the action a as u = (a - 3) / 2
LINEAR = {"hidden_sizes": [], "normalize_observations": False}
TERMINATION, TIME_LIMIT = 0.0, 1.0

# Of the five bins that value_limit=8 gives, which stand for -8, -3, 0, 3 and 8. The mean bin is 3.
_CHANCES = [0.05, 0.1, 0.15, 0.2, 0.5]


def sequence(observations, actions, rewards, ends=None, copies=1, players=None):
    """A `[T, copies]` batch, in which `actions[t]` on `observations[t]` earns `rewards[t]`.

    Integer actions are choices, and floats are vectors of one element. `ends` maps each row that
    is the last of an episode to its discount.
    """
    rows, ends = range(len(observations)), ends or {}
    kinds = [2 if t in ends else 0 if t == 0 or t - 1 in ends else 1 for t in rows]
    action = torch.tensor([*actions, actions[-1]])
    action = action[:, None] if action.is_floating_point() else action
    steps = TimeStep(
        torch.tensor(kinds, dtype=torch.int32),
        torch.tensor([0.0, *rewards]),
        torch.tensor([ends.get(t, 1.0) for t in rows]),
        torch.tensor(observations).float()[:, None],
        action.roll(1, 0),
        env_id=torch.zeros(len(rows), dtype=torch.int64),
        env_info={"player": torch.tensor(players)} if players else (),
    )
    valid = torch.tensor([t not in ends and t != rows[-1] for t in rows])
    batch = Experience(steps, action, valid=valid, weight=torch.ones(len(rows)))
    return nest.map_structure(lambda leaf: leaf[:, None].repeat_interleave(copies, 1), batch)


def first_step(observation, copies=1):
    """The `[copies]` step that starts an episode."""
    return nest.index(sequence([observation, 0], [0], [0], copies=copies).time_step, 0)


def set_layer(layer, weight=0.0, bias=0.0):
    """Give a linear layer these values, which broadcast."""
    layer.weight.data[:], layer.bias.data[:] = torch.tensor(weight), torch.tensor(bias)


def set_chances(heads, *chances):
    """Make a categorical policy give these probabilities, whatever it reads."""
    set_layer(heads.heads[0].logits, bias=[math.log(chance) for chance in chances])


def set_q(critic, of_observation, of_choices):
    set_layer(critic.values.members[0][-1], of_observation, of_choices)


def set_critics(critic, *members):
    """Make each member Q = x s + y u + z, given its (x, y, z)."""
    for [layer], (*weight, bias) in zip(critic.values.members, members, strict=True):
        set_layer(layer, weight, bias)


def set_scalar_head(head, reads):
    """Make the head predict 3 where `reads` times its features is 1, and -3 where that is -1."""
    logits = torch.tensor(_CHANCES).log()
    slope, middle = (logits - logits.flip(0)) / 2, (logits + logits.flip(0)) / 2
    set_layer(head.logits, (slope[:, None] * torch.tensor(reads)).tolist(), middle.tolist())


def scalar_loss(predicted, target):
    """The cross-entropy of such a head. The target falls between bins at sqrt(|x| + 1) - 1."""
    chances = {3: _CHANCES, -3: _CHANCES[::-1]}[predicted]
    place = 2 + math.copysign(math.sqrt(abs(target) + 1) - 1, target)
    below, share = int(place), place % 1
    return -(1 - share) * math.log(chances[below]) - share * math.log(chances[below + 1])


def entropy(*chances):
    return -sum(chance * math.log(chance) for chance in chances)


def train_info(agent, batch, step="train_step"):
    """The `LossInfo` of one of the agent's training steps, from an empty memory."""
    size = batch.valid.shape[1]
    state = agent.initial_train_state(agent.initial_state(size), size)
    return getattr(agent, step)(batch, state).info


def trained_by(loss, agent):
    """The names of the agent's own modules and parameters that the loss has a slope for."""
    named = {name: p for name, p in agent.named_parameters() if p.requires_grad}
    slopes = torch.autograd.grad(
        loss.sum(), list(named.values()), retain_graph=True, materialize_grads=True
    )
    return {name.split(".")[0] for name, slope in zip(named, slopes, strict=True) if slope.any()}


def assert_rows(actual, expected):
    """Compare the first rows of a `[T, 1]` tensor."""
    rows = actual[: len(expected), 0].tolist()
    assert rows == pytest.approx(expected, rel=1e-4, abs=1e-5), f"{rows} is not {expected}"
