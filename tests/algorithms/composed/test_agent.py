import math
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces, wrappers

import alfcore
from alfcore import AlgStep, LossInfo, nest, testing
from alfcore.algorithms import (
    A2C,
    DIAYN,
    DQN,
    PPO,
    SAC,
    TD3,
    VAE,
    Agent,
    MemoryBasedPredictor,
    Merlin,
    MuZero,
    Part,
    RewardPart,
)
from alfcore.algorithms.naming import built_in
from alfcore.cli import main
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.training import Collector, Learner
from examples import skills
from tests.matrix import Cell, small
from tests.on_paper import CHOICE, LINEAR, SEEN, TERMINATION, sequence, set_q
from tests.toys import Echo, assert_close, assert_same_weights, build, stop_at, trained

SMALL_SAC = partial(small(SAC), warmup_steps=20, batch_size=8, unroll_length=8, sequence_length=4)
SMALL_PPO = partial(small(PPO), unroll_length=16, epochs=1, batch_size=64)
PARTS = {
    "representation": partial(small(MemoryBasedPredictor), batch_size=8, sequence_length=4),
    "reward": partial(small(DIAYN), batch_size=8),
}


class Contrary(RewardPart):
    """Pays for what the task does not."""

    def reward(self, experience):
        return -experience.time_step.reward

    def train_step(self, experience, state):
        return AlgStep(info=LossInfo())

    def phases(self):
        return []


def test_the_whole_agent_resumes_exactly_and_loads_as_a_policy(tmp_path):
    make = partial(build, Agent, controller=SMALL_SAC, **PARTS)
    whole = trained("Pendulum-v1", make, 120, log_every=1)
    trained("Pendulum-v1", make, 120, log_every=1, run_dir=tmp_path, callbacks=[stop_at(60)])
    with pytest.warns(alfcore.training.ResumeWarning, match="callbacks"):
        assert_same_weights(alfcore.resume(tmp_path), whole)
    named = ["controller/loss/actor", "representation/loss/observation", "reward/accuracy"]
    assert {*(f"train/{name}" for name in named), "reward/learning_rate"} <= whole.metrics.keys()
    seen = np.ones(3, np.float32)
    assert alfcore.load_policy(tmp_path)(seen) == alfcore.Policy(whole.algorithm, seed=0)(seen)


@pytest.mark.parametrize(
    "make",
    [
        partial(Agent, controller=SMALL_PPO, **PARTS),
        partial(small(Merlin), unroll_length=16, epochs=1),
    ],
    ids=["agent", "merlin"],
)
def test_training_sees_the_latents_that_acting_saw(make):
    env = alfcore.make_env("CartPole-v1", 4, seed=0)
    agent = build(make, env)
    collector, learner = Collector(agent, env), Learner(agent)
    for _ in range(3):
        with torch.no_grad():  # so that the policy depends on them
            for name, parameter in agent.named_parameters():
                parameter.add_(torch.randn_like(parameter) * ("heads" in name))
        metrics = learner.learn(collector.collect(16))
        assert metrics.get("controller/kl", metrics.get("kl")) < 1e-6


@pytest.mark.parametrize("controller", [SMALL_PPO, partial(DQN, warmup_steps=100, batch_size=32)])
def test_a_controller_learns_from_the_reward_of_the_part(controller):
    env = alfcore.make_env(testing.PolicyProbe, 8, seed=0)
    agent = build(Agent, env, reward=Contrary, controller=partial(controller, learning_rate=0.01))
    alfcore.train(agent, env, 1000, compile=False, progress=False)
    assert alfcore.evaluate(agent, env, 32).mean_return == 0


def test_the_reward_that_a_part_replaces_reaches_no_other():
    def make(env):
        return build(Agent, env, controller=SMALL_PPO, **PARTS)

    scaled = partial(wrappers.TransformReward, func=lambda r: 9 * r)
    assert_same_weights(trained(make=make), trained(make=make, env_options={"wrappers": [scaled]}))


