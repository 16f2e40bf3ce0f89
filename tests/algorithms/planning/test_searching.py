from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch

import alfcore
from alfcore import Experience, nest, testing
from alfcore.algorithms import MCTS, PPO, AlphaZero, MuZero, NeedsModelError
from alfcore.algorithms.base.searching import Findings
from alfcore.cli import main
from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.search import Gumbel
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.steps import valid_mask
from alfcore.training import Collector
from benchmarks import games
from tests.toys import Nim, build

TIC_TAC_TOE = "alfcore/TicTacToe"
QUICK = {"batch_size": 32, "learning_rate": 1e-2, "gamma": 0.8, "simulations": 6}
QUICK |= {"hidden_sizes": [32], "updates_per_step": 0.25, "n_step": 2}


class TwoPrizes(FunctionalEnvironment):
    observation_spec = TensorSpec(1)
    action_spec, reward_spec = BoundedTensorSpec((), torch.int64, 0, 1), TensorSpec(2)

    def reset(self, batch_size):
        return torch.zeros(batch_size, 1)

    def step(self, state, action):
        return Transition(state, torch.tensor([[1.0, 0], [0, 5]])[action], action >= 0)


@pytest.mark.parametrize(
    "make",
    [
        partial(
            MCTS, gamma=0.8, simulations=100, candidates=50, selection=Gumbel(50), playout_steps=1
        ),
        partial(AlphaZero, **QUICK, eval_simulations=None),
        partial(MuZero, **QUICK, warmup_steps=100, imagined_steps=2),
    ],
    ids=lambda make: make.func.__name__,
)
def test_it_solves_every_probe(make):
    testing.check_algorithm(make, skip=list(testing.contract.CHECKS), steps=6000)


def test_muzero_remembers_a_cue():
    options = QUICK | {"memory": "gru", "warmup_steps": 100, "imagined_steps": 1, "burn_in": 2}
    testing.check_learns(partial(MuZero, **options, sequence_length=4), testing.MemoryProbe(gap=2))


def test_mcts_agrees_with_minimax():
    agent = build(MCTS, alfcore.make_env(TIC_TAC_TOE), model=TIC_TAC_TOE, simulations=600)
    assert games.optimal_share(agent, every=25) > 0.98


@pytest.mark.parametrize("kind", [AlphaZero, MuZero])
def test_self_play_learns_nim(kind):
    env = alfcore.make_env(Nim, 16, seed=0)
    own = {"model": Nim, "eval_simulations": 1} if kind is AlphaZero else {"imagined_steps": 2}
    agent = build(kind, env, **QUICK | own | {"gamma": 1.0, "warmup_steps": 200})
    alfcore.train(agent, env, 3000, compile=False, progress=False)

    def perfect(steps):
        return (steps.observation["observation"].argmax(1) % 4 - 1).clamp_min(0)

    result = alfcore.evaluate(agent, alfcore.make_env(Nim), 4, opponent=perfect)
    assert result.returns == [1, -1, 1, -1]  # whoever starts can win


def test_the_value_targets_of_a_game_that_the_second_player_wins():
    env = alfcore.make_env(TIC_TAC_TOE)
    agent, targets = build(AlphaZero, env, model=TIC_TAC_TOE, gamma=1, n_step=2), []
    step_type = torch.tensor([[0], [1], [2], [0]], dtype=torch.int32)
    steps = nest.stack([env.reset()] * 4)._replace(
        step_type=step_type,
        reward=torch.tensor([[0.0], [0], [1], [0]]),
        discount=torch.tensor([[1.0], [1], [0], [1]]),
        env_info={"player": torch.tensor([[0], [1], [0], [0]])},
    )
    found = Findings(torch.zeros(4, 1, 9), torch.full((4, 1), 50.0))
    agent.value_head.loss = lambda _, target: targets.append(target)
    agent.train_step(Experience(steps, (), found, valid=valid_mask(step_type)), ())
    assert targets[0].tolist() == [[-1], [1]]


def test_reanalysis_replaces_the_findings_of_its_share_alone():
    env = alfcore.make_env("CartPole-v1", 8, seed=0)
    agent = build(MuZero, env, reanalyze_share=0.25, imagined_steps=2, n_step=3)
    experience = Collector(agent, env).collect(5)
    stale = nest.map_structure(torch.zeros_like, experience.rollout_info)
    with torch.no_grad():
        fresh = agent.preprocess_experience(experience._replace(rollout_info=stale)).rollout_info
    expected = torch.zeros(6, 8)
    expected[:3, ::4] = 1
    torch.testing.assert_close(fresh.policy.sum(-1), expected)


