import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import alfcore
from alfcore import nest
from alfcore.environments import CartPole, FunctionalEnvironment, Pendulum, Transition, to_gymnasium
from alfcore.specs import BoundedTensorSpec, TensorSpec, sample_from_spec
from examples.cue_task import CueTask
from tests.toys import assert_close, trained


@pytest.mark.parametrize("kind", [CartPole, Pendulum])
def test_each_step_is_gymnasiums(kind):
    rules, twin = kind(), gymnasium.make(kind.twin)
    assert alfcore.make_env(rules).time_step_spec() == alfcore.make_env(twin).time_step_spec()
    assert rules.max_episode_steps == twin.spec.max_episode_steps
    twin.action_space.seed(0)
    starts, endings = [twin.reset(seed=0)[0]], 0
    for _ in range(1500):
        state = torch.tensor(twin.unwrapped.state, dtype=torch.float32)[None]
        action = twin.action_space.sample()
        ours = rules.step(state, torch.tensor(action)[None])
        observation, reward, terminated, truncated, _ = twin.step(action)
        assert rules.observe(ours.state)[0].numpy() == pytest.approx(observation, abs=2e-5)
        assert (float(ours.reward), bool(ours.terminated)) == pytest.approx(
            (reward, terminated), abs=1e-4
        )
        if terminated or truncated:
            twin.reset()
            endings += 1
    assert endings > 5
    starts = np.array([twin.reset()[0] for _ in range(2000)])
    own = rules.observe(rules.reset(2000))
    assert own.std(0).numpy() == pytest.approx(starts.std(0), rel=0.06)
    assert_close(rules.observe(rules.state_from(own)), own, 1e-5)


class Walk(FunctionalEnvironment):
    """Adds its actions up, and terminates at 2."""

    observation_spec, action_spec = TensorSpec(()), BoundedTensorSpec((), torch.float32, 0.25, 1)
    env_info_spec = {"is_success": TensorSpec(())}  # noqa: RUF012

    def reset(self, batch_size):
        return torch.zeros(batch_size)

    def step(self, state, action):
        return Transition(state + action, 10 * action, state + action >= 2)

    def env_info(self, state):
        return {"is_success": (state >= 2).float()}


def test_rows_terminate_truncate_and_restart_on_their_own():
    env = alfcore.make_env(Walk, 2, max_episode_steps=3)
    steps = nest.stack([env.reset(), *(env.step(torch.tensor([5, 0.5])) for _ in range(4))])
    assert steps.step_type.T.tolist() == [[0, 1, 2, 0, 1], [0, 1, 1, 2, 0]]
    assert steps.observation.T.tolist() == [[0, 1, 2, 0, 1], [0, 0.5, 1, 1.5, 0]]
    assert steps.reward.T.tolist() == [[0, 10, 10, 0, 10], [0, 5, 5, 5, 0]]
    assert steps.discount.T.tolist() == [[1, 1, 0, 1, 1], [1] * 5]
    assert steps.prev_action[:, 0].tolist() == [0.25, 1, 1, 0.25, 1]
    assert trained(Walk).metrics["episode/success"] == 1


def test_its_noise_is_its_own():
    def play():
        env = alfcore.make_env("alfcore/CartPole", 3, seed=1)
        return [env.step(torch.ones(3, dtype=torch.int64)) for _ in range(40)]

    before, steps = torch.get_rng_state(), play()
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(3)
    assert_close(play(), steps)
    assert len(steps[0].observation.unique()) == 12


def test_its_buffers_are_part_of_its_state():
    env, other = (alfcore.make_env(Walk) for _ in range(2))
    for one, goal in [(env, 3.0), (other, 0.0)]:
        one.rules.register_buffer("goal", torch.tensor(goal))
        one.reset()
    other.load_state_dict(env.state_dict())
    assert other.rules.goal == 3


class Exploding(Walk):
    def step(self, state, action):
        return Transition(state / torch.tensor([1, 0]), action, state > 9)


class Unbatched(Walk):
    def step(self, state, action):
        return Transition(state, action[:, None], state > 9)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Exploding, {}, "Environment 1: observation holds nan"),
        (Unbatched, {}, r"reward of shape \(2, 1\)"),
        ("alfcore/Cartpole", {}, "Did you mean 'alfcore/CartPole'"),
        (Walk, {"drop": ["x"]}, "drop is for Gymnasium"),
        (Walk, {"workers": 1}, "takes no workers"),
    ],
)
def test_faults_are_named(source, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        trained(source, env_options=options)


@pytest.mark.parametrize("source", ["alfcore/CartPole", "alfcore/Pendulum", Walk, "Blackjack-v1"])
def test_handed_back_it_passes_gymnasiums_checker(source):
    with warnings.catch_warnings(action="ignore"):
        check_env(to_gymnasium(alfcore.make_env(source)), skip_render_check=True)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("source", ["alfcore/Pendulum", CueTask])
def test_handed_back_and_wrapped_again_it_is_the_same(source, size):
    env, inner = (alfcore.make_env(source, size, seed=0, max_episode_steps=9) for _ in range(2))
    again = alfcore.make_env(to_gymnasium(inner), seed=0)
    for _ in range(25):
        action = sample_from_spec(env.action_spec(), size)
        if source is CueTask:
            action["door"] = env.current_time_step().observation["action_mask"]["door"].argmax(-1)
            again.current_time_step()
        assert_close(again.step(action), env.step(action))
