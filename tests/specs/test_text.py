import hashlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import alfcore
from alfcore import testing
from alfcore.algorithms import PPO
from alfcore.specs import encode_text
from alfcore.training import ResumeWarning
from tests.toys import assert_same_weights, build, trained


class Orders(gymnasium.Env):
    """Both orders have the same words."""

    observation_space = spaces.Dict(order=spaces.Text(20, charset="abcdefghijklmnopqrstuvwxyz "))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return {"order": ["left not right", "right not left"][self.side]}, {}

    def step(self, action):
        return {"order": "done"}, float(action == self.side), True, False, {}


def test_text_is_the_mean_code_of_its_words_and_their_pairs():
    def code(term):
        number = int.from_bytes(hashlib.blake2b(term.encode(), digest_size=16).digest())
        return [2 * int(bit) - 1 for bit in f"{number:0128b}"]

    expected = np.mean([code(term) for term in ("go", "öst", "!", "go öst", "öst !")], 0)
    np.testing.assert_allclose(encode_text("Go  Öst!"), expected, atol=1e-6)
    assert not encode_text("").any()


def test_a_policy_learns_to_follow_text():
    env = alfcore.make_env(Orders, 8, seed=0)
    alfcore.train(agent := build(PPO, env), env, 2000, compile=False, progress=False)
    policy = alfcore.Policy(agent)
    assert [policy({"order": text}) for text in ("left not right", "right not left")] == [0, 1]


def test_minigrid_is_checked_trained_resumed_and_played_as_it_comes(tmp_path):
    name, replaying = "minigrid:MiniGrid-Fetch-5x5-N2-v0", {"replay_on_resume": True}
    testing.check_environment(name)
    options = {"env_options": replaying, "schedule_steps": 96}
    trained(name, steps=32, run_dir=tmp_path, **options)
    with pytest.warns(ResumeWarning, match=r":\n- run.steps was 32, and is 96$"):
        resumed = alfcore.resume(tmp_path, 96, allow_import=True)
    assert_same_weights(resumed, trained(name, steps=96, **options))
    env = gymnasium.make(name)
    assert alfcore.load_policy(tmp_path)(env.reset()[0]) in env.action_space
