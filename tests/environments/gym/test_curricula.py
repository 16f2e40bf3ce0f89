"""Copies that differ or change: attributes, lists of environments, reset options, held actions."""

import functools
import json

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces

import alfcore
from alfcore import AlgStep, make_env
from alfcore.algorithms import A2C
from alfcore.cli import main
from alfcore.data.datasets.minari_format import env_metadata
from alfcore.training import ResumeWarning
from alfcore.training.saving.references import NeedsCodeError
from tests.toys import Counter, Reinforce, assert_close

ANYWHERE = [{}, {"workers": 2}]


class Walk(gymnasium.Env):
    """Starts at the option `start`, and moves by `speed` at each step. It has no state_dict."""

    observation_space, action_space = spaces.Box(-1000, 1000, (1,)), spaces.Discrete(2)

    def __init__(self, speed=1.0):
        self.speed = speed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = (options or {}).pop("start", 0.0)
        return np.float32([self.place]), {}

    def step(self, action):
        self.place += self.speed
        return np.float32([self.place]), float(action), False, False, {}

    def ahead(self, steps, *, offset=0):
        return self.place + steps * self.speed + offset


def places(env, steps=1):
    """What the rows show after each of the next steps."""
    zeros = torch.zeros(env.batch_size, dtype=torch.int64)
    return [env.step(zeros).observation[:, 0].tolist() for _ in range(steps)]


def small(env, **options):
    specs = env.observation_spec(), env.action_spec()
    return A2C(*specs, hidden_sizes=[4], unroll_length=4, **options)


@pytest.mark.parametrize("where", [*ANYWHERE, "async"])
def test_attributes_and_methods_are_reached_through_wrappers(where):
    if where == "async":
        env = make_env(gymnasium.vector.AsyncVectorEnv([Walk] * 3))
    else:
        env = make_env(Walk, 3, max_episode_steps=9, **where)
    with env:
        env.reset()
        env.set_attr("speed", [1, 2, 3])
        assert places(env) == [[1, 2, 3]]
        env.set_attr("speed", 10)
        assert env.get_attr("speed") == [10, 10, 10]
        assert env.call("ahead", 2, offset=100) == [121, 122, 123]


@pytest.mark.parametrize("where", ANYWHERE)
def test_a_mistaken_call_is_an_error_and_the_episodes_go_on(where):
    with make_env(Walk, 2, **where) as env:
        env.reset()
        for mistake, kind, message in [
            (lambda: env.set_attr("sped", 2), AttributeError, "have no 'sped'"),
            (lambda: env.get_attr("sped"), AttributeError, "have no 'sped'"),
            (lambda: env.set_attr("speed", [1, 2, 3]), ValueError, "each of the 2 rows"),
            (lambda: env.call("ahead"), TypeError, "steps"),
            (lambda: env.call("reset"), ValueError, "the batch's own reset"),
        ]:
            with pytest.raises(kind, match=message):
                mistake()
        assert places(env) == [[1, 1]]


def test_a_batch_without_copies_says_so():
    with pytest.raises(TypeError, match="steps all its rows as one"):
        make_env("alfcore/CartPole", 2).get_attr("gravity")


@pytest.mark.parametrize("where", ANYWHERE)
def test_a_replayed_episode_changes_its_attributes_when_the_saved_one_did(where):
    with make_env(Walk, 2, replay_on_resume=True, **where) as env, env.remake() as other:
        env.reset(), other.reset()
        places(env, 2)
        env.set_attr("speed", [10, 20])
        assert places(env) == [[12, 22]]
        other.load_state_dict(env.state_dict())
        other.continue_from(env.current_time_step())
        assert places(other) == [[22, 42]]


def test_a_run_resumes_with_its_curriculum_even_if_its_episodes_are_lost(tmp_path):
    def faster(run):
        env = run.collector.env
        env.set_attr("speed", [2 * speed for speed in env.get_attr("speed")])

    env = make_env(Walk, env_kwargs=[{"speed": 1}, {"speed": 3}])
    options = {"run_dir": tmp_path, "log_every": 8, "progress": False, "callbacks": [faster]}
    alfcore.train(small(env), env, 16, **options)
    env = env.remake()
    with pytest.warns(ResumeWarning, match="new episodes start"):
        alfcore.train(small(env), env, 24, resume="auto", **options)
    assert env.get_attr("speed") == [8, 24]


def test_a_curriculum_resumes_exactly(tmp_path):
    def heavier(run):
        run.collector.env.set_attr("gravity", 9.8 + run.steps)

    def train(steps, folder):
        env = make_env("CartPole-v1", 2, seed=0)
        options = {"log_every": 8, "progress": False, "callbacks": [heavier], "schedule_steps": 48}
        run = alfcore.train(small(env), env, steps, run_dir=folder, resume="auto", **options)
        return dict(run.algorithm.state_dict())

    train(24, tmp_path / "a")
    with pytest.warns(ResumeWarning, match="run.steps was 24"):
        assert_close(train(48, tmp_path / "a"), train(48, tmp_path / "b"), 0)


@pytest.mark.parametrize("where", ANYWHERE)
def test_the_copies_take_the_items_of_a_list_in_turn(where):
    factories = [Walk, functools.partial(Walk, 5)]
    each = [{"speed": 1}, {"speed": 5}]
    with make_env(factories, 4, **where) as one, make_env(Walk, env_kwargs=each, **where) as two:
        assert places(one, 2)[1] == [1, 5, 1, 5]
        assert places(two, 2)[1] == [1, 5]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "env is an empty list"),
        ([Walk, Walk], {"num_envs": 3}, "multiple of the 2 items"),
        ([Walk, Walk], {"env_kwargs": [{}] * 3}, "env has 2 items, but env_kwargs has 3"),
        ([Walk, "CartPole-v1"], {}, "Environment 1 has"),
        (["alfcore/CartPole"] * 2, {}, "each item must give one gymnasium.Env"),
        ("alfcore/CartPole", {"action_repeat": 2}, "need a gymnasium.Env"),
        ("Taxi-v4", {"action_repeat": 2, "mask_from_info": True}, "action mask"),
    ],
)
def test_what_cannot_be_built_is_refused(source, options, message):
    with pytest.raises(ValueError, match=message):
        make_env(source, **options)


