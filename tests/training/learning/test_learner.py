"""The contract between an algorithm and the learner, in the forms that other methods need."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import alfcore
from alfcore import AlgStep, Experience, LossInfo, TimeStep, eager
from alfcore.algorithms import Algorithm
from alfcore.training import Collector, Learner
from alfcore.training.learning.losses import reduce
from alfcore.updates import Optimize, Phase, Rollout, Update, UpdateRule
from tests.toys import Counter, Reinforce, assert_close, build, small_ppo, trained


class Numbers(Algorithm):
    """Two numbers, x = 1 and y = 2, and a target copy of x."""

    def build(self):
        self.x, self.y = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(2.0))
        self.register_buffer("target", torch.zeros(()))

    def rollout_step(self, time_step, state):
        return AlgStep(time_step.prev_action)

    def train_step(self, experience, state):
        return AlgStep(info=LossInfo(self.losses()))

    def losses(self):
        return {"product": self.x * self.y, "part": {"square": (self.x + self.y) ** 2}}

    def after_update(self):
        self.target.copy_(self.x)


def learn(iterations=1, **methods):
    env = alfcore.make_env(Counter)
    agent = build(type("Custom", (Numbers,), methods), env)
    learner, experience = Learner(agent), Collector(agent, env).collect(3)
    return agent, [learner.learn(experience) for _ in range(iterations)]


SGD = Optimize(0.25, "sgd")


def test_each_loss_trains_only_its_own_parameters_from_the_same_weights():
    updates = lambda self: [Update(SGD, [self.x], ["product"]), Update(SGD, [self.y], ["part"])]  # noqa: E731
    agent, [metrics] = learn(phases=lambda self: [self.phase(updates=updates(self))])
    assert (agent.x, agent.y, agent.target) == (1 - 0.25 * 2, 2 - 0.25 * 6, 0.5)
    assert metrics == pytest.approx(
        {"loss/product": 2, "loss/part.square": 9, "gradient_norm": 40**0.5}
    )


def test_phases_have_their_own_step_and_pace():
    def phases(self):
        return [
            Phase(
                lambda *_: AlgStep(info=LossInfo({"x": self.x * 1})),
                Rollout(epochs=2),
                [Update(SGD, [self.x])],
                name="policy",
            ),
            Phase(
                lambda *_: AlgStep(info=LossInfo({"y": self.y * 1})),
                Rollout(),
                [Update(SGD, [self.y])],
                every=2,
                name="model",
            ),
        ]

    agent, metrics = learn(3, phases=phases)
    assert (agent.x, agent.y) == (1 - 6 * 0.25, 2 - 2 * 0.25)
    assert ["model/loss/y" in entry for entry in metrics] == [True, False, True]


def test_a_rule_can_differentiate_twice_and_search_along_a_line():
    class Newton(UpdateRule):
        @eager
        def direction(self, objective):
            [x], (loss, _) = objective.parameters, objective()
            [slope] = torch.autograd.grad(loss, x, create_graph=True)
            step = 8 * slope / torch.autograd.grad(slope, x)[0]
            while objective([x - step])[0] >= loss:
                step = step / 2
            return [step]

        def apply(self, parameters, direction, state):
            parameters[0].sub_(direction[0])

    def phases(self):
        self.y.requires_grad_(False)
        return [self.phase(updates=[Update(Newton(), [self])])]

    agent, _ = learn(phases=phases)
    assert agent.x == -3  # the minimum of 2 x + (x + 2)^2


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"losses": lambda self: {"a": self.x * 2}}, r"No gradient reaches \['y'\]"),
        (
            {"phases": lambda self: [self.phase(updates=[Update(SGD, [self.x])])]},
            r"No phase trains \['y'\]",
        ),
        (
            {"phases": lambda self: [self.phase(updates=[Update(SGD, [self], ["prodct"])])]},
            "Did you mean 'product'",
        ),
        (
            {"phases": lambda self: [self.phase(updates=[Update(SGD, [self], ["product"])])]},
            r"No Update uses the losses \['part.square'\]",
        ),
        ({"phases": lambda self: [self.phase(), self.phase()]}, "a name of its own"),
        (
            {"losses": lambda self: {"a": self.x * self.y * torch.ones(3, 1)}},
            r"loss 'a' has shape \(3, 1\).*\(4, 1\)",
        ),
        ({"train_step": lambda self, *_: self.x}, r"must return AlgStep\(info=LossInfo"),
        (
            {"rollout_step": lambda *_: AlgStep(torch.zeros(1, 1).long())},
            r"rollout_step's output is a batch of \(1, 1\)",
        ),
        (
            {"rollout_step": lambda _, step, __: AlgStep(step.prev_action, step.reward)},
            "rollout_step's state does not match its spec",
        ),
        (
            {"rollout_step": lambda _, step, __: AlgStep(step.prev_action, (), {"n": 1})},
            "info.n must be a tensor",
        ),
        (
            {"preprocess_experience": lambda _, e: e._replace(extras={"z": torch.zeros(3)})},
            "experience.extras.z must be",
        ),
    ],
)
def test_a_broken_contract_is_named(methods, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learn(**methods)


def test_losses_are_weighted_means_over_valid_steps():
    values = torch.tensor([[1.0, 4.0, torch.nan]])
    batch = Experience(
        TimeStep(), valid=torch.tensor([[True, True, False]]), weight=torch.tensor([[1, 0.5, 1]])
    )
    step = AlgStep(info=LossInfo({"each": values, "whole": torch.tensor(7.0)}, {"each": values}))
    assert reduce(step, batch)[:2] == ({"each": 1.5, "whole": 7}, {"each": 2.5})
    assert reduce(step, batch._replace(valid=batch.valid & False)).losses["each"] == 0


@pytest.mark.parametrize(("unroll_length", "batch_size"), [(1, 1), (3, 2)])
def test_tiny_and_empty_batches_leave_the_weights_finite(unroll_length, batch_size):
    run = trained(
        partial(Counter, 1),
        partial(small_ppo, unroll_length=unroll_length, batch_size=batch_size),
        12,
    )
    assert all(tensor.isfinite().all() for tensor in run.algorithm.state_dict().values())


def test_plain_modules_act_in_eval_mode_and_train_in_train_mode():
    encoder = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5))
    modes = set()
    encoder.register_forward_hook(
        lambda module, *_: modes.add((module.training, torch.is_grad_enabled()))
    )
    run = trained(make=partial(small_ppo, encoders=encoder, share_features=True))
    assert modes == {(False, False), (True, True)}
    assert encoder[0].num_batches_tracked == run.learner.updates


def test_a_frozen_encoder_stays_in_eval_mode():
    encoder = nn.BatchNorm1d(4).requires_grad_(False)
    trained(make=partial(small_ppo, encoders=encoder))
    assert encoder.num_batches_tracked == 0


def test_freezing_during_a_run_is_refused_by_name():
    with pytest.raises(ValueError, match="value_head.weight.* frozen during the run"):
        trained(log_every=1, callbacks=[lambda run: run.algorithm.value_head.requires_grad_(False)])


def test_a_failed_update_leaves_batch_norm_finite():
    class Spoiler(nn.Module):
        def forward(self, inputs):
            return inputs * torch.nan if self.training else inputs

    norm = nn.BatchNorm1d(4)
    with pytest.raises(FloatingPointError):
        trained(make=partial(small_ppo, encoders=nn.Sequential(Spoiler(), norm)))
    assert norm.running_mean.isfinite().all()


class Unstable(Reinforce):
    def scale(self):
        return (3.5 - self.learning_rate * 1000).log()


@pytest.mark.parametrize(
    ("debug", "hint"),
    [
        (False, "debug=True finds"),
        (True, r"result of aten.log.default, at .*test_learner.py:\d+: return \(3.5"),
    ],
)
def test_a_nan_loss_is_an_error_and_the_weights_stay_good(debug, hint):
    env = alfcore.make_env(Counter, 2)
    agent, saved = build(Unstable, env), []

    def spoil(run):
        saved.append(copy.deepcopy(agent.actor.state_dict()))
        agent.learning_rate = 1.0

    with pytest.raises(
        FloatingPointError, match=f"loss/policy of Unstable.train_step is nan in update 2.*{hint}"
    ):
        alfcore.train(
            agent, env, 10_000, debug=debug, log_every=1, callbacks=[spoil], progress=False
        )
    assert_close(agent.actor.state_dict(), saved[0])


def test_debug_reports_each_losss_gradient_norm_and_runs_eagerly():
    run = trained(Counter, partial(build, Numbers), 1, debug=True, compile=True)
    assert run.metrics["train/gradient_norm/product"] == pytest.approx(5**0.5)
    assert run.metrics["train/gradient_norm/part.square"] == pytest.approx(72**0.5)
    assert not any(run.compiled.values())
