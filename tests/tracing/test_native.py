"""The generated C++ against torch itself, operation by operation."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from alfcore.tracing import kernels, native
from alfcore.tracing.backend import Graph
from alfcore.tracing.native import indexing, operations, pointwise
from alfcore.tracing.native.schedule import TorchCall

pytestmark = pytest.mark.skipif(not kernels.compiler(), reason="there is no compiler like g++")

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-6, -30.0, 30.0, -1e9, math.inf, -math.inf, math.nan]


@pytest.fixture
def left_to_torch(monkeypatch):
    names, lower = [], native.lower

    def noted(*arguments):
        schedule = lower(*arguments)
        calls = (step.operation for step in schedule.steps if isinstance(step, TorchCall))
        names.extend(call.__name__.partition(".")[0] for call in calls)
        return schedule

    monkeypatch.setattr(native, "lower", noted)
    return names


def compiled(function, *inputs):
    graph = Graph(function, inputs)
    with torch.no_grad():
        executable = graph.compile()
    return torch.no_grad()(lambda *given: executable([*given, *graph.captured]))


def assert_as_torch(function, *inputs, tolerance=1e-5):
    """Both the results and what it writes. The second call shows what the first has left behind."""
    run = compiled(function, *inputs)
    ours, theirs = (
        [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs] for _ in "ab"
    )
    for seed in (0, 1):
        torch.manual_seed(seed)
        actual = [*run(*ours), *ours]
        torch.manual_seed(seed)
        expected = [*function(*theirs), *theirs]
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def with_gradients(function):
    def both(*inputs):
        results = function(*inputs)
        loss = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in results)
        return [*results, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])]

    return both


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_of_floats_at_their_edges(dtype, left_to_torch):
    unary = "abs ceil exp floor neg reciprocal relu rsqrt sgn sigmoid sign sqrt tanh isnan square "
    unary += "acos asin atan cos cosh erf expm1 log log10 log1p log2 sin sinh tan logical_not"
    binary = "add sub mul div maximum minimum atan2 pow eq ne lt le gt ge "
    binary += "logical_and logical_or clamp_min clamp_max"

    def all_of_them(x, y):
        return [
            *(getattr(torch, name)(x) for name in unary.split()),
            *(getattr(torch, name)(x, y[:, None]) for name in binary.split()),
            *(F.softplus(x), F.softplus(x, 2, 5), F.silu(x), x.clamp(-0.5, 2), x.clamp(max=0)),
            *(x % 0.7, x % -0.7, 2 - x, 2**x, x**3, x**-1.5, x.nan_to_num(1, 2, 3), x > 0),
            *(x.add(y, alpha=3), x.sub(y, alpha=3), x.addcmul(y, y, value=2), x.addcdiv(y, x)),
            *(x.masked_fill(y > 0, -math.inf), torch.where(x > y, x, 2.0)),
        ]

    x = torch.cat([torch.tensor(SPECIAL), 3 * torch.randn(25)]).to(dtype)
    assert_as_torch(all_of_them, x, x.roll(5))
    assert not left_to_torch


def test_exp_and_tanh_are_right_to_the_last_bits():
    x = torch.cat([torch.linspace(-86, 88.7, 100_000), torch.logspace(-30, 1.2, 10_000)])
    for ours, exact in zip(
        compiled(lambda x: [x.exp(), x.tanh()], x)(x),
        [x.double().exp(), x.double().tanh()],
        strict=True,
    ):
        assert (ours / exact - 1).abs().max() < 3e-7


def test_exp_reaches_the_smallest_floats():
    x = torch.tensor([-87.0, -95.0, -103.0, -105.0, -1e9])
    assert_as_torch(lambda x: [x.exp().log()], x, tolerance=1e-3)


def test_a_long_sum_does_not_drift():
    x = torch.full((2**20, 2), 0.1)
    for mean in compiled(lambda x: [x.mean(), x.mean(0)], x)(x):
        assert (mean - 0.1).abs().max() < 1e-7


def test_lerp_gives_its_ends_exactly():
    start, end = torch.randn(100), 1e-3 * torch.randn(100)
    run = compiled(lambda a, b, w: [a.lerp(b, w)], start, end, torch.ones(()))
    assert torch.equal(run(start, end, torch.ones(()))[0], end)
    assert torch.equal(run(start, end, torch.zeros(()))[0], start)


def test_integers_flags_and_promotion(left_to_torch):
    def mixed(long, byte, flag, real):
        return [
            *(long + byte, byte + byte, byte * 3, -byte, long * real, long / 2, long > 0.5),
            *(flag + flag, flag * flag, flag * real, flag * 2.5, ~flag, ~long, flag ^ (long > 0)),
            *(long & 6, long | byte, long % 3, long // 3, long.abs(), long**2, long.clamp(-1, 2)),
            *(real.long(), real.bool(), flag.float(), long.int(), long.double() * real),
            *(flag.sum(), byte.sum(), flag.any(), flag.all(), byte.any(), long.amin(), flag.amax()),
            *(torch.where(flag, long, 0.5), long + (2**63 - 1), long.clamp_min(-(2**63))),
            *(real * real.double().sum(), real.double()[0] > real, long == byte, long.sign()),
        ]

    inputs = torch.arange(-10, 10), torch.arange(236, 256).byte(), torch.rand(20) < 0.5
    assert_as_torch(mixed, *inputs, 4 * torch.randn(20))
    assert not left_to_torch


def test_an_integer_division_by_zero_is_torchs_error():
    run = compiled(lambda a, b: [a // b, a % b], *torch.ones(2, 3, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(torch.ones(3, dtype=torch.int64), torch.zeros(3, dtype=torch.int64))


@pytest.mark.parametrize("shape", [(3, 40, 5), (1, 2, 33)])
def test_reductions_along_each_dimension_with_ties_and_nans(shape, left_to_torch):
    def reductions(x):
        results = [x.sum(), x.mean(), x.max(), x.norm(), x.sum((0, 2)), x.mean((1, 2), True)]
        for dim in (0, 1, -1):
            results += [x.sum(dim), x.mean(dim, True), x.amax(dim), x.amin(dim), x.prod(dim)]
            results += [*x.max(dim), *x.min(dim, True), x.argmax(dim), x.argmin(dim, True)]
            results += [(x > 0).any(dim), (x > -2).all(dim), x.norm(dim=dim), x.long().argmax(dim)]
        return results

    x = torch.randint(-2, 3, shape).float()
    assert_as_torch(reductions, x)
    assert not left_to_torch
    x[0, 1, 2] = math.nan
    assert_as_torch(lambda x: [*x.max(1), x.argmin(2), x.amin(0), x.sum(1)], x)


def test_gradients_of_the_usual_layers_and_losses(left_to_torch):
    def layers(x, y, index):
        masked = x.masked_fill(y > 1, -1e9)
        return [
            *(x.tanh(), x.sigmoid(), x.relu(), F.silu(x), F.softplus(x), x.abs(), x.clamp(-1, 1)),
            *(masked.softmax(0), x.softmax(-1), x.log_softmax(0), x.log_softmax(-1), x.amin(1)),
            *(F.huber_loss(x, y, reduction="none", delta=0.7), x.minimum(y), x.lerp(y, 0.3)),
            *(x[1], x[:, 2:9:3], x.roll(2, 1), torch.cat([x, y], 1), torch.stack([x, y], -1)),
            *(x.gather(1, index), x.index_select(1, index[0]), x[:, index[0]], x.T[index]),
        ]

    x, y = (torch.randn(4, 19, requires_grad=True) for _ in "xy")
    assert_as_torch(with_gradients(layers), x, y, torch.randint(19, (4, 30)))
    assert not left_to_torch


def test_views_of_lazy_values(left_to_torch):
    def views(x, y):
        lazy = x + y[:, None]
        return [
            *(lazy.flatten(), (x.mT * 2).reshape(-1), (y[:, None] + y).view(2, -1).T.exp()),
            *(-x).unbind(1),
            *(x * 3).split([1, 4], -1),
            *(
                (x + 1).diagonal(0, 1, 2),
                (x - 1).unfold(2, 2, 1),
                x.clone(),
                x[:0] + 1,
                x[:0].sum(),
            ),
            *(torch.arange(24).view(2, 3, 4).permute(2, 0, 1) * 2, torch.arange(1, 2, 0.25)),
            *((x * 2).view(torch.int32), (x * 5).as_strided((2, 2), (1, 3), 4), x, x),
            *(torch.full((2, 3), 7), x.new_ones(2), torch.zeros_like(x), (x * 7).unsqueeze_(0)),
        ]

    assert_as_torch(views, torch.randn(3, 4, 5), torch.randn(4))
    assert not left_to_torch


def test_indexing_in_all_its_forms(left_to_torch):
    def chosen(x, rows, columns, values):
        places = columns.expand(2, 4, 3)
        return [
            *(x[rows], x[rows[:, None], :, columns], x[:, rows, columns], x[..., -1 - columns]),
            *(F.embedding(rows, x[0]), x.index_select(0, rows[0]), F.one_hot(columns, 5)),
            *(x.scatter(2, places, 1.5), x.scatter_add(2, places, x), x.scatter(2, places, -x)),
            *(x.index_put((rows,), values, True), x.index_put((rows[:1], columns[:1]), values)),
            *(x.index_add(0, rows, x, alpha=2), x.index_copy(2, columns, x[..., :3] * 2)),
        ]

    rows, columns = torch.tensor([2, 0, 2]), torch.tensor([1, 3, 0])
    assert_as_torch(chosen, torch.randn(3, 4, 5), rows, columns, torch.randn(5))
    assert not left_to_torch


@pytest.mark.parametrize("wrong", [3, -4, 2**40])
def test_an_index_out_of_range_is_an_error_and_touches_no_other_memory(wrong):
    def read_and_write(x, index):
        x.index_put_((index,), x.gather(0, index.abs()) + 1)
        return []

    memory = torch.zeros(9)
    run = compiled(read_and_write, memory[3:6], torch.tensor([1]))
    with pytest.raises(IndexError, match="out of range"):
        run(memory[3:6], torch.tensor([wrong]))
    assert memory[:3].tolist() == memory[6:].tolist() == [0, 0, 0]
    run(memory[3:6], torch.tensor([-1]))
    assert memory[5] == 1


def test_writes_happen_in_their_order():
    def writes(x, y, square):
        before, doubled, row = x.clone(), x * 2, x[1]
        x.add_(y)
        row.mul_(3)  # a view sees both writes
        own = y.exp()
        part = own[1:]
        own.clamp_(max=1).neg_()
        square.copy_(square.T.clone())
        y.copy_(y.roll(1, 0))
        square[1:] += square[:-1].clone()
        chain = before.clone().abs_().sqrt_().cumsum_(0)
        torch.add(doubled, 1, out=(into := torch.empty(3, 20)))
        filled = torch.zeros(3, 20)
        filled[:, 2:4] = y[:2]
        return [before, doubled, row + 0, part, chain, into, filled, x.sum()]

    assert_as_torch(writes, torch.randn(3, 20), torch.randn(20), torch.randn(20, 20))


def test_an_index_may_be_a_clone_of_what_it_writes_to():
    def permuted(a, b):
        a[a.clone()] = torch.full_like(a, 3)
        b.scatter_(0, b.clone(), torch.arange(4))
        return []

    assert_as_torch(permuted, torch.tensor([1, 2, 3, 0]), torch.tensor([2, 0, 3, 1]))


def test_a_gradient_through_a_write_to_a_view():
    def written(x):
        y = x * 2
        y[:, 1] *= x[:, 0].exp()
        return [y]

    assert_as_torch(with_gradients(written), torch.randn(3, 4, requires_grad=True))


@pytest.mark.parametrize("threads", [1, 3])
def test_products_of_every_size_and_layout(threads, left_to_torch):
    sizes = [
        (1, 64, 64),
        (64, 64, 1),
        (9, 1, 20),
        (2, 3, 2),
        (7, 5, 17),
        (8, 64, 64),
        (33, 300, 47),
    ]
    sizes += [(257, 130, 65), (5, 70, 200), (200, 40, 3)]

    def products(memory):
        results = []
        for rows, depth, columns in sizes:
            left, right = memory[1 : 1 + rows, :depth], memory[:depth, 2 : 2 + columns]
            flipped = memory[:depth, :rows].T, memory[:columns, :depth].T
            results += [left @ right, left @ flipped[1], flipped[0] @ right]
        batch = memory.view(3, 100, 300)
        bias = memory[0, :100]
        results += [batch @ batch.mT, torch.baddbmm(bias, batch, batch[:1].expand(3, -1, -1).mT)]
        return [*results, F.linear(memory, memory[:100], bias).relu(), (memory * 2).tanh().sum(1)]

    torch.set_num_threads(threads)
    try:
        assert_as_torch(products, torch.randn(300, 300), tolerance=1e-4)
    finally:
        torch.set_num_threads(1)
    assert not left_to_torch


def test_noise_is_that_of_the_seed():
    def noise(x):
        torch.rand(2)  # unused, but it moves the generator on
        return [
            *(torch.rand(3, 5), torch.randn(3), torch.randn(40), torch.randn_like(x.T + 1)),
            *(torch.randint(9, (4,)), F.dropout(x, 0.5), x.clone().exponential_(), x + 0),
            *(torch.multinomial(x.abs(), 1), torch.rand_like(x.double()), torch.randperm(5)),
        ]

    assert_as_torch(noise, torch.randn(6, 7))


@pytest.mark.parametrize("affine", [True, False])
def test_normalisations_and_elu_with_their_gradients_and_statistics(affine, left_to_torch):
    def normalised(x, weight, bias, mean, variance):
        scaling = (weight, bias) if affine else (None, None)
        return [
            F.batch_norm(x[0], mean.clone(), variance.clone(), *scaling),
            F.batch_norm(x[1], mean, variance, *scaling, training=True, momentum=0.3),
            F.batch_norm(x[2].detach(), mean, variance, *scaling),  # by the new statistics
            F.layer_norm(x, [20], *scaling, eps=0.1),
            F.layer_norm(x[0].T, [7]),
            F.elu(x * weight + bias, 0.7),
            F.elu_(x * 2),
        ]

    shapes = (3, 7, 20), (20,), (20,)
    inputs = [(1 + 2 * torch.randn(shape)).requires_grad_() for shape in shapes]
    statistics = torch.randn(20), torch.rand(20) + 0.5
    assert_as_torch(with_gradients(normalised), *inputs, *statistics, tolerance=1e-4)
    assert not left_to_torch


def test_what_has_no_formula_is_left_to_torch(left_to_torch):
    net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.GELU(), nn.MaxPool2d(2))

    def foreign(x, weight, mean, variance):
        old_mean = mean.clone()
        state = {"0.weight": weight, "1.running_mean": mean, "1.running_var": variance}
        y = torch.func.functional_call(net, state, x).flatten(1)
        halves = y.bfloat16().T.contiguous() * 2
        return [
            F.layer_norm(y, [12]),
            y.sort().values,
            y.cumsum(1),
            halves.float(),
            old_mean * y[0, 0],
        ]

    inputs = torch.randn(4, 2, 6, 6), torch.randn(3, 2, 3, 3, requires_grad=True)
    assert_as_torch(with_gradients(foreign), *inputs, torch.zeros(3), torch.ones(3), tolerance=1e-2)
    assert {"convolution", "convolution_backward", "sort"} <= set(left_to_torch)


def test_forms_that_a_formula_does_not_cover_are_left_to_torch():
    def unusual(x, counts):
        mean, variance = torch.zeros(4), torch.ones(4)
        F.batch_norm(x, mean, variance, training=True)
        product = torch.fft.rfft(x) * torch.fft.rfft(x + 1).conj()
        return [
            5 % x,
            7 // counts,
            7.0 // x,
            7 % counts,
            mean + variance,
            product,
            product.conj().imag,
        ]

    assert_as_torch(unusual, torch.randn(3, 4), torch.arange(1, 5))


def test_every_formula_is_for_an_operation_that_torch_has():
    tables = pointwise.ARITHMETIC, pointwise.PREDICATES, operations.OPERATIONS, indexing.WRITES
    assert not [name for table in tables for name in table if not hasattr(torch.ops.aten, name)]


def test_a_library_that_is_damaged_is_built_again(tmp_path):
    source = 'extern "C" int answer() { return 42; }'
    kernels.start_loading(source, "-O0", tmp_path / "first").result()
    [library] = (tmp_path / "first").glob("*.so")
    (tmp_path / library.name).write_bytes(b"\x7fELF")
    assert kernels.start_loading(source, "-O0", tmp_path).result().answer() == 42