def test_diayn_pays_the_log_odds_of_the_skill_and_keeps_it_for_an_episode():
    env = alfcore.make_env(skills.PointMass, 64, max_episode_steps=3)
    agent = build(Agent, env, reward=partial(DIAYN, skills=2))
    part, experience = agent.parts.reward, Collector(agent, env).collect(7)
    skill = experience.rollout_info["reward"]
    assert torch.equal(skill, skill[[0, 4]].repeat_interleave(4, 0))
    assert 16 < (skill[0] != skill[4]).sum() < 48
    with torch.no_grad():
        part.logits.weight.zero_(), part.logits.bias.copy_(torch.tensor([0, math.log(3)]))
        seen = agent.experience_of("controller", experience).time_step
    assert_close(seen.reward, torch.where(skill == 1, 1.5, 0.5).log(), 1e-6)
    assert torch.equal(seen.observation["reward_output"], skill)
    part.choose(1)
    assert part.predict_step(env.reset(), skill[0]).output.all()


def test_diayn_learns_skills_that_can_be_told_apart():
    env = alfcore.make_env(skills.PointMass, 16, seed=0)
    controller = partial(PPO, unroll_length=41, epochs=4, learning_rate=3e-3)
    agent = build(Agent, env, reward=partial(DIAYN, skills=4), controller=controller)
    alfcore.train(agent, env, 16_000, compile=False, progress=False)
    assert skills.paths(agent, 40)[2] > 0.8


def test_masks_and_the_critics_leaves_pass_the_representation_by():
    box = spaces.Box(-1, 1, (2,))
    space = spaces.Dict(seen=box, deep=spaces.Dict(secret=box), action_mask=spaces.Box(0, 1, (3,)))
    env = alfcore.make_env(partial(Echo, space, spaces.Discrete(3)), 2, seed=0)
    agent = build(Agent, env, representation=VAE, critic_only=["deep.secret"])
    experience = Collector(agent, env).collect(3)
    with torch.no_grad():
        shown = agent.experience_of("controller", experience).time_step.observation
    real = experience.time_step.observation
    assert_close(shown["critic_only"], (real["deep"]["secret"],))
    assert_close(shown["action_mask"], real["action_mask"])
    assert [*agent.parts.representation.decoder.specs] == ["seen"]
    assert agent.parts.controller.critic_only == ("critic_only",)
    assert alfcore.Policy(agent)({"seen": box.sample(), "action_mask": np.array([0, 0, 1])}) == 2


def test_a_controller_learns_on_the_latent_of_a_vae():
    controller = partial(PPO, unroll_length=32, gamma=0.8)
    make = partial(Agent, representation=partial(VAE, latent_size=4), controller=controller)
    testing.check_learns(make, testing.MaskProbe())


def test_a_predictor_carries_a_cue_for_a_controller_without_memory():
    part = partial(MemoryBasedPredictor, memory_size=32, sequence_length=8, learning_rate=3e-3)
    make = partial(Agent, representation=part, controller=partial(PPO, unroll_length=32))
    testing.check_learns(make, testing.MemoryProbe())


@pytest.mark.parametrize(
    "make",
    [Merlin, partial(PPO, memory="transformer"), partial(PPO, memory="external")],
    ids=["merlin", "transformer", "external"],
)
def test_it_remembers_a_cue(make):
    options = {"unroll_length": 32, "epochs": 4, "sequence_length": 8, "learning_rate": 3e-3}
    testing.check_learns(partial(make, **options, memory_size=32), testing.MemoryProbe())


def test_merlins_policy_does_not_train_its_predictor_and_its_reads_count_as_usage():
    env = alfcore.make_env("CartPole-v1", 2, seed=0)
    agent = build(Merlin, env, memory_rows=8, read_keys=1)
    experience = Collector(agent, env).collect(3)
    # A write adds 1 after a decay of 7/8, and the read of each of the two adds 1/4.
    assert experience.state.actor[0].memory.usage.sum(-1)[1:3, 0].tolist() == pytest.approx(
        [1.25, (1.25 + 0.25) * 7 / 8 + 1.25]
    )
    with torch.no_grad():
        experience = agent.preprocess_experience(experience)
    losses = agent.train_step(experience, agent.initial_state(2)).info.losses
    (losses["policy"] + losses["value"]).sum().backward()
    assert agent.core.reader.keys.weight.grad.any()
    assert not any(p.grad is not None and p.grad.any() for p in agent.predictor.parameters())


