import math
from functools import partial

import pytest
import torch
from torch import nn

import alfcore
from alfcore import Experience, TimeStep, nest, ops, testing
from alfcore.algorithms import (
    DDPG,
    DQN,
    PQN,
    SAC,
    TD3,
    TD7,
    TQC,
    TRPO,
    XQC,
    CrossQ,
    Rainbow,
    SimbaV2,
    UnsupportedSpecError,
)
from alfcore.distributions import compute_kl
from alfcore.networks import Target
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.steps import valid_mask
from alfcore.training import Collector, Learner
from alfcore.updates.trust_region import conjugate_gradient
from tests.toys import assert_close, build, small, trained

CHOICE = BoundedTensorSpec((), torch.int64, 0, 1)
MASKED = {"seen": TensorSpec(1), "action_mask": TensorSpec(2, torch.bool)}
QUICK = {
    "warmup_steps": 100,
    "batch_size": 64,
    "learning_rate": 3e-3,
    "target_rate": 0.05,
    "gamma": 0.8,
}


@pytest.mark.parametrize(
    "make",
    [
        partial(DQN, **QUICK, epsilon=0.3),
        partial(SAC, **QUICK, temperature=0.02),
        partial(DDPG, **QUICK, noise=0.3),
        partial(TD3, **QUICK, noise=0.3),
        partial(TRPO, gamma=0.8, unroll_length=32),
        partial(PQN, gamma=0.8, hidden_sizes=[32], epsilon=0.1, learning_rate=3e-3, batch_size=64),
    ],
    ids=lambda make: make.func.__name__,
)
def test_it_learns_every_probe(make):
    testing.check_algorithm(make, skip=list(testing.contract.CHECKS), steps=10_000)


