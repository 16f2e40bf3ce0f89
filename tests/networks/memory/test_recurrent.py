from functools import partial

import pytest
import torch
from torch import nn

from alfcore import nest
from alfcore.networks import GRU, LSTM, scan
from alfcore.networks.memory.recurrent import LSTMState
from alfcore.specs import TensorSpec
from tests.toys import Adder, assert_close


def test_a_restart_resets_only_its_own_row():
    first = torch.tensor([[1, 0, 1, 0], [1, 0, 0, 0]]).bool().T
    outputs, state = Adder(TensorSpec(()))(torch.ones(4, 2), torch.full((2,), 9.0), first)
    assert outputs.T.tolist() == [[1, 2, 1, 2], [1, 2, 3, 4]]
    assert state.tolist() == [2, 4]


def test_a_sequence_starts_from_its_stored_state():
    outputs, _ = scan(Adder(TensorSpec(())), torch.ones(2, 1), torch.tensor([3.0]))
    assert outputs.flatten().tolist() == [4, 5]


@pytest.mark.parametrize(("ours", "theirs"), [(LSTM, nn.LSTM), (GRU, nn.GRU)])
def test_cores_agree_with_torch(ours, theirs):
    core, peer = ours(TensorSpec(3), 5), theirs(3, 5)
    peer.weight_ih_l0.data, peer.bias_ih_l0.data = core.from_input.weight, core.from_input.bias
    peer.weight_hh_l0.data, peer.bias_hh_l0.data = core.from_state.weight, 0 * peer.bias_hh_l0
    inputs = torch.randn(7, 2, 3)
    assert_close(
        nest.flatten(core(inputs)), [part.squeeze(0) for part in nest.flatten(peer(inputs))], 1e-5
    )


def test_a_state_or_first_of_the_wrong_batch_is_refused():
    core = GRU(TensorSpec(3), 5)
    with pytest.raises(ValueError, match="state is a batch of"):
        core(torch.zeros(4, 2, 3), core.initial_state(1))
    with pytest.raises(ValueError, match="first has shape"):
        core(torch.zeros(4, 2, 3), first=torch.zeros(2, dtype=torch.bool))


def step_by_step(core, inputs, state, first):
    outputs = []
    for now, restarts in zip(inputs, first, strict=True):
        output, state = core(now, state, restarts)
        outputs.append(output)
    return torch.stack(outputs), state


def test_an_lstms_sequence_has_the_first_and_second_derivatives_of_its_steps():
    core, first = LSTM(TensorSpec(3), 4).double(), torch.rand(6, 5) < 0.3
    inputs = torch.randn(6, 5, 3).double().requires_grad_()
    state = LSTMState(*(torch.randn(5, 4).double().requires_grad_() for _ in range(2)))
    sources, found = [inputs, *state, *core.parameters()], []
    for run in (core, partial(step_by_step, core)):
        results = nest.flatten(run(inputs, state, first))
        loss = sum((number * x).sin().sum() for number, x in enumerate(results, 1))
        slopes = torch.autograd.grad(loss, sources, create_graph=True)
        curvatures = torch.autograd.grad(sum(x.square().sum() for x in slopes), sources)
        found.append([*results, *slopes, *curvatures])
    assert_close(*found, 1e-9)


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_an_lstms_sequence_serves_function_transforms(jacobian):
    core, inputs, first = LSTM(TensorSpec(2), 3), torch.randn(4, 2, 2), torch.rand(4, 2) < 0.3
    expected = torch.autograd.functional.jacobian(
        lambda x: step_by_step(core, x, (), first)[0], inputs
    )
    assert_close(jacobian(lambda x: core(x, (), first)[0])(inputs), expected, 1e-5)


def test_an_lstm_runs_a_hook_and_a_subclasss_step_at_every_step():
    class Silent(LSTM):
        def step(self, inputs, state):
            return 0 * state.hidden, super().step(inputs, state)[1]

    core, calls, inputs = LSTM(TensorSpec(2), 3), [], torch.randn(4, 1, 2)
    core.from_state.register_forward_hook(lambda *_: calls.append(1))
    core(inputs)
    assert len(calls) == 4
    assert not Silent(TensorSpec(2), 3)(inputs)[0].any()
