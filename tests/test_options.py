from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pytest

from alfcore.options import Count, Fraction, Positive, options_of
from alfcore.options.checking import check_option, checked
from alfcore.options.declared import descriptions_of


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (1e5, Count, 100_000),
        (np.int64(3), Count, 3),
        (1, Fraction, 1.0),
        ([1, 2.0], Sequence[Count], (1, 2)),
        (None, Count | None, None),
        ("auto", Literal["auto"] | bool, "auto"),
    ],
)
def test_values_take_the_declared_type(value, annotation, expected):
    result = check_option("x", value, annotation)
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("value", "annotation", "wanted"),
    [
        (0, Count, "a whole number of at least 1"),
        (1.5, Count, "a whole number"),
        (True, Count, "a whole number"),
        (float("inf"), Count, "a whole number"),
        (float("nan"), Fraction, "a number from 0 to 1"),
        (0, Positive, "a number above 0"),
        ("ab", Sequence[str], "a list"),
        (1, Literal["auto"] | bool, "'auto' or True or False"),
    ],
)
def test_a_bad_value_is_refused_by_name(value, annotation, wanted):
    with pytest.raises(ValueError, match=f"size must be {wanted}"):
        check_option("size", value, annotation)


class Base:
    depth: Count = 1
    """How deep."""
    no_default: int


class Derived(Base):
    depth = 2
    width: Count = 3
    """How
    wide."""


@checked
def function(steps: Count, *, rate: Fraction = 0.5, **rest: Annotated[Any, Derived]):
    """Do it.

    Args:
        steps: How many.
    """
    return steps, rate, rest


def test_a_class_inherits_options_and_their_descriptions():
    assert {name: option.default for name, option in options_of(Derived).items()} == {
        "depth": 2,
        "width": 3,
    }
    assert descriptions_of(function) == {
        "depth": "How deep.",
        "width": "How wide.",
        "steps": "How many.",
    }


def test_a_checked_function_converts_forwards_and_suggests():
    assert function(1e3, width=4) == (1000, 0.5, {"depth": 2, "width": 4})
    with pytest.raises(TypeError, match="no option 'widht'. Did you mean 'width'"):
        function(1, widht=4)
    with pytest.raises(TypeError, match="steps"):
        function()
