import pytest
import torch
from torch import nn

from alfcore import nest
from alfcore.networks import GRU, LSTM, scan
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
