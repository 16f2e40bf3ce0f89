"""Several agents in a `Policy`, an evaluation, an export and the command."""

import json
from functools import partial

import gymnasium
import imageio.v3
import numpy as np
import pytest
from mpe2 import simple_spread_v4

import alfcore
from alfcore import cli
from alfcore.algorithms import DQN, MAPPO, QMIX, SAC
from alfcore.networks import MLP
from benchmarks.two_step import TwoStepGame
from tests.on_paper import set_q
from tests.teams import Shifts
from tests.toys import build, small_ppo, trained

HARVEST = ["alfcore/Harvest", "--env-kwargs", "teams=2", "--num-envs", "2"]
BRIEF = ["--steps", "64", "--no-progress", "--eval-episodes", "1"]


def test_a_loaded_policy_plays_pettingzoos_dicts_as_evaluation_does(tmp_path):
    agent = trained(Shifts, partial(small_ppo, memory="gru"), run_dir=tmp_path).algorithm
    steps = []
    alfcore.evaluate(agent, alfcore.make_env(Shifts), 1, seed=5, on_step=steps.append)
    expected = [float(step.prev_action["boss"]) for step in steps if not step.is_first()]

    policy, env, chosen = alfcore.load_policy(tmp_path), Shifts(), []
    observations, infos = env.reset(seed=5)
    while env.agents:
        actions = policy({name: observations[name] for name in env.agents}, info=infos)
        observations, *_, infos = env.step(actions)  # which checks the agents and their masks
        chosen.append(float(actions["boss"][0]))
    assert chosen == pytest.approx(expected, abs=1e-6)


def test_a_policy_names_an_agent_without_a_legal_action():
    policy, (observations, infos) = (
        alfcore.Policy(small_ppo(alfcore.make_env(Shifts))),
        Shifts().reset(),
    )
    with pytest.raises(ValueError, match="'worker_0' has no legal action.*env.agents"):
        policy(observations, info=infos | {"worker_0": {"action_mask": np.zeros(3)}})


def test_a_run_from_a_turn_based_factory_rebuilds_its_environment(tmp_path):
    trained(simple_spread_v4.env, small_ppo, 16, run_dir=tmp_path)
    assert alfcore.load_run(tmp_path, allow_import=True).env().reward_spec().shape == (3,)


def test_a_policy_takes_and_gives_tuples():
    name = "lbforaging:Foraging-5x5-2p-1f-v3"
    policy, env = alfcore.Policy(build(QMIX, alfcore.make_env(name))), gymnasium.make(name)
    assert env.action_space.contains(policy(env.unwrapped.reset(seed=0)[0]))


def walker(env, choice):
    agent = build(DQN, env, hidden_sizes=[], dueling=False)
    set_q(agent.learners["agent"].critic, 0.0, [float(each == choice) for each in range(5)])
    return agent


@pytest.mark.parametrize(
    ("team", "expected"), [("blue", {(0, 0, 2, 2)}), (None, {(0, 0, 2, 2), (2, 2, 0, 0)})]
)
def test_an_opponent_plays_the_other_team(team, expected):
    env = alfcore.make_env("alfcore/Harvest", 1, env_kwargs={"teams": 2})
    actions, rewards = set(), []

    def note(step):
        game = env.current_time_step()
        if not game.is_first():
            action = game.prev_action["agent"][0]
            actions.add(tuple(action.tolist()))
            rewards.append([float(game.reward[0, action == choice].sum()) for choice in (2, 0)])

    sides = {"opponent": walker(env, 0), "team": team}
    result = alfcore.evaluate(walker(env, 2), env, 40, seed=0, on_step=note, **sides)
    ours, theirs = np.sum(rewards, 0) / 40
    assert actions == expected
    assert result.mean_return == pytest.approx(ours)
    assert result.metrics["info/opponent_reward/sum"] == pytest.approx(theirs)
    assert ours > 0


@pytest.mark.slow
def test_the_command_trains_evaluates_plays_and_exports(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run, flags in {"a": ["--self-play"], "b": ["--groups", "teams"]}.items():
        small = ["--unroll-length", "16", "--epochs", "1", "--memory", "gru"]
        assert cli.main(["train", "mappo", *HARVEST, *BRIEF, *small, *flags, "--run-dir", run]) == 0
    assert list(alfcore.load_run("b").algorithm().learners) == ["red", "blue"]
    assert cli.main(["resume", "a", "--steps", "128", "--schedule-steps", "128"]) == 0
    capsys.readouterr()
    assert cli.main(["eval", "a", "--opponent", "b", "--episodes", "2", "--json"]) == 0
    assert "mean_return" in json.loads(capsys.readouterr().out)
    assert cli.main(["play", "a", "--video", "a.gif"]) == 0
    assert imageio.v3.imread("a.gif").shape[1:3] == (224, 224)
    for name in ("policy.pt2", "policy.onnx"):  # an export compares itself with the policy
        assert cli.main(["export", "b", "--out", name]) == 0
        assert (tmp_path / name).stat().st_size


@pytest.mark.parametrize(
    ("source", "steps", "expected"),
    [
        (TwoStepGame, 10**6, QMIX),
        ("alfcore/Harvest", 10**6, MAPPO),
        ("alfcore/Harvest", 10**4, DQN),
        (Shifts, 10**4, SAC),
    ],
)
def test_auto_chooses_for_several_agents(source, steps, expected):
    agent = alfcore.auto(alfcore.make_env(source), steps)
    assert agent.options.get("learner", type(agent)) is expected


def test_auto_takes_agents_with_a_reward_each_for_a_team_if_it_is_told(capsys):
    env = alfcore.make_env("alfcore/Harvest")
    alfcore.auto(env)
    assert "set team_reward" in capsys.readouterr().err
    assert type(alfcore.auto(env, team_reward=True)) is QMIX


def test_random_play_gets_the_two_step_games_mean_payoff():
    result = alfcore.evaluate("random", alfcore.make_env(TwoStepGame, 100), 4000, seed=0)
    assert result.mean_return == pytest.approx((7 + (0 + 1 + 1 + 8) / 4) / 2, abs=0.2)


def test_a_file_for_torch_leaves_the_critics_out(tmp_path):
    agent = build(SAC, alfcore.make_env("Pendulum-v1"), critic_backbone=MLP([512, 512]))
    alfcore.export(agent, tmp_path / "policy.pt2")
    assert (tmp_path / "policy.pt2").stat().st_size < 4 * 512 * 512


def test_the_command_auto_takes_the_options_of_agents_and_resumes(tmp_path):
    words = ["train", "auto", *HARVEST, *BRIEF, "--frozen", "blue", "--run-dir", str(tmp_path)]
    assert cli.main(words) == 0
    assert cli.main([*words, "--resume", "auto"]) == 0
    assert alfcore.load_run(tmp_path).algorithm().trained == ["red"]
