import json
import shutil
from functools import partial

import pytest
import torch

import alfcore
from alfcore import AlgStep, LossInfo, nest
from alfcore.algorithms import (
    BC,
    DQN,
    GAIL,
    IQL,
    MCTS,
    PPO,
    SAC,
    VAE,
    Agent,
    MonteCarloQ,
    MuZero,
    NeedsDataError,
)
from alfcore.cli import main
from alfcore.data import Dataset
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.training import ResumeWarning, annotate
from alfcore.training.saving.references import NeedsCodeError
from tests.toys import (
    Adder,
    Counter,
    assert_same_weights,
    build,
    counting,
    small,
    small_ppo,
    stop_at,
)

QUIET = {"progress": False, "compile": False}


def pole():
    return alfcore.make_env("CartPole-v1", 2, seed=0)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return alfcore.record(
        small_ppo(pole()), pole(), 6, tmp_path_factory.mktemp("data"), explore=True
    )


def test_recording_keeps_the_episodes_that_evaluation_counts():
    makers = [partial(Counter, 1), partial(Counter, 3, terminated=False, truncated=True)]
    env = alfcore.make_env(lambda: makers.pop(0)(), 2)
    rows = []
    data = alfcore.record(small_ppo(env), env, 3, on_episode=rows.append)
    assert rows == [0, 0, 1]
    assert [e.observations[:, 0].tolist() for e in data] == [[0, 1], [0, 1], [0, 1, 2, 3]]
    assert [(e.terminations[-1], e.truncations[-1]) for e in data] == [(1, 0), (1, 0), (0, 1)]
    endless = alfcore.make_env(partial(Counter, 99, info=lambda n: {"n": n}), info_keys=["n"])
    with pytest.warns(UserWarning, match="had not ended"):
        [cut] = alfcore.record(small_ppo(endless), endless, 1, max_episode_steps=2)
    assert (cut.truncations.tolist(), cut.infos["n"].tolist()) == ([False, True], [0, 1, 2])


class Watching(DQN):
    def train_step(self, experience, state):
        share, info = experience.is_recorded().float(), super().train_step(experience, state).info
        return AlgStep(info=LossInfo(info.losses, {"recorded": share}, info.priority))


@pytest.mark.parametrize(("share", "expected"), [(None, 0.5), (0.25, 0.25), (0, 0)])
def test_data_alone_and_then_mixed_with_the_agents_own_steps(data, share, expected):
    env = alfcore.make_env("CartPole-v1", 2, seed=0, info_keys=["absent"])
    agent, collected = small(Watching, env, data_share=share, updates_per_step=0.5), []
    options = {"log_every": 1, "callbacks": [lambda run: collected.append(run.collector.steps)]}
    run = alfcore.train(agent, env, 80, data=data, offline_steps=24, **QUIET | options)
    shares = [record["train/recorded"] for record in run.history]
    assert shares == pytest.approx([1] * 3 + [expected] * (len(shares) - 3))
    assert [record["updates"] for record in run.history[:3]] == [4, 8, 12]
    assert collected[2] == 0 < collected[-1] == run.steps - 24


def test_with_memory_the_data_still_carries_its_share_of_the_weight():
    class Weighing(DQN):
        def train_step(self, experience, state):
            step, weight = super().train_step(experience, state), experience.weight
            metrics = {"recorded": experience.is_recorded() * weight, "v": experience.extras["v"]}
            return step._replace(info=LossInfo(step.info.losses, metrics))

    env = alfcore.make_env(partial(Counter, 3), 2)
    data = alfcore.record(small_ppo(env), env, 4).annotate("v", lambda e: e.time_step.discount)
    agent = small(Weighing, env, memory="gru", sequence_length=16, batch_size=256)
    metrics = alfcore.train(agent, env, 100, data=data, **QUIET).metrics
    assert metrics["train/v"] < 0.25 < 0.48 < metrics["train/recorded"] < 0.52


def test_a_game_is_recorded_with_the_movers_rewards_and_only_fits_those_who_know_that():
    env = alfcore.make_env("alfcore/TicTacToe", 4, seed=0)
    agent = build(MCTS, env, model="alfcore/TicTacToe", simulations=2, playout_steps=0)
    data = alfcore.record(agent, env, 12, opponent="random")
    assert set(data.returns) - {0} == {1}
    with pytest.raises(ValueError, match="game for two, but DQN"):
        alfcore.train(build(DQN, env), data=data, steps=1)
    bare = [episode._replace(infos=None) for episode in data]
    bare = Dataset.from_episodes(bare, data.observation_spec, data.action_spec)
    with pytest.raises(ValueError, match="must name the 'player'"):
        alfcore.train(build(MuZero, env), env, 1, data=bare)


def test_offline_normalisers_start_from_the_data(data):
    agent = BC(data.observation_spec, data.action_spec, hidden_sizes=[8])
    alfcore.train(agent, data=data, steps=100, **QUIET)
    seen = torch.cat([torch.tensor(episode.observations[:-1]) for episode in data])
    torch.testing.assert_close(agent.normalizer.leaves[0].mean, seen.mean(0))


SMALL = {"hidden_sizes": [8], "batch_size": 32, "unroll_length": 8}
CASES = {
    "bc without an env": (partial(build, BC, memory="gru", memory_size=8, **SMALL), None, 60),
    "priorities, offline": (partial(small, IQL, priorities="rank"), 100, 60),
    "priorities, online": (partial(small, IQL, priorities="proportional"), 40, 100),
    "stopped before going online": (partial(small, IQL), 80, 40),
    "whole episodes": (partial(build, MonteCarloQ, warmup_steps=20, **SMALL), 0, 100),
    "gail": (partial(build, Agent, reward=GAIL, controller=partial(PPO, **SMALL)), 0, 100),
    "a representation": (
        partial(build, Agent, representation=VAE, controller=partial(IQL, **SMALL)),
        80,
        60,
    ),
    "muzero": (partial(small, MuZero, simulations=2, updates_per_step=0.1), 40, 100),
}


