from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from alfcore import nest, networks
from alfcore.distributions import (
    compute_entropy,
    compute_log_probability,
    get_mode,
    sample_action_distribution,
)
from alfcore.networks import ActorDistributionNetwork, EncodingNetwork, Percept
from alfcore.networks.inputs.encoders import default_encoder
from alfcore.specs import BoundedTensorSpec, TensorSpec, clip_to_spec, sample_from_spec, validate
from alfcore.specs.distribution_spec import flatten_params, map_params
from tests.toys import assert_close

PICK = BoundedTensorSpec((), torch.int64, -1, 1)
MOVE = BoundedTensorSpec(2, minimum=[0, -4], maximum=[10, 4])
ACTION = {"pick": PICK, "move": MOVE}
OBSERVATION = {
    "image": BoundedTensorSpec((6, 7, 3), torch.uint8, 0, 255),
    "parts": (TensorSpec(()), TensorSpec((2, 2)), BoundedTensorSpec((), torch.int64, 5, 3000)),
    "action_mask": TensorSpec(3, torch.bool),
}
PERCEPT = Percept(OBSERVATION, ACTION)
NETWORKS = {
    "actor": partial(ActorDistributionNetwork, PERCEPT, ACTION),
    "deterministic": partial(networks.ActorNetwork, TensorSpec(3), MOVE),
    "value": partial(networks.ValueNetwork, PERCEPT),
    "q": partial(networks.QNetwork, PERCEPT, PICK),
    "critic": partial(networks.CriticNetwork, PERCEPT, ACTION),
}


