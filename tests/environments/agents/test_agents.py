"""Environments of several agents, from PettingZoo and from Gymnasium."""

import gymnasium
import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4

import alfcore
from alfcore import nest, testing
from alfcore.specs import Agents, sample_from_spec
from benchmarks import spread
from tests.teams import Shifts
from tests.toys import assert_close

FORAGING = "lbforaging:Foraging-5x5-2p-1f-v3"


def episode(env):
    """The five steps of Shifts, `[5, ...]`, in the first row."""
    steps, size = [env.reset()], env.batch_size
    for time in range(4):
        action = {"worker": torch.full((size, 2), time % 3), "boss": torch.zeros(size, 1, 1)}
        steps.append(env.step(action))
    return nest.index(nest.stack(steps), (slice(None), 0))


@pytest.mark.parametrize(("masks_in", "workers"), [("info", 0), ("observation", 0), ("info", 2)])
def test_agents_die_appear_differ_and_have_masks(masks_in, workers):
    with alfcore.make_env(Shifts, 2, workers=workers, env_kwargs={"masks_in": masks_in}) as env:
        agents, steps = Agents(env.observation_spec(), env.action_spec()), episode(env)
    assert agents.kinds == {"boss": ("boss",), "worker": ("worker_0", "worker_1")}
    own = steps.observation["agents"]["worker"]
    assert own["alive"].int().tolist() == [[1, 0], [1, 1], [0, 1], [0, 1], [0, 0]]
    assert own["truncated"].nonzero().tolist() == [[4, 1]]
    [clock] = nest.flatten(own["observation"])
    assert clock[..., 0].tolist() == [[0, 0], [1, 1], [2, 2], [0, 3], [0, 4]]
    assert steps.reward.tolist() == [[0, 0, 0], [3, 1, 0], [3, 1, 2], [3, 0, 2], [3, 0, 2]]
    assert steps.observation["action_mask"]["worker"][1:4, 1].int().argmax(-1).tolist() == [1, 2, 0]
    assert steps.observation["state"][:, 0].tolist() == [0, 10, 20, 30, 40]
    assert steps.step_type.tolist() == [0, 1, 1, 1, 2]
    assert steps.discount.tolist() == [1] * 5


def test_a_pettingzoo_game_gives_what_it_gives_alone():
    env, alone = alfcore.make_env(simple_spread_v4.parallel_env, seed=3), simple_spread_v4.env()
    step = env.reset()
    alone.reset(seed=3)
    for _ in range(25):
        seen = np.stack([alone.observe(name) for name in alone.agents])
        np.testing.assert_array_equal(step.observation["agents"]["agent"]["observation"][0], seen)
        action = sample_from_spec(env.action_spec(), 1)
        for choice in action["agent"][0].tolist():
            alone.step(choice)
        step = env.step(action)
        assert step.reward[0].tolist() == pytest.approx(list(alone.rewards.values()))
    assert step.is_last()
    assert step.discount == 1


def test_tuples_by_agent_give_what_they_give_alone():
    env, alone = alfcore.make_env(FORAGING, seed=1), gymnasium.make(FORAGING).unwrapped
    step, (seen, _), total = env.reset(), alone.reset(seed=1), 0.0
    for _ in range(400):
        np.testing.assert_array_equal(step.observation["agents"]["agent"]["observation"][0], seen)
        action = sample_from_spec(env.action_spec(), 1)
        if step.is_last():
            step, (seen, _) = env.step(action), alone.reset()
            continue
        step, (seen, rewards, ended, *_) = env.step(action), alone.step(action["agent"][0].tolist())
        assert step.reward[0].tolist() == pytest.approx(rewards)
        assert step.is_last() == ended
        total += sum(rewards)
    assert total > 0


@pytest.mark.parametrize("source", [simple_spread_v4.parallel_env, "alfcore/Harvest"])
def test_the_checks_of_an_environment_pass(source):
    testing.check_environment(source)


