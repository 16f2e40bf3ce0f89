"""Plain DQN skips general code. It must give what that code gives, and skip nothing of a user's."""

import pytest
import torch
from torch import nn

from alfcore import TimeStep
from alfcore.algorithms import DQN, Transitions
from alfcore.networks import ActionValues, Percept, build_backbone
from alfcore.specs import BoundedTensorSpec, TensorSpec
from tests.toys import assert_close

CHOICE = BoundedTensorSpec((), torch.int64, 0, 4)


@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("batch", [(6,), (2, 3)])
def test_the_table_agrees_with_base_plus_branch(dueling, batch):
    values, features = ActionValues(3, CHOICE, dueling=dueling), torch.randn(*batch, 3)
    base, [branch] = values(features)
    table, action = base[..., None] + branch, CHOICE.sample(batch)
    chosen = (table * nn.functional.one_hot(action, 5)).sum(-1)
    assert_close(values.outputs(features, action), chosen, 1e-6)
    assert_close(values.maximize(features, [], [None]), (table[0].argmax(-1), table.amax(-1)), 1e-6)


def test_acting_heeds_a_hook_on_the_values_and_a_subclasss_best():
    class Contrary(DQN):
        def best(self, critic, features, observation):
            action, outputs = super().best(critic, features, observation)
            return 4 - action, outputs

    step = TimeStep(torch.ones(50), observation=torch.randn(50, 3))
    agent = DQN(TensorSpec(3), CHOICE)
    _, [branch] = agent.critic.values(step.observation)
    assert agent.predict_step(step, ()).output.equal(branch[0].argmax(-1))
    assert Contrary(TensorSpec(3), CHOICE).predict_step(step, ())[0].equal(4 - branch[0].argmax(-1))
    agent.critic.values.register_forward_hook(lambda *call: call[2]._replace(branches=[-branch]))
    assert agent.predict_step(step, ()).output.equal(branch[0].argmin(-1))


def test_one_step_transitions_end_on_the_next_row():
    rows = torch.tensor([[1.0], [2.0], [3.0]])
    steps = TimeStep(torch.tensor([[0], [1], [2]]), 10 * rows, torch.tensor([[1.0], [1], [0]]))
    batch = Transitions(steps, Percept(rows, ()), (), gamma=0.5, n=1)
    assert batch.target(batch.next_observation).tolist() == [[21], [30]]
    batch.reward += 1
    assert steps.reward.equal(10 * rows)


@pytest.mark.parametrize("change", ["nothing", "hook", "global hook", "forward", "plain weight"])
def test_a_backbone_gives_what_calling_its_layers_gives(change, request):
    layers, inputs = build_backbone(3, [4, 4], "tanh"), torch.randn(5, 3)
    if change == "hook":
        layers[0].register_forward_pre_hook(lambda _, arguments: 2 * arguments[0])
    elif change == "global hook":
        hook = nn.modules.module.register_module_forward_hook(
            lambda module, _, output: -output if module is layers[1] else output
        )
        request.addfinalizer(hook.remove)
    elif change == "forward":
        layers[1].forward = torch.sin
    elif change == "plain weight":
        del layers[0].weight
        layers[0].weight = torch.ones(4, 3)
    assert layers(inputs).equal(nn.Sequential(*layers)(inputs))
