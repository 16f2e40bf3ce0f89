"""Calls that stay bound to their tensors, against plain Python loops."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

import alfcore
from alfcore.algorithms import DQN, PPO, SAC
from alfcore.specs import distributions_to_params
from alfcore.tracing import Compiled, Unroll
from alfcore.tracing.native import Binding
from alfcore.training import Collector, CompileWarning
from tests.toys import assert_same_weights, build, small_ppo, trained

pytestmark = pytest.mark.compiles


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The names of the methods through which Python has entered compiled code."""
    names = []

    def noted(name, method):
        return lambda *arguments: (names.append(name), method(*arguments))[1]

    for name in ("__call__", "run_rows"):
        monkeypatch.setattr(Binding, name, noted(name, getattr(Binding, name)))
    return names


def compiled(function, module=None, **options):
    return Compiled(function, module or nn.Module(), "step", [function], True, **options)


def uniform_walk(x, count):
    moved = 0.5 * x + torch.rand(3)
    return [moved, count + 1, moved.sum() * torch.rand(20, 2)]


def normal_walk(x, count):
    moved = x.cumsum(0) + torch.randn(3)  # torch reads a row of the stack
    return [moved, count + 1, moved.sum() * torch.rand(20, 2)]


def idle_walk(x, count):
    return [x, count + 1, x * count]


def widening_walk(x, count):
    return [x + 1, count + 0.5, x * count]


@pytest.mark.parametrize("step", [uniform_walk, normal_walk, idle_walk, widening_walk])
def test_an_unroll_is_the_loop_with_the_same_noise(step):
    torch.manual_seed(0)
    states, outputs = [[torch.ones(3), torch.tensor(0)]], []
    for _ in range(12):
        *state, output = step(*states[-1])
        states.append(state)
        outputs.append(output)
    next_draw = torch.rand(())

    torch.manual_seed(0)
    graph = compiled(step)
    first = Unroll(graph, states[0], [], 5, forgets=[0])
    first.take_all()
    second = Unroll(graph, first.state_at(5), [], 7, first.outputs, forgets=[0])
    second.take_all()
    assert graph.enabled
    assert [len(stack) for stack in second.states] == [2, 8]
    assert torch.rand(()) == next_draw
    torch.testing.assert_close(torch.cat([*first.outputs, *second.outputs]), torch.stack(outputs))
    torch.testing.assert_close(second.state_at(7), states[12])


def test_a_result_that_changes_its_shape_is_refused():
    with pytest.raises(ValueError, match=r"must keep their shapes.*\(3,\) to \(1,\)"):
        Unroll(lambda x: [x[:1], x], [torch.ones(3)], [], 2).take_all()


def test_a_bound_call_sees_new_values_and_new_weights():
    layer, x = nn.Linear(2, 1, bias=False), torch.ones(1, 2)
    graph = compiled(layer.forward, layer)
    call = graph.bound(x)
    for change in (
        lambda: None,
        lambda: None,
        lambda: x.mul_(2),
        lambda: layer.weight.add_(1),
        lambda: setattr(layer.weight, "data", torch.tensor([[5.0, 7.0]])),
        lambda: setattr(layer, "weight", nn.Parameter(torch.tensor([[1.0, 2.0]]))),
    ):
        change()
        graph.refresh()
        torch.testing.assert_close(call(), layer(x))
    assert not graph.ran_eagerly


def test_a_call_that_reuses_its_results_takes_arguments_of_any_form():
    def spread(pair):
        return pair["x"] - pair["normal"].mean

    graph, base = compiled(spread, reuses_results=True), torch.randn(4, 4)
    for x in (base, base + 1, base + 2, base.T, base[:2], base.double(), base):
        pair = {"x": x, "normal": torch.distributions.Normal(torch.randn(4), torch.ones(4))}
        torch.testing.assert_close(graph(pair), spread(pair))
    assert not graph.ran_eagerly


