import gymnasium
import numpy as np
import pytest
import torch

import alfcore
from alfcore.algorithms import DQN
from alfcore.data import Ring
from alfcore.environments import CartPole, TicTacToe
from alfcore.models import TabularMDP, transitions_from, transitions_of


def test_each_step_starts_from_a_given_observation_and_goes_as_in_gymnasium():
    starts = torch.tensor([[0.0, 1.0, 0.1, -0.5], [2.39, 2.0, 0.0, 0.0]])
    data = transitions_from(
        CartPole(), starts.double().numpy(), lambda seen: (seen[:, 0] > 1).long()
    )
    peer = gymnasium.make("CartPole-v1").unwrapped
    for episode, start, action in zip(data, starts.numpy(), [0, 1], strict=True):
        peer.reset()
        peer.state = start
        after, reward, terminated, *_ = peer.step(action)
        np.testing.assert_allclose(episode.observations, [start, after], atol=1e-6)
        assert (*episode.actions, *episode.rewards) == (action, reward)
        assert (*episode.terminations, *episode.truncations) == (terminated, not terminated)
    assert [episode.terminations[0] for episode in data] == [False, True]


def test_unusable_starts_are_refused():
    with pytest.raises(ValueError, match="observations has shape"):
        transitions_from(CartPole(), torch.zeros(5, 3))
    with pytest.raises(ValueError, match="game for two"):
        transitions_from(game := TicTacToe(), game.observe(game.reset(2)))


def test_every_pair_of_a_table_is_taken_and_leads_where_its_chances_say():
    mdp = TabularMDP([[[0.25, 0.75], [0, 0.5]], [[1, 0], [0, 0]]], [[1, 2], [3, 4]])
    data = transitions_of(mdp, 500)
    counts = np.zeros((2, 2, 3))
    for (state, after), [action], [reward], [terminated], *_ in data:
        counts[state, action, 2 if terminated else after] += 1
        assert reward == 1 + 2 * state + action
    assert (counts.sum(-1) == 500).all()
    np.testing.assert_allclose(counts[..., :2] / 500, mdp.transitions, atol=0.05)
    (ring := Ring()).extend(data)
    assert len(ring) >= 2000


def test_q_learning_on_every_pair_finds_the_values_of_value_iteration():
    mdp = TabularMDP.from_gymnasium(gymnasium.make("FrozenLake-v1", is_slippery=False), gamma=0.8)
    data, env = transitions_of(mdp), alfcore.make_env("FrozenLake-v1")
    options = {"hidden_sizes": [], "learning_rate": 0.03, "target_rate": 0.2, "gamma": 0.8}
    agent = DQN(env.observation_spec(), env.action_spec(), updates_per_step=1, **options)
    alfcore.train(agent, data=data, steps=600, progress=False, compile=False)
    steps = alfcore.restart(torch.arange(16), agent.action_spec, batched=True)
    values = agent.value(steps, ()).detach()
    np.testing.assert_allclose(values, mdp.value_iteration().values, atol=0.03)
