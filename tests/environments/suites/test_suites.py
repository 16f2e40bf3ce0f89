"""DeepMind Control, Atari, Gymnasium-Robotics and EnvPool, against the packages themselves."""

import sys

import ale_py
import envpool
import gymnasium
import numpy as np
import pytest
import torch

import alfcore
from alfcore import make_env, nest, testing
from alfcore.algorithms import A2C, DQN
from alfcore.specs import sample_from_spec
from alfcore.storage import files
from alfcore.training.saving.references import NeedsCodeError
from tests.toys import assert_close

FETCH = "gymnasium_robotics:FetchReach-v4"


def random_actions(env, count):
    return [sample_from_spec(env.action_spec(), env.batch_size) for _ in range(count)]


def first_episode(env, action):
    """The steps of the first row after FIRST, under one action."""
    env.reset()
    steps = [env.step(action)]
    while not steps[-1].is_last()[0]:
        steps.append(env.step(action))
    return nest.index(nest.stack(steps), (slice(None), 0))


def test_dm_control_gives_what_its_own_interface_does():
    env = make_env("shimmy:dm_control/cartpole-swingup-v0", seed=3, action_repeat=8)
    steps = first_episode(env, torch.tensor([[0.5]]))
    own = sys.modules["dm_control.suite"].load("cartpole", "swingup", {"random": 3})
    own.reset()
    theirs = [own.step([0.5]) for _ in range(1000)]
    rewards = np.reshape([step.reward for step in theirs], (125, 8)).sum(1)
    assert steps.reward.numpy() == pytest.approx(rewards, rel=1e-6)
    position = theirs[-1].observation["position"]
    assert steps.observation["position"][-1].numpy() == pytest.approx(position, rel=1e-6)
    assert steps.discount.min() == 1  # its episodes end by time alone


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("shimmy:dm_control/reacher-easy-v0", {}),  # whose target is a part of the model
        ("shimmy:dm_control/cheetah-run-v0", {"action_repeat": 2, "workers": 1}),
        (FETCH, {}),
        ("ALE/Breakout-v5", {"preset": "atari"}),
    ],
)
def test_a_saved_episode_goes_on_exactly_in_another_copy(name, options):
    env = make_env(name, seed=0, max_episode_steps=20, **options)
    with env, env.remake(seed=1) as other:
        env.reset(), other.reset()
        *_, last = map(env.step, random_actions(env, 50))
        other.load_state_dict(files.loads(files.dumps(env.state_dict())))
        other.continue_from(last)
        actions = random_actions(env, 50)
        assert_close(list(map(other.step, actions)), list(map(env.step, actions)), 0)


def test_the_atari_preset_clips_rewards_and_reports_the_score_of_the_plain_game():
    kwargs, fire = {"repeat_action_probability": 0.0}, 1
    env = make_env("ALE/SpaceInvaders-v5", seed=0, preset="atari", env_kwargs=kwargs)
    env.reset()
    [frames] = env.call("_get_info")
    env.seed(0)
    steps = first_episode(env, torch.tensor([fire]))

    game = gymnasium.make("ALE/SpaceInvaders-v5", frameskip=1, obs_type="ram", **kwargs)
    game.reset(seed=0)
    for _ in range(frames["episode_frame_number"]):
        game.step(ale_py.Action.NOOP.value)
    points = []
    while not game.unwrapped.ale.game_over():
        points.append(game.step(fire)[1])

    assert 1 <= frames["episode_frame_number"] <= 30
    assert steps.observation.shape == (-(-len(points) // 4), 4, 84, 84)
    assert torch.equal(steps.observation[1:, :3], steps.observation[:-1, 1:])
    assert env.unwrapped_return(0) == sum(points) > 100
    assert steps.reward.sum() == np.count_nonzero(points)


def test_envpools_atari_preset_reports_the_score_of_an_unclipped_pool():
    env = make_env("envpool/SpaceInvaders-v5", seed=0, preset="atari")
    options = {"repeat_action_probability": 0.25, "use_fire_reset": False}
    pool = envpool.make_gymnasium("SpaceInvaders-v5", seed=0, **options)
    env.reset()
    for _ in range(2):  # the second game's score starts from 0
        points, rewards = [], []
        while not (step := env.step(torch.tensor([1]))).is_last():
            rewards.append(step.reward.item())
        pool.reset()
        while not (result := pool.step(np.array([1])))[2][0]:
            points.append(result[1][0])
        assert env.unwrapped_return(0) == sum(points) + result[1][0] > 100
        assert rewards == np.sign(points).tolist()
        assert env.step(torch.tensor([1])).is_first()


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "envpool/Pong-v5"])
def test_the_replay_stores_each_frame_of_the_preset_once(name):
    def ring(**options):
        env = make_env(name, seed=0, preset="atari", max_episode_steps=30)
        specs = env.observation_spec(), env.action_spec()
        agent = DQN(*specs, replay_size=1000, hidden_sizes=[4], **options)
        return alfcore.train(agent, env, 64, progress=False).learner.ring

    shared, whole = ring(), ring(frame_stacks={})
    assert shared.nbytes < 1.5 * 1000 * 84 * 84 < 4 * 1000 * 84 * 84 < whole.nbytes
    random = np.random.default_rng
    samplers = [alfcore.data.Sampler(each) for each in (shared, whole)]
    assert_close(*(each.read(each.draw(64, random(0))).time_step for each in samplers), 0)


