from functools import partial

import gymnasium
import onnxruntime
import pytest
import torch
from torch import nn

import alfcore
from alfcore import cli, testing
from alfcore.algorithms import DQN, IQL, PPO, SAC, TD3, Agent, Merlin
from alfcore.algorithms.naming import built_in
from alfcore.networks import (
    MLP,
    ActionValues,
    CategoricalValue,
    PatchEncoder,
    Residual,
    Spherical,
    build_backbone,
)
from alfcore.options import options_of
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.testing.learning import build
from alfcore.testing.subject import StillWorld
from tests.matrix import Cell, richest
from tests.toys import assert_close, small, trained

SPECS = TensorSpec(3), BoundedTensorSpec((), torch.int64, 0, 2)


class Flat(nn.Module):
    """A backbone that holds to the contract: it takes `[N, input_size]` and nothing else."""

    def __init__(self, input_size, width=5):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(input_size), nn.Linear(input_size, width)

    def forward(self, inputs):
        assert inputs.ndim == 2
        return self.linear(self.norm(inputs)).tanh()


def widths(module):
    return [part.linear.out_features for part in module.modules() if isinstance(part, Flat)]


@pytest.mark.parametrize("name", [n for n, k in built_in().items() if "backbone" in options_of(k)])
def test_every_algorithm_with_layers_trains_its_backbone(name):
    cell = richest({"vae": "agent", "memorybasedpredictor": "agent"}.get(name, name))
    make = partial(cell.make, backbone=Flat)
    if cell.make.func is Agent and name != "agent":
        role = "reward" if cell.algorithm == name else "representation"
        make = partial(cell.make, **{role: partial(built_in()[name], backbone=Flat)})
    assert widths(build(make, StillWorld(*cell.specs)))
    skip = {*testing.contract.CHECKS, "learning"} - {"gradients"}
    testing.check_algorithm(make, *cell.specs, skip=skip)


@pytest.mark.parametrize(
    ("kind", "actors", "critics"), [(PPO, 1, 1), (SAC, 1, 4), (IQL, 1, 5), (Merlin, 1, 1)]
)
def test_the_critic_may_have_another_backbone(kind, actors, critics):
    agent = kind(*SPECS, backbone=Flat, critic_backbone=partial(Flat, width=7))
    assert widths(agent) == [5] * actors + [7] * critics  # with the targets' copies


