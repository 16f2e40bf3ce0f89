import copy
import json
from functools import partial

import pytest
import torch

import alfcore
from alfcore import nest
from alfcore.algorithms import (
    BC,
    DIAYN,
    DQN,
    PPO,
    SAC,
    TD3,
    TD7,
    VAE,
    XQC,
    Agent,
    Algorithm,
    QTOpt,
    ReBRAC,
)
from alfcore.cli import main
from alfcore.steps import AlgStep
from alfcore.training.inheriting import distilling, warm_start
from tests.toys import assert_close, assert_same_weights, build

QUIET = {"progress": False, "compile": False}
SMALL = {"hidden_sizes": [16], "batch_size": 16}
SMALL_SAC = partial(SAC, warmup_steps=16, unroll_length=4, **SMALL)


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(warm_start, "_EXTRA_STEPS", 8)
    monkeypatch.setattr(warm_start, "_LESSON_UPDATES", 5)
    monkeypatch.setattr(warm_start, "_LAST_LESSON_UPDATES", 200)
    monkeypatch.setattr(distilling, "_LABELLED_STEPS", 2048)


class Damper(Algorithm):
    """A parent without networks. It pushes against the pendulum's velocity."""

    def rollout_step(self, time_step, state):
        return AlgStep((-0.3 * time_step.observation[..., 2:]).clamp(-2, 2))


class Upright(Algorithm):
    """It moves the cart under the pole."""

    def rollout_step(self, time_step, state):
        return AlgStep((time_step.observation[..., 2:].sum(-1) > 0).long())


def pendulum(rows=4):
    return alfcore.make_env("Pendulum-v1", rows, seed=0, max_episode_steps=20)


def actions_of(agent, steps):
    with torch.no_grad():
        return agent.predict_step(steps, agent.initial_state(len(steps.reward))).output


def actor_of(agent):
    return torch.cat([weight.detach().flatten() for weight in agent.actor.parameters()])


@pytest.mark.parametrize(
    "make",
    [
        partial(PPO, unroll_length=32, epochs=1),
        partial(PPO, unroll_length=32, epochs=1, memory="gru", memory_size=16),
        partial(XQC, warmup_steps=16, updates_per_step=0.25, hidden_sizes=[32], batch_size=32),
        partial(TD3, warmup_steps=16, updates_per_step=0.1),
        partial(Agent, reward=DIAYN, controller=partial(PPO, unroll_length=32, epochs=1)),
    ],
)
def test_other_networks_learn_the_parents_actions(make, capsys, monkeypatch):
    env = pendulum()
    parent, child = build(Damper, env), build(make, env)
    alfcore.train(child, env, 256, init_from=parent, catch_up_steps=256, **QUIET)
    steps = pendulum(64).reset()._replace()
    steps.observation[:, 2] *= 3
    assert (actions_of(child, steps) - actions_of(parent, steps)).abs().mean() < 0.15  # of 0.45
    assert "Distilled, as the networks differ: actor." in capsys.readouterr().err


def test_discrete_actions_are_distilled_and_still_explore():
    env = alfcore.make_env("CartPole-v1", 8, seed=0)
    child = build(PPO, env, unroll_length=16, epochs=1)
    alfcore.train(child, env, 512, init_from=build(Upright, env), catch_up_steps=512, **QUIET)
    assert alfcore.evaluate(child, env, 8).mean_return > 150  # by chance, 22
    policy, _ = child.action_distribution(env.reset(), child.initial_state(8))
    assert policy.probs.min() > 0.002


