"""Running an algorithm over recorded steps."""

from typing import Any, Literal

import torch

from alfcore import nest
from alfcore.algorithms import Agent, Algorithm, HasValue
from alfcore.algorithms.base.checks import require_same_specs
from alfcore.data import Dataset
from alfcore.nest import Nest
from alfcore.networks.network import device_of, mode
from alfcore.options import Whole
from alfcore.options.checking import checked
from alfcore.seeding import seeded
from alfcore.specs.distribution_spec import flatten_params, map_params, params_packer
from alfcore.steps import Experience


def act_along(algorithm: Algorithm, experience: Experience, state: Nest) -> Experience:
    """`[T, B]` steps with the info and state that the algorithm would have stored, had it acted."""
    rows = []
    with mode(algorithm, training=False), torch.no_grad():
        for time_step in nest.unstack(experience.time_step):
            step = algorithm.rollout_step(time_step, state)
            rows.append((step.info, state))
            state = step.state
    stacked = map(torch.stack, zip(*map(flatten_params, rows), strict=True))
    info, states = params_packer(rows[0])(stacked)
    return experience._replace(rollout_info=info, state=states)


class AsIfActed:
    """Gives a dataset's windows the state and the info that the algorithm's own would have."""

    def __init__(self, algorithm: Algorithm, data: Dataset) -> None:
        self._algorithm, self._device = algorithm, device_of(algorithm)
        with seeded(None, self._device):
            example = self._with_state(data.sample(1, seed=0))
            self._info = act_along(algorithm, example, nest.index(example.state, 0)).rollout_info

    def __call__(self, batch: Experience) -> Experience:
        batch = self._with_state(batch)
        if not nest.flatten(self._info):
            return batch._replace(rollout_info=self._info)
        acted = act_along(self._algorithm, batch, nest.index(batch.state, 0))
        return batch._replace(rollout_info=acted.rollout_info)

    def _with_state(self, batch: Experience) -> Experience:
        batch = Experience(*nest.to_device(batch, self._device))
        state = nest.index(self._algorithm.initial_state(batch.valid.shape[1]), None)
        if stored := nest.flatten(batch.state):
            if [leaf.shape for leaf in stored] != [leaf.shape for leaf in nest.flatten(state)]:
                name = type(self._algorithm).__name__
                raise ValueError(f"The dataset is annotated with states that do not fit {name}.")
            state = nest.pack_sequence_as(state, stored)
        return batch._replace(state=state)


@checked
def annotate(
    data: Dataset, algorithm: Algorithm, name: Literal["state", "value", "reward"], seed: Whole = 0
) -> Dataset:
    """A dataset with what the algorithm makes of each step. `Dataset.annotate` says where it goes.

    Args:
        data: It stays as it is.
        algorithm: It reads each episode from its start.
        name: The state going into the step; its `value`; or the reward of an `Agent`'s reward part.
        seed: Seeds any noise that the algorithm draws.
    """
    require_same_specs(algorithm, data.observation_spec, data.action_spec, "The dataset's")
    model: Any = algorithm
    if name == "value" and not isinstance(algorithm, HasValue):
        raise ValueError(f"{type(algorithm).__name__} has no method value(time_step, state).")
    if name == "reward" and not (isinstance(algorithm, Agent) and algorithm.reward):
        raise ValueError("Only an Agent with a reward part has a reward of its own.")

    def annotation(episodes: Experience) -> Nest:
        episodes = map_params(lambda leaf: leaf.to(device_of(algorithm)), episodes)
        episodes = act_along(algorithm, episodes, algorithm.initial_state(episodes.valid.shape[1]))
        if name == "value":
            pairs = nest.unstack((episodes.time_step, episodes.state))
            return torch.stack([model.value(*pair) for pair in pairs])
        if name == "reward":
            return model.experience_of("controller", episodes).time_step.reward
        return episodes.state

    with seeded(seed, device_of(algorithm)), mode(algorithm, training=False):
        return data.annotate(name, annotation)