def test_a_pool_follows_gymnasiums_pendulum_and_restarts_after_a_time_limit():
    env = make_env("envpool/Pendulum-v1", 2, seed=0, max_episode_steps=3)
    own = gymnasium.make("Pendulum-v1").unwrapped
    cosine, sine, speed = env.reset().observation[1].double().numpy()
    own.state = np.array([np.arctan2(sine, cosine), speed])
    for _ in range(3):
        step, theirs = env.step(torch.ones(2, 1)), own.step(np.ones(1))
        assert step.observation[1].numpy() == pytest.approx(theirs[0], abs=1e-5)
        assert step.reward[1].item() == pytest.approx(theirs[1], abs=1e-5)
    assert (step.is_last().tolist(), step.discount.tolist()) == ([True] * 2, [1, 1])
    assert env.step(torch.ones(2, 1)).is_first().all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", ["CartPole-v1", "CheetahRun-v1"])
def test_a_pool_can_be_seeded_again_and_keeps_to_its_specs(task):
    testing.check_environment(f"envpool/{task}", steps=30, num_envs=2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("envpool/CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("envpool/CartPole-v1", {"action_repeat": 2}, "takes no workers, wrappers"),
        ("envpool/CartPole-v1", {"env_kwargs": {"seed": 1}}, "make_env sets EnvPool's seed"),
        ("envpool/CartPole-v1", {"env_kwargs": {"gravity": 1}}, "gravity"),
        ("envpool/CartPole-v1", {"preset": "atari"}, "needs an Atari game"),
        ("CartPole-v1", {"preset": "atari"}, "needs an id such as"),
        ("ALE/Pong-v5", {"preset": "atari", "action_repeat": 2}, "Drop action_repeat"),
    ],
)
def test_what_a_suite_cannot_do_is_refused(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_env(name, **options)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("shimmy:dm_control/cartpole-swingup-v0", "shimmy", "dm-control"),
        ("ale_py:ALE/Pong-v5", "ale_py", "atari"),
        (FETCH, "gymnasium_robotics", "robotics"),
        ("envpool/CartPole-v1", "envpool", "envpool"),
    ],
)
def test_a_missing_package_names_its_extra(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"alfcore\[{extra}\]"):
        make_env(name)


@pytest.mark.parametrize(
    "name",
    ["gymnasium_robotics:register_robotics_envs", "shimmy:GymV26Environment-v0", "ale_py.env:os"],
)
def test_a_saved_run_may_name_a_suites_ids_but_nothing_else_of_it(name, tmp_path):
    env = make_env("CartPole-v1")
    agent = A2C(env.observation_spec(), env.action_spec(), unroll_length=4)
    alfcore.train(agent, env, 4, run_dir=tmp_path, progress=False)
    saved = alfcore.load_run(tmp_path)
    saved.config["environment"]["env"] = name
    with pytest.raises(NeedsCodeError):
        saved.env()
