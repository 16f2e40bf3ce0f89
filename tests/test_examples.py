"""The algorithms of the guides are right, and get every feature with no code of their own."""

import math
from functools import partial

import pytest
import torch

import alfcore
from alfcore import Experience, nest, testing
from alfcore.algorithms import PPO, Agent
from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.specs import BoundedTensorSpec, TensorSpec
from examples.c51 import C51
from examples.crossq import CrossQ
from examples.curiosity import Curiosity
from examples.qr_dqn import QRDQN
from examples.reservoir import ReservoirDQN
from tests.matrix import Cell
from tests.processes import ROOT, TORCHRUN, finish, start, weights
from tests.toys import (
    SLOW_TO_COMPILE,
    Counter,
    assert_close,
    assert_same_weights,
    build,
    small,
    trained,
)

pytestmark = pytest.mark.slow


class Lock(FunctionalEnvironment):
    """Twelve right digits in a row pay 1, and a wrong one starts again."""

    observation_spec = BoundedTensorSpec((), torch.int64, 0, 12)
    action_spec = BoundedTensorSpec((), torch.int64, 0, 2)
    max_episode_steps = 24

    def reset(self, batch_size):
        return torch.zeros(batch_size, dtype=torch.int64)

    def step(self, state, action):
        state = (state + 1) * (action == (state * state + state // 2) % 3)
        return Transition(state, (state == 12).float(), state == 12)


def test_c51_splits_each_atom_between_its_neighbours():
    agent = C51(TensorSpec(1), Lock.action_spec, atoms=3, value_limit=2, gamma=0.5)
    for network, chances in [
        (agent.critic, [[1 / 3] * 3, [0.2, 0.3, 0.5], [1 / 3] * 3]),
        (agent.target.network, [[0.9, 0.05, 0.05], [0.8, 0.1, 0.1], [0.2, 0.2, 0.6]]),
    ]:
        network.head[-2].weight.data.zero_()
        network.head[-2].bias.data = torch.tensor(chances).log().flatten()
    seen, action = torch.zeros(1, 1), torch.tensor([1])
    first = alfcore.restart(seen, agent.action_spec, batched=True)
    steps = nest.stack([first, alfcore.transition(seen, action, torch.tensor([1.5]))])
    loss = agent.train_step(Experience(steps, steps.prev_action * 0 + 1), ()).info.losses["value"]
    # The atoms -2, 0 and 2 of the best next action move to 0.5, 1.5 and 2.5, which is cut to 2.
    middle = 0.2 * 0.75 + 0.2 * 0.25
    assert loss.item() == pytest.approx(-middle * math.log(0.3) - (1 - middle) * math.log(0.5))


@pytest.mark.parametrize(("reward", "opens"), [(Curiosity, True), (None, False)])
def test_curiosity_opens_a_lock_that_chance_does_not(reward, opens):
    make = partial(build, Agent, reward=reward, controller=partial(PPO, epochs=4))
    env = alfcore.make_env(Lock, 8, seed=0)
    run = alfcore.train(make(env), env, 20_000, compile=False, progress=False)
    assert (run.metrics["episode/return"] > 0.5) == opens


@pytest.mark.parametrize("compile", ["false", pytest.param("true", marks=SLOW_TO_COMPILE)])
def test_together_with_nests_masks_and_memory_they_resume_on_two_ranks(tmp_path, compile):
    train = "train examples.curiosity:Curiosity Taxi-v4 --controller examples.c51:C51 --memory gru"
    train += " --mask-from-info --num-envs 2 --max-episode-steps 9 --eval-episodes 1 --steps 300"
    train += " --controller-options warmup_steps=20 batch_size=16 sequence_length=4 atoms=5"
    train += f" --checkpoint-every 200 --compile {compile} --run-dir {tmp_path}"
    _, warnings = finish(start(*TORCHRUN, "-m", "alfcore", *train.split()))
    whole = weights(tmp_path, allow_import=True)
    assert alfcore.load_run(tmp_path, checkpoint="previous").steps < 300
    resume = ["resume", tmp_path, "--checkpoint", "previous", "--allow-import"]
    assert "warning:" not in warnings + finish(start(*TORCHRUN, "-m", "alfcore", *resume))[1]
    assert_close(weights(tmp_path, allow_import=True), whole)


NARROW_CROSSQ = partial(CrossQ, critic_backbone={"name": "mlp", "norm": "batch"})


def code_lines(name):
    """Without blank lines, comments and docstrings."""
    lines = (line.strip() for line in (ROOT / "examples" / name).read_text().splitlines())
    return sum(bool(line) and not line.startswith(("#", '"""')) for line in lines)


def test_a_paper_that_differs_in_a_few_lines_takes_a_few_lines():
    assert code_lines("crossq.py") <= 30
    assert code_lines("qr_dqn.py") <= 20


@pytest.mark.parametrize(
    ("kind", "action"),
    [(NARROW_CROSSQ, "mixed"), (QRDQN, "multi-discrete"), (ReservoirDQN, "discrete")],
)
def test_an_example_keeps_the_contract_with_nests_masks_and_memory(kind, action):
    specs = Cell("", "nested", action, True, None).specs
    make = partial(kind, hidden_sizes=[16], memory="gru", memory_size=8)
    testing.check_algorithm(make, *specs, skip=["learning"])


@pytest.mark.parametrize("kind", [NARROW_CROSSQ, QRDQN, ReservoirDQN])
def test_an_example_learns_every_probe(kind):
    make = partial(kind, warmup_steps=100, batch_size=64, learning_rate=3e-3, gamma=0.8)
    testing.check_algorithm(make, skip=list(testing.contract.CHECKS), steps=10_000)


@pytest.mark.compiles
def test_crossq_compiles_and_trains_as_it_does_eagerly():
    make = partial(small, CrossQ, batch_size=32, optimizer="sgd")
    compiled, eager = (trained("Pendulum-v1", make, 48, compile=each) for each in (True, False))
    assert list(compiled.compiled.values()) == [True] * 5
    assert_same_weights(compiled, eager, 1e-3)


@pytest.mark.compiles
def test_qr_dqn_compiles_and_trains_as_it_does_eagerly():
    make = partial(small, QRDQN, optimizer="sgd")
    compiled, eager = (trained("CartPole-v1", make, 48, compile=each) for each in (True, False))
    assert all(compiled.compiled.values())
    assert_same_weights(compiled, eager, 1e-3)


def test_crossq_normalises_both_halves_in_one_pass():
    run = trained("Pendulum-v1", partial(small, CrossQ), 48)
    norm = run.algorithm.critic.values.members[0][0]
    assert norm.num_batches_tracked == run.learner.updates == 28
    sizes = []
    norm.register_forward_hook(lambda _, x, __: sizes.append(len(x[0])) if norm.training else None)
    run.learner.update(1)
    assert sizes == [16]


def test_a_reservoir_keeps_old_and_new_transitions_alike():
    env = alfcore.make_env(Counter, env_kwargs={"length": 1000})
    agent = build(ReservoirDQN, env, replay_size=300, warmup_steps=10**6, hidden_sizes=[2])
    run = alfcore.train(agent, env, 900, progress=False)
    feed = run.learner.runners[0].feed
    before, after = feed.pack(iter(feed.leaves)).time_step.observation[..., 0]
    assert (after - before).tolist() == [1] * 300
    assert before.histc(3, 0, run.steps).tolist() == pytest.approx([100] * 3, abs=25)
