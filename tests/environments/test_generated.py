"""Generated environments, written as loosely as real ones, through training, saving and acting."""

import tempfile
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import alfcore
from alfcore import nest
from alfcore.algorithms import SAC
from alfcore.specs.spaces import leaf_spaces
from alfcore.testing.strategies import gym_spaces
from tests.toys import Echo, assert_same_weights, build, small_ppo, trained

# Ways to hand over an array. The second argument is a buffer that the environment keeps for it.
STYLES = {
    "python": lambda value, _: value.tolist(),
    "float64": lambda value, _: value.astype(np.float64),
    "tensor": lambda value, _: torch.tensor(value),
    "squeezed": lambda value, _: value.squeeze()[()],
    "batch of one": lambda value, _: value[None],
    "column-major": lambda value, _: np.array(value, order="F"),
    "reused": lambda value, buffer: np.copyto(buffer, value) or buffer,
}
AGENTS = {
    "ppo": partial(small_ppo, epochs=1),
    "recurrent ppo": partial(small_ppo, epochs=1, memory="gru"),
    "sac": partial(build, SAC, warmup_steps=12, batch_size=4, hidden_sizes=[8], replay_size=64),
}


class Loose(Echo):
    """An `Echo` that hands over each leaf, its reward and its flags in the given styles."""

    def __init__(self, observation_space, action_space, styles):
        super().__init__(observation_space, action_space, length=3)
        self.styles, self.buffers = styles, {}

    def reset(self, **options):
        return self.restyled(super().reset(**options)[0]), {}

    def step(self, action):
        return *self.restyled(super().step(action)[:4]), {}

    def restyled(self, values):
        def restyle(position, leaf):
            leaf = np.asarray(leaf)
            buffer = self.buffers.setdefault((position, leaf.shape, leaf.dtype), leaf.copy())
            return STYLES[self.styles[position % len(self.styles)]](leaf, buffer)

        leaves = [restyle(*pair) for pair in enumerate(nest.flatten(values))]
        return nest.pack_sequence_as(values, leaves)


def has_finite_bounds(space):
    boxes = [leaf for leaf in nest.flatten(leaf_spaces(space)) if isinstance(leaf, spaces.Box)]
    return all(box.is_bounded() for box in boxes)


@settings(max_examples=20)
@given(
    gym_spaces(),
    gym_spaces(max_leaves=2),
    st.lists(st.sampled_from(list(STYLES)), min_size=1, max_size=4),
    st.sampled_from(list(AGENTS)),
)
def test_the_style_of_values_changes_neither_the_run_nor_the_loaded_policy(
    observation_space, action_space, styles, agent
):
    make = AGENTS[agent if has_finite_bounds(action_space) else "ppo"]
    loose = partial(Loose, observation_space, action_space, styles)
    strict = partial(Echo, observation_space, action_space, 3)
    with tempfile.TemporaryDirectory() as folder:
        run = trained(loose, make, 16, run_dir=folder)
        loaded = alfcore.load_policy(folder, action_space=action_space)
    assert run.learner.updates
    assert_same_weights(run, trained(strict, make, 16))
    policy, env = alfcore.Policy(run.algorithm, action_space=action_space), loose()
    observation, _ = env.reset(seed=1)
    for _ in range(3):
        action = loaded(observation)
        np.testing.assert_equal(action, policy(env.observations[-1]))
        observation, *_ = env.step(action)
