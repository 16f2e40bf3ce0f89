import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alfcore.models import Chain, MeanFunction, Standardize, Variables
from tests.toys import assert_close

SIZES = {"state": 3, "action": 2, "next_state": 3, "reward": 1}
ALL = torch.ones(20, dtype=torch.bool)


def variables(offset=0.0, factor=1.0):
    values = [offset + factor * torch.randn(20, size).double() for size in SIZES.values()]
    return Variables(*values, torch.rand(20, 3).double(), torch.rand(20, 1).double())


def made(name):
    if name in SIZES:
        return Standardize(name, SIZES[name])
    return MeanFunction(None if name == "change" else lambda s, a: s.sin() * a[..., :1])


@given(
    st.lists(st.sampled_from([*SIZES, "change", "custom"]), max_size=6),
    st.floats(-100, 100),
    st.sampled_from([0, 0.1, 1, 100]),
)
def test_a_transform_and_then_its_inverse_is_the_identity_scales_included(names, offset, factor):
    chain, given = Chain(*map(made, names)).double(), variables()
    chain.fit(variables(offset, factor), ALL)
    before = [leaf.clone() for leaf in given]
    assert_close(chain.inverse(chain(given)), given, 1e-7)
    assert_close(list(given), before)


def test_values_and_scales_worked_out_on_paper():
    chain = Chain(MeanFunction(), Standardize("state", 1), Standardize("next_state", 1))
    state, one = torch.tensor([[5.0], [5.0]]), torch.ones(1, 1)
    assert chain(Variables(state, one, state + 3)).next_state.tolist() == [[3], [3]]
    chain.fit(Variables(state, state, torch.tensor([[6.0], [10.0]])), ALL[:2])  # changes of 3 +- 2
    known = chain(Variables(5.1 * one, one))
    assert known.state.item() == pytest.approx(0.1)
    found = chain.inverse(known._replace(next_state=one, next_state_scale=0.5 * one))
    assert (found.next_state.item(), found.next_state_scale.item()) == pytest.approx((10.1, 1))