def test_a_config_file_gives_each_copy_its_arguments_and_the_run_keeps_them(tmp_path):
    (file := tmp_path / "a.toml").write_text("env_kwargs = [{g = 1.0}, {g = 2.0}]")
    flags = f"--config {file} --run-dir {tmp_path}/run --steps 8 --max-episode-steps 3 --num-envs 4"
    assert main(f"train a2c Pendulum-v1 {flags} --reset-options x_init=0 y_init=0".split()) == 0
    saved = alfcore.load_run(tmp_path / "run")
    assert saved.env().get_attr("g") == [1, 2, 1, 2]
    assert saved.env(env_kwargs={"g": 5}).get_attr("g") == [5] * 4
    assert saved.env().reset().observation.tolist() == [[1, 0, 0]] * 4  # upright and at rest


def test_each_item_of_a_saved_list_must_be_trusted(tmp_path):
    env = make_env(["tests.toys:Counter", Counter])
    alfcore.train(small(env), env, 8, run_dir=tmp_path, progress=False)
    saved = alfcore.load_run(tmp_path)
    saved.config["environment"]["env"][1] = "CartPole-v1"
    with pytest.raises(NeedsCodeError, match="tests.toys:Counter"):
        saved.env()
    assert alfcore.load_run(tmp_path, allow_import=True).env().batch_size == 2


@pytest.mark.parametrize("where", ANYWHERE)
def test_every_reset_gets_the_options_as_they_are_then(where):
    with make_env(Walk, 2, max_episode_steps=1, reset_options={"start": 5}, **where) as env:
        assert places(env, 4) == [[5, 5], [6, 6], [5, 5], [6, 6]]
        env.set_attr("reset_options", [{"start": 7}, {"start": 9}])
        assert places(env) == [[7, 9]]


def test_a_held_action_earns_the_rewards_of_its_steps_and_stops_with_the_episode():
    env = make_env(Counter, env_kwargs={"length": 7}, action_repeat=3)
    env.reset()
    steps = [env.step(torch.zeros(1, dtype=torch.int64)) for _ in range(3)]
    seen = [(s.observation.item(), s.reward.item(), s.discount.item()) for s in steps]
    assert seen == [(3, 3, 1), (6, 3, 1), (7, 1, 0)]


def test_a_policy_decides_once_for_each_repeat_and_sees_the_summed_reward():
    seen = []

    class Alternating(Reinforce):
        def predict_step(self, time_step, state):
            seen.append((time_step.observation.item(), time_step.reward.item()))
            return AlgStep(torch.tensor([len(seen) % 2]))

    env = make_env(Counter)
    policy = alfcore.Policy(Alternating(env.observation_spec(), env.action_spec()), action_repeat=3)
    assert [policy([time], reward=time) for time in range(8)] == [1, 1, 1, 0, 0, 0, 1, 1]
    policy.reset()
    policy([50])
    assert seen == [(0, 0), (3, 1 + 2 + 3), (6, 4 + 5 + 6), (50, 0)]


@pytest.mark.parametrize("is_built", [False, True])
def test_a_loaded_policy_earns_in_the_plain_environment_what_it_did_in_the_run(is_built, tmp_path):
    plain = gymnasium.make("Pendulum-v1")
    env = make_env(plain if is_built else "Pendulum-v1", action_repeat=3)
    agent = alfcore.train(small(env), env, 8, run_dir=tmp_path, progress=False).algorithm
    result = alfcore.evaluate(agent, env, 1, seed=4)
    policy, (observation, _), total = alfcore.load_policy(tmp_path), plain.reset(seed=4), 0
    for _ in range(200):
        observation, reward, *_ = plain.step(policy(observation))
        total += reward
    assert (result.lengths, result.returns) == ([67], [pytest.approx(total, rel=1e-6)])
    assert alfcore.load_policy(tmp_path, action_repeat=1).action_repeat == 1


@pytest.mark.full
def test_an_exported_policy_states_its_repeat(tmp_path):
    env = make_env("Pendulum-v1", action_repeat=3)
    alfcore.train(small(env), env, 8, run_dir=tmp_path / "run", progress=False)
    with pytest.warns(UserWarning, match="Hold each action for 3 steps"):
        alfcore.export(tmp_path / "run", out=tmp_path / "a.onnx")
    stated = {entry.key: entry.value for entry in onnx.load(tmp_path / "a.onnx").metadata_props}
    assert stated["action_repeat"] == "3"


@pytest.mark.parametrize("options", [{"action_repeat": 2}, {"env_kwargs": [{"g": 1}, {"g": 2}]}])
def test_minari_is_not_told_that_a_changed_environment_is_the_registered_one(options):
    assert env_metadata(make_env("Pendulum-v1", **options).remake.keywords) == {}


def test_a_run_that_uses_none_of_these_options_does_not_save_them(tmp_path):
    env = make_env("CartPole-v1")
    alfcore.train(small(env), env, 4, run_dir=tmp_path, progress=False)
    text = json.dumps(alfcore.load_run(tmp_path).config)
    assert not any(name in text for name in ("action_repeat", "reset_options", "preset"))