def test_a_loaded_policy_still_searches_and_plays_in_pettingzoo(tmp_path, capsys):
    run = str(tmp_path / "run")
    flags = ["--steps", "64", "--selection", "puct", "--eval-simulations", "300"]
    assert main(["train", "alphazero", TIC_TAC_TOE, *flags, "--run-dir", run]) == 0
    assert "wins" in capsys.readouterr().out
    policy, game = alfcore.load_policy(run), pettingzoo.make("aec", "classic/tictactoe-v3")
    for moves, expected in [([0, 3, 1, 4], 2), ([8, 0, 7], 6), ([2, 0, 4], 6)]:  # win, block, block
        game.reset()
        for move in moves:
            game.step(move)
        assert policy(game.last()[0]) == expected
    with pytest.raises(ValueError, match="Use load_policy"):
        alfcore.training.export(run, tmp_path / "policy.onnx")


def test_an_openspiel_game_trains_resumes_and_is_evaluated_from_the_shell(tmp_path, capsys):
    run, game = (
        str(tmp_path / "run"),
        ["alfcore/OpenSpiel", "--env-kwargs", "name=hex(board_size=3)"],
    )
    flags = ["--simulations", "2", "--eval-simulations", "2", "--selection", "puct"]
    assert main(["train", "alphazero", *game, *flags, "--steps", "100", "--run-dir", run]) == 0
    assert main(["resume", run, "--steps", "200", "--schedule-steps", "200"]) == 0
    capsys.readouterr()
    assert main(["eval", run, "--opponent", "random"]) == 0
    assert "draws 0%" in capsys.readouterr().out  # hex has none


def test_planning_needs_rules_that_fit():
    env = alfcore.make_env("CartPole-v1")
    with pytest.raises(NeedsModelError, match="model="):
        build(AlphaZero, env)
    with pytest.raises(ValueError, match="The model's observation is not"):
        build(MCTS, env, model=TIC_TAC_TOE)
    with pytest.raises(TypeError, match="AlphaZero has no option 'memory'"):
        build(AlphaZero, env, model="alfcore/CartPole", memory="lstm")


def test_an_algorithm_for_one_player_is_refused_a_game_for_two():
    env = alfcore.make_env(TIC_TAC_TOE)
    with pytest.raises(ValueError, match="Use AlphaZero or MuZero"):
        alfcore.train(build(PPO, env), env, 100)


@pytest.mark.parametrize("num_envs", [1, 2, 3])
def test_seats_alternate_and_returns_are_the_algorithms(num_envs):
    """With 3 stones, whoever starts takes them all."""
    make = partial(Nim, 3)
    env = alfcore.make_env(make, num_envs)
    agent = build(MCTS, env, model=make, simulations=20)
    for opponent in (agent, lambda steps: [2] * len(steps.reward)):
        result = alfcore.evaluate(agent, env, 6, opponent=opponent)
        assert sorted(result.returns) == [-1] * 3 + [1] * 3
        assert [result.metrics[name] for name in ("wins", "draws", "losses")] == [0.5, 0, 0.5]


def test_an_opponent_needs_a_game_for_two():
    env = alfcore.make_env("CartPole-v1")
    with pytest.raises(ValueError, match="two players"):
        alfcore.evaluate(build(PPO, env), env, opponent="random")


@pytest.mark.parametrize(("weights", "best"), [(None, 1), ([1, 0], 0)])
def test_a_search_weighs_the_parts_of_a_reward(weights, best):
    agent = build(AlphaZero, alfcore.make_env(TwoPrizes), model=TwoPrizes, reward_weights=weights)
    assert alfcore.Policy(agent)([0.0]) == best


def test_a_users_game_trains_from_the_shell_and_loads_by_name(tmp_path):
    flags = ["--steps", "64", "--simulations", "2", "--run-dir", str(tmp_path)]
    assert main(["train", "alphazero", "tests.toys:Nim", *flags, "--env-kwargs", "stones=5"]) == 0
    policy = alfcore.load_policy(tmp_path, allow_import=True)
    seen = {"observation": np.arange(11) == 3, "action_mask": [1, 1, 1]}
    assert policy(seen | {"planner_state": [1] + [-1] * 9}) == 2
    assert policy.algorithm.actor.encoder.leaves.output_spec.numel == 11
    with pytest.warns(UserWarning, match="still plans with the rules"):
        alfcore.load_run(tmp_path, allow_import=True).env(env_kwargs={"stones": 7})
