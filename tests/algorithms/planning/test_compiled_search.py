import copy
from functools import partial

import pytest
import torch

import alfcore
from alfcore.algorithms import MCTS, Agent, AlphaZero, MuZero
from alfcore.seeding import seeded
from alfcore.training import Collector, planning
from tests.toys import Nim, assert_close, assert_same_weights, build, stop_at, trained

pytestmark = pytest.mark.compiles

TIC_TAC_TOE = "alfcore/TicTacToe"
SMALL = {"simulations": 4, "hidden_sizes": [8], "batch_size": 8, "value_limit": 8}
MUZERO = partial(MuZero, **SMALL, latent_size=8, imagined_steps=1, n_step=2, warmup_steps=16)


@pytest.mark.parametrize(
    ("source", "make"),
    [
        (TIC_TAC_TOE, partial(MCTS, model=TIC_TAC_TOE, simulations=4)),
        (TIC_TAC_TOE, partial(AlphaZero, model=TIC_TAC_TOE, **SMALL)),
        ("Pendulum-v1", partial(MUZERO, candidates=3)),
        pytest.param(
            "CartPole-v1",
            partial(Agent, controller=partial(MUZERO, memory="gru")),
            marks=pytest.mark.full,
        ),
    ],
    ids=["mcts", "alphazero", "muzero", "agent"],
)
def test_compiled_it_acts_as_it_does_eagerly(source, make):
    found = []
    for compile in (False, True):
        env = alfcore.make_env(source, 3, seed=0)
        collector = Collector(build(make, env), env, compile=compile)
        with seeded(0):
            experience = collector.collect(8)
        found.append((experience.action, experience.rollout_info))
    assert collector.inner.graphs
    assert all(graph.enabled and not graph.ran_eagerly for graph in collector.inner.graphs)
    assert_close(*found, 1e-3)


@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
def test_a_compiled_search_is_resumed_exactly_and_evaluation_does_not_change_it(tmp_path):
    run = partial(trained, "CartPole-v1", partial(build, MUZERO), 96, compile=True, log_every=1)
    whole = run(eval_every=32, eval_episodes=1)
    assert whole.compiled["MuZero.root"]
    assert whole.compiled["MuZero.next_node"]
    assert run(run_dir=tmp_path, callbacks=[stop_at(32)]).steps < 96
    resumed = run(run_dir=tmp_path, resume="auto")
    assert_same_weights(resumed, whole)
    with torch.no_grad(), seeded(0):  # the agent keeps nothing of the run's graphs
        copy.deepcopy(whole.algorithm).predict_step(alfcore.make_env("CartPole-v1").reset(), ())


@pytest.mark.parametrize("kind", [MCTS, AlphaZero])
def test_a_game_in_python_is_searched_eagerly_without_a_warning(kind):
    env = alfcore.make_env(Nim, 2, seed=0)
    collector = Collector(build(kind, env, model=Nim, simulations=3), env, compile=True)
    collector.collect(3)
    assert not any(graph.enabled for graph in collector.inner.graphs)


def test_many_simulations_make_a_short_run_worth_compiling():
    env = alfcore.make_env(TIC_TAC_TOE, 8)
    agents = (build(AlphaZero, env, model=TIC_TAC_TOE, simulations=count) for count in (1, 400))
    assert [planning.is_worth_compiling(agent, env, 2000) for agent in agents] == [False, True]