def test_what_fits_is_copied_and_named_with_what_does_not(capsys):
    env = pendulum()
    parent = build(BC, env, hidden_sizes=[16], activation="tanh", seed=1)
    alfcore.train(parent, data=alfcore.record(build(Damper, env), env, 4), steps=64, **QUIET)
    parent.actor.heads.heads[0].log_scale.data.fill_(-5)
    child = build(PPO, env, hidden_sizes=[16], unroll_length=8, epochs=1)
    alfcore.train(child, env, 32, init_from=parent, **QUIET)
    assert torch.equal(actions_of(child, env.reset()), actions_of(parent, env.current_time_step()))
    assert child.actor.heads.heads[0].log_scale.exp().item() >= 0.7 - 1e-6
    said = capsys.readouterr().err
    assert "Loaded: normalizer, actor.\nNot loaded: reward_normalizer, critic, value_head." in said


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_the_actor_waits_while_the_critic_learns_and_then_moves_by_a_growing_share(compile):
    env = pendulum()
    parent, child, seen = build(SMALL_SAC, env, seed=1), build(SMALL_SAC, env), []

    def note(run):
        seen.append((run.steps, float(run.learner.brake.pace), actor_of(child)))

    options = {"init_from": parent, "catch_up_steps": 32, "log_every": 1, "callbacks": [note]}
    alfcore.train(child, env, 200, compile=compile, progress=False, **options)
    steps, paces, actors = zip(*seen, strict=True)
    assert (steps[:3], paces[:3], paces[-1]) == (
        (32, 48, 64),
        (0, 0, pytest.approx((16 / 96) ** 2)),
        1,
    )
    assert [torch.equal(actor, actor_of(parent)) for actor in actors[:3]] == [True, True, False]
    critics = [next(each.critic.parameters()) for each in (parent, child)]
    assert not torch.equal(*critics)


def test_the_first_steps_are_the_parents_and_not_random():
    env = pendulum()
    make = partial(TD3, noise=0.0, normalize_observations=False, warmup_steps=500, **SMALL)
    parent, child = build(make, env, seed=1), build(make, env)
    run = alfcore.train(child, env, 16, init_from=parent, **QUIET)
    stored = run.learner.ring.read(torch.zeros(1, 4).long().numpy(), torch.arange(4).numpy())
    assert_close(stored.action[0], actions_of(parent, nest.index(stored.time_step, 0)))
    assert_close(child.target_actor.network.state_dict(), parent.actor.state_dict())


def test_it_works_offline_too():
    env = pendulum()
    parent = build(Damper, env)
    data, child = alfcore.record(parent, env, 8), build(ReBRAC, env, batch_size=16)
    alfcore.train(child, data=data, steps=64, init_from=parent, **QUIET)
    steps = nest.index(data.sample(64, seed=0).time_step, 0)
    assert (actions_of(child, steps) - actions_of(parent, steps)).abs().mean() < 0.1


def test_a_run_names_its_parent_and_resumes_exactly_without_it(tmp_path):
    flags = "Pendulum-v1 --num-envs 4 --hidden-sizes 16 --batch-size 16 --no-progress"
    flags += " --eval-episodes 1 --max-episode-steps 20"
    assert (
        main(f"train ppo {flags} --unroll-length 8 --steps 32 --run-dir {tmp_path}/a".split()) == 0
    )
    flags += f" --warmup-steps 16 --init-from {tmp_path}/a --catch-up-steps 64 --steps 190"
    assert main(f"train sac {flags} --checkpoint-every 64 --run-dir {tmp_path}/b".split()) == 0
    whole = copy.deepcopy(alfcore.load_run(tmp_path / "b").algorithm())
    (tmp_path / "a").rename(tmp_path / "gone")
    assert 64 < alfcore.load_run(tmp_path / "b", checkpoint="previous").steps < 190
    assert_close(
        alfcore.resume(tmp_path / "b", checkpoint="previous").algorithm.state_dict(),
        whole.state_dict(),
    )
    config = json.loads((tmp_path / "b" / "config.json").read_text())
    assert config["parent"] == f"PPO at step 32 of {tmp_path / 'a'}"


