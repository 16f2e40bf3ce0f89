from functools import partial

import gymnasium
import pytest
import torch
from torch import nn

import alfcore
from alfcore import AlgStep, LossInfo
from alfcore.algorithms import DQN, SAC, TD3, Algorithm
from alfcore.data import Hindsight
from alfcore.specs import TensorSpec
from alfcore.training import Collector, Learner, ResumeWarning
from alfcore.updates import Replay
from examples.bit_flip import BitFlip
from examples.cue_task import CueTask
from tests.processes import command, weights
from tests.toys import (
    Adder,
    Counter,
    assert_close,
    assert_same_weights,
    build,
    small,
    stop_at,
    trained,
)


class Summing(Algorithm):
    """h += 1, scaled by one parameter. It notes what its step sees."""

    optimizer, max_grad_norm = "sgd", None
    source: Replay = Replay()

    def build(self):
        self.core, self.gain, self.state_spec = (
            Adder(TensorSpec(())),
            nn.Parameter(torch.ones(())),
            TensorSpec(()),
        )
        self.seen = []

    def rollout_step(self, time_step, state):
        _, state = self.core(time_step.discount, state, time_step.is_first())
        return AlgStep(torch.zeros_like(time_step.step_type).long(), state)

    def train_step(self, experience, state):
        steps = experience.time_step
        sums, state = self.core(self.gain * steps.discount, state, steps.is_first())
        self.seen.append((sums.detach(), experience.weight))
        return AlgStep(state=state, info=LossInfo({"sum": sums}, priority=sums))

    def phases(self):
        return [self.phase(source=self.source)]


def one_update(length, **source):
    env = alfcore.make_env(partial(Counter, 100))
    agent = build(
        Summing, env, source=Replay(warmup_steps=0, updates_per_step=1 / length, **source)
    )
    learner = Learner(agent)
    return agent, learner, learner.learn(Collector(agent, env).collect(length))


def test_a_window_starts_from_its_stored_state():
    agent, _, metrics = one_update(5, window=2, batch_size=2, replay_size=3)
    assert (agent.seen[0][0][:2, 0].tolist(), metrics["loss/sum"]) == ([4, 5], 4.5)


def test_burn_in_adds_no_loss_and_no_gradient():
    _, _, metrics = one_update(5, window=1, burn_in=1, batch_size=1, replay_size=3)
    assert (metrics["loss/sum"], metrics["gradient_norm"]) == (5, 1)


def test_weights_scale_the_loss_but_not_the_new_priorities():
    agent, learner, _ = one_update(2, batch_size=30, priorities="proportional", priority_alpha=1)
    agent.learning_rate, agent.gain.data = 0.0, torch.ones(())
    [runner] = learner.runners
    assert runner.feed.sampler.state_dict()["priorities"]["values"][:2].tolist() == [1, 2]
    with torch.no_grad():
        metrics = learner.update(steps=2)
    sums, weight = agent.seen[-1]
    assert (
        sorted(zip(sums[0].tolist(), weight[0].tolist(), strict=True))
        == [(1, 1)] * 10 + [(2, 0.5)] * 20
    )
    assert metrics["loss/sum"] == pytest.approx(1)
    assert runner.feed.sampler.state_dict()["priorities"]["values"][:2].tolist() == [1, 2]


def test_a_sequences_priority_leans_to_its_largest_error():
    _, learner, _ = one_update(3, window=3, batch_size=3, priorities="proportional")
    [priority, *_] = learner.runners[0].feed.sampler.state_dict()["priorities"]["values"]
    assert priority == pytest.approx(0.9 * 3 + 0.1 * 2)


def test_updates_go_by_valid_transitions_after_the_warm_up():
    make = partial(small, DQN, warmup_steps=30, updates_per_step=0.3)
    run = trained(partial(Counter, 2), make, 200)
    assert run.learner.updates == int(0.3 * (run.steps - 30))


def test_the_warm_up_is_random_legal_and_seeded():
    make = partial(small, SAC, warmup_steps=120)
    run = trained(CueTask, make, 160)  # which raises on a masked action
    assert_same_weights(run, trained(CueTask, make, 160, eval_every=50))
    ring = run.learner.ring
    action = ring.read(torch.arange(60).numpy()[:, None], torch.arange(2).numpy()).action
    assert action["aim"].std() == pytest.approx(3**-0.5, abs=0.06)
    assert set(action["door"].flatten().tolist()) == {0, 1, 2, 3}
    assert not torch.equal(*action["aim"].unbind(1))


STACK = [partial(gymnasium.wrappers.FrameStackObservation, stack_size=2)]
HINDSIGHT = Hindsight(BitFlip.compute_reward, BitFlip.compute_terminated)


@pytest.mark.parametrize(
    ("source", "env_options", "make", "compile"),
    [
        (
            "CartPole-v1",
            {},
            partial(small, DQN, priorities="rank", memory="gru", state_stride=2),
            False,
        ),
        (
            "Pendulum-v1",
            {"wrappers": STACK},
            partial(small, TD3, frame_stacks={"": 0}, noise_correlation=0.8),
            False,
        ),
        (BitFlip, {"replay_on_resume": True}, partial(small, DQN, hindsight=HINDSIGHT), False),
        pytest.param(
            "CartPole-v1",
            {},
            partial(small, DQN, priorities="proportional"),
            True,
            marks=pytest.mark.compiles,
        ),
    ],
)
@pytest.mark.slow
def test_with_a_ring_that_has_wrapped_a_resumed_run_is_the_same_run(
    source, env_options, make, compile, tmp_path
):
    run = partial(
        trained,
        source,
        partial(make, replay_size=80),
        300,
        env_options,
        compile=compile,
        log_every=1,
    )
    run(run_dir=tmp_path, checkpoint_every=40, callbacks=[stop_at(200)])
    assert len(list((tmp_path / "checkpoints" / "replay").iterdir())) <= 6
    command(f"resume {tmp_path} --allow-import")
    assert_close(weights(tmp_path), dict(run().algorithm.state_dict()))


def test_a_goal_that_leaves_nothing_to_learn_does_not_bar_its_window():
    make = partial(small, DQN, hindsight=HINDSIGHT, priorities="proportional", batch_size=64)
    [runner] = trained(partial(BitFlip, 3), make, 100).learner.runners
    values = runner.feed.sampler.state_dict()["priorities"]["values"]
    assert values[values > 0].min() > 1e-5


def test_a_stride_in_step_with_the_episodes_still_trains():
    make = partial(small, DQN, memory="gru", state_stride=5, burn_in=4)
    assert trained(partial(Counter, 4), make, 100).learner.updates > 15


def test_the_replay_can_be_left_out_and_no_policy_reads_it(tmp_path):
    make = partial(small, DQN, hindsight=Hindsight(lambda *goals: BitFlip.compute_reward(*goals)))
    run = partial(trained, BitFlip, make, 200, run_dir=tmp_path, resume="auto", log_every=1)
    half = run(callbacks=[stop_at(100)])
    for path in (tmp_path / "checkpoints" / "replay").iterdir():
        path.write_bytes(b"damaged")
    assert alfcore.load_policy(tmp_path)(BitFlip().reset()[0]) in range(15)
    with pytest.raises(ValueError, match="(?s)replay.*cut short.*save_replay=False"):
        run()
    with pytest.warns(ResumeWarning, match="the replay starts empty"):
        whole = run(save_replay=False)
    assert half.learner.updates < whole.learner.updates < int(0.25 * (whole.steps - 20))