def test_rows_of_a_block_may_repeat_one_tensor():
    graph, shared = compiled(lambda pair: pair[0].cumsum(0) * pair[1]), torch.randn(3)
    for size in (4, 4, 2):
        block = shared.expand(size, 3), torch.randn(size, 3)
        for row in range(size):
            torch.testing.assert_close(graph.on_row(block, row), shared.cumsum(0) * block[1][row])


def test_a_functional_rollout_is_one_call_and_equals_the_eager_one(calls):
    rollouts = []
    for compile in (False, True):
        env = alfcore.make_env("alfcore/CartPole", 3, seed=0)
        collector = Collector(small_ppo(env), env, compile=compile)
        torch.manual_seed(0)
        collector.collect(4)
        calls.clear()
        rollouts.append(distributions_to_params(collector.collect(60)))
    assert calls == ["run_rows"]
    assert rollouts[0].time_step.is_last().sum() > 3
    torch.testing.assert_close(*rollouts, rtol=1e-4, atol=1e-4)


REPLAYING = {"warmup_steps": 16, "unroll_length": 8, "batch_size": 16, "hidden_sizes": [8]}


@pytest.mark.parametrize(
    ("source", "make"),
    [
        ("alfcore/Pendulum", small_ppo),
        ("CartPole-v1", partial(small_ppo, learning_rate=0.03, max_kl=0.002)),
        ("CartPole-v1", partial(build, DQN, **REPLAYING, priorities="proportional")),
        ("Pendulum-v1", partial(build, SAC, **REPLAYING, updates_per_step=0.3)),
    ],
)
@pytest.mark.slow
def test_blocks_of_updates_train_as_single_ones_do(source, make):
    runs = [trained(source, make, 96, compile=choice) for choice in (True, False)]
    assert all(runs[0].compiled.values())
    assert runs[0].learner.updates == runs[1].learner.updates > 5
    assert_same_weights(*runs, 1e-4)


def test_a_loss_that_is_not_finite_stops_a_block_before_its_update():
    class Failing(PPO):
        def build(self):
            super().build()
            self.register_buffer("updates", torch.zeros(()))

        def after_update(self):
            self.updates += 1

        def loss(self, experience, estimates):
            return super().loss(experience, estimates).with_losses(pole=1 / (self.updates - 10))

    env = alfcore.make_env("alfcore/CartPole", 2, seed=0)
    agent = build(Failing, env, unroll_length=8, epochs=4, batch_size=8)
    with pytest.raises(FloatingPointError, match=r"loss/pole .* inf in update 11"):
        alfcore.train(agent, env, 64, compile=True, progress=False)
    assert agent.updates == 10


def test_preprocessing_is_compiled_unless_it_runs_the_users_code():
    counter = itertools.count()  # which no trace can see

    class Counting(PPO):
        def advantage(self, steps, value):
            next(counter)
            return super().advantage(steps, value)

    class OtherLoss(PPO):
        def policy_loss(self, experience, policy):
            return super().policy_loss(experience, policy)

    makes = (partial(build, kind, unroll_length=8) for kind in (OtherLoss, Counting))
    pure, counting = (trained(make=make, compile=True) for make in makes)
    assert [graph.enabled for graph in pure.learner.preprocessing] == [True]
    assert next(counter) == counting.learner.iterations > 3
    assert_same_weights(pure, counting, 1e-4)


class Optimistic(torch.optim.Optimizer):
    """Keeps the very tensor of the last gradient."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        [group] = self.param_groups
        for parameter in group["params"]:
            state = self.state[parameter]
            parameter.data -= group["lr"] * (2 * parameter.grad - state.get("last", 0))
            state["last"] = parameter.grad


def test_an_eager_rule_may_keep_the_gradients_of_a_compiled_step():
    make = partial(small_ppo, optimizer=Optimistic, learning_rate=0.02, max_grad_norm=None)
    with pytest.warns(CompileWarning, match="The update after"):
        mixed = trained(make=make, compile=True)
    assert list(mixed.compiled.values()) == [True, True, False]
    assert_same_weights(mixed, trained(make=make), 1e-5)