def test_a_game_of_turns_is_refused_with_the_way_to_the_search():
    with pytest.raises(TypeError, match=r"take turns.*AlphaZero"):
        alfcore.make_env("pettingzoo.classic.tictactoe_v3:env")


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda seen: seen | {"boss": np.zeros(5)}, "Agent 'boss'.*shape"),
        (0, lambda seen: {"boss": seen["boss"]}, "'worker_0' is in env.agents, but has no obs"),
        (1, lambda rewards: rewards | {"boss": [1, 2]}, "Each reward must be one number"),
        (1, lambda rewards: 1.0, "step must return the dicts"),
    ],
)
def test_a_faulty_step_is_named(position, change, message):
    class Faulty(Shifts):
        def step(self, actions):
            results = list(super().step(actions))
            results[position] = change(results[position])
            return results

    with pytest.raises((TypeError, ValueError), match=message):
        episode(alfcore.make_env(Faulty))


def test_the_benchmarks_simple_spread_is_that_of_mpe2():
    rules, env, collisions = spread.Spread(), alfcore.make_env(spread.ORIGINAL, 8, seed=0), 0
    step = env.reset()
    for _ in range(24):
        seen = step.observation["agents"]["agent"]["observation"]
        landmarks = seen[:, 0, 4:10].view(-1, 3, 2) + seen[:, :1, 2:4]
        scene = spread.Scene(seen[..., 2:4], seen[..., :2], landmarks)
        action = sample_from_spec(env.action_spec(), 8)
        step, (scene, reward, _) = env.step(action), rules.step(scene, action)
        assert_close((rules.observe(scene), reward), (step.observation, step.reward), 1e-4)
        collisions += int((reward.std(-1) > 0).sum())
    assert collisions


def test_a_repeat_stops_when_an_agent_comes_or_goes():
    class Lenient(Shifts):
        def step(self, actions):
            legal = {name: self.time % 3 for name in actions if name != "boss"}
            return super().step(actions | legal)

        def observe(self, names):
            return super().observe(names)[0], {}

    env = alfcore.make_env(Lenient, action_repeat=3)
    env.reset()
    steps = [env.step(alfcore.specs.zeros_from_spec(env.action_spec(), 1)) for _ in range(3)]
    assert [step.observation["state"].item() for step in steps] == [10, 20, 40]


def test_further_keys_and_a_state_that_is_no_method_are_passed_over():
    class Loose(Shifts):
        state = np.zeros(2)

        def observe(self, names):
            observations, infos = super().observe(names)
            return observations | {"common": 1}, infos

    assert set(alfcore.make_env(Loose).reset().observation) == {"agents", "action_mask"}


def test_tuples_take_their_masks_from_the_info():
    class Strict(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Tuple(
            [gymnasium.spaces.Discrete(3)] * 2
        )

        def reset(self, *, seed=None, options=None):
            return (0, 0), {"action_mask": [[1, 0, 0], [0, 0, 1]]}

        def step(self, action):
            assert tuple(action) == (0, 2)
            return (0, 0), [1.0, 2.0], False, False, self.reset()[1]

    masks = alfcore.make_env(Strict, mask_from_info=True).reset().observation["action_mask"]
    assert masks["agent"].int().tolist() == [[[1, 0, 0], [0, 0, 1]]]


def test_an_agent_that_was_not_announced_is_named():
    class Crowded(Shifts):
        possible_agents = ("worker_0", "boss")

    def play():
        env = alfcore.make_env(Crowded)
        env.reset()
        env.step(alfcore.specs.zeros_from_spec(env.action_spec(), 1))

    with pytest.raises(ValueError, match="'worker_1' is in env.agents, but not in possible_agents"):
        play()


def test_the_check_says_how_to_seed_several_agents():
    def unseeded():
        env = simple_spread_v4.parallel_env()
        env.reset = lambda seed=None, options=None, reset=env.reset: reset()
        return env

    with pytest.raises(AssertionError, match="make a generator from the seed"):
        testing.check_environment(unseeded, steps=5)
