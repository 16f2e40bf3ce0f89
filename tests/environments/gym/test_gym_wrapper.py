from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from alfcore import make_env, nest
from alfcore.environments import AlfGymWrapper
from alfcore.training import Collector
from tests.toys import Counter, Echo, assert_close, assert_same_weights, small_ppo, trained


def play(env, steps):
    action = torch.zeros(env.batch_size, dtype=torch.int64)
    return nest.stack([env.step(action) for _ in range(steps)])


@pytest.mark.parametrize(
    ("terminated", "truncated", "discount"), [(True, False, 0), (False, True, 0.5), (True, True, 0)]
)
def test_step_order(terminated, truncated, discount):
    env = AlfGymWrapper(Counter(2, terminated, truncated), discount=0.5)
    steps = nest.index(
        nest.stack([env.step(torch.ones(1).long()) for _ in range(5)]), (slice(None), 0)
    )
    assert steps.step_type.tolist() == [0, 1, 2, 0, 1]
    assert steps.observation[:, 0].tolist() == [0, 1, 2, 0, 1]
    assert steps.reward.tolist() == steps.prev_action.tolist() == [0, 1, 1, 0, 1]
    assert steps.discount.tolist() == [1, 0.5, discount, 1, 0.5]


def test_without_auto_reset_the_environment_is_stepped_on():
    assert play(AlfGymWrapper(Counter(), auto_reset=False), 4).observation.flatten().tolist() == [
        0,
        1,
        2,
        3,
    ]


def test_it_equals_gymnasium_for_the_same_seed():
    steps = play(make_env("CartPole-v1", 2, seed=7), 4)
    raw = gymnasium.make("CartPole-v1")
    expected = [raw.reset(seed=8)[0], *(raw.step(0)[0] for _ in range(3))]
    np.testing.assert_array_equal(steps.observation[:, 1], expected)
    assert not torch.equal(steps.observation[:, 0], steps.observation[:, 1])


