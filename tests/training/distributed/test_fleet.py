"""Training with actors, on a real Ray."""

import warnings

import pytest
import torch

import alfcore
from alfcore.algorithms import DQN, PPO
from alfcore.training import ActorError, ActorWarning, ResumeWarning
from alfcore.training.distributed.cluster import connected
from tests.toys import build
from tests.training.distributed.worlds import (
    ANYWHERE,
    Clock,
    Counter,
    count_cuts,
    jittery_cart_pole,
    replayed,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _one_ray():
    with connected(None):
        yield


def train(algorithm, env, steps, **options):
    return alfcore.train(algorithm, env, steps, **{"actors": 2} | ANYWHERE | options)


def test_what_actors_step_and_with_which_weights():
    env = alfcore.make_env(Counter, 4, seed=10)
    env.set_attr("level", [1, 2, 3, 4])

    def raise_level(run):
        if run.learner.iterations == 3:
            env.set_attr("level", 9)
        with pytest.raises(RuntimeError, match="take place in its actors"):
            env.get_attr("level")

    run = train(build(Clock, env), env, 80, log_every=1, callbacks=[raise_level])
    streams = replayed(run)
    assert list(streams) == ["actor 0", "actor 1"]
    assert run.learner.iterations == 6
    assert count_cuts(run) == 0
    for number, (stream, epsilon) in enumerate(zip(streams.values(), [0.4, 0.4**8], strict=True)):
        seed, _, level = stream.time_step.observation.unbind(-1)
        assert seed[0].tolist() == [10 + 2 * number, 11 + 2 * number]
        assert stream.rollout_info["version"][:-1:4, 0].tolist() == [0, 0, 1, 2, 3, 4]
        # The fourth unroll was under way when the level rose.
        assert level[1::4, 0].tolist() == [1 + 2 * number] * 4 + [9] * 2
        assert stream.rollout_info["epsilon"].unique().item() == pytest.approx(epsilon, rel=1e-4)
    assert [record["actors/lag"] for record in run.history] == [0, 1, 1, 1, 1, 1]
    assert run.history[2]["episode/return"] == sum(range(12))
    assert sum(run.learner.replay_buffer.ring(name).height * 2 for name in streams) < 61_000
    assert env.get_attr("level") == [9] * 4


class Crash(Exception):
    pass


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (PPO, {"memory": "gru", "unroll_length": 16, "epochs": 1}),
        pytest.param(DQN, {"warmup_steps": 100, "batch_size": 16}, marks=pytest.mark.full),
    ],
)
def test_a_run_repeats_and_resumes_whatever_the_actors_delays(kind, options, tmp_path):
    def weights_after(*callbacks, **settings):
        env = alfcore.make_env(jittery_cart_pole, 4, seed=0)
        settings |= {"log_every": 1, "callbacks": callbacks}
        return train(build(kind, env, **options), env, 600, **settings).algorithm.state_dict()

    def crash(run):
        if run.steps > 400:
            raise Crash

    whole, saving = weights_after(), {"run_dir": tmp_path, "checkpoint_every": 200}
    with pytest.raises(Crash):
        weights_after(crash, **saving)
    with pytest.warns(ResumeWarning, match=r"\n- run.callbacks was \[crash\], and is \[\]$"):
        resumed = weights_after(resume="auto", **saving)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_returned_run_goes_on_without_a_cut():
    env = alfcore.make_env(Counter, 1, seed=0)
    agent = build(Clock, env)
    env.set_attr("level", 1)
    run = train(agent, env, 20, actors=1)
    env.set_attr("level", 2)
    with pytest.raises(ValueError, match="another number of actors"):
        train(agent, env, 40, resume=run)
    train(agent, env, 40, actors=1, resume=run)
    [stream] = replayed(run).values()
    assert stream.rollout_info["version"][:-1:4, 0].tolist() == [0, *range(10)]
    assert stream.time_step.observation[[0, -1], 0, 2].tolist() == [1, 2]
    assert count_cuts(run) == 0


def test_free_actors_do_not_wait_for_a_slow_one_beyond_the_lag():
    env = alfcore.make_env(Counter, 2, seed=0, env_kwargs=[{"delay": 0.1}, {}])
    run = train(build(Clock, env), env, 150, max_lag=4, log_every=1)
    slow, quick = (len(stream.time_step.reward) for stream in replayed(run).values())
    assert quick > 2 * slow
    assert 1 < max(record["actors/max_lag"] for record in run.history) <= 4
    assert count_cuts(run) == 0


def test_actors_that_die_hang_or_raise_are_replaced(tmp_path):
    copies = [{"orders": tmp_path, "delay": 0.005}, {"delay": 0.005}]
    env = alfcore.make_env(Counter, 2, seed=0, env_kwargs=copies)
    orders, calm = ["exit", "raise", "hang"], 0

    def hurry_the_first_actor(dispatcher):
        """It gets 2 seconds. The others keep their time, as a busy machine can need it."""
        hurried, time_left = dispatcher._posts[0].handle, dispatcher._time_left
        lost = dispatcher._timeout - 2
        dispatcher._time_left = lambda post: time_left(post) - lost * (post.handle is hurried)

    def disturb(run):
        """Each order waits until the replacement after the last one has sent some unrolls."""
        nonlocal calm
        given = 3 - len(orders)
        is_calm = run.metrics["actors/replaced"] == given and run.metrics["actors/running"] == 2
        calm = calm + 1 if is_calm else 0
        if calm > 3 and orders:
            (tmp_path / orders.pop(0)).touch()
            if not orders:
                hurry_the_first_actor(run.collector._dispatcher)
        elif calm > 3:
            run.stop()

    with pytest.warns(ActorWarning) as caught:
        run = train(build(Clock, env), env, 50_000, log_every=1, callbacks=[disturb])
    lost, raised, hung = (
        str(each.message) for each in caught.list if each.category is ActorWarning
    )
    assert "Its process or its node is lost" in lost
    assert "OSError: The simulator has tripped." in raised
    assert "has not answered within actor_timeout" in hung
    assert count_cuts(run) == 3


def test_an_environment_that_always_fails_ends_the_run_with_a_checkpoint(tmp_path):
    flag, folder = tmp_path / "broken", tmp_path / "run"
    env = alfcore.make_env(
        Counter, 1, seed=0, env_kwargs={"breaks_at": str(flag)}
    )  # late in each episode

    def break_it(run):
        if run.steps > 20:
            flag.touch()

    settings = {"actors": 1, "run_dir": folder, "log_every": 1}
    with warnings.catch_warnings(action="ignore"), pytest.raises(ActorError) as caught:
        train(build(Clock, env), env, 1000, callbacks=[break_it], **settings)
    assert "in step\n" in str(caught.value)
    assert "\nOSError: The licence server is gone.\n" in str(caught.value)
    saved = alfcore.load_run(folder, allow_import=True).steps
    assert saved > 20
    assert caught.value.__notes__ == [f"The run is saved at step {saved}."]

    flag.unlink()
    with pytest.warns(ResumeWarning, match="an actor had failed"):
        run = train(build(Clock, env), env, 80, resume="auto", **settings)
    assert count_cuts(run) == 4
    with pytest.warns(ResumeWarning, match="number of actors has changed(?s:.*)starts empty"):
        assert alfcore.resume(folder, 99, actors=0, allow_import=True).steps >= 99
