from functools import partial
from itertools import pairwise

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import alfcore
from alfcore import AlgStep, StepType, nest, testing
from alfcore.algorithms import DQN, PPO, SAC
from alfcore.cli import main
from alfcore.environments.tensor.simulator import TensorSimulator
from alfcore.training import Collector
from alfcore.training.acting import collector as collecting
from examples.simulator import Reach
from tests.pretend_gpu import pretend_gpu
from tests.toys import assert_close, assert_same_weights, build, small, small_ppo, stop_at

pytestmark = pytest.mark.filterwarnings("ignore:The (simulator gives no|actor reads)")
train = partial(alfcore.train, compile=False, progress=False)


class Clock:
    """Shows 10 * episode + age, and pays the age plus the action. It reuses all its buffers."""

    is_vector_env = True
    single_observation_space = spaces.Box(0, np.inf, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, lengths=(2, 3), terminates=(True, False), final=None):
        self.num_envs, self.final, self.transitions = len(lengths), final, []
        self.lengths, self.terminates = torch.tensor(lengths), torch.tensor(terminates)
        self.shown, self.reward = torch.zeros(self.num_envs, 1), torch.zeros(self.num_envs)

    def reset(self, *, seed=None, options=None):
        return self.shown.zero_(), {}

    def step(self, action):
        before = self.shown[:, 0].tolist()
        age = self.shown.add_(1)[:, 0] % 10
        ended, extras = age == self.lengths, {"log": {"age": age.mean(), "one": 1}}
        self.reward[:] = age + action
        self.transitions.append(
            list(zip(before, action.tolist(), self.reward.tolist(), strict=True))
        )
        if self.final and ended.any():
            extras[self.final] = self.shown.clone()
        self.shown[:, 0] += ended * (10 - age)
        action.fill_(7)
        return self.shown, self.reward, ended & self.terminates, ended & ~self.terminates, extras


class AsEnv(Clock, gymnasium.Env):
    observation_space, action_space = spaces.Box(0, np.inf, (2, 1)), spaces.MultiDiscrete([2, 2])


class AsVector(Clock, VectorEnv):
    is_vector_env, metadata = None, {"autoreset_mode": AutoresetMode.SAME_STEP}


class AsManiSkill(Clock, VectorEnv):
    is_vector_env, auto_reset = None, True


class ValuesWhatItSees(PPO):
    """It always chooses 0, and its value is the observation."""

    def estimate(self, time_step, state):
        estimates, state = super().estimate(time_step, state)
        return estimates._replace(value=time_step.observation[..., 0]), state

    def rollout_step(self, time_step, state):
        action, state, info = super().rollout_step(time_step, state)
        return AlgStep(0 * action, state, info)


def transitions(experience):
    """For each column, its valid (observation, action, reward)."""
    steps, valid = experience.time_step, experience.valid[:-1]
    fields = steps.observation[:-1, :, 0], experience.action[:-1], steps.reward[1:]
    table = torch.stack(fields, -1)
    return [list(map(tuple, table[:, b][valid[:, b]].tolist())) for b in range(valid.shape[1])]


@pytest.mark.parametrize(
    "make",
    [Clock, AsEnv, AsVector, AsManiSkill, lambda: gymnasium.wrappers.OrderEnforcing(AsEnv())],
)
def test_each_guise_is_recognised_and_obeys_the_time_convention(make):
    assert isinstance(alfcore.make_env(make()), TensorSimulator)
    testing.check_environment(make, steps=12)


@pytest.mark.parametrize(
    ("final", "at_the_limit"), [("final_obs", 3), ("final_observation", 3), (None, 2)]
)
def test_targets_at_terminations_and_time_limits_are_those_on_paper(final, at_the_limit):
    env = alfcore.make_env(Clock(final=final))
    options = {"gamma": 0.5, "gae_lambda": 0, "normalize_rewards": False, "share_features": True}
    agent = build(ValuesWhatItSees, env, **options)
    experience = agent.preprocess_experience(Collector(agent, env).collect(6))
    targets, valid = experience.extras.value.T, experience.valid.T
    # Row 0 sees 0, 1 and terminates; then 10, 11 and terminates. Its rewards are 1 and 2.
    assert targets[0][valid[0]].tolist() == [1 + 0.5 * 1, 2, 1 + 0.5 * 11, 2]
    # Row 1 sees 0, 1, 2 and is cut off at 3; then it sees 10, and waits on 11.
    assert targets[1][valid[1]].tolist() == [1.5, 2 + 0.5 * 2, 3 + 0.5 * at_the_limit, 6.5]


