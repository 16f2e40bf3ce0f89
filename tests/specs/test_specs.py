import json
import pickle

import numpy as np
import pytest
import torch
import torch.distributions as td
from hypothesis import given

from alfcore import nest, specs
from alfcore.distributions import SquashedNormal
from alfcore.specs import ActionMasks, BoundedTensorSpec, TensorSpec
from alfcore.testing import strategies
from tests.toys import assert_close

spec_nests = strategies.nests(strategies.tensor_specs())


@given(spec_nests, strategies.shapes)
def test_samples_are_finite_and_in_bounds(spec, outer):
    value = specs.sample_from_spec(spec, outer)
    specs.validate(value, spec, outer)
    for leaf, leaf_spec in zip(nest.flatten(value), nest.flatten(spec), strict=True):
        assert (leaf.shape, leaf.dtype) == (outer + leaf_spec.shape, leaf_spec.dtype)
        assert leaf.isfinite().all()
        if isinstance(leaf_spec, BoundedTensorSpec):
            assert np.all((leaf_spec.minimum <= leaf.numpy()) & (leaf.numpy() <= leaf_spec.maximum))
    assert_close(specs.clip_to_spec(value, spec), value)


@given(spec_nests)
def test_extract_undoes_zeros_and_clipping_makes_them_valid(spec):
    zeros = specs.zeros_from_spec(spec, 2)
    assert specs.extract_spec(zeros) == nest.map_structure(
        lambda s: TensorSpec(s.shape, s.dtype), spec
    )
    specs.validate(specs.clip_to_spec(zeros, spec), spec)


@given(spec_nests)
def test_json_and_pickle_round_trips(spec):
    text = specs.spec_to_json(spec)
    json.loads(text, parse_constant=pytest.fail)
    for copy in (specs.spec_from_json(text), pickle.loads(pickle.dumps(spec))):
        nest.assert_same_structure(copy, spec)
        assert copy == spec
        assert list(map(hash, nest.flatten(copy))) == list(map(hash, nest.flatten(spec)))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version": 2, "spec": null}',
        '{"version": 1, "spec": {"tensor": {"shape": [], "dtype": "load"}}}',
        '{"version": 1, "spec": {"distribution": "os.system", "settings": 0, "parameters": 0}}',
    ],
)
def test_bad_json_is_refused(text):
    with pytest.raises(ValueError, match="Cannot read the text as specs"):
        specs.spec_from_json(text)


def test_integer_samples_reach_every_value_of_each_element():
    sample = BoundedTensorSpec((2,), torch.int8, [-1, 126], [1, 127]).sample(200)
    assert [set(column.tolist()) for column in sample.T] == [{-1, 0, 1}, {126, 127}]
    widest = BoundedTensorSpec((), torch.float32, np.finfo("f").min, np.finfo("f").max)
    assert widest.sample(100).abs().max() < 10
    assert BoundedTensorSpec((), torch.int64, -np.inf, np.inf).sample(9).unique().numel() == 9


def test_specs_are_immutable_values():
    spec = BoundedTensorSpec([2], np.float32, [0, 0], [1, 2])
    assert (spec.minimum.shape, spec.numel, spec.ndim, spec.is_continuous) == ((), 2, 1, True)
    assert spec.replace(maximum=1) == BoundedTensorSpec(2) != TensorSpec(2)
    assert TensorSpec.from_array(np.zeros((5, 2), np.uint8), 1) == TensorSpec(2, torch.uint8)
    assert spec.constant(3, [1]).tolist() == [[3, 3]]
    with pytest.raises(AttributeError):
        spec.shape = (3,)
    with pytest.raises(ValueError, match="read-only"):
        spec.maximum[0] = 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((-1,),), "shape"),
        (((2,), torch.float32, 2, 1), "exceeds"),
        (((2,), torch.float32, [0, 0, 0]), "does not fit"),
        (((), torch.float32, np.nan), "minimum"),
        (((), torch.uint8, 0, 256), "maximum 256"),
        (((), torch.int64, 0.5), "minimum"),
    ],
)
def test_bad_specs_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        BoundedTensorSpec(*arguments)


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (torch.zeros(4, 3), "has shape"),
        (torch.zeros(5, 2), "has shape"),
        (torch.zeros(4, 2).double(), "has dtype"),
        (torch.full((4, 2), 2.0), "holds 2.0"),
        (torch.full((4, 2), torch.nan), "holds NaN"),
        (np.zeros((4, 2)), "must be a tensor"),
    ],
)
def test_validate_names_the_leaf(leaf, message):
    spec = {"a": TensorSpec(()), "b": [BoundedTensorSpec(2)]}
    with pytest.raises(ValueError, match=f"value.b.0 {message}"):
        specs.validate({"a": torch.zeros(4), "b": [leaf]}, spec)