@pytest.mark.parametrize(
    ("cell", "backbone"),
    [
        (Cell("ppo", "image", "mixed", True, "gru"), Residual([8, 4])),
        (Cell("sac", "nested", "mixed", True, "lstm"), MLP([8], norm="batch")),
        (Cell("dqn", "nested", "multi-discrete", True, "gru"), MLP([8], norm="layer")),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_backbone_combines_with_nests_masks_mixed_actions_and_memory(cell, backbone):
    testing.check_algorithm(partial(cell.make, backbone=backbone), *cell.specs, skip=["learning"])


def test_the_plain_mlp_is_the_default_network():
    plain, named = (SAC(*SPECS, hidden_sizes=[7, 5], backbone=each) for each in (None, "mlp"))
    assert_close(named.state_dict(), plain.state_dict())


def test_a_residual_block_adds_to_its_input():
    layers = build_backbone(3, backbone=Residual([4], expansion=2))
    embed, (norm, widen, _, narrow), last = layers
    stream = embed(inputs := torch.randn(5, 3))
    assert widen.out_features == 8
    assert_close(layers(inputs), last(stream + narrow(widen(norm(stream)).relu())), 1e-6)


def test_candidates_are_valued_alike_whatever_the_first_layer():
    for backbone in (Flat, MLP(norm="layer")):
        values = ActionValues(3, BoundedTensorSpec(2), backbone=backbone)
        features, candidates = torch.randn(4, 3), torch.rand(6, 4, 2)
        one_by_one = torch.stack([values.of(features, action) for action in candidates], 1)
        assert_close(values.of(features, candidates), one_by_one, 1e-6)


@pytest.mark.parametrize(("kind", "delay"), [(SAC, 1), (TD3, 2), (DQN, 1)])
def test_batch_statistics_move_once_an_update_and_never_for_a_target(kind, delay):
    make = partial(small, kind, backbone=MLP(norm="batch"), target_rate=None)
    run = trained("CartPole-v1" if kind is DQN else "Pendulum-v1", make, 64)
    updates = run.learner.runners[0].updates
    for path, module in run.algorithm.named_modules():
        if isinstance(module, nn.BatchNorm1d):
            assert module.num_batches_tracked == updates // (delay if "actor" in path else 1) > 0


@pytest.mark.parametrize(
    "given",
    [
        "--backbone residual expansion=2 --value-head categorical atoms=5 low=0",
        'backbone = "residual expansion=2"\nvalue_head = {name="categorical", atoms=5, low=0}',
        'value-head = "categorical low=0 atoms=5"\n[backbone]\nname = "residual"\nexpansion = 2',
    ],
)
def test_built_in_ones_are_named_saved_resumed_and_exported(given, tmp_path):
    (file := tmp_path / "options.toml").write_text(given)
    flags = given if given.startswith("--") else f"--config {file}"
    flags += f" --steps 100 --warmup-steps 50 --hidden-sizes 8 --run-dir {tmp_path / 'run'}"
    assert cli.main(f"train dqn CartPole-v1 {flags} --eval-episodes 1".split()) == 0
    agent = alfcore.resume(tmp_path / "run", 150, progress=False, schedule_steps=150).algorithm
    assert (agent.backbone, agent.value_head) == (
        Residual(expansion=2),
        CategoricalValue(0, 100, 5),
    )
    if given.startswith("--"):
        alfcore.export(tmp_path / "run", tmp_path / "policy.onnx")
        policy, seen = alfcore.load_policy(tmp_path / "run"), torch.randn(40, 4).numpy()
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        assert session.run(["action"], {"observation": seen})[0].tolist() == list(map(policy, seen))


def test_a_backbone_of_ones_own_is_named_in_a_flag_and_loaded_on_trust(tmp_path):
    flags = f"--backbone {__name__}:Flat width=3 --steps 8 --unroll-length 1 --run-dir {tmp_path}"
    assert cli.main(f"train a2c CartPole-v1 {flags} --eval-episodes 1".split()) == 0
    with pytest.raises(ValueError, match="importing that runs its code"):
        alfcore.load_policy(tmp_path)
    policy = alfcore.load_policy(tmp_path, allow_import=True)
    assert widths(policy.algorithm) == [3, 3]
    assert policy(gymnasium.make("CartPole-v1").reset(seed=0)[0]) in (0, 1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (PPO, {"backbone": "resnet"}, "backbone: There is none with the name 'resnet'"),
        (PPO, {"backbone": 64}, "backbone must be .* or one of the names mlp, residual"),
        (PPO, {"backbone": {"name": "mlp", "norm": "group"}}, "norm must be 'layer' or 'batch'"),
        (PPO, {"backbone": nn.Linear(3, 3)}, "a Linear that is built already"),
        (PPO, {"backbone": MLP}, r"MLP is a class. Pass MLP\(\)"),
        (PPO, {"backbone": lambda size: None}, "must return a torch.nn.Module"),
        (PPO, {"backbone": lambda size: nn.Flatten(0)}, r"\[N, 3\] to \[N, features\].*\(6,\)"),
        (PPO, {"critic_backbone": "mlp", "share_features": True}, "needs a separate critic"),
        (DQN, {"backbone": "mlp", "critic_backbone": "mlp"}, "not both"),
        (DQN, {"target_rate": None, "target_every": 5}, "there is no target"),
    ],
)
def test_a_bad_backbone_is_refused_by_name(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(*SPECS, **options)


def test_critics_may_not_share_one_module():
    layer = nn.Linear(3, 3)
    with pytest.raises(ValueError, match="a new module at each call"):
        ActionValues(3, BoundedTensorSpec((), torch.int64), members=2, backbone=lambda size: layer)


def test_a_spherical_backbone_keeps_features_at_length_one_but_tells_sizes_apart():
    *blocks, gain = Spherical([6, 6])(input_size=2)
    features = torch.tensor([[1.0, 2.0], [10.0, 20.0], [0.0, 0.0]])
    for block in blocks:
        features = block(features)
        assert features.norm(dim=-1).tolist() == pytest.approx([1, 1, 1])
    assert (features[0] - features[1]).norm() > 0.1
    assert gain(features).square().mean().item() == pytest.approx(1)


@pytest.mark.parametrize("norm", [None, "layer", "batch"])
@pytest.mark.parametrize("unit_weights", [False, True])
def test_an_mlp_tells_a_small_input_from_a_large_one(norm, unit_weights):
    layers = MLP([16, 16], norm=norm, unit_weights=unit_weights)(input_size=2)
    small, large = layers(torch.tensor([[0.1, 0.2], [1.0, 2.0], [-1.0, 0.0]]))[:2]
    assert torch.cosine_similarity(small, large, 0) < 0.99


def test_a_spherical_block_starts_a_share_of_the_way_to_its_layers_result():
    _, block, _, _ = Spherical([2, 2])(input_size=2)
    block.layers = nn.Linear(2, 2)
    block.layers.weight.data[:], block.layers.bias.data[:] = 0, torch.tensor([0.0, 7.0])
    moved = block(torch.tensor([[1.0, 0.0]]))  # to (2/3, 1/3), with two blocks
    assert moved[0].tolist() == pytest.approx([2 / 5**0.5, 1 / 5**0.5])


def test_the_patch_encoder_is_a_convolution():
    encoder, images = PatchEncoder(TensorSpec((6, 7, 2)), filters=4), torch.randn(3, 6, 7, 2)
    linear, *rest = encoder.layers
    kernels = linear.weight.view(4, 3, 3, 2).permute(0, 3, 1, 2)
    expected = torch.conv2d(images.permute(0, 3, 1, 2), kernels, linear.bias).permute(0, 2, 3, 1)
    torch.testing.assert_close(encoder(images), nn.Sequential(*rest)(expected).flatten(1))
