import math
from functools import partial

import pytest
import torch

import alfcore
from alfcore import nest, testing
from alfcore.algorithms import DIAYN, MBMPO, MBPO, MPC, QREPS, REPS, Agent
from alfcore.cli import main
from alfcore.environments import RandomAlfEnvironment
from alfcore.models import WorldModel
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.training import Collector
from tests.toys import assert_close, build

QUICK = {"model_options": {"max_updates": 200, "hidden_sizes": [32]}}
QUIET = {"progress": False, "compile": False}


@pytest.mark.parametrize(
    ("make", "probe"),
    [
        (partial(MPC, horizon=2, gamma=0.9, **QUICK), testing.DiscountProbe()),
        (
            partial(MPC, horizon=1, model="gp", model_options={"points": 50}),
            testing.MixedActionProbe(),
        ),
        (
            partial(MBPO, batch_size=64, updates_per_step=1, imagined_steps=2, **QUICK),
            testing.DiscountProbe(),
        ),
        (
            partial(MBMPO, imagined_steps=2, updates_per_step=1 / 16, **QUICK),
            testing.PolicyProbe(True),
        ),
        (REPS, testing.PolicyProbe(True)),
        (QREPS, testing.MaskProbe()),
        (QREPS, testing.MixedActionProbe()),
    ],
)
def test_it_learns(make, probe):
    testing.check_learns(make, probe, 30_000 if make in (REPS, QREPS) else 3000)


def test_with_true_rules_mpc_needs_no_learning():
    env = alfcore.make_env("alfcore/Pendulum", 4, seed=0, max_episode_steps=100)
    agent = build(MPC, env, model="alfcore/Pendulum")
    assert not agent.fits()
    alfcore.evaluate(agent, env, 4)
    assert (env.current_time_step().observation[:, 0] > 0.95).all()


def test_mbpo_trains_on_what_the_model_makes_of_the_policys_actions():
    env = alfcore.make_env("alfcore/CartPole", 20, seed=0)
    agent = build(MBPO, env, model="alfcore/CartPole", imagined_steps=3, real_share=0.25)
    collector = Collector(agent, env)
    collector.collect(12)
    real = collector.collect(3)
    real = real._replace(time_step=real.time_step._replace(reward=real.time_step.reward - 9))
    batch = agent.phases()[0].preprocessing()(real)
    kept = (slice(None), slice(5))
    assert_close(nest.index(batch[:2], kept), nest.index(real[:2], kept))
    (steps, action), valid = (
        nest.index(batch[:2], (slice(None), slice(5, None))),
        batch.valid[:-1, 5:],
    )
    after, reward, fell = env.rules.step(steps.observation[:-1], action[:-1])
    assert_close(
        (steps.observation[1:][valid], steps.reward[1:][valid]), (after[valid], reward[valid])
    )
    assert_close(steps.discount[1:][valid] == 0, fell[valid])
    assert fell[valid].any()
    assert not (valid & steps.is_last()[:-1]).any()


def test_a_subclass_with_phases_of_its_own_still_replays_imagined_steps():
    agent = build(MBPO, alfcore.make_env("alfcore/CartPole"))
    assert agent.replay().imagine == agent.imagine


def test_an_imagined_vector_reward_weighs_what_the_model_predicts():
    specs = TensorSpec(2), BoundedTensorSpec(1, torch.float32, -1, 1)
    env = RandomAlfEnvironment(*specs, TensorSpec(2), batch_size=4, seed=0)
    options = {"reward": lambda *_: torch.full((4,), 7.0)}
    agent = MBPO(*specs, reward_weights=[2, -1], real_share=0, model_options=options)
    steps = agent.imagine(Collector(agent, env).collect(1)).time_step
    assert agent.with_scalar_reward(steps).reward[1].tolist() == pytest.approx([7] * 4)


def test_mbmpo_adapts_to_every_member_and_differentiates_through_that():
    env = alfcore.make_env("alfcore/Pendulum", 10, seed=0)
    options = {"hidden_sizes": [], "inner_rate": 0.3, "clip": 100.0, "value_weight": 0}
    agent = build(MBMPO, env, **options)
    state = agent.initial_state(10)
    with torch.no_grad():
        batch = agent.preprocess_experience(Collector(agent, env).collect(6))
    adapted = agent.adapt(batch.extras.before, state)
    assert len({tuple(weights[0].tolist()) for weights in adapted}) == 5

    def loss():
        return agent.train_step(batch, state).info.losses["policy"][:-1].mean()

    weight = agent.actor.heads.heads[0].loc.bias
    [slope], ends = torch.autograd.grad(loss(), weight), []
    for shift in (0.01, -0.02):
        weight.data += shift
        ends.append(loss().item())
    assert slope.item() == pytest.approx((ends[0] - ends[1]) / 0.02, rel=0.02)


def test_fits_follow_the_real_steps_and_a_saved_run_plans_again(tmp_path, capsys):
    flags = "--warmup-steps 100 --fit-every 50 --unroll-length 25 --num-envs 1 --log-every 25"
    flags += " --horizon 2 --model-options max_updates=2 --eval-episodes 1 --no-progress"
    assert main(f"train mpc Pendulum-v1 --steps 200 --run-dir {tmp_path} {flags}".split()) == 0
    history = alfcore.resume(tmp_path).history
    assert [record["updates"] for record in history] == [0, 0, 0, 1, 1, 2, 2, 3]
    assert history[-1]["train/model/dynamics/mse"] > 0
    assert abs(alfcore.load_policy(tmp_path)([1.0, 0, 0])) <= 2


def test_a_model_is_fitted_to_a_dataset_and_inside_an_agent():
    env = alfcore.make_env(testing.PolicyProbe(), 8, seed=0)
    data = alfcore.record(build(REPS, env), env, 200, explore=True)
    make = partial(MPC, horizon=1, **QUICK)
    agent = alfcore.train(build(make, env), data=data, steps=1, **QUIET).algorithm
    assert alfcore.evaluate(agent, env, 16).mean_return == 1
    run = alfcore.train(build(Agent, env, reward=DIAYN, controller=make), env, 300, **QUIET)
    assert {"train/controller/model/reward/mse", "train/reward/accuracy"} <= run.metrics.keys()


def test_the_soft_value_of_qreps_worked_out_on_paper():
    env = alfcore.make_env(testing.MaskProbe(), 2, seed=0)
    agent = build(QREPS, env, eta=2)
    [layer] = agent.q.members[0]
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor([2.0, -1, -2, 3])  # Q is 1, 0 and a masked 5
    agent.actor.heads.heads[0].logits.weight.data.zero_()
    value = agent.value(env.reset(), agent.initial_state(2))
    assert value.tolist() == pytest.approx([math.log((math.exp(2) + 1) / 2) / 2] * 2)


def test_a_frozen_model_of_any_kind_is_not_fitted():
    specs = TensorSpec(2), BoundedTensorSpec(1, torch.float32, -1, 1)
    model = WorldModel(*specs, "gp")
    assert MPC(*specs, model=model).fits()
    assert not MPC(*specs, model=model.requires_grad_(False)).fits()


def test_no_policy_trains_before_its_model_is_fitted():
    env = alfcore.make_env("alfcore/Pendulum", 32, seed=0)
    agent = MBPO(env.observation_spec(), env.action_spec(), model="recurrent")
    assert alfcore.train(agent, env, 320, compile=False, progress=False).learner.updates == 0