@pytest.mark.parametrize(
    ("kind", "continuous", "options"),
    [
        (SimbaV2, True, {}),
        (XQC, True, {}),
        (CrossQ, True, {"target_rate": None, "temperature": 0.02}),
        (TQC, True, {"temperature": 0.02}),
        (TD7, True, {"embedding_size": 16, "noise": 0.3, "target_rate": 1, "target_every": 5}),
        (Rainbow, False, {}),
        (DQN, False, {"munchausen": 0.9, "epsilon": 0.3}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_variant_learns_to_follow_a_cue_and_to_wait_for_a_reward(kind, continuous, options):
    make = partial(kind, **QUICK | {"hidden_sizes": [32], "updates_per_step": 1} | options)
    for probe in (testing.PolicyProbe, testing.TruncationProbe):
        testing.check_learns(make, probe(continuous), steps=5000)


def test_recurrent_prioritised_dqn_remembers_a_cue_for_ten_steps():
    make = partial(
        DQN,
        **QUICK | {"gamma": 0.95},
        memory="gru",
        priorities="proportional",
        sequence_length=12,
        burn_in=0,
        updates_per_step=0.1,
    )
    testing.check_learns(make, testing.MemoryProbe(gap=10))


def sequence(rewards, step_types, discounts, observation, action=0):
    step_type, shape = torch.tensor(step_types)[:, None], (len(rewards), 1)
    action = torch.full(shape, action)
    reward, discount = (torch.tensor(values).float()[:, None] for values in (rewards, discounts))
    return Experience(
        TimeStep(step_type, reward, discount, observation, action),
        action,
        valid=valid_mask(step_type),
    )


def fix(values, biases):
    """Make heads give these outputs, whatever they read."""
    for member, bias in zip(values.members, biases, strict=True):
        member[-1].weight.data.zero_()
        member[-1].bias.data = torch.tensor(bias).float()


def errors(agent, experience):
    state = agent.initial_train_state(agent.initial_state(1), 1)
    return agent.train_step(experience, state).info


@pytest.mark.parametrize(
    ("double_q", "mask", "bootstrap"), [(False, [1, 0], 1), (False, [1, 1], 100), (True, [1, 1], 1)]
)
def test_dqn_bootstraps_from_the_best_legal_action(double_q, mask, bootstrap):
    agent = DQN(MASKED, CHOICE, dueling=False, double_q=double_q, n_step=1, gamma=0.5)
    fix(agent.critic.values, [[0, -1]]), fix(agent.target.network.values, [[1, 100]])
    seen = {"seen": torch.zeros(2, 1, 1), "action_mask": torch.tensor([[[1, 1]], [mask]]).bool()}
    assert errors(agent, sequence([0, 2], [0, 1], [1, 1], seen)).priority == 2 + 0.5 * bootstrap


@pytest.mark.parametrize(("discount", "target"), [(1, 4), (0, 2)])
def test_n_steps_stop_at_the_episodes_end(discount, target):
    agent = DQN(TensorSpec(1), CHOICE, dueling=False, n_step=3, gamma=0.5)
    fix(agent.critic.values, [[0, 0]]), fix(agent.target.network.values, [[8, 8]])
    experience = sequence([0, 1, 2, 100], [0, 1, 2, 0], [1, 1, discount, 1], torch.zeros(4, 1, 1))
    assert errors(agent, experience).priority == target


@pytest.mark.parametrize("n", [1, 3, 20])
def test_the_parts_of_n_steps_make_the_return(n):
    rewards, values, discounts = torch.rand(3, 12, 5)
    step_types = torch.randint(3, (12, 5))
    reward, discount, row = ops.n_step_transitions(rewards, step_types, discounts, 0.9, n)
    expected = ops.n_step_return(rewards, values, step_types, discounts, 0.9, n)
    assert_close(reward + discount * values.gather(0, row), expected, 1e-5)


def test_discrete_sac_averages_exactly_and_takes_the_lower_critic():
    agent = SAC(TensorSpec(1), CHOICE, gamma=0.5, temperature=2.0)
    agent.actor.heads.heads[0].logits.weight.data.zero_()
    (
        fix(agent.critic.values, [[3, 1, -1], [5, 1, -1]]),
        fix(agent.target.network.values, [[7, 1, -1], [9, 0, 0]]),
    )
    info, bonus = (
        errors(agent, sequence([0, 1], [0, 1], [1, 1], torch.zeros(2, 1, 1))),
        2 * math.log(2),
    )
    target = 1 + 0.5 * (7 + bonus)
    assert info.losses["critic"].item() == pytest.approx(
        ((4 - target) ** 2 + (6 - target) ** 2) / 2
    )
    assert info.losses["actor"].item() == pytest.approx(-3 - bonus)
    [slope] = torch.autograd.grad(info.losses["temperature"], agent.log_temperature)
    assert slope.tolist() == pytest.approx([0, 0.7 * math.log(2)])
    reached = torch.autograd.grad(
        info.losses["actor"], list(agent.critic.parameters()), allow_unused=True
    )
    assert set(reached) == {None}


@pytest.mark.parametrize(("rate", "period", "expected"), [(0.5, 1, [4, 6, 7]), (1, 2, [0, 8, 8])])
def test_targets_follow_softly_or_by_periodic_copies(rate, period, expected):
    layer = nn.BatchNorm1d(1)
    target, seen = Target(layer, rate, period), []
    layer.bias.data += 8
    layer.running_mean += 8
    for _ in expected:
        target.follow()
        seen.append((target.network.bias.item(), target.network.running_mean.item()))
    assert seen == list(zip(expected, expected, strict=True))


def test_td3_updates_its_actor_and_targets_half_as_often():
    run = trained("Pendulum-v1", partial(small, TD3), 64)
    assert [runner.updates for runner in run.learner.runners] == [44, 22]
    assert run.algorithm.target.calls == run.algorithm.target_actor.calls == 22


def test_correlated_noise_has_its_deviation_and_correlation():
    env = alfcore.make_env("alfcore/Pendulum", 500)
    agent = build(DDPG, env, noise=0.1, noise_correlation=0.8)
    agent.actor.heads.heads[0].value.weight.data.zero_()
    action = Collector(agent, env).collect(6).action[..., 0]
    assert action.std(1).tolist() == pytest.approx([0.2] * 7, rel=0.1)
    assert torch.corrcoef(action).diag(1).tolist() == pytest.approx([0.8] * 6, abs=0.05)


@pytest.mark.parametrize("kind", [SAC, TD3])
def test_unbounded_actions_are_refused_by_name(kind):
    with pytest.raises(UnsupportedSpecError, match=r"finite bounds, but action\.b is .*Use PPO"):
        kind(
            TensorSpec(1), {"a": BoundedTensorSpec(1), "b": BoundedTensorSpec(1, maximum=math.inf)}
        )


class DecodingSAC(SAC):
    def build(self):
        super().build()
        self.decoder = nn.Linear(self.critic.encoder.output_spec.numel, 3)

    def train_step(self, experience, state):
        step = super().train_step(experience, state)
        seen = experience.time_step.observation[: len(step.output.critic)]
        error = (self.decoder(step.output.critic) - seen).square().mean(-1)
        return step._replace(info=step.info.with_losses(decoding=error))


def encoder(spec):
    return nn.Sequential(nn.Linear(spec.numel, 16), nn.BatchNorm1d(16), nn.Dropout(0.1))


def test_a_short_subclass_adds_a_loss_on_its_own_encoder():
    make = partial(DecodingSAC, encoders=encoder, learning_rate=0.01)
    testing.check_algorithm(make, TensorSpec(3), BoundedTensorSpec(1), skip=["learning"])
    run = trained("Pendulum-v1", partial(small, make, batch_size=32), 240, log_every=1)
    first, *_, last = (r["train/loss/decoding"] for r in run.history if r["updates"])
    assert last < first / 3
    [norm] = (m for m in run.algorithm.critic.modules() if isinstance(m, nn.BatchNorm1d))
    assert norm.num_batches_tracked == run.learner.updates


def test_conjugate_gradients_solve_a_system():
    matrix, target = torch.randn(5, 5).double(), torch.randn(5).double()
    matrix = matrix @ matrix.T + torch.eye(5)
    assert_close(conjugate_gradient(matrix.mv, target, 9), torch.linalg.solve(matrix, target), 1e-6)


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_trpo_goes_to_the_edge_of_its_trust_region(memory):
    env = alfcore.make_env("Pendulum-v1", 4, seed=0)
    agent = build(TRPO, env, max_kl=0.02, damping=0.01, memory=memory, normalize_observations=False)
    experience = Collector(agent, env).collect(16)
    Learner(agent).learn(experience)
    policy = agent.estimate(experience.time_step, nest.index(experience.state, 0))[0].policy
    assert (
        0.01
        < ops.masked_mean(compute_kl(experience.rollout_info.policy, policy), experience.valid)
        <= 0.02
    )
