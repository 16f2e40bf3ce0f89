import io
import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

import alfcore
from alfcore import nest
from alfcore.algorithms import PPO
from alfcore.environments import AlfGymWrapper
from alfcore.specs.distribution_spec import flatten_params, map_params
from alfcore.training import Collector, planning
from examples.cue_task import CueTask
from tests.toys import (
    Counter,
    Echo,
    Reinforce,
    assert_close,
    assert_same_weights,
    build,
    small_ppo,
    trained,
)


def test_unrolls_overlap_by_one_and_only_transitions_count():
    env = alfcore.make_env(Counter)
    collector = Collector(small_ppo(env, memory="gru"), env)
    one, two = collector.collect(4), collector.collect(4)
    assert one.valid.flatten().tolist() == [True, True, False, True, False]
    assert collector.steps == 6
    assert_close(
        nest.index((one.time_step, one.state), -1), nest.index((two.time_step, two.state), 0)
    )
    assert_close(two.time_step.prev_action[1:][two.valid[:-1]], two.action[two.valid])
    assert all(leaf.grad_fn is None for leaf in flatten_params(two))
    env.reset()
    with pytest.raises(RuntimeError, match="Something else has stepped or reset"):
        collector.collect(1)


def test_episodes_are_reported_whole_across_unrolls():
    info = lambda count: {"count": count, "is_success": count > 4}  # noqa: E731
    env = AlfGymWrapper([Counter(7, info=info), Counter(1, info=info)], info_keys=["count"])
    collector, episodes = Collector(small_ppo(env), env), []
    for length in (3, 4, 1, 9):
        collector.collect(length)
        episodes += collector.episodes
    long = (0, 7, 7, {"info/count/sum": 28, "info/count/last": 7, "success": 1})
    short = (1, 1, 1, {"info/count/sum": 1, "info/count/last": 1, "success": 0})
    assert sorted(episodes, key=lambda episode: episode.row) == [long] * 2 + [short] * 9


def test_the_same_seed_is_the_same_run_whatever_watches_it():
    make = partial(small_ppo, memory="lstm")
    before = torch.get_rng_state()
    plain = trained(CueTask, make)
    assert torch.equal(before, torch.get_rng_state())
    watched = trained(
        CueTask, make, eval_every=20, log_every=1, debug=True, callbacks=[lambda run: torch.rand(9)]
    )
    assert_same_weights(plain, watched)
    with pytest.raises(AssertionError):
        assert_same_weights(plain, trained(CueTask, make, seed=1))


def test_train_seeds_an_environment_that_has_no_seed():
    envs = [alfcore.make_env("CartPole-v1", 2) for _ in range(2)]
    assert_same_weights(*(alfcore.train(small_ppo(env), env, 40, progress=False) for env in envs))


def test_metrics_are_json_lines_and_a_run_is_never_overwritten(tmp_path):
    run_dir = tmp_path / "new" / "run"
    options = {"run_dir": run_dir, "log_every": 24, "eval_every": 48}
    run = trained(
        partial(Counter, 3),
        steps=72,
        callbacks=[lambda run: run.metrics.update(mine=torch.tensor(2))],
        **options,
    )
    text = (run_dir / "metrics.jsonl").read_text()
    records = [json.loads(line) for line in text.splitlines()]
    assert records == run.history
    assert [(r["steps"], r["episodes"], r.get("eval/return"), r["mine"]) for r in records] == [
        (24, 8, None, 2),
        (48, 16, 3, 2),
        (72, 24, 3, 2),
    ]
    assert [r["learning_rate"] for r in records] == pytest.approx(
        [1e-3 * (1 - s / 72) for s in (12, 36, 60)]
    )
    with pytest.raises(FileExistsError, match="holds a run already"):
        trained(**options)
    assert (run_dir / "metrics.jsonl").read_text() == text


def test_a_callback_stops_the_run_and_threads_are_restored():
    seen = []
    torch.set_num_threads(2)
    try:
        run = trained(
            steps=10_000,
            log_every=1,
            callbacks=[lambda run: (seen.append(torch.get_num_threads()), run.stop())],
        )
        assert (seen, torch.get_num_threads(), run.learner.iterations) == ([1], 2, 1)
    finally:
        torch.set_num_threads(1)


def test_progress_is_plain_lines_or_a_bar(capsys, monkeypatch):
    trained(partial(Counter, 3), steps=24, progress=True, log_every=1)
    out, err = capsys.readouterr()
    assert (out, [line.split("  ")[:2] for line in err.splitlines()]) == (
        "",
        [["12/24 steps", "return 3"], ["24/24 steps", "return 3"]],
    )
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    trained(partial(Counter, 3), steps=24, progress=True)
    assert "24/24" in terminal.getvalue()
    assert "\x1b[" in terminal.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"compile": "yes"}, "compile must be 'auto' or True or False"),
        ({"sed": 1}, "Did you mean 'seed'"),
        ({"device": "gpu"}, "device 'gpu' is not available"),
        ({"env": gymnasium.make("CartPole-v1")}, "make_env"),
        ({"algorithm": PPO}, "algorithm must be"),
        ({"env": alfcore.make_env("Acrobot-v1")}, "environment's observation is not the one"),
        (
            {"env": alfcore.make_env(gymnasium.make("CartPole-v1")), "eval_every": 5},
            "eval_every needs an eval_env",
        ),
        ({"env": alfcore.make_env("CartPole-v1", auto_reset=False)}, "auto_reset=True"),
        ({"eval_env": alfcore.make_env("CartPole-v1")}, "eval_every"),
    ],
)
def test_bad_options_are_refused(options, message):
    env = alfcore.make_env("CartPole-v1")
    with pytest.raises((TypeError, ValueError), match=message):
        alfcore.train(**{"algorithm": small_ppo(env), "env": env, "steps": 10} | options)


