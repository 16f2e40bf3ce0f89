import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import alfcore
from alfcore import AlgStep, Policy, nest
from alfcore.algorithms import DQN, PPO, SAC, Algorithm
from alfcore.specs import BoundedTensorSpec, TensorSpec
from tests.on_paper import CHOICE, LINEAR, SEEN, set_chances, set_layer
from tests.toys import Echo, build

SEEN_SPACE = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-5, 5, (2,)), spaces.Discrete(3)]),
    action_mask=spaces.MultiBinary(4),
)
DONE_SPACE = spaces.Dict(gear=spaces.Discrete(4), gas=spaces.Box(-1, 2, (2,)))
WITHOUT_ALFCORE = """
import json, sys
for name in ("alfcore", "tests", "gymnasium", "tree"):
    sys.modules[name] = None
import torch
program = torch.export.load("policy.pt2")
[inputs], _ = program.example_inputs
policy, actions = program.module(), []
for seen in json.load(sys.stdin):
    inputs |= {name: torch.tensor([value]).to(inputs[name]) for name, value in seen.items()}
    outputs = policy(inputs)
    inputs |= {name[5:]: value for name, value in outputs.items() if name.startswith("next_")}
    actions.append([*outputs["action.gas"][0].numpy().tolist(), outputs["action.gear"].item()])
print(json.dumps(actions))
"""


class Squares(nn.Module):
    def forward(self, values):
        return values.square()


def rich_agent(kind=PPO, memory="lstm"):
    env = alfcore.make_env(Echo(SEEN_SPACE, DONE_SPACE))
    encoders = {"arm.0": lambda spec: Squares()}
    agent = build(kind, env, memory=memory, hidden_sizes=[8], memory_size=8, encoders=encoders)
    for weight in agent.parameters():
        weight.data.normal_(0, 0.5)
    agent.normalizer.leaves[0].mean.fill_(1)
    return agent


def observations(count):
    SEEN_SPACE.seed(0)
    seen = [SEEN_SPACE.sample() for _ in range(count)]
    return [each | {"action_mask": each["action_mask"] | np.int8([0, 0, 1, 0])} for each in seen]


@pytest.mark.parametrize("repeat", [1, 2])
@pytest.mark.parametrize("stacked", [False, True])
def test_each_row_of_a_batch_acts_as_a_policy_of_its_own(repeat, stacked):
    agent, seen = rich_agent(), iter(observations(24))
    together, *apart = (Policy(agent, action_repeat=repeat) for _ in range(4))
    for resets in np.random.default_rng(0).random((8, 3)) < 0.3:
        batch, expected = [next(seen) for _ in apart], []
        for policy, observation, starts in zip(apart, batch, resets, strict=True):
            if starts:
                policy.reset()
            expected.append(policy.decide(observation))
        batch = nest.map_structure(lambda *x: np.stack(x), *batch) if stacked else batch
        found = together.decide(batch, reset=resets)
        for row, wanted in enumerate(expected):
            pairs = zip(nest.flatten(nest.index(found, row)), nest.flatten(wanted), strict=True)
            assert all(np.allclose(one, other, atol=1e-4) for one, other in pairs)


def test_rewards_add_up_for_each_row_between_its_decisions():
    class Parrot(Algorithm):
        def rollout_step(self, time_step, state):
            return AlgStep(time_step.reward)

    policy = Policy(Parrot(SEEN, BoundedTensorSpec((), torch.float32, 0, 99)), action_repeat=2)
    calls = [([0, 0], [1, 1]), ([1, 10], [0, 1]), ([2, 20], [0, 0]), ([4, 40], [0, 0])]
    actions = [policy(np.zeros((2, 1)), reward=r, reset=flags).tolist() for r, flags in calls]
    assert actions == [[0, 0], [0, 0], [3, 0], [3, 60]]


def test_a_decision_has_the_value_and_the_log_probability_if_the_algorithm_has_them():
    agent = PPO(SEEN, CHOICE, **LINEAR)
    set_chances(agent.actor.heads, 0.2, 0.8), set_layer(agent.value_head, 2)
    assert Policy(agent).decide([3.0]) == pytest.approx((1, 6, math.log(0.8)))
    assert Policy(DQN(SEEN, CHOICE)).decide([3.0]).log_prob is None


@pytest.mark.parametrize(
    ("call", "text"),
    [
        ({"observation": np.zeros((3, 1)), "reset": [0, 0]}, "not as many rows"),
        ({"observation": np.zeros((3, 1)), "reset": [0, 0, 0]}, "has 2 rows, not 3"),
        ({"observation": np.zeros((2, 1)), "reset": True}, "a flag for each row"),
        ({"observation": np.zeros((2, 1)), "reset": [0, 0], "reward": [1, 2, 3]}, "for each row"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(call, text):
    policy = Policy(PPO(TensorSpec(1), CHOICE))
    policy(np.zeros((2, 1)), reset=[1, 1])
    with pytest.raises(ValueError, match=text):
        policy(**call)


@pytest.mark.parametrize(("kind", "memory"), [(PPO, "lstm"), (SAC, "transformer")])
@pytest.mark.slow
def test_plain_torch_runs_an_exported_policy_with_memory_masks_and_own_code(kind, memory, tmp_path):
    agent, seen = rich_agent(kind, memory), observations(6)
    alfcore.export(agent, tmp_path / "policy.pt2")
    policy = Policy(agent)
    expected = [[*action["gas"], action["gear"]] for action in map(policy, seen)]
    named = [
        {k: np.asarray(v).tolist() for k, v in nest.flatten_with_path({"observation": x})}
        for x in seen
    ]
    options = {"input": json.dumps(named), "text": True, "cwd": tmp_path}
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_ALFCORE], **options)
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-4)
    assert str(alfcore.__path__[0]).encode() not in (tmp_path / "policy.pt2").read_bytes()
