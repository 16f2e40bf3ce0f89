"""V-trace, against the lambda-return and the sum in its paper."""

import math

import pytest
import torch

from alfcore import ops
from alfcore.steps import StepType

FIRST, MID, LAST = StepType.FIRST, StepType.MID, StepType.LAST


def column(*values):
    return torch.tensor(values)[:, None]


@pytest.mark.parametrize("td_lambda", [0.0, 0.7, 1.0])
@pytest.mark.parametrize("parts", [(), (2,)])
def test_without_lag_it_is_the_lambda_return(td_lambda, parts):
    types = column(FIRST, MID, LAST, FIRST, MID, MID, LAST, FIRST, MID)
    discounts = column(1.0, 1, 0, 1, 1, 1, 1, 1, 1)
    terms = torch.randn(9, 1, *parts), torch.randn(9, 1, *parts), types, discounts, 0.9
    torch.testing.assert_close(
        ops.vtrace(*terms, torch.zeros(9, 1), td_lambda), ops.td_lambda_return(*terms, td_lambda)
    )


@pytest.mark.parametrize(("cap", "middle"), [(1.0, 1.0), (2.0, 2.0), (9.0, 3.0)])
def test_with_lag_on_paper(cap, middle):
    """The ratios are 1/2, 3 and 1/4, and gamma is 1/2. The episode terminates."""
    rewards, values = column(0.0, 3, 4, 8, 0), column(1.0, 2, 4, 6, 5)
    types, discounts = column(FIRST, MID, MID, LAST, FIRST), column(1.0, 1, 1, 0, 1)
    log_ratios = column(*map(math.log, [1 / 2, 3, 1 / 4]), math.nan, math.inf)
    targets = ops.vtrace(rewards, values, types, discounts, 0.5, log_ratios, max_ratio=cap)

    first, second, third = (3 + 1 - 1) / 2, middle * (4 + 2 - 2), (8 - 4) / 4  # rho times delta
    expected = [
        1 + first + 0.5 * (1 / 2) * second + 0.25 * (1 / 2 * middle) * third,
        2 + second + 0.5 * middle * third,
        4 + third,
        6,
        5,
    ]
    assert targets[:, 0].tolist() == pytest.approx(expected)