def test_auto_compiles_only_a_run_that_repays_it():
    def compiles(source, steps, **options):
        env = alfcore.make_env(source, 8)
        return planning.is_worth_compiling(build(PPO, env, **options), env, steps)

    assert [compiles("CartPole-v1", steps) for steps in (5_000, 100_000)] == [False, True]
    assert not compiles("CartPole-v1", 25_000)
    assert compiles("alfcore/CartPole", 35_000)
    assert compiles("CartPole-v1", 35_000, memory="lstm")


def test_no_step_leaves_a_tensor_on_the_cpu():
    env = alfcore.make_env(CueTask, 2, seed=0)
    agent = small_ppo(env, memory="lstm", kl_weight=0.1)
    experience = map_params(lambda x: x.to("meta"), Collector(agent, env).collect(3))
    agent.to("meta")
    state, step = agent.initial_state(2), nest.index(experience.time_step, 0)
    results = [
        agent.rollout_step(step, state),
        agent.predict_step(step, state),
        agent.train_step(agent.preprocess_experience(experience), state),
    ]
    assert {leaf.device.type for leaf in flatten_params(results)} == {"meta"}


def test_evaluation_is_not_biased_to_short_episodes():
    env = AlfGymWrapper([Counter(1), Counter(100)])
    result = alfcore.evaluate(build(Reinforce, env), env, episodes=2)
    assert (result.mean_return, result.std_return, result.lengths) == (50.5, 49.5, [1, 100])
    assert alfcore.evaluate(build(Reinforce, env), env, episodes=1).returns == [1]


def test_evaluation_cuts_off_an_endless_episode_and_says_so():
    env = AlfGymWrapper([Counter(-1), Counter(3)])
    with pytest.warns(
        UserWarning, match="2 of 4 episodes had not ended after max_episode_steps=10"
    ):
        result = alfcore.evaluate(build(Reinforce, env), env, episodes=4, max_episode_steps=10)
    assert (sorted(result.returns), result.capped) == ([3, 3, 10, 10], 2)


def test_the_policy_plays_as_evaluation_does_and_neither_changes_the_agent():
    agent = trained("Pendulum-v1", partial(small_ppo, memory="lstm", learning_rate=0.05)).algorithm
    before = nest.map_structure(torch.clone, dict(agent.state_dict()))
    expected = alfcore.evaluate(
        agent, alfcore.make_env("Pendulum-v1", seed=5, max_episode_steps=20), 2
    ).returns
    raw, policy, returns = gymnasium.make("Pendulum-v1"), alfcore.Policy(agent), []
    for seed in (5, None):
        observation, _ = raw.reset(seed=seed)
        policy.reset()
        returns.append(0)
        for _ in range(20):
            observation, reward, *_ = raw.step(policy(observation))
            returns[-1] += reward
    assert returns == pytest.approx(expected, rel=1e-5)
    assert_close(dict(agent.state_dict()), before)
    with pytest.raises(ValueError, match=r"observation has shape \(2, 3\)"):
        policy(np.zeros((2, 3)))


def test_a_seeded_policy_repeats_its_noise():
    agent = small_ppo(alfcore.make_env("Pendulum-v1"))
    policies = [alfcore.Policy(agent, explore=True, seed=1) for _ in range(2)]
    one, other = ([policy(np.zeros(3))[0] for _ in range(6)] for policy in policies)
    assert one == other
    assert len(set(one)) > 1


def test_an_episode_that_says_nothing_of_success_has_failed():
    env = AlfGymWrapper([Counter(info=lambda _: {"is_success": True}), Counter()])
    assert alfcore.evaluate(build(Reinforce, env), env, 2).metrics["success"] == 0.5


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint16])
def test_the_policy_casts_to_a_given_space_and_never_returns_nan(dtype):
    space = gymnasium.spaces.Box(1, 3, (2,), dtype)
    agent = small_ppo(alfcore.make_env(Echo(Counter.observation_space, space)))
    policy = alfcore.Policy(agent, action_space=space)
    assert policy([0]).dtype == dtype
    assert space.contains(policy([0]))
    if dtype != np.uint16:
        next(agent.actor.parameters()).data.fill_(torch.nan)
        with pytest.raises(FloatingPointError, match="action holds nan"):
            policy([0])
