import pytest
import torch
from torch import nn

from alfcore.networks import PopArt, ReturnScale, ValueNetwork
from alfcore.specs import TensorSpec
from tests.on_paper import TIME_LIMIT, sequence


def scale_after(*batches, copies=1):
    scale = ReturnScale(gamma=0.5, limit=5)
    for rewards, ends in batches:
        batch = sequence([0] * (len(rewards) + 1), [0] * len(rewards), rewards, ends, copies)
        step_type = batch.time_step.step_type.clone()
        step_type[0] = 1  # each batch goes on from the one before
        scale.update(batch.time_step._replace(step_type=step_type), batch.valid)
    return scale.value.item()


@pytest.mark.parametrize("copies", [1, 50])
def test_the_running_sum_carries_over_batches_and_starts_anew_with_an_episode(copies):
    assert scale_after(([4], None), ([10], None), copies=copies) == 4  # of 4 and 12
    assert scale_after(([4, 0, 10], {1: TIME_LIMIT}), copies=copies) == 3  # of 4 and 10


def test_steady_returns_are_scaled_to_the_limit_and_no_reward_leaves_the_scale_alone():
    assert scale_after(([-20, -10, -10], None)) == 20 / 5
    assert scale_after(([0, 0], None)) == 1


def test_pop_art_pools_its_first_batches_and_changes_no_prediction():
    head, features = PopArt(nn.Linear(3, 1)), torch.randn(5, 3)
    before, batches = head(features), [100 + 30 * torch.randn(8), torch.randn(8)]
    for targets in [torch.full((8,), 7.0), torch.zeros(0), *batches]:
        head.update(targets)
    pooled = torch.std_mean(torch.cat(batches), correction=0)
    torch.testing.assert_close((head.deviation, head.mean), pooled)
    torch.testing.assert_close(head(features), before, atol=1e-4, rtol=0)


def test_a_value_network_with_normalised_outputs_learns_large_targets_as_fast_as_small_ones():
    def fitted(mean, size):
        torch.manual_seed(0)
        network = ValueNetwork(TensorSpec(2), normalize_outputs=True, hidden_sizes=[8])
        inputs, optimizer = torch.randn(32, 2), torch.optim.Adam(network.parameters(), 0.03)
        targets = mean + size * inputs[:, 0]
        network.head.update(targets)
        network.head.layer.weight.data.zero_(), network.head.layer.bias.data.zero_()
        for _ in range(50):
            optimizer.zero_grad()
            (network(inputs)[0] - targets).square().mean().backward()
            optimizer.step()
        return (network(inputs)[0] - targets).detach() / size

    large, small = fitted(5000, 1000), fitted(0, 1)
    assert large.abs().mean() < 0.15
    torch.testing.assert_close(large, small, atol=0.05, rtol=0)
