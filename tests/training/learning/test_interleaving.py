"""Updates that share a batch, and losses with further axes."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import alfcore
from alfcore import AlgStep, Experience, LossInfo, TimeStep, testing
from alfcore.algorithms import TD3, Agent, Algorithm
from alfcore.steps import Masked
from alfcore.training import Collector, Learner
from alfcore.training.learning import losses
from alfcore.updates import Optimize, Replay, Update
from tests.matrix import richest
from tests.toys import Counter, assert_same_weights, build, small, stop_at, trained


class Chaser(Algorithm):
    """`leader` grows by 1 in each of its updates, and `follower` by the leader that it sees."""

    own_step: bool = True

    def build(self):
        self.leader, self.follower = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.events = []

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros_like(time_step.prev_action))

    def preprocess_experience(self, experience):
        return experience._replace(extras=torch.rand(()))

    def train_step(self, experience, state):
        self.events.append(("lead", float(experience.extras)))
        info = LossInfo({"lead": -self.leader})
        return AlgStep(info=info if self.own_step else info.with_losses(follow=self.follow_loss()))

    def follow_step(self, experience, state):
        self.events.append(("follow", float(experience.extras)))
        return AlgStep(info=LossInfo({"follow": self.follow_loss()}))

    def follow_loss(self):
        return -self.follower * self.leader.detach()

    def after_update(self):
        self.events.append(("batch done", None))

    def phases(self):
        rule, step = Optimize(1.0, "sgd"), self.follow_step if self.own_step else None
        followed = partial(self.events.append, ("followed", None))
        updates = [
            Update(rule, [self.leader], ["lead"]),
            Update(rule, [self.follower], ["follow"], every=3, step=step, after_update=followed),
        ]
        return [self.phase(source=Replay(2, warmup_steps=0), updates=updates)]


def chased(**options):
    """After 7 batches, in iterations of 2 and 5."""
    env = alfcore.make_env(Counter, env_kwargs={"length": 100})
    agent = build(Chaser, env, **options)
    learner, collector = Learner(agent), Collector(agent, env)
    return agent, learner, [learner.learn(collector.collect(steps)) for steps in (2, 5)]


@pytest.mark.parametrize("is_main", [True, False])
def test_an_update_that_names_the_phases_step_can_stop_it(is_main):
    agent = build(Chaser, alfcore.make_env(Counter))
    [phase] = agent.phases()
    lead, follow = phase.updates
    lead = replace(lead, step=agent.train_step if is_main else agent.follow_step)
    phases = [replace(phase, updates=[lead, follow], stop=lambda record: True)]
    if not is_main:
        with pytest.raises(ValueError, match="no Update runs that"):
            Learner(agent, phases=phases)
        return
    learner = Learner(agent, phases=phases)
    learner.learn(Collector(agent, alfcore.make_env(Counter)).collect(4))
    assert (len(agent.events), learner.updates) == (1, 0)


def test_an_update_with_its_own_step_sees_the_same_batch_and_the_new_weights():
    agent, learner, metrics = chased()
    assert (agent.leader, agent.follower, learner.updates) == (7, 3 + 6, 9)
    usual, third = ["lead", "batch done"], ["lead", "follow", "followed", "batch done"]
    assert [name for name, _ in agent.events] == (2 * usual + third) * 2 + usual
    noise = [value for _, value in agent.events if value is not None]
    assert [noise[2], noise[6]] == [noise[3], noise[7]]
    assert len(set(noise)) == 7
    assert ["loss/follow" in each for each in metrics] == [False, True]
    assert metrics[1]["gradient_norm/follow_step"] == 4.5


def test_updates_of_one_step_see_the_same_weights_and_each_has_its_period():
    agent, learner, metrics = chased(own_step=False)
    assert (agent.leader, agent.follower, learner.updates) == (7, 2 + 5, 7)
    assert metrics[1]["loss/follow"] == -(0 * 2 + 2 * 5) / 2


def test_td3_can_follow_the_papers_schedule():
    calls = []

    class Noting(TD3):
        def train_step(self, experience, state):
            calls.append(("critic", experience.action.sum().item(), self.target.calls.item()))
            return super().train_step(experience, state)

        def actor_step(self, experience, state):
            calls.append(("actor", experience.action.sum().item(), self.target.calls.item()))
            return super().actor_step(experience, state)

    run = trained("Pendulum-v1", partial(small, Noting, interleave=True), 64)
    names, batches, target_moves = zip(*calls, strict=True)
    assert names == ("critic", "critic", "actor") * 22
    assert batches[1::3] == batches[2::3] != batches[::3]
    assert target_moves == tuple(index // 3 for index in range(66))
    assert run.algorithm.target_actor.calls == 22


@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
def test_a_run_resumes_in_the_middle_of_a_period(tmp_path):
    make = partial(small, TD3, interleave=True, actor_delay=5, priorities="proportional")
    run = partial(trained, "Pendulum-v1", make, 80, log_every=1)
    assert run(run_dir=tmp_path, callbacks=[stop_at(32)]).learner.runners[0].batches % 5
    assert_same_weights(run(run_dir=tmp_path, resume="auto"), run())


def test_interleaved_updates_keep_the_contract_inside_an_agent():
    cell = richest("td3")
    controller = partial(cell.make, interleave=True, memory="gru")
    make = partial(Agent, controller=controller, reward="diayn")
    testing.check_algorithm(make, *cell.specs, skip=["learning", "schedule"])


def reduced(value, rows=None):
    valid = torch.tensor([[True, True, False], [False, False, False]])
    weight = torch.tensor([[1, 0.5, 1]] * 2)
    batch = Experience(TimeStep(), valid=valid, weight=weight)
    outcome = losses.reduce(AlgStep(info=LossInfo({"a": value}, {"a": value})), batch, rows)
    return outcome.losses["a"], outcome.metrics["a"]


def test_a_masked_loss_is_the_mean_over_the_entries_that_count():
    values = torch.full((2, 3, 2), math.nan)
    values[0, 0], values[0, 1, 0] = torch.tensor([1.0, 2.0]), 6
    mask = values.isfinite() | (torch.arange(3) == 2)[:, None]
    for rows in (None, 1):
        loss, metric = reduced(Masked(values.requires_grad_()[:rows], mask[:rows]), rows)
        assert (loss.item(), metric.item()) == pytest.approx(((1 + 2 + 0.5 * 6) / 3, 3))
        [slope] = torch.autograd.grad(loss, values)
        assert slope.flatten().tolist() == pytest.approx([1 / 3, 1 / 3, 1 / 6] + [0] * 9)


def test_a_mask_may_cover_fewer_axes_all_entries_or_none():
    values = torch.arange(24.0).view(2, 3, 2, 2)
    assert reduced(Masked(values))[1] == 3.5
    assert reduced(Masked(values, values[..., 0, 0] > 0))[1] == 5.5
    assert reduced(Masked(values, values < 0)) == (0, 0)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.zeros(2, 3, 3), "wrap it in alfcore.Masked"),
        (Masked(torch.zeros(3, 2, 4)), r"must start with that of the steps, \(2, 3\)"),
        (Masked(torch.zeros(2, 3, 4), torch.ones(4)), r"its mask \(4,\)"),
    ],
)
def test_further_axes_must_be_meant_and_must_fit(value, message):
    with pytest.raises(ValueError, match=message):
        reduced(value)
