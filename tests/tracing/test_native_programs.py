"""Random programs of views, writes and arithmetic, on whole numbers so that nothing rounds."""

import random

import pytest
import torch

from alfcore.tracing import kernels
from tests.tracing.test_native import assert_as_torch

pytestmark = pytest.mark.skipif(not kernels.compiler(), reason="there is no compiler like g++")

# Each maps a square `a`, another `b` and a number below their size to a square.
VIEWS = [
    lambda a, b, n: a.T,
    lambda a, b, n: a.detach(),
    lambda a, b, n: a.reshape(-1).view_as(a),
    lambda a, b, n: a[n].expand_as(a),
    lambda a, b, n: a[:, n, None].expand_as(a),
    lambda a, b, n: a.diagonal().expand_as(a),
    lambda a, b, n: torch.stack([a, b]).unbind()[n % 2],
    lambda a, b, n: torch.cat([a, b], 1).chunk(2, 1)[n % 2],
    lambda a, b, n: torch.cat([a, b])[n % 2 :: 2],
]
FUNCTIONS = [
    lambda a, b, n: a.clone(),
    lambda a, b, n: a.contiguous(),
    lambda a, b, n: torch.cat([a]),
    lambda a, b, n: a * 1,
    lambda a, b, n: -a,
    lambda a, b, n: a - b,
    lambda a, b, n: (a * b) % 7,
    lambda a, b, n: (a % 3) @ (b % 3),
    lambda a, b, n: torch.where(a > b, a, n),
    lambda a, b, n: (a.sum(n % 2, keepdim=True) + b) % 9,
    lambda a, b, n: a[None].amax(0),
    lambda a, b, n: a.argmin(n % 2) + b,
    lambda a, b, n: a.roll(n, n % 2),
    lambda a, b, n: a.gather(n % 2, b.long() % len(a)),
    lambda a, b, n: a[b[n].long() % len(a)],
    lambda a, b, n: a.scatter_add(0, b.long() % len(a), b % 2),
    lambda a, b, n: a.flip(0),
    lambda a, b, n: a.sort(n % 2).values,
    lambda a, b, n: a.int().float(),
    lambda a, b, n: torch.zeros_like(a),
    lambda a, b, n: (torch.rand_like(a) * 5).floor(),
]
WRITES = [
    lambda a, b, n: a.neg_(),
    lambda a, b, n: a.sub_(b.clone()),
    lambda a, b, n: a.copy_(b.T + 1),
    lambda a, b, n: (a[n].fill_(n), a)[1],
    lambda a, b, n: (a[:, n].add_(b[n] * 1), a)[1],
    lambda a, b, n: a.masked_fill_(b > 0, n),
    lambda a, b, n: a.index_add_(0, b[0].long() % len(a), b % 2),
    lambda a, b, n: a.index_copy_(1, torch.arange(len(a)).roll(n), b.clone()),
    lambda a, b, n: a.cumsum_(n % 2).remainder_(5),
    lambda a, b, n: a.tril_(),
    lambda a, b, n: a.random_(4),
]


def program(seed, *inputs):
    choose, values = random.Random(seed), list(inputs)
    for _ in range(50):
        a, b = (choose.choice(values[-6:] if choose.random() < 0.7 else values) for _ in "ab")
        kinds = VIEWS + FUNCTIONS + ([] if 0 in a.stride() else WRITES * 2)
        values.append(choose.choice(kinds)(a, b, choose.randrange(len(a))))
    return [value.clone() for value in choose.sample(values, 12)]


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.full) for n in range(12, 300))]
)
def test_a_random_program_gives_and_writes_what_torch_does(seed):
    size = (3, 17)[seed % 2]
    inputs = torch.randint(-3, 4, (3, size, size)).float()
    assert_as_torch(lambda *given: program(seed, *given), *inputs.unbind(), tolerance=0)