def test_a_run_that_was_killed_while_catching_up_starts_over_as_it_would_have(tmp_path):
    def run(name, steps=64, **options):
        env = pendulum()
        options |= {"catch_up_steps": 64, "run_dir": tmp_path / name, "schedule_steps": 64}
        return alfcore.train(build(SMALL_SAC, env), env, steps, **options, **QUIET)

    parent = build(Damper, pendulum())
    whole = run("a", init_from=parent)
    with pytest.raises(ValueError, match="not yet taken over its parent's policy"):
        run("a", resume="previous")
    assert_same_weights(run("a", resume="previous", init_from=parent), whole)


@pytest.mark.parametrize(
    ("make", "parent", "options", "text"),
    [
        (DQN, Upright, {}, "DQN has no actor to distil into.*pass those as data"),
        (PPO, lambda *_: build(Damper, pendulum()), {}, "The parent's observation is not"),
        (PPO, lambda *_: "runs/nowhere", {}, "There is no run in 'runs/nowhere'"),
        (PPO, lambda *_: None, {"catch_up_steps": 5}, "needs init_from"),
        (PPO, lambda *_: None, {"catch_up_steps": 5, "resume": "auto"}, "needs init_from"),
    ],
)
def test_what_cannot_be_taken_over_is_refused(make, parent, options, text, tmp_path):
    options = options | {"run_dir": tmp_path}
    env = alfcore.make_env("CartPole-v1")
    with pytest.raises((ValueError, FileNotFoundError), match=text):
        alfcore.train(build(make, env), env, 8, init_from=build(parent, env), **options, **QUIET)


@pytest.mark.parametrize(
    "make",
    [
        partial(TD7, embedding_size=8, target_every=1000, warmup_steps=16, **SMALL),
        partial(XQC, warmup_steps=16, **SMALL),
        partial(Agent, representation=VAE, controller=SMALL_SAC, end_to_end=True),
        partial(PPO, unroll_length=8, epochs=1, desired_kl=0.01),
    ],
)
def test_a_copied_policy_stays_exactly_as_it_is_while_the_critic_catches_up(make, capsys):
    env = pendulum()
    parent, child = build(make, env, seed=1), build(make, env)
    alfcore.train(parent, env, 64, **QUIET)
    run = alfcore.train(child, env, 64, init_from=parent, catch_up_steps=64, **QUIET)
    assert run.learner.updates
    assert "Distilled" not in capsys.readouterr().err
    assert_close(actions_of(child, env.reset()), actions_of(parent, env.current_time_step()), 1e-5)
    assert getattr(child, "rate_factor", 1) == 1


def test_the_wait_covers_the_warm_up_in_which_no_critic_learns():
    env = pendulum()
    child = build(SMALL_SAC, env, warmup_steps=48)
    run = alfcore.train(child, env, 48, init_from=build(SMALL_SAC, env), catch_up_steps=1, **QUIET)
    assert (run.catch_up_steps, run.learner.updates) == (48, 8)


def test_a_q_learner_with_all_its_parents_weights_may_search_otherwise():
    env, make = pendulum(), partial(QTOpt, warmup_steps=100, **SMALL)
    parent, child = build(make, env, seed=1), build(make, env, action_optimizer="random")
    alfcore.train(child, env, 8, init_from=parent, **QUIET)
    assert_close(child.target.network.state_dict(), parent.critic.state_dict())


def test_a_run_without_a_parent_cannot_be_resumed_with_one():
    env = pendulum()
    run = alfcore.train(agent := build(SMALL_SAC, env), env, 8, **QUIET)
    with pytest.raises(ValueError, match="the resumed one has no parent"):
        alfcore.train(agent, env, 32, resume=run, init_from="runs/other", **QUIET)


def test_auto_chooses_an_actor_for_a_warm_start():
    env = alfcore.make_env("CartPole-v1")
    assert not hasattr(alfcore.auto(env, 1000), "actor")
    assert hasattr(alfcore.auto(env, 1000, init_from="runs/parent"), "actor")
