from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import error, spaces

from alfcore import AlgStep, Policy, evaluate, make_env, nest
from alfcore.algorithms import PPO, Algorithm
from alfcore.environments import AlfGymWrapper, RandomAlfEnvironment
from alfcore.specs import BoundedTensorSpec, TensorSpec, sample_from_spec, validate
from tests.toys import Counter, Echo, assert_close, build


@pytest.mark.parametrize("source", [Counter, "tests.toys:Counter"])
def test_factories_take_arguments_wrappers_and_a_limit(source):
    env = make_env(
        source,
        2,
        env_kwargs={"length": 9},
        max_episode_steps=1,
        wrappers=["gymnasium.wrappers:TimeAwareObservation"],
    )
    for made in (env, env.remake()):
        made.reset()
        step = made.step(torch.zeros(2, dtype=torch.int64))
        assert (step.observation.tolist(), step.is_last().tolist(), step.discount.tolist()) == (
            [[1, 1]] * 2,
            [True] * 2,
            [1, 1],
        )


def test_ids_may_name_a_module_and_take_arguments():
    env = make_env("gymnasium.envs:FrozenLake-v1", env_kwargs={"map_name": "8x8"})
    assert env.observation_spec() == BoundedTensorSpec((), torch.int64, 0, 63)


def test_constructors_never_step():
    raw = Echo(spaces.Discrete(2), spaces.Discrete(2))
    make_env(raw, seed=1)
    assert raw.observations == []


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Counter, {"num_env": 2}, "Did you mean 'num_envs'"),
        (Counter, {"num_envs": 0}, "num_envs must be"),
        (Counter, {"workers": 2}, "workers is 2"),
        (Counter, {"info_keys": "x"}, "info_keys must be a list"),
        (Counter(), {"num_envs": 2}, "need an id or a factory"),
        (lambda one=Counter(): one, {"num_envs": 2}, "separate object"),  # noqa: B008
        ("tests.toys:Countr", {}, "Did you mean 'Counter'"),
        (3, {}, "Expected a gymnasium.Env"),
        ("Pendulum-v1", {"mask_from_info": True}, "no discrete leaf"),
    ],
)
def test_bad_requests_are_refused(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_env(source, **options)


def test_environments_of_a_batch_must_agree():
    with pytest.raises(ValueError, match="Environment 1 has"):
        AlfGymWrapper([Counter(), Echo(spaces.Discrete(2), spaces.Discrete(2))])


def test_the_random_environment_obeys_its_specs_durations_and_seed():
    action_spec = {"pick": BoundedTensorSpec((), torch.int64, 1, 2), "move": BoundedTensorSpec(2)}
    observation_spec = {"x": TensorSpec(()), "action_mask": TensorSpec(2, torch.bool)}
    action = sample_from_spec(action_spec, 8)

    def play():
        env = RandomAlfEnvironment(
            observation_spec,
            action_spec,
            batch_size=8,
            end_probability=0.5,
            min_episode_steps=2,
            max_episode_steps=3,
            reward_fn=lambda observation, action: observation["x"] * action["pick"],
        )
        steps = nest.stack([make_env(env, seed=3).reset(), *(env.step(action) for _ in range(40))])
        validate(steps, env.time_step_spec(), (41, 8))
        return steps

    steps = play()
    assert_close(steps, play())
    assert steps.observation["action_mask"].any(-1).all()
    episodes = {
        episode
        for row in steps.step_type.T
        for episode in "".join(map(str, row.tolist())).split("0")[1:-1]
    }
    assert episodes == {"12", "112"}
    assert steps.discount[steps.is_last()].unique().tolist() == [0, 1]
    assert_close(
        steps.reward[1:], steps.observation["x"][:-1] * action["pick"] * ~steps.is_first()[1:]
    )


@pytest.mark.parametrize(
    ("source", "hint"), [("Depot", '"module:Class"'), ("tests.toys.py:Drift", "without .py")]
)
def test_a_name_that_is_not_found_gets_a_hint(source, hint):
    with pytest.raises((error.Error, ModuleNotFoundError), match=hint):
        make_env(source)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_step_index_counts_decisions_from_each_reset(workers):
    options = {"env_kwargs": {"length": 5}, "action_repeat": 2, "workers": workers}
    with make_env(Counter, step_index=True, **options) as env:
        steps = [env.reset(), *(env.step(torch.zeros(1).long()) for _ in range(5))]
    seen = nest.stack(steps).observation
    assert seen["step_index"].flatten().tolist() == [0, 1, 2, 3, 0, 1]
    assert seen["observation"].flatten().tolist() == [0, 2, 4, 5, 0, 2]


def test_the_step_index_joins_a_dict_and_never_replaces_an_entry():
    def spec_with(key):
        raw = Echo(spaces.Dict({key: spaces.Discrete(2)}), spaces.Discrete(2))
        return make_env(raw, step_index=True).observation_spec()

    assert spec_with("cell").keys() == {"cell", "step_index"}
    with pytest.raises(ValueError, match="has 'step_index' already"):
        spec_with("step_index")


def test_a_policy_counts_the_steps_of_a_plain_environment_itself():
    class Parity(Algorithm):
        def rollout_step(self, time_step, state):
            return AlgStep(time_step.observation["step_index"].long() % 2)

    policy = Policy(build(Parity, make_env(Counter, step_index=True)), action_repeat=2)
    for _ in range(2):
        assert [policy([7.0]) for _ in range(7)] == [0, 0, 1, 1, 0, 0, 1]
        policy.reset()


def mixed_info(count):
    entries = {"lives": 2**40 + count, "hit": count == 2, "note": "text", "ragged": np.zeros(count)}
    entries |= {"speed": 0 if count < 2 else 0.5, "arm": {"pixels": np.full(2, count, np.uint8)}}
    return entries | ({"final": np.int8(3)} if count == 2 else {})


def test_the_infos_are_found_with_their_own_shapes_and_dtypes():
    env = make_env(Counter, env_kwargs={"info": mixed_info}, find_info=True)
    assert env.remake().env_info_spec() == {
        "lives": TensorSpec((), torch.int64),
        "hit": TensorSpec((), torch.bool),
        "speed": TensorSpec(()),
        "arm.pixels": TensorSpec(2, torch.uint8),
        "final": TensorSpec((), torch.int8),
    }
    env.reset()
    info = env.step(torch.zeros(1).long()).env_info
    assert (info["lives"].item(), info["arm.pixels"].tolist()) == (2**40 + 1, [[1, 1]])
    metrics = evaluate(build(PPO, env), env, 1).metrics
    assert (metrics["info/hit/sum"], metrics["info/speed/last"]) == (1, 0.5)


def test_info_keys_narrow_what_is_found_or_give_specs_themselves():
    make = partial(make_env, Counter, env_kwargs={"info": mixed_info})
    expected = {"hit": TensorSpec((), torch.bool)}
    assert make(find_info=True, info_keys=["hit"]).env_info_spec() == expected
    assert make(info_keys=expected).env_info_spec() == expected
    with pytest.raises(ValueError, match=r"no info \['ragged'\] of one shape"):
        make(find_info=True, info_keys=["ragged"])
