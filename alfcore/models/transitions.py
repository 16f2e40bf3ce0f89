"""Datasets of single transitions, which start wherever the caller wants."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.data import Dataset
from alfcore.distributions import RandomActions
from alfcore.environments import FunctionalEnvironment
from alfcore.models.tabular import TabularMDP
from alfcore.nest import Nest
from alfcore.options import Count, Whole
from alfcore.options.checking import checked
from alfcore.seeding import seeded
from alfcore.specs import BoundedTensorSpec, TensorSpec, clip_to_spec, validate


@checked
def transitions_from(
    rules: FunctionalEnvironment,
    observations: Nest,
    policy: Callable[[Nest], Nest] | None = None,
    *,
    seed: Whole = 0,
) -> Dataset:
    """Take one step from each of these observations, and return those as episodes of one step.

    Args:
        rules: True rules that define `state_from`, or a `WorldModel`.
        observations: `[N, ...]`, drawn from any distribution.
        policy: Maps them to their actions. By default these are legal and uniformly random.
        seed: Seeds the policy and the rules.

    Examples:
        >>> import torch
        >>> from alfcore.environments import CartPole
        >>> from alfcore.models import transitions_from
        >>> transitions_from(CartPole(), 0.1 * torch.randn(100, 4))
        Dataset of 100 episodes and 100 steps
    """
    specs = rules.observation_spec, rules.action_spec
    observations = nest.to_device(nest.array_to_tensor(observations), rules.device)
    observations = nest.map_structure(_with_dtype_of, rules.observation_spec, observations)
    count = len(nest.flatten(observations)[0])
    validate(observations, rules.observation_spec, count, name="observations")
    if rules.players == 2:
        raise ValueError("An observation of a game for two does not say who is to move.")
    with seeded(seed, rules.device), torch.no_grad():
        actions = policy(observations) if policy else RandomActions(*specs)(observations, count)
        actions = clip_to_spec(actions, rules.action_spec)
        state, rewards, terminated = rules.step(rules.state_from(observations), actions)
        return _dataset(specs, observations, actions, rewards, rules.observe(state), terminated)


@checked
def transitions_of(mdp: TabularMDP, repeats: Count = 1, *, seed: Whole = 0) -> Dataset:
    """Take every action in every state of a table, and return those as episodes of one step.

    Args:
        mdp: It gives the expected reward, and the chances from which the next state is drawn.
        repeats: How many times each pair of a state and an action is taken.
        seed: Seeds the draws.
    """
    states, choices = mdp.rewards.shape
    pairs = torch.arange(states * choices).repeat_interleave(repeats)
    chances = mdp.transitions.flatten(0, 1)
    with_ending = torch.cat([chances, (1 - chances.sum(1, True)).clamp_min(0)], 1)
    with seeded(seed):
        outcomes = with_ending.multinomial(repeats, replacement=True).flatten()
    before, terminated = pairs // choices, outcomes == states
    after, rewards = outcomes.where(~terminated, before), mdp.rewards.flatten()[pairs]
    specs = tuple(BoundedTensorSpec((), torch.int64, 0, size - 1) for size in (states, choices))
    return _dataset(specs, before, pairs % choices, rewards, after, terminated)


def _with_dtype_of(spec: TensorSpec, leaf: Tensor) -> Tensor:
    return leaf.to(spec.dtype) if spec.is_continuous else leaf


def _dataset(
    specs: Nest, before: Nest, actions: Nest, rewards: Tensor, after: Nest, terminated: Tensor
) -> Dataset:
    fields = {"observations": before, "actions": actions, "next_observations": after}
    arrays = nest.tensor_to_array(fields | {"rewards": rewards, "terminations": terminated})
    return Dataset.from_transitions(*specs, **arrays, truncations=np.invert(arrays["terminations"]))