@pytest.mark.parametrize("kind", [PPO, DQN])
@pytest.mark.parametrize("length", [1, 2, 7])
def test_each_transition_is_collected_once_and_in_order(kind, length, monkeypatch):
    monkeypatch.setattr(collecting, "REPLAY_SLACK", 4)
    simulator = Clock((1, 2, 5, 9), (True, False, True, False), "final_obs")
    collector = Collector(build(kind, env := alfcore.make_env(simulator)), env)
    rollouts, episodes = [], []
    while len(simulator.transitions) < 60:
        rollouts.append(collector.collect(length))
        episodes += collector.episodes
    assert {rollout.valid.shape for rollout in rollouts} == {(length + 1, 4)}
    for row, real in enumerate(zip(*simulator.transitions, strict=True)):
        seen = [each for rollout in rollouts for each in transitions(rollout)[row]]
        assert seen == list(real[: len(seen)])
        assert len(real) - len(seen) <= (4 if kind is DQN else length == 1)
        size = int(simulator.lengths[row])
        returns = [sum(t[2] for t in real[i - size : i]) for i in range(size, len(real) + 1, size)]
        assert [(e.total_reward, e.length) for e in episodes if e.row == row] == [
            (total, size) for total in returns
        ]
    for one, following in pairwise(rollouts):
        assert_close(nest.index(one.time_step, -1), nest.index(following.time_step, 0))


def test_with_memory_training_sees_the_policy_that_acted():
    env = alfcore.make_env(Clock((2, 3, 7), (True, False, True)))
    collector = Collector(agent := build(PPO, env, memory="lstm"), env)
    for _ in range(4):
        experience = collector.collect(9)
        again, _ = agent.estimate(experience.time_step, nest.index(experience.state, 0))
        counts = experience.valid | experience.valid.roll(1, 0)
        assert_close(again.value[counts], experience.rollout_info.value[counts], 1e-6)


def test_evaluating_and_recording_see_whole_episodes():
    env = alfcore.make_env(Clock(final="final_obs"))
    agent = build(ValuesWhatItSees, env, share_features=True)
    result = alfcore.evaluate(agent, env, 4, explore=True)
    assert (result.lengths, result.returns) == ([2, 3, 2, 3], [3, 6, 3, 6])
    seen = [episode.observations[:, 0].tolist() for episode in alfcore.record(agent, env, 4)]
    assert seen == [[0, 1, 2], [0, 1, 2, 3], [10, 11, 12], [10, 11, 12, 13]]


def test_a_row_that_is_left_on_last_starts_with_an_idle_step():
    env = alfcore.make_env(simulator := Clock((2,), (True,)))
    env.reset()
    steps = [env.step(torch.ones(1, dtype=torch.int64)) for _ in range(4)]
    assert [int(step.step_type) for step in steps] == [1, 2, StepType.FIRST, 2]
    assert [action for [(_, action, _)] in simulator.transitions] == [1, 1, 0, 1]


def test_logs_become_metrics_and_what_is_missing_is_said_once():
    env = alfcore.make_env(Clock((2, 2), (False, False)))
    with pytest.warns(UserWarning, match="no final observation") as caught:
        run = train(small_ppo(env, unroll_length=6), env, 24)
    assert len([one for one in caught if "final" in str(one.message)]) == 1
    assert (run.metrics["env/age"], run.metrics["env/one"]) == (1.5, 1)
    with pytest.warns(UserWarning, match=r'critic_only=\["critic"\]'):
        train(small_ppo(env := alfcore.make_env(Reach(4))), env, 8)


