"""The algorithms of the guides are right, and get every feature with no code of their own."""

import math
from functools import partial

import pytest
import torch

import alfcore
from alfcore import Experience, nest
from alfcore.algorithms import PPO, Agent
from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.specs import BoundedTensorSpec, TensorSpec
from examples.c51 import C51
from examples.curiosity import Curiosity
from tests.processes import TORCHRUN, finish, start, weights
from tests.toys import SLOW_TO_COMPILE, assert_close, build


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
