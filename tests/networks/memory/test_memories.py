import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from alfcore import testing
from alfcore.networks import (
    ExternalMemory,
    GaussianLatent,
    LeafDecoders,
    MemoryWithUsage,
    ScalarHead,
    Transformer,
)
from alfcore.networks.latents import Evidence, LatentMemory
from alfcore.specs import BoundedTensorSpec, TensorSpec, zeros_from_spec
from tests.toys import assert_close


def written(memory, *rows):
    state = zeros_from_spec(memory.state_spec, 1)
    for row in rows:
        state = memory.write(state, torch.tensor([row]))
    return state


def test_usage_decays_and_content_does_not():
    state = written(MemoryWithUsage(2, 4), [1.0, 0], [0, 2.0], [3.0, 3])
    assert state.rows[0].tolist() == [[1, 0], [0, 2], [3, 3], [0, 0]]
    assert state.usage[0].tolist() == [9 / 16, 3 / 4, 1, 0]


def test_a_read_weighs_the_written_rows_by_cosine_and_every_key_adds_usage():
    memory = MemoryWithUsage(2, 4)
    before = written(memory, [1.0, 0], [0, 2.0])
    readout, after = memory.read(before, torch.tensor([[[5.0, 0], [1, 1]]]), math.log(3))
    assert_close(readout[0], torch.tensor([[3 / 4, 2 / 4], [1 / 2, 2 / 2]]), 1e-5)
    assert_close(after.usage[0], torch.tensor([3 / 4 + 5 / 4, 1 + 3 / 4, 0, 0]), 1e-5)
    assert before.usage[0].tolist() == [3 / 4, 1, 0, 0]


def test_a_write_replaces_the_least_used_row_and_not_the_oldest():
    memory = MemoryWithUsage(2, 2)
    _, state = memory.read(written(memory, [1.0, 0], [0, 1.0]), torch.tensor([[[1.0, 0]]]), 50)
    assert memory.write(state, torch.tensor([[7.0, 7]])).rows[0].tolist() == [[1, 0], [7, 7]]


def test_a_full_memory_goes_on_taking_in_new_rows():
    core, inputs = ExternalMemory(TensorSpec(3), 8, rows=16), torch.randn(120, 1, 3)
    _, before = core(inputs[:100])
    _, after = core(inputs[100:], before)
    assert (before[1].rows != after[1].rows).any(-1).sum() >= 12


def test_an_empty_memory_reads_zeros_with_finite_gradients():
    memory, keys = MemoryWithUsage(2, 3), torch.zeros(1, 1, 2, requires_grad=True)
    readout, state = memory.read(written(memory), keys)
    assert not readout.any()
    assert not state.usage.any()
    assert torch.autograd.grad(readout.sum(), keys)[0].isfinite().all()


@pytest.mark.parametrize(
    "make",
    [
        partial(Transformer, TensorSpec(3), 8, window=2, layers=2),
        partial(Transformer, TensorSpec(3), 8, window=7),
        partial(ExternalMemory, TensorSpec(3), 8, rows=3),
        partial(LatentMemory, Evidence(*map(TensorSpec, (3, 2, 4))), 8, rows=3, keys=2),
    ],
)
def test_a_sequence_equals_its_steps(make):
    testing.check_network(make())


@pytest.mark.parametrize(("layers", "reach"), [(1, 3), (2, 6)])
def test_a_transformer_sees_its_window_and_no_further(layers, reach):
    inputs = torch.randn(10, 1, 3, requires_grad=True)
    outputs, _ = Transformer(TensorSpec(3), 8, window=3, layers=layers)(inputs)
    [gradient] = torch.autograd.grad(outputs[8].sum(), inputs)
    assert gradient.abs().sum((1, 2)).nonzero()[:, 0].tolist() == list(range(8 - reach, 9))


def test_a_transformer_tells_the_order_of_its_window():
    network, inputs = Transformer(TensorSpec(3), 8), torch.randn(3, 1, 3)
    assert not torch.allclose(network(inputs)[0][2], network(inputs[[1, 0, 2]])[0][2], atol=1e-4)


@pytest.mark.parametrize("context_size", [0, 3])
def test_the_kl_of_a_latent_is_that_of_its_draws_from_its_prior(context_size):
    module, evidence = GaussianLatent(2, 4, context_size), torch.randn(5, 2)
    context, prior = None, Normal(0.0, 1.0)
    if context_size:
        nn.init.normal_(module.prior.weight)
        mean, log_variance = module.prior(context := torch.randn(5, 3)).chunk(2, -1)
        prior = Normal(mean, (log_variance / 2).exp())
    center, kl = module(evidence, torch.zeros(5, 4), context)
    posterior = Normal(center, module(evidence, torch.ones(5, 4), context).latent - center)
    assert_close(kl, kl_divergence(posterior, prior).sum(-1), 1e-3)


def test_each_leaf_is_decoded_as_its_kind_and_masks_are_not():
    spec = {
        "place": TensorSpec(2),
        "kind": BoundedTensorSpec((), torch.int64, -1, 2),
        "pixels": BoundedTensorSpec((5, 5, 1), torch.uint8, 0, 255),
        "action_mask": TensorSpec(2, torch.bool),
    }
    decoders = LeafDecoders(3, spec)
    seen = {"place": torch.tensor([[3.0, 4]]), "kind": torch.tensor([-1])}
    seen["pixels"] = torch.full((1, 5, 5, 1), 51, dtype=torch.uint8)
    losses = {path: loss.item() for path, loss in decoders.losses(torch.zeros(1, 3), seen).items()}
    assert losses == pytest.approx({"place": 12.5, "kind": math.log(4), "pixels": 0.5})
    with pytest.raises(ValueError, match="Did you mean 'place'"):
        LeafDecoders(3, spec, decoders={"plaec": nn.Linear(3, 2)})
    with pytest.raises(ValueError, match=r"'place' must give shape \(2,\)"):
        LeafDecoders(3, spec, decoders={"place": nn.Linear(3, 1)})


def test_a_scalar_head_fits_numbers_of_any_size():
    head, targets = ScalarHead(4, 2000), torch.tensor([-700, -0.3, 0.02, 41.0])
    optimizer = torch.optim.Adam(head.parameters(), 0.3, betas=(0.9, 0.9))
    for step in range(400):
        optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / 400)
        optimizer.zero_grad()
        head.loss(torch.eye(4), targets).sum().backward()
        optimizer.step()
    assert_close(head(torch.eye(4)), targets, 0.01)
