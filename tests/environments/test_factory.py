import pytest
import torch
from gymnasium import error, spaces

from alfcore import make_env, nest
from alfcore.environments import AlfGymWrapper, RandomAlfEnvironment
from alfcore.specs import BoundedTensorSpec, TensorSpec, sample_from_spec, validate
from tests.toys import Counter, Echo, assert_close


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