@pytest.mark.parametrize(
    ("controller", "action"),
    [
        (small(A2C), BoundedTensorSpec((), torch.int64, 0, 2)),
        (partial(small(TD3), memory="gru"), BoundedTensorSpec(2)),
        (small(MuZero), BoundedTensorSpec((), torch.int64, 0, 2)),
    ],
    ids=["a2c", "td3", "muzero"],
)
@pytest.mark.slow
def test_other_controllers_keep_the_contract(controller, action):
    make = partial(Agent, representation=small(VAE), reward=small(DIAYN), controller=controller)
    testing.check_algorithm(make, TensorSpec(3), action, skip=["learning"])


@pytest.mark.parametrize(
    "make",
    [
        partial(Agent, representation=small(MemoryBasedPredictor), memory="transformer"),
        small(Merlin),
    ],
    ids=["agent", "merlin"],
)
@pytest.mark.slow
def test_it_exports_with_its_memory(make, tmp_path):
    agent = build(make, alfcore.make_env("Pendulum-v1"))
    with torch.no_grad():
        for parameter in agent.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    alfcore.training.export(agent, tmp_path / "policy.onnx")
    session, policy = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), alfcore.Policy(agent)
    kinds = {"tensor(bool)": bool, "tensor(float)": np.float32}
    state = {i.name: np.zeros([1, *i.shape[1:]], kinds[i.type]) for i in session.get_inputs()}
    for seen in torch.randn(6, 3).numpy():
        action, *rest = session.run(None, state | {"observation": seen[None]})
        np.testing.assert_allclose(action[0], policy(seen), atol=1e-4)
        state = {
            o.name[5:]: value for o, value in zip(session.get_outputs()[1:], rest, strict=True)
        }


def test_the_agents_seed_reaches_its_parts():
    def weights(seed, **parts):
        return nest.flatten(dict(build(Agent, env, seed=seed, **parts).named_parameters()))[-1]

    env = alfcore.make_env("CartPole-v1")
    assert torch.equal(weights(0, reward=DIAYN), weights(0, reward=DIAYN))
    assert not torch.equal(weights(0, reward=DIAYN), weights(1, reward=DIAYN))
    own = partial(DIAYN, seed=5)
    assert torch.equal(weights(0, reward=own), weights(1, reward=own))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": VAE}, "reward cannot be a VAE, which is a representation"),
        ({"controller": DIAYN}, "controller cannot be a DIAYN, which is a reward"),
        ({"reward": "dyain"}, "Did you mean 'diayn'"),
        ({"controller": partial(PPO, memory="gru"), "memory": "lstm"}, "memory is given both"),
        ({"controller": partial(PPO, critic_only=["x"])}, "Give critic_only to the Agent"),
        ({"reward": DIAYN, "controller_options": {"reward_weights": [1]}}, "to the reward part"),
        ({"reward_options": {"skills": 2}}, "but no reward"),
        ({"learning_rate": 0.1}, "Agent has no option 'learning_rate'"),
    ],
)
def test_a_wrong_part_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Agent(
            {"x": TensorSpec(1), "y": TensorSpec(1)},
            BoundedTensorSpec(1, torch.float32, -1, 1),
            **options,
        )


def test_a_part_is_not_trained_alone():
    env = alfcore.make_env("CartPole-v1")
    with pytest.raises(ValueError, match="Give it to an Agent"):
        alfcore.train(build(VAE, env), env, 100)


def test_the_command_takes_parts_by_name(tmp_path):
    parts = ["--reward", "diayn", "--controller", "a2c", "--representation", "vae"]
    run = ["--reward-options", "skills=3", "--steps", "100", "--run-dir", str(tmp_path)]
    assert main(["train", "agent", "CartPole-v1", *parts, *run]) == 0
    parts = alfcore.load_run(tmp_path).algorithm().parts
    assert (list(map(type, parts.values())), parts.reward.skills) == ([DIAYN, VAE, A2C], 3)