@pytest.mark.parametrize("name", CASES)
def test_a_resumed_run_on_data_is_the_same_run(name, data, tmp_path):
    make, offline_steps, stop = CASES[name]

    def train(**options):
        env = None if offline_steps is None else pole()
        if env:
            env.reset()  # so it is not as one that is built anew
        options |= {"data": data.path, "offline_steps": offline_steps, "log_every": 1} | QUIET
        return alfcore.train(make(pole()), env, 160, **options)

    whole = train()
    assert train(run_dir=tmp_path, callbacks=[stop_at(stop)]).steps < 160
    with pytest.warns(ResumeWarning) as caught:
        resumed = alfcore.resume(tmp_path)
    assert [str(one.message).count("\n-") for one in caught] == [1]  # the callback is gone
    assert resumed.learner.updates == whole.learner.updates > 3
    assert_same_weights(resumed, whole)


def test_resuming_notices_other_data_but_not_moved_data(data, tmp_path):
    def started(run_dir, data):
        alfcore.train(
            small(IQL, pole(), learning_rate=0.01), data=data, steps=8, run_dir=run_dir, **QUIET
        )
        return run_dir

    run_dir = started(tmp_path / "a", data.select(slice(None)))
    with pytest.raises(NeedsCodeError, match="data=data"):
        alfcore.resume(run_dir, 16)
    for steps, given, changes in [
        (16, shutil.copytree(data.path, tmp_path / "moved"), 0),
        (24, data.shard(0, 2), 1),
    ]:
        with pytest.warns(ResumeWarning) as caught:
            alfcore.resume(run_dir, steps, data=given)
        assert str(caught[0].message).count("- data was Dataset of 6 episodes") == changes


def test_the_stored_state_is_the_one_going_into_a_step_and_resets_with_each_episode():
    specs = TensorSpec(()), BoundedTensorSpec((), torch.int64, 1, 20)
    data = Dataset.from_episodes([counting(1, 3), counting(10, 2)], *specs)
    agent = BC(*specs, memory=Adder, hidden_sizes=[], normalize_observations=False, burn_in=0)
    marked = annotate(data, agent, "state")
    [batch] = marked.batches(5, shuffle=False)
    assert batch.state[0, :, 0].tolist() == [0, 1, 1 + 2, 0, 10]
    assert alfcore.train(agent, data=marked, steps=1, **QUIET).learner.updates
    with pytest.raises(ValueError, match="annotated with states that do not fit BC"):
        alfcore.train(BC(*specs, memory="lstm"), data=marked, steps=1, **QUIET)


def test_values_are_annotated(data):
    agent = small(SAC, pole())
    batch = annotate(data, agent, "value").sample(5, seed=0)
    expected = agent.value(nest.index(batch.time_step, 0), agent.initial_state(5))
    torch.testing.assert_close(batch.extras["value"][0], expected)


def test_what_cannot_work_is_refused(data):
    gail, swing = build(Agent, pole(), reward=GAIL), alfcore.make_env("Pendulum-v1")
    for error, message, agent, env, options in [
        (NeedsDataError, "Give a dataset", build(BC, pole()), pole(), {}),
        (NeedsDataError, "Give a dataset", gail, pole(), {}),
        (ValueError, "cannot learn from data alone", gail, None, {"data": data}),
        (ValueError, "would ignore the data", small_ppo(pole()), pole(), {"data": data}),
        (ValueError, "dataset's observation is not", build(BC, swing), swing, {"data": data}),
        (ValueError, "needs an env", small_ppo(pole()), None, {}),
        (
            ValueError,
            "after offline_steps need an env",
            gail,
            None,
            {"data": data, "offline_steps": 5},
        ),
        (FileNotFoundError, "no dataset in 'nowhere'", gail, pole(), {"data": "nowhere"}),
    ]:
        with pytest.raises(error, match=message):
            alfcore.train(agent, env, 10, **options)


def test_the_command_records_and_learns_from_that(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for command in [
        "train sac Pendulum-v1 --steps 10 --eval-episodes 1 --run-dir runs/a",
        "record runs/a --episodes 2 --out data/expert",
        "train bc --data data/expert --steps 10 --run-dir runs/bc",
        "resume runs/bc --steps 100",
        "train iql Pendulum-v1 --data data/expert --steps 200 --offline-steps 64 --batch-size 8",
        "train gail Pendulum-v1 --data data/expert --steps 10 --run-dir runs/gail --no-use-action",
        "train airl Pendulum-v1 --data data/expert --steps 10 --controller a2c --memory gru",
        "eval runs/gail --episodes 1",
        "eval runs/a --episodes 2 --json",
    ]:
        capsys.readouterr()
        assert main(command.split()) == 0, command
    returns = json.loads(capsys.readouterr().out)["returns"]
    assert Dataset.load("data/expert").returns.tolist() == pytest.approx(returns)
    assert alfcore.load_run("runs/gail").algorithm().parts.reward.use_action is False
    shutil.rmtree("data")
    assert main(["eval", "runs/bc", "--env", "Pendulum-v1", "--episodes", "1"]) == 0
    for command, message in [("eval runs/bc", "with --env"), ("train bc", "a dataset with --data")]:
        assert main(command.split()) == 1
        assert message in capsys.readouterr().err
