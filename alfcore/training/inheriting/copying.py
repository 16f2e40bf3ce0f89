"""Copying the parts of a parent that are built alike."""

from collections.abc import Collection, Iterator

import torch
from torch import nn

from alfcore import nest
from alfcore.algorithms import Agent, Algorithm
from alfcore.nest.structure import join_path
from alfcore.networks import Target, mode
from alfcore.networks.network import device_of
from alfcore.seeding import seeded
from alfcore.specs import sample_from_spec
from alfcore.steps import restart
from alfcore.updates.schedules import Dial

_TRIALS = 32


def controller_of(algorithm: Algorithm) -> Algorithm:
    """The part that chooses the actions."""
    return controller_of(algorithm.parts.controller) if isinstance(algorithm, Agent) else algorithm


def parts_of(algorithm: Algorithm, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The networks and normalisers by name. An `Agent`'s controller counts as the agent itself."""
    for name, part in algorithm.named_children():
        if isinstance(algorithm, Agent):
            for role, inner in algorithm.parts.items():
                yield from parts_of(inner, path if role == "controller" else join_path(path, role))
        elif part.state_dict() and not isinstance(part, Dial | Target):
            yield join_path(path, name), part


def copy_alike(parent: Algorithm, child: Algorithm) -> list[str]:
    """Give the child each part that the parent has under the same name and with the same layers."""
    theirs, ours = dict(parts_of(parent)), dict(parts_of(child))
    alike = [name for name in ours if name in theirs and _form(ours[name]) == _form(theirs[name])]
    # A last layer means nothing without the network under it.
    if "value_head" in alike and ("critic" if "critic" in ours else "actor") not in alike:
        alike.remove("value_head")
    for name in alike:
        ours[name].load_state_dict(theirs[name].state_dict())
    renew_targets(child, alike)
    return alike


def renew_targets(algorithm: Algorithm, names: Collection[str]) -> None:
    """Make the target networks of these parts copies of them."""
    changed = [part for name, part in parts_of(algorithm) if name in names]
    for target in controller_of(algorithm).children():
        if isinstance(target, Target) and any(map(target.is_target_of, changed)):
            target.catch_up()


def acts_alike(parent: Algorithm, child: Algorithm) -> bool:
    """Whether both choose the same actions for some random observations."""
    device, actions = device_of(child), []
    with seeded(0), torch.no_grad():
        observation = nest.to_device(sample_from_spec(child.observation_spec, _TRIALS), device)
    step = restart(observation, child.action_spec, batched=True).to(device)
    for algorithm in (parent, child):
        with seeded(0, device), torch.no_grad(), mode(algorithm, training=False):
            actions.append(algorithm.predict_step(step, algorithm.initial_state(_TRIALS)).output)
    pairs = zip(*map(nest.flatten, actions), strict=True)
    return all(torch.allclose(one.float(), other.float(), atol=1e-4) for one, other in pairs)


def _form(part: nn.Module) -> tuple[str, dict[str, tuple[int, ...]]]:
    """The text names the layers that have no weights, such as activations."""
    return repr(part), {name: tuple(value.shape) for name, value in part.state_dict().items()}
