"""What actors are made of, and what is refused. None of this starts Ray."""

import contextlib
from functools import partial
from types import SimpleNamespace

import gymnasium
import pytest
import torch

import alfcore
from alfcore import nest
from alfcore.algorithms import A2C, DQN, IMPALA, PPO, PQN, SAC, TRPO, Agent
from alfcore.cli.experiments import GridOptions
from alfcore.cli.settings import parse_setting
from alfcore.environments import RandomAlfEnvironment
from alfcore.experiments.spaces import as_toml
from alfcore.seeding import derive_seed, seeded
from alfcore.specs import flatten_params
from alfcore.testing import learning
from alfcore.testing.subject import StillWorld
from alfcore.training import ActorWarning, Collector
from alfcore.training.distributed.actor import Actor, Request
from alfcore.training.distributed.fleet import Fleet, warn_unless_corrected
from alfcore.training.distributed.launching import Launcher
from alfcore.training.distributed.shares import epsilon_exponents, shares_of
from tests import matrix
from tests.toys import build
from tests.training.distributed.worlds import Clock, Counter


def test_the_ladder_is_that_of_ape_x_at_dqns_final_epsilon():
    ladder = [0.02**exponent for exponent in epsilon_exponents(8)]
    assert ladder == pytest.approx([0.4**power for power in range(1, 9)])
    assert epsilon_exponents(1) == [1]


def test_rows_keep_their_arguments_when_they_are_shared_out():
    env = alfcore.make_env(Counter, 6, env_kwargs=[{"delay": 0}, {"delay": 1}, {"delay": 2}])
    parts = [alfcore.make_env(**share.recipe) for share in shares_of(env, 3)]
    assert [part.get_attr("delay") for part in parts] == [[0, 1], [2, 0], [1, 2]]


def test_with_num_envs_of_one_each_actor_has_one():
    shares = shares_of(alfcore.make_env(Counter), 3)
    assert [share.recipe["num_envs"] for share in shares] == [1, 1, 1]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Counter, {"actors": 3}, "must be a multiple of actors=3, but is 4"),
        (Counter, {"ray_address": "auto"}, "ray_address is given, but actors"),
        (Counter, {"max_lag": 2}, "max_lag is given, but actors"),
        (
            Counter,
            {"actors": 2, "eval_every": 1, "eval_shares_env": True},
            "no use for eval_shares",
        ),
        (gymnasium.vector.SyncVectorEnv([Counter] * 4), {"actors": 2}, "existed before make_env"),
    ],
)
def test_refusals(source, options, message):
    env = alfcore.make_env(source, 4)
    with pytest.raises(ValueError, match=message):
        alfcore.train(build(Clock, env), env, 10, **options)


@pytest.mark.parametrize("kind", [A2C, TRPO, PQN, PPO, IMPALA, DQN, SAC])
def test_on_policy_algorithms_that_ignore_the_lag_get_a_warning(kind, recwarn):
    env = alfcore.make_env("CartPole-v1")
    for algorithm in (build(kind, env), build(Agent, env, controller=kind)):
        recwarn.clear()
        warn_unless_corrected(algorithm)
        assert [each.category for each in recwarn] == [ActorWarning] * (kind in (A2C, TRPO, PQN))


@pytest.mark.parametrize("name", matrix.ALGORITHMS)
def test_an_actor_collects_what_a_collector_would_with_the_same_weights(name):
    cell = matrix.richest(name)
    agent = learning.build(cell.make, StillWorld(*cell.specs))
    env = alfcore.make_env(partial(RandomAlfEnvironment, *cell.specs, batch_size=2), seed=5)
    actor = Actor()
    handle = SimpleNamespace(start=SimpleNamespace(remote=actor.start))
    here = SimpleNamespace(start=lambda *_: handle)
    with contextlib.closing(actor):
        Launcher(agent, env, shares_of(env, 1), [1.0], 0, {}).launch(here, 0, {})
        with seeded(1), torch.no_grad():
            for weight in agent.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.1)
        unroll = actor.collect(Request(0, 3, False), nest.tensor_to_array(agent.state_dict()), {})
        assert actor.state()
    with seeded(derive_seed(0, 5)):
        expected = Collector(agent, env).collect(3)._replace(valid=(), weight=())
    sent = list(map(torch.from_numpy, unroll.leaves))
    torch.testing.assert_close(sent, flatten_params(expected), rtol=0, atol=0)


def test_the_command_takes_the_actors_options_and_suits_the_environments_to_them():
    flags = "ppo CartPole-v1 --actors 3 --actor-resources CPU=2 licence=0.5 --max-lag 2"
    setting, _ = parse_setting("train", flags.split(), GridOptions)
    assert setting.of_run("actor_resources") == {"CPU": 2, "licence": 0.5}
    assert "actors = 3\nmax_lag = 2\n" in as_toml(setting, "")
    with contextlib.ExitStack() as stack:
        assert setting.build(stack)[1].batch_size == 9


def test_a_call_that_the_actors_would_miss_gets_a_warning():
    env = alfcore.make_env(Counter)
    env.call("state_dict")
    fleet = Fleet(build(Clock, env), env, 2, 0, True)
    with pytest.warns(ActorWarning, match="state_dict has not been"), fleet.running(None, None):
        pass