VECTORS = {
    "sync": SyncVectorEnv,
    "async": AsyncVectorEnv,
    "wrapped": lambda *a, **k: VectorWrapper(SyncVectorEnv(*a, **k)),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", VECTORS)
def test_every_autoreset_mode_gives_the_same_steps(vector, mode):
    info = lambda count: {"count": count, "is_success": count == 2}  # noqa: E731
    factories = [partial(Counter, length, info=info) for length in (2, 1, 3)]
    with make_env(VECTORS[vector](factories, autoreset_mode=mode), info_keys=["count"]) as env:
        collector = Collector(small_ppo(env), env)
        experience = collector.collect(12)
    expected = play(AlfGymWrapper([factory() for factory in factories], info_keys=["count"]), 13)
    assert_close(experience.time_step._replace(prev_action=()), expected._replace(prev_action=()))
    counts, valid = experience.time_step.observation[:, 0, 0], experience.valid[:-1, 0]
    assert set(zip(counts[:-1][valid].tolist(), counts[1:][valid].tolist(), strict=True)) == {
        (0, 1),
        (1, 2),
    }
    assert {(e.row, e.length, e.details["success"]) for e in collector.episodes} == {
        (0, 2, 1),
        (1, 1, 0),
        (2, 3, 0),
    }


class OneDoor(Counter):
    """Only one action is legal, and it differs from step to step."""

    def __init__(self, length=2):
        super().__init__(
            length, info=lambda count: {"action_mask": np.eye(2, dtype=np.int8)[(count + 1) % 2]}
        )

    def step(self, action):
        assert action == (self.count + 1) % 2
        return super().step(action)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_masks_from_info_are_honoured_even_in_episodes_that_are_thrown_away(mode):
    vector = VECTORS["wrapped"]([partial(OneDoor, 2), partial(OneDoor, 3)], autoreset_mode=mode)
    env = make_env(vector, mask_from_info=True)
    observation = Collector(small_ppo(env), env).collect(12).time_step.observation
    assert observation["action_mask"][:2, 0].tolist() == [[False, True], [True, False]]


def test_a_native_vector_env_trains_and_one_that_cannot_reset_a_row_is_refused():
    native = gymnasium.make_vec("CartPole-v1", 2)
    assert trained(native).steps >= 64
    native = gymnasium.make_vec("CartPole-v1", 2)
    native.autoreset_mode = AutoresetMode.DISABLED
    with pytest.raises(ValueError, match="ignores reset_mask"):
        play(make_env(native, seed=0), 60)


class Shuffler(Counter):
    observation_space = spaces.Dict(b=spaces.Box(0, 99, (1,)), a=spaces.Box(0, 99, (1,)))

    def observe(self):
        entries = [("a", [self.count]), ("b", [self.count + 10])]
        return dict(entries[:: (-1) ** self.count])


class Reuser(Counter):
    def __init__(self):
        self.array, self.shared = np.zeros(1, np.float32), {}
        super().__init__(info=lambda count: self.shared.update(count=self.array[0]) or self.shared)

    def observe(self):
        self.array[0] = self.count
        return self.array


def test_dicts_pair_by_key():
    observation = play(make_env(Shuffler), 3).observation
    assert (observation["a"].flatten().tolist(), observation["b"].flatten().tolist()) == (
        [0, 1, 2],
        [10, 11, 12],
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_may_reuse_its_array_and_info(workers):
    with make_env(Reuser, workers=workers, info_keys=["count"]) as env:
        steps = play(env, 5)
    assert (
        steps.observation.flatten().tolist()
        == steps.env_info["count"].flatten().tolist()
        == [0, 1, 2, 0, 1]
    )


def test_a_reused_array_survives_a_same_step_reset():
    env = make_env(VECTORS["wrapped"]([Reuser], autoreset_mode=AutoresetMode.SAME_STEP))
    assert play(env, 5).observation.flatten().tolist() == [0, 1, 2, 0, 1]


def test_integer_leaves_take_tensors_but_no_value_that_the_cast_would_change():
    class Pixels(Counter):
        observation_space = spaces.Box(0, 255, (1,), np.uint8)

        def observe(self):
            return torch.tensor([7 if self.count == 0 else 0.5])

    env = make_env(Pixels)
    assert env.reset().observation.tolist() == [[7]]
    with pytest.raises(ValueError, match="step 1 of its episode: observation is tensor"):
        play(env, 1)


def test_info_keys_take_paths_and_one_that_never_comes_is_named():
    env = make_env(Counter(info=lambda count: {"a": {"b": count}}), info_keys=["a.b", "scor"])
    with pytest.warns(UserWarning, match=r"no info \['scor'\].*has \['a'\]"):
        assert play(env, 3).env_info["a.b"].flatten().tolist() == [0, 1, 2]


def test_an_info_may_mask_only_some_leaves():
    raw = Counter(info=lambda _: {"action_mask": {"b": [0, 1]}})
    raw.action_space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(2))
    mask = make_env(raw, mask_from_info=True).reset().observation["action_mask"]
    assert (mask["a"].tolist(), mask["b"].tolist()) == ([[1, 1, 1]], [[0, 1]])


def test_other_info_never_changes_training():
    infos = [
        {},
        {"x": [1]},
        {"x": [1, 2], "s": "hi", "is_success": "yes"},
        {"x": None, "is_success": [[1], []]},
        None,
    ]
    assert_same_weights(
        trained(partial(Counter, 9, info=lambda count: infos[count % 5])),
        trained(partial(Counter, 9)),
    )


@pytest.mark.parametrize("bound", [-5.0, 5.0])
def test_a_float64_action_at_its_bound_is_in_the_space(bound):
    box = spaces.Box(-0.1, 0.1, (1,), np.float64)
    raw = Echo(box, box)
    env = make_env(raw)
    env.reset()
    step = env.step(torch.tensor([[bound]]))
    assert raw.actions[0].dtype == np.float64
    assert raw.actions[0][0] == step.prev_action.item() == pytest.approx(bound / 50)


class Vector(Counter):
    reward_space = spaces.Box(0, 9, (2,))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.array([1, 3]), *rest


def test_a_vector_reward_is_kept_and_reported_by_part():
    assert play(make_env(Vector), 2).reward.tolist() == [[[0, 0]], [[1, 3]]]
    metrics = trained(Vector).metrics
    assert [metrics[f"episode/return{part}"] for part in ("", "/0", "/1")] == [8, 2, 6]


class Faulty(Counter):
    observation_space = spaces.Dict(
        x=spaces.Box(0, 9, (2,)), n=spaces.Discrete(3), action_mask=spaces.MultiBinary(2)
    )

    def __init__(self, reward=1.0, length=9, **fault):
        super().__init__(length)
        self.fault, self.reward = fault, reward

    def observe(self):
        observation = {"x": [0, 0], "n": 0, "action_mask": [1, 1]} | (
            self.fault if self.count == 3 else {}
        )
        return {key: value for key, value in observation.items() if value is not ...}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.reward if self.count == 3 else 0, *rest


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"x": [0, np.nan]}, "observation.x holds nan"),
        ({"x": 1.0}, r"observation.x has shape \(\)"),
        ({"x": ...}, "observation.x is missing"),
        ({"x": ["a", "b"]}, "observation.x is"),
        ({"n": 3}, "observation.n holds 3"),
        ({"n": 1.5}, "observation.n is 1.5"),
        ({"n": 2**70}, "observation.n is"),
        ({"action_mask": [0, 0]}, "observation.action_mask allows no value of action"),
        ({"reward": np.inf}, "reward holds inf"),
        ({"reward": [1, 2]}, "reward has shape .*reward_space"),
        ({"reward": None}, "reward"),
    ],
)
def test_a_bad_value_names_env_step_and_leaf(fault, message):
    with pytest.raises(ValueError, match=f"Environment 1, step 3 of its episode: {message}"):
        play(AlfGymWrapper([Faulty(), Faulty(**fault)]), 5)


@pytest.mark.parametrize("ending", [(True, False), (False, True)])
def test_an_all_false_mask_is_harmless_on_a_last_step(ending):
    def make():
        env = Faulty(length=3, action_mask=[0, 0])
        env.ending = ending
        return env

    run = trained(make, partial(small_ppo, memory="gru", kl_weight=0.1))
    assert all(parameter.isfinite().all() for parameter in run.algorithm.parameters())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"a": torch.zeros(2)}, "action.a has shape"),
        ({"a": torch.zeros(1)}, "action.a has dtype"),
        ({"a": torch.tensor([2])}, "action.a holds 2"),
        ({"b": 0}, "action.a is missing"),
    ],
)
def test_a_bad_action_names_its_leaf(action, message):
    env = make_env(Echo(spaces.Discrete(2), spaces.Dict(a=spaces.Discrete(2))))
    env.reset()
    with pytest.raises(ValueError, match=message):
        env.step(action)


class OldStep(Counter):
    def step(self, action):
        return self.observe(), 1.0, False, {}


class OldReset(Counter):
    def reset(self):
        return np.zeros(1)


@pytest.mark.parametrize(("env", "limit"), [(OldStep, None), (OldStep, 5), (OldReset, None)])
def test_the_old_api_is_recognised(env, limit):
    with pytest.raises((TypeError, ValueError), match="Let step return|Define reset.*seed=None"):
        play(make_env(env, max_episode_steps=limit), 2)
