import pickle
from functools import partial

import numpy as np
import pettingzoo
import pyspiel
import pytest
import torch

import alfcore
from alfcore import testing
from alfcore.environments import ConnectFour, GameEnvironment, OpenSpiel, TicTacToe
from tests.toys import Nim

GAMES = [(TicTacToe, "tic_tac_toe"), (ConnectFour, "connect_four")]


@pytest.mark.parametrize(("kind", "name"), GAMES)
def test_the_rules_are_openspiels_over_a_thousand_random_games(kind, name):
    rules, random = kind(), np.random.default_rng(0)
    theirs = [pyspiel.load_game(name).new_initial_state() for _ in range(1000)]
    state, outcomes = rules.reset(len(theirs)), set()
    while theirs:
        masks = rules.observe(state)["action_mask"].tolist()
        assert masks == [game.legal_actions_mask() for game in theirs]
        movers = rules.player(state).tolist()
        assert movers == [game.current_player() for game in theirs]
        moves = [random.choice(game.legal_actions()) for game in theirs]
        state, reward, ended = rules.step(state, torch.tensor(moves))
        for game, move in zip(theirs, moves, strict=True):
            game.apply_action(move)
        assert ended.tolist() == [game.is_terminal() for game in theirs]
        assert reward.tolist() == [g.returns()[m] for g, m in zip(theirs, movers, strict=True)]
        outcomes |= {game.returns()[0] for game in theirs if game.is_terminal()}
        state, theirs = state[~ended], [game for game in theirs if not game.is_terminal()]
    assert outcomes == {-1, 0, 1}


@pytest.mark.parametrize(
    ("kind", "name"), [(TicTacToe, "tictactoe-v3"), (ConnectFour, "connect_four-v3")]
)
def test_observations_are_pettingzoos(kind, name):
    rules, random, theirs = (
        kind(),
        np.random.default_rng(0),
        pettingzoo.make("aec", f"classic/{name}"),
    )
    for _ in range(20):
        theirs.reset()
        state, ended = rules.reset(1), False
        while not ended:
            seen = theirs.last()[0]
            for key, leaf in rules.observe(state).items():
                np.testing.assert_array_equal(leaf[0].numpy(), seen[key], strict=True)
            theirs.step(move := int(random.choice(seen["action_mask"].nonzero()[0])))
            state, _, ended = rules.step(state, torch.tensor([move]))


@pytest.mark.parametrize(("kind", "moves"), [(TicTacToe, 1), (ConnectFour, 6)])
def test_an_illegal_move_loses(kind, moves):
    env = alfcore.make_env(kind)
    env.reset()
    steps = [env.step(torch.tensor([0])) for _ in range(moves + 1)]
    assert [step.reward.item() for step in steps] == [0] * moves + [-1]
    assert steps[-1].is_last()


@pytest.mark.parametrize(
    "env", ["alfcore/TicTacToe", "alfcore/ConnectFour", "alfcore/OpenSpiel", GameEnvironment(Nim)]
)
def test_a_game_passes_the_checks_and_names_the_player_from_the_start(env):
    testing.check_environment(env, 50)
    made = alfcore.make_env(env, 2)
    assert made.reset().env_info["player"].tolist() == [0, 0]
    assert made.step(torch.tensor([0, 1])).env_info["player"].tolist() == [1, 1]


def test_a_board_is_drawn_in_the_same_colours_whoever_is_to_move():
    env = alfcore.make_env("alfcore/TicTacToe")
    env.reset()
    pictures = [(env.step(torch.tensor([move])), env.render())[1] for move in (0, 8)]
    assert (pictures[0][24, 24] == pictures[1][24, 24]).all()
    assert len({tuple(pictures[1][middle, middle]) for middle in (24, 72, 120)}) == 3


def test_an_openspiel_game_may_give_one_player_two_moves():
    rules = OpenSpiel("dots_and_boxes(num_rows=1,num_cols=2)")
    theirs = pyspiel.load_game("dots_and_boxes(num_rows=1,num_cols=2)").new_initial_state()
    state, players = rules.reset(1), []
    for move in (0, 2, 4, 5, 1, 3, 6):
        players.append(rules.player(state).item())
        assert players[-1] == theirs.current_player()
        theirs.apply_action(move)
        state, reward, ended = rules.step(state, torch.tensor([move]))
    assert players == [0, 1, 0, 1, 1, 0, 1]
    assert (reward, ended) == (1, True)


def test_what_cannot_be_played_is_refused():
    for name, message in [("kuhn_poker", "no chance"), ("chequers", "no game 'chequers'")]:
        with pytest.raises(ValueError, match=message):
            OpenSpiel(name)
    with pytest.raises(TypeError, match="it has no num_actions"):
        GameEnvironment(dict)
    with pytest.raises(TypeError, match="such as Nim"):
        GameEnvironment(Nim())
    with pytest.raises(ValueError, match="no chance"):
        GameEnvironment(partial(next, map(Nim, range(10, 0, -1))))
    rules = GameEnvironment(lambda: Nim(2))
    with pytest.raises(ValueError, match=r"Move 2 is not legal after the moves \[\]"):
        rules.step(rules.reset(1), torch.tensor([2]))


def test_a_game_is_over_after_its_most_moves_and_can_be_pickled():
    env = alfcore.make_env(pickle.loads(pickle.dumps(GameEnvironment(partial(Nim, 50)))))
    steps = [env.step(torch.tensor([0])) for _ in range(11)]
    assert [step.discount.item() for step in steps] == [1] * 10 + [0]
