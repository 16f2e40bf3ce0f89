import math
from functools import partial

import numpy as np
import pytest
import torch

import alfcore
from alfcore import Experience, TimeStep, testing
from alfcore.algorithms import AIRL, BC, DQN, GAIL, IQL, PPO, SAC, TD3, Agent
from alfcore.data import Dataset, Episode
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.testing.demonstrations import demonstrations
from alfcore.training import Collector, annotate
from tests.toys import assert_close, build

SPECS = TensorSpec(1), BoundedTensorSpec(1, torch.float32, -1, 1)
EXACT = {"hidden_sizes": [], "normalize_observations": False}
QUIET = {"progress": False, "compile": False}


def set_linear(layer, *weights, bias=0.0):
    layer.weight.data, layer.bias.data = torch.tensor([weights]).float(), torch.tensor([bias])


def episode(*observations, discount=0.0, env_id=0, reward=7.0):
    step_type = torch.tensor([0] + [1] * (len(observations) - 2) + [2])[:, None]
    seen = torch.tensor(observations).float()[:, None, None]
    discounts, ids = torch.where(step_type == 2, discount, 1.0), torch.full_like(step_type, env_id)
    steps = TimeStep(step_type, reward + 0 * discounts, discounts, seen, env_id=ids)
    return Experience(steps, 0 * seen, valid=step_type != 2)


def part(kind, **options):
    controller = partial(SAC, gamma=0.5)
    return Agent(
        *SPECS, reward=partial(kind, **EXACT | options), controller=controller
    ).parts.reward


def test_an_undecided_discriminator_prefers_no_length_of_episode():
    set_linear((gail := part(GAIL)).judge[0], 0, 0, 0)
    for steps in (1, 10):
        rewards = gail.reward(episode(*range(steps + 1)))[1:, 0]
        assert (rewards * 0.5 ** torch.arange(steps)).sum().item() == pytest.approx(2 * math.log(2))
    assert gail.reward(episode(0, 1, discount=1.0))[1].item() == pytest.approx(math.log(2))


@pytest.mark.parametrize(("env_id", "sign"), [(-1, -1), (0, 1)])
def test_each_termination_adds_an_absorbing_sample_on_both_sides(env_id, sign):
    set_linear((gail := part(GAIL)).judge[0], 1, 0, 3)  # the logit is s, or 3 once absorbed
    ended, cut = (
        gail.train_step(episode(1, 2, 9, discount=d, env_id=env_id), ()).info.losses["verdict"]
        for d in (0.0, 1.0)
    )
    one, two, three = (math.log1p(math.exp(sign * logit)) for logit in (1, 2, 3))
    assert cut[:2, 0].tolist() == pytest.approx([one, two])
    assert ended[:2, 0].tolist() == pytest.approx([one, two + three])


def test_gails_other_reward_and_its_entropy_bonus():
    gail = part(GAIL, task_weight=2, use_action=False, entropy_weight=0.25)
    set_linear(gail.judge[0], 0, 0)
    batch = episode(1, 2, discount=1.0)
    assert gail.reward(batch)[1].item() == pytest.approx(14 - math.log(2))
    assert gail.train_step(batch, ()).info.losses["verdict"][0].item() == pytest.approx(
        0.75 * math.log(2)
    )


def test_airls_logit_is_the_shaped_reward_less_the_log_probability():
    airl = part(AIRL)
    set_linear(airl.gain[0], 1)
    set_linear(airl.potential[0], 10)
    batch = episode(1, 2, 3)._replace(extras=torch.full((3, 1), -2.0))
    assert airl.reward(batch)[1:, 0].tolist() == [1 + 0.5 * 20 - 10, 2 - 20]
    assert airl.train_step(batch, ()).info.losses["verdict"][0].item() == pytest.approx(
        math.log1p(math.exp(3))
    )


def test_airl_gets_the_controllers_log_probability_without_its_gradient():
    env = alfcore.make_env("CartPole-v1", 2, seed=0)
    agent = build(Agent, env, reward=AIRL, controller=PPO, memory="gru")
    experience = Collector(agent, env).collect(30)
    extras = agent.phases()[1].preprocessing()(experience).extras
    assert_close(
        extras, experience.rollout_info["controller"].policy.log_prob(experience.action), 1e-5
    )
    assert not extras.requires_grad
    for controller in (DQN, TD3):
        specs = SPECS if controller is TD3 else (env.observation_spec(), env.action_spec())
        with pytest.raises(ValueError, match="AIRL needs a distribution of actions"):
            Agent(*specs, reward=AIRL, controller=controller)