def test_a_representation_with_memory_replays_windows():
    env, controller = alfcore.make_env("Pendulum-v1"), partial(SAC, burn_in=8, state_stride=4)
    for part, expected in [(MemoryBasedPredictor, (16, 8, 4)), (VAE, (1, 0, 1))]:
        for phase in build(Agent, env, representation=part, controller=controller).phases():
            source = phase.source
            assert (source.window, source.burn_in, source.state_stride) == expected


def test_a_reward_of_another_shape_is_blamed_on_its_part():
    class Short(RewardPart):
        def reward(self, experience):
            return experience.time_step.reward[1:]

        def train_step(self, experience, state):
            return AlgStep()

    env = alfcore.make_env("CartPole-v1", 2)
    agent = build(Agent, env, reward=Short, controller=partial(A2C, unroll_length=4))
    with pytest.raises(ValueError, match=r"Short.reward must .* \(5, 2\), but returned \(4, 2\)"):
        alfcore.train(agent, env, 8, progress=False)


def test_a_subclass_that_takes_a_built_ins_name_does_not_replace_it():
    proxy = type("PPO", (PPO,), {"__module__": PPO.__module__})
    assert built_in()["ppo"] is PPO is proxy.__base__


class Lens(Part):
    """A representation of one number. Its own loss has no slope, and at first it is blind."""

    def build(self):
        super().build()
        self.weight, self.output_spec = torch.nn.Parameter(torch.zeros(1)), TensorSpec(1)

    def rollout_step(self, time_step, state):
        return AlgStep(self.weight * time_step.observation)

    def train_step(self, experience, state):
        output = self.weight * experience.time_step.observation
        return AlgStep(output, (), LossInfo({"none": 0 * output.sum()}))


@pytest.mark.parametrize("end_to_end", [True, False])
def test_the_controllers_slope_reaches_the_representation_only_end_to_end(end_to_end):
    linear = {"dueling": False, "n_step": 1, "warmup_steps": 0, "batch_size": 1, **LINEAR}
    controller = partial(DQN, optimizer="sgd", learning_rate=0.1, updates_per_step=1, **linear)
    agent = Agent(SEEN, CHOICE, representation=Lens, controller=controller, end_to_end=end_to_end)
    set_q(agent.parts.controller.critic, 0.5, 0)
    batch = sequence([3, 0], [0], [2], {1: TERMINATION})
    empty = dict.fromkeys(["representation", "controller"], ())
    Learner(agent).learn(batch._replace(state=empty, rollout_info=empty | {"reward_output": ()}))
    # Q = 0.5 x weight x 3 should be 2, so the slope of its half squared error is -2 x 1.5.
    assert agent.parts.representation.weight.item() == pytest.approx(0.1 * 3 * end_to_end)


@pytest.mark.parametrize("controller", [SMALL_PPO, SMALL_SAC])
def test_end_to_end_the_controller_trains_on_the_same_recurrent_representation(controller):
    def first_metrics(end_to_end):
        still = partial(controller, learning_rate=0.0)
        parts = {"representation": partial(PARTS["representation"], learning_rate=0.0)}
        make = partial(build, Agent, controller=still, end_to_end=end_to_end, **parts)
        return trained("Pendulum-v1", make, 48).metrics

    joined, apart = first_metrics(True), first_metrics(False)
    assert joined.pop("train/controller/gradient_norm") > apart["train/controller/gradient_norm"]
    for name in (name for name in joined if name.startswith("train/controller/")):
        assert joined[name] == pytest.approx(apart[name], rel=1e-4, abs=1e-6), name


@pytest.mark.slow
def test_an_end_to_end_agent_keeps_the_contract():
    make = partial(Agent, controller=small(SAC), end_to_end=True, **PARTS)
    testing.check_algorithm(make, *Cell("", "nested", "mixed", True, None).specs, skip=["learning"])