@pytest.mark.parametrize("memory", [None, "lstm", "gru"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_sequence_equals_its_single_steps_gradients_included(name, memory):
    network = NETWORKS[name](memory=memory, hidden_sizes=[8], memory_size=8)
    inputs, first = sample_from_spec(network.input_spec, (5, 3)), torch.rand(5, 3) < 0.3
    start = sample_from_spec(network.state_spec, 3)
    whole, final = network(inputs, start, first)
    validate(whole, network.output_spec)
    state, steps = start, []
    for time in range(5):
        output, state = network(nest.index(inputs, time), state, first[time])
        steps.append(flatten_params(output))

    def with_gradients(outputs):
        loss = sum(output.clamp_min(-9).sin().sum() for output in outputs)
        return outputs, torch.autograd.grad(loss, list(network.parameters()))

    assert_close(with_gradients(flatten_params(whole)), with_gradients(nest.stack(steps)), 1e-4)
    assert_close(final, state, 1e-5)


@pytest.mark.parametrize(
    "shape", [(6, 7, 3), (3, 6, 7), (40, 40, 1), (4, 84, 84), (20, 20), (2, 8, 8, 3)]
)
def test_pixels_reach_a_cnn_from_0_to_1_with_channels_first(shape):
    network = EncodingNetwork(BoundedTensorSpec(shape, torch.uint8, 0, 255))
    seen = []
    first_layer = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    first_layer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    network(torch.full((5, 2, *shape), 255, dtype=torch.uint8))
    sides = [side for side in shape if side > 4]
    assert_close(seen[0], torch.ones(10, int(np.prod(shape) / np.prod(sides)), *sides))


def test_categories_are_one_hot_from_their_own_minimum():
    spec = {
        "a": PICK,
        "b": BoundedTensorSpec(2, torch.int64, [0, 7], [1, 8]),
        "c": BoundedTensorSpec((), torch.int64, 0, 10**9),
    }
    features, _ = EncodingNetwork(spec, ())(
        {"a": torch.tensor([-1]), "b": torch.tensor([[1, 7]]), "c": torch.tensor([42])}
    )
    assert features.tolist() == [[1, 0, 0, 0, 1, 1, 0, 42]]


def test_a_plain_module_replaces_an_encoder_and_sees_one_batch_dimension():
    class Sum(nn.Module):
        def forward(self, pair):
            assert pair["x"].ndim == 2
            return pair["x"] + pair["y"]

    spec = {"pair": {"x": TensorSpec(1), "y": TensorSpec(1, torch.uint8)}, "z": TensorSpec(1)}
    network = EncodingNetwork(
        spec,
        (),
        encoders={"pair": Sum(), "z": lambda spec: nn.ReLU()},
        combiner=nest.NestMultiply(),
    )
    inputs = nest.map_structure(
        lambda leaf: leaf.constant(255 if leaf.is_discrete else 3, (4, 2)), spec
    )
    assert_close(network(inputs)[0], torch.full((4, 2, 1), 12.0))


def test_ignored_leaves_and_the_mask_are_not_read():
    network = EncodingNetwork(OBSERVATION, ignore=["parts"])
    one, other = (sample_from_spec(OBSERVATION, 4) for _ in range(2))
    assert_close(network(one), network(other | {"image": one["image"]}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoders": {"imag": nn.Flatten()}}, "no path 'imag'"),
        ({"ignore": ["x"]}, "no path 'x'"),
        ({"encoders": {"parts": nn.Identity(), "parts.0": nn.Identity()}}, "several encoders"),
        ({"encoders": {"parts": nn.Identity()}}, "'parts' must give one tensor"),
        ({"encoders": nn.Identity(), "ignore": ["image"]}, "would read 'image'"),
        ({"memory": "rnn"}, "memory must be"),
        ({"memory": lambda spec: nn.LSTM(1, 1)}, "memory must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        EncodingNetwork(OBSERVATION, **options)


def test_bad_input_names_its_leaf():
    inputs = nest.set_field(sample_from_spec(OBSERVATION, 4), "parts.1", torch.zeros(4, 2, 3))
    with pytest.raises(ValueError, match=r"input.parts.1 has shape \(4, 2, 3\)"):
        EncodingNetwork(OBSERVATION)(inputs)


@pytest.mark.parametrize("heads", ["normal", "squashed", "beta", "mixture"])
def test_each_family_starts_centred_and_trains_all_its_parameters(heads):
    actor = ActorDistributionNetwork(TensorSpec(3), ACTION, heads=heads)
    policy, _ = actor(torch.randn(4000, 3))
    action = sample_action_distribution(policy)
    assert action["move"].mean(0).tolist() == pytest.approx([5, 0], abs=0.3)
    assert action["pick"].unique().tolist() == [-1, 0, 1]
    validate(clip_to_spec(get_mode(policy), ACTION), ACTION)
    (compute_log_probability(policy, action) + compute_entropy(policy)).sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in actor.parameters())


@pytest.mark.parametrize("limit", [np.inf, np.finfo(np.float32).max])
def test_unbounded_actions_are_finite_or_refused_by_name(limit):
    spec = {"push": BoundedTensorSpec(3, minimum=[-1, -limit, 0], maximum=[1, limit, limit])}
    inputs = torch.randn(100, 3)
    drawn = sample_action_distribution(ActorDistributionNetwork(TensorSpec(3), spec)(inputs)[0])
    assert drawn["push"].abs().max() < 10
    validate(networks.ActorNetwork(TensorSpec(3), spec)(inputs)[0], spec)
    with pytest.raises(ValueError, match="action.push: SquashedNormalHead needs finite bounds"):
        ActorDistributionNetwork(TensorSpec(3), spec, heads="squashed")


def test_a_bernoulli_head_honours_its_mask():
    spec = {"x": TensorSpec(1), "action_mask": TensorSpec((3, 2), torch.bool)}
    actor = ActorDistributionNetwork(
        spec, BoundedTensorSpec(3, torch.int8), heads={"": networks.BernoulliHead}
    )
    policy, _ = actor(
        {
            "x": torch.zeros(99, 1),
            "action_mask": torch.tensor([[1, 0], [0, 1], [1, 1]]).expand(99, 3, 2),
        }
    )
    assert [column.unique().tolist() for column in policy.sample().T] == [[0], [1], [0, 1]]


def test_the_best_q_value_is_a_legal_one():
    network = networks.QNetwork(
        {"x": TensorSpec(1), "action_mask": TensorSpec(2, torch.bool)},
        BoundedTensorSpec((), torch.int64),
    )
    network.heads[0].bias.data = torch.tensor([1.0, 100.0])
    assert (
        network({"x": torch.zeros(1, 1), "action_mask": torch.tensor([[True, False]])})[0].max()
        == 1
    )


def test_a_critics_memory_does_not_see_the_action_being_valued():
    critic = NETWORKS["critic"](memory="gru")
    percept = sample_from_spec(PERCEPT, 4)
    (one, state), (other, same) = (critic((percept, sample_from_spec(ACTION, 4))) for _ in range(2))
    assert not torch.allclose(one, other)
    assert_close(state, same)
    assert not torch.allclose(
        critic((percept._replace(prev_action=sample_from_spec(ACTION, 4)), percept.prev_action))[1],
        state,
    )


@pytest.mark.parametrize("name", ["actor", "critic"])
def test_an_ensemble_equals_its_members(name):
    torch.manual_seed(1)
    members = [NETWORKS[name]() for _ in range(3)]
    torch.manual_seed(1)
    ensemble = networks.Ensemble(NETWORKS[name], 3)
    inputs = sample_from_spec(ensemble.input_spec, (4, 2))
    output, _ = ensemble(inputs)
    validate(output, ensemble.output_spec)
    sum(part.clamp_min(-9).sum() for part in flatten_params(output)).backward()
    for index, member in enumerate(members):
        own, _ = member(inputs)
        assert_close(map_params(lambda x, i=index: x[:, :, i], output), own, 1e-5)
        sum(part.clamp_min(-9).sum() for part in flatten_params(own)).backward()
        assert_close(
            [p.grad[index] for p in ensemble.parameters()],
            [p.grad for p in member.parameters()],
            1e-4,
        )


def test_an_ensemble_takes_plain_modules_but_none_that_members_share():
    ensemble = networks.Ensemble(lambda: nn.Linear(4, 2), 3, input_spec=TensorSpec(4))
    assert ensemble(torch.zeros(5, 6, 4))[0].shape == (5, 6, 3, 2)
    shared = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="share a module"):
        networks.Ensemble(lambda: networks.ValueNetwork(TensorSpec(4), encoders=shared), 3)
    assert shared.weight.shape == (4, 4)


def test_a_board_is_encoded_by_patterns_that_hold_in_every_place():
    spec = BoundedTensorSpec((9, 9, 2), torch.int8, 0, 1)
    encoder, boards = default_encoder(spec), spec.zeros(2)
    boards[0, 3, 4, 0] = boards[1, 5, 4, 0] = 1
    by_column, by_row = encoder(boards)[0][:, : 2 * 9 * 16].unflatten(1, (2, 9, 16)).unbind(1)
    torch.testing.assert_close(by_column[0], by_column[1])
    torch.testing.assert_close(by_row[0, :-2], by_row[1, 2:])
    assert not torch.allclose(by_row[0], by_row[1])