def test_scale():
    spec = BoundedTensorSpec(2, minimum=[0, -4], maximum=[10, 4])
    assert specs.scale_to_spec(torch.tensor([[-1, 0.5]]), spec).tolist() == [[0, 2]]
    narrow = BoundedTensorSpec(np.array([2]), minimum=[-0.3, 0], maximum=0.9)
    assert (
        specs.scale_to_spec(torch.tensor([-1, 1]), narrow).tolist()
        == narrow.clip(torch.tensor([-9.0, 9])).tolist()
    )
    with pytest.raises(ValueError, match="'a' needs finite bounds"):
        specs.scale_to_spec({"a": torch.zeros(2)}, {"a": spec.replace(maximum=np.inf)})


def test_distributions_become_parameters_and_come_back():
    loc = torch.randn(3, 2)
    value = {
        "torch": td.Independent(td.Normal(loc, 2.0), 1),
        "ours": SquashedNormal(loc, loc.exp(), BoundedTensorSpec(2)),
        "x": loc,
    }
    spec = specs.spec_from_json(specs.spec_to_json(specs.extract_spec(value)))
    params = specs.distributions_to_params(value)
    specs.validate(params, specs.to_distribution_param_spec(spec), 3)
    specs.validate(value, spec)
    stacked = specs.params_to_distributions(nest.stack([params, params]), spec)
    point = torch.full((3, 2), 0.3)
    for name in ("torch", "ours"):
        assert_close(stacked[name].log_prob(point), value[name].log_prob(point).expand(2, 3), 1e-6)
    assert specs.zeros_from_spec(spec, (4, 5))["torch"].batch_shape == (4, 5)


def test_users_register_their_own_distribution():
    class Wide(td.Laplace):
        pass

    value = Wide(torch.zeros(3), torch.ones(3))
    with pytest.raises(TypeError, match="register_distribution"):
        specs.extract_spec(value)
    specs.register_distribution(Wide, ["loc", "scale"])
    rebuilt = specs.params_to_distributions(
        specs.distributions_to_params(value), specs.extract_spec(value)
    )
    assert (type(rebuilt), rebuilt.scale.tolist()) == (Wide, [1, 1, 1])


UNEVEN = BoundedTensorSpec(2, torch.int64, 0, [1, 2])


@pytest.mark.parametrize("mask", [[[1, 0, 0], [0, 1, 1]], [1, 0, 0, 1, 1], ([1, 0], [0, 1, 1])])
def test_the_three_forms_of_a_mask_agree(mask):
    mask = tuple(map(torch.tensor, mask)) if isinstance(mask, tuple) else torch.tensor(mask)
    observation = {"action_mask": {"pick": nest.index(mask, None)}}
    masks = ActionMasks(specs.extract_spec(observation), {"move": TensorSpec(1), "pick": UNEVEN})
    unmasked, legal = masks(observation)
    assert unmasked is None
    assert legal.tolist() == [[[True, False, False], [False, True, True]]]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (
            {"a": TensorSpec(4)},
            r"action_mask.a has shape \(4,\), but action.a needs \(2, 3\) or \(5,\)",
        ),
        ({"c": TensorSpec(5)}, "action_mask.c must belong to one"),
        (TensorSpec(5), r"\['action.a', 'action.b'\]"),
    ],
)
def test_a_mask_that_fits_no_action_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        ActionMasks({"action_mask": mask}, {"a": UNEVEN, "b": UNEVEN})


def test_nans_fill_the_floats_and_leave_the_other_leaves_valid():
    spec = {"x": TensorSpec(2, torch.float64), "gear": BoundedTensorSpec((), torch.int32, 3, 5)}
    expected = {"x": torch.full((4, 2), torch.nan).double(), "gear": torch.full([4], 3).int()}
    torch.testing.assert_close(specs.nans_from_spec(spec, 4), expected, equal_nan=True)