def test_a_learned_reward_is_reused_as_it_is_without_data():
    env = alfcore.make_env(testing.PolicyProbe(), 8, seed=0)
    data = demonstrations(env, 64)
    agent = build(Agent, env, reward=partial(AIRL, use_action=True), controller=PPO)
    alfcore.train(agent, env, 3000, data=data, **QUIET)
    learned = agent.parts.reward.requires_grad_(False)
    before = {name: value.clone() for name, value in learned.state_dict().items()}
    student = build(Agent, env, reward=lambda *_: learned, controller=DQN)
    alfcore.train(student, env, 2000, **QUIET)
    assert_close(dict(learned.state_dict()), before)
    assert alfcore.evaluate(student, env, 32).mean_return == 1
    [batch] = annotate(data, student, "reward").batches(64, shuffle=False)
    assert_close(batch.time_step.reward[1], learned.reward(batch)[1], 1e-6)


class Misleading(testing.PolicyProbe):
    """Pays for the wrong choice, so only imitation finds the right one."""

    def step(self, state, action):
        return (step := super().step(state, action))._replace(reward=1 - step.reward)


@pytest.mark.parametrize("reward", [GAIL, partial(AIRL, use_action=True)])
@pytest.mark.parametrize("controller", [PPO, partial(SAC, batch_size=64, warmup_steps=200)])
def test_a_reward_part_imitates_whatever_the_environment_pays(reward, controller):
    testing.check_learns(partial(Agent, reward=reward, controller=controller), Misleading(), 8000)


@pytest.mark.parametrize(
    ("make", "probe"),
    [
        (BC, testing.MixedActionProbe()),
        (partial(BC, memory="gru", memory_size=16), testing.MemoryProbe()),
        (partial(IQL, hidden_sizes=[32]), testing.MaskProbe()),
    ],
)
def test_it_learns_from_data_alone(make, probe):
    testing.check_learns(partial(make, batch_size=64), probe, 3000)


def test_iql_finds_the_good_action_that_most_of_the_log_misses():
    actions = np.random.default_rng(0).choice([-0.5, 0.5], 200, p=[0.8, 0.2])
    log = [Episode([[0], [1]], [[action]], [2 * (action > 0)], [True]) for action in actions]
    data, chosen = Dataset.from_episodes(log, *SPECS), {}
    for kind in (BC, IQL):
        agent = kind(*SPECS, hidden_sizes=[16], batch_size=64, learning_rate=0.01)
        alfcore.train(agent, data=data, steps=600, **QUIET)
        chosen[kind] = alfcore.Policy(agent)(np.zeros(1)).item()
    assert chosen == {BC: pytest.approx(actions.mean(), abs=0.15), IQL: pytest.approx(0.5, abs=0.1)}


def test_iqls_losses_are_those_of_the_paper():
    agent = IQL(
        *SPECS, critics=1, gamma=0.5, expectile=0.8, advantage_weight=2, max_weight=5, **EXACT
    )
    set_linear(agent.critic.values.members[0][0], 0, 0)
    set_linear(agent.target.network.values.members[0][0], 1, 0)
    set_linear(agent.state_value[0], 0, bias=2.0)
    set_linear(agent.actor.heads.heads[0].loc, 0)
    batch = episode(1, 4, 0, discount=1.0)  # the advantages are -1 and 2
    losses = agent.train_step(
        batch, agent.initial_train_state(agent.initial_state(1), 1)
    ).info.losses
    surprise = math.log(2 * math.pi) / 2
    assert losses["value"][:, 0].tolist() == pytest.approx([0.2, 0.8 * 4])
    assert losses["actor"][:, 0].tolist() == pytest.approx([math.exp(-2) * surprise, 5 * surprise])
    assert losses["critic"][:, 0].tolist() == [(7 + 0.5 * 2) ** 2 / 2] * 2


@pytest.mark.parametrize("heads", ["squashed", "beta"])
def test_demonstrations_on_and_past_the_bound_train_to_finite_weights(heads):
    data = Dataset.from_episodes([Episode([[0], [1], [2]], [[1], [1.5]], [0, 0])], *SPECS)
    agent = BC(*SPECS, heads=heads, hidden_sizes=[8], batch_size=8, learning_rate=0.05)
    alfcore.train(agent, data=data, steps=200, **QUIET)
    assert 0.9 < alfcore.Policy(agent)(np.zeros(1)).item() <= 1