class Broken(Clock):
    def __init__(self, change):
        super().__init__(final="final_obs")
        self.change = change

    def step(self, action):
        return self.change(*super().step(action))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, *rest: (o / torch.tensor([[1], [0]]), *rest), "1: observation holds inf"),
        (lambda o, r, *rest: (o, r * np.nan, *rest), "0: reward holds nan"),
        (lambda o, *rest: (o.numpy(), *rest), "observation must be a tensor"),
        (lambda o, r, *rest: (o, r[:1], *rest), r"reward has shape \(1,\), but expected \(2,\)"),
        (lambda o, r, t, u, e: (o, r, t, u, {"final_obs": o * np.nan}), "1: observation holds nan"),
    ],
)
def test_a_fault_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        train(small_ppo(env := alfcore.make_env(Broken(change))), env, 16)


def test_what_cannot_work_is_refused():
    class NeverResets(AsEnv):
        is_vector_env = False

    with pytest.raises(ValueError, match="set is_vector_env = True"):
        alfcore.make_env(NeverResets)
    with pytest.raises(ValueError, match="ends its own episodes"):
        alfcore.make_env(AsEnv, max_episode_steps=5)
    with pytest.raises(ValueError, match="a batch of 2"):
        alfcore.make_env(AsEnv(), 3)
    with pytest.raises(ValueError, match="eval_shares_env=True"):
        train(small_ppo(env := alfcore.make_env(Clock())), env, 16, eval_every=8)


class Saved(Reach):
    single_action_space = spaces.Box(-1, 1, (2,))

    def state_dict(self):
        return self.position.clone(), self.age.clone()

    def load_state_dict(self, state):
        self.position[:], self.age[:] = state


@pytest.mark.parametrize("make", [small_ppo, partial(small, SAC)])
def test_a_simulator_with_a_state_dict_resumes_exactly(make, tmp_path):
    def run(**options):
        env = alfcore.make_env(Saved, 4, seed=0, env_kwargs={"time_limit": 9})
        return train(make(env), env, 400, log_every=1, **options)

    run(run_dir=tmp_path, callbacks=[stop_at(250)])
    with pytest.warns(UserWarning, match="run.callbacks"):
        assert_same_weights(run(run_dir=tmp_path, resume="auto"), run())


def test_the_command_sizes_trains_and_evaluates_one(tmp_path, capsys):
    flags = f"--num-envs 4 --steps 64 --unroll-length 16 --critic-only critic --run-dir {tmp_path}"
    assert main(f"train ppo examples.simulator:Reach {flags}".split()) == 0
    assert main(f"eval {tmp_path} --allow-import".split()) == 0
    trained, loaded = capsys.readouterr().out.splitlines()[::-1][:2]
    assert trained == loaded
    assert alfcore.load_policy(tmp_path)({"policy": [0, 1]}).shape == (2,)


def test_observations_stay_on_their_device():
    with pretend_gpu() as device:
        env = alfcore.make_env(Reach(4, time_limit=3, device=device))
        agent = small_ppo(env, critic_only=["critic"]).to(device)
        experience = Collector(agent, env).collect(8)
        assert {leaf.device.type for leaf in nest.flatten(experience.time_step)} == {"meta"}


def test_ppo_learns_to_reach():
    env = alfcore.make_env(Reach(64, final_obs=False), seed=0)
    agent = build(PPO, env, critic_only=["critic"], unroll_length=32, batch_size=512, epochs=4)
    assert alfcore.evaluate(agent, env, 64).metrics["success"] < 0.2
    train(agent, env, 24_000)
    assert alfcore.evaluate(agent, env, 64).metrics["success"] > 0.8


@pytest.mark.parametrize(
    ("rows", "given", "length"), [(8, None, 128), (1024, None, 24), (1024, 30, 30)]
)
def test_many_rows_get_a_short_unroll_by_default(rows, given, length):
    env = alfcore.make_env(Clock([200] * rows, [True] * rows))
    agent = build(PPO, env, unroll_length=given, epochs=1, batch_size=8192)
    assert train(agent, env, 1).steps == rows * length


def test_a_mode_in_the_metadata_that_all_environments_share_is_not_its_own(monkeypatch):
    """Building a vector environment puts one there, in Gymnasium 1.1."""
    monkeypatch.setitem(gymnasium.Env.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    assert isinstance(alfcore.make_env(AsEnv()), TensorSimulator)
