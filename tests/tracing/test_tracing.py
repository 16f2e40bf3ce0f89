"""Tracing and its guards. Graphs are run as they were traced, which spares the C++ compiler."""

import argparse
import itertools
import random
import time
import types
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import alfcore
from alfcore import eager, nest
from alfcore.algorithms import A2C, PPO
from alfcore.environments import RandomAlfEnvironment
from alfcore.networks import GRU, LSTM, Core
from alfcore.specs import BoundedTensorSpec, TensorSpec, sample_from_spec
from alfcore.tracing import Compiled
from alfcore.training import CompileWarning
from alfcore.updates import LinearSchedule, Rollout
from examples.cue_task import CueTask
from tests.toys import (
    Adder,
    Reinforce,
    assert_close,
    assert_same_weights,
    build,
    small_ppo,
    trained,
)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    traced = []
    monkeypatch.setattr("alfcore.tracing.kernels.compiler", lambda: None)
    monkeypatch.setattr("alfcore.unstable.inductor_problem", lambda: None)
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: traced.append(graph) or graph)
    return traced


SETTINGS = {"scale": 1.0}
CALLS = 0
TICKS = itertools.count()
args = argparse.Namespace(scale=1.0)
config = types.SimpleNamespace(scale=1.0)


def count_on_self(self):
    self.calls += 1
    return 1.0 if self.calls < 4 else -1.0


def count_globally(self):
    global CALLS
    CALLS += 1
    return 1.0 if CALLS < 4 else -1.0


def count_in_a_list(self):
    self.log.append(None)
    return 1.0 if len(self.log) < 4 else -1.0


def branch(self):
    return 1.0 if self.learning_rate > 5e-4 else -1.0


def short(scale, env, **options):
    def build_it(self):
        Reinforce.build(self)
        self.calls, self.log, self.factor, self.array = 0, [], 1.0, np.ones(1)
        self.rng, self.tally = np.random.default_rng(0), torch.zeros(())

    methods = {
        "scale": scale,
        "build": build_it,
        "phases": lambda self: [self.phase(source=Rollout(4))],
    }
    return build(
        type("Short", (Reinforce,), methods), env, learning_rate=LinearSchedule(1e-3), **options
    )


def both_ways(scale, **options):
    global CALLS
    for compile in (False, True):
        CALLS = 0
        SETTINGS["scale"] = config.scale = 1.0
        np.random.seed(0)
        random.seed(0)
        yield trained(make=partial(short, scale), compile=compile, log_every=1, **options)


@pytest.mark.parametrize(
    ("scale", "reason"),
    [
        (count_on_self, "it changes Short.calls"),
        (count_globally, "it changes CALLS"),
        (count_in_a_list, "it changes Short.log"),
        (lambda self: np.random.rand(), "numpy's global generator"),
        (lambda self: float(random.random() < 0.9), "the random module's"),
        (lambda self: self.rng.normal(), "it changes Short.rng"),
        (lambda self: self.tally.add_(1).clone(), "it changes Short.tally"),
        (branch, r"needs a tensor's value in Python at .*test_tracing.py:\d+"),
        (lambda self: self.learning_rate.item(), "needs a tensor's value"),
        (lambda self: float(self.learning_rate.numpy()), "train_step runs eagerly"),
        (lambda self: self.learning_rate.tolist(), "train_step runs eagerly"),
    ],
)
def test_an_impure_step_runs_eagerly_and_is_the_eager_run(scale, reason):
    with pytest.warns(CompileWarning, match=reason) as caught:
        eager_run, run = both_ways(scale)
    assert len(caught) == 1
    assert list(run.compiled.values()) == [True, False, True]
    assert_same_weights(run, eager_run, 1e-6)


@pytest.mark.parametrize(
    "scale",
    [
        lambda self: time.time() % 1,
        lambda self: torch.tensor(np.random.default_rng().normal(size=1)),
        lambda self: next(TICKS),
    ],
)
def test_a_value_that_no_watch_can_see_is_caught_by_tracing_twice(scale):
    with pytest.warns(CompileWarning, match="two traces of it differ"):
        trained(make=partial(short, scale), compile=True)


def closure():
    value = 1.0

    def change(agent, new):
        nonlocal value
        value = new

    return (lambda self: value), change, "value"


@pytest.mark.parametrize(
    ("scale", "change", "name"),
    [
        (
            lambda self: self.factor,
            lambda agent, new: setattr(agent, "factor", new),
            "Short.factor",
        ),
        (
            lambda self: float(self.array[0]),
            lambda agent, new: agent.array.fill(new),
            "Short.array",
        ),
        (
            lambda self: SETTINGS["scale"],
            lambda agent, new: SETTINGS.update(scale=new),
            r"SETTINGS\['scale'\]",
        ),
        (
            lambda self: config.scale,
            lambda agent, new: setattr(config, "scale", new),
            "config.scale",
        ),
        (lambda self: args.scale, lambda agent, new: setattr(args, "scale", new), "args.scale"),
        (
            lambda self: getattr(self, "late", 1.0),
            lambda agent, new: new < 0 and setattr(agent, "late", new),
            "attributes of Short",
        ),
        closure(),
    ],
)
def test_a_python_value_that_changes_later_is_never_trained_on_frozen(scale, change, name):
    def callback(run):
        change(run.algorithm, -1.0 if run.learner.iterations >= 4 and not run.is_done else 1.0)

    with pytest.warns(CompileWarning, match=f"{name} changed during the run"):
        eager_run, run = both_ways(scale, callbacks=[callback])
    assert_same_weights(run, eager_run, 1e-6)


class ByData(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        [group] = self.param_groups
        for parameter in group["params"]:
            parameter.data.add_(parameter.grad, alpha=-group["lr"])
            parameter.data = parameter.data.clamp(-0.5, 0.5)


def test_writes_through_data_and_swaps_of_buffers_are_traced():
    class Shifting(A2C):
        def build(self):
            super().build()
            self.register_buffer("a_now", torch.zeros(()))
            self.register_buffer("b_before", torch.zeros(()))

        def after_update(self):
            self.b_before, self.a_now = self.a_now, self.a_now + 1

    make = partial(build, Shifting, optimizer=ByData, learning_rate=0.1)
    assert_same_weights(trained(make=make, compile=True), trained(make=make), 1e-5)


def test_an_update_sees_a_buffer_that_the_first_update_replaced():
    class Counting(PPO):
        def build(self):
            super().build()
            self.register_buffer("count", torch.zeros(()))

        def loss(self, experience, estimates):
            return super().loss(experience, estimates)._replace(metrics={"count": self.count + 0})

        def after_update(self):
            self.count = self.count + 1

    run = trained(make=partial(build, Counting, unroll_length=4, epochs=5), steps=1, compile=True)
    assert run.metrics["train/count"] == 2  # the mean of 0 to 4


class Hooked(A2C):
    def build(self):
        super().build()
        self.value_head.weight.register_hook(torch.zeros_like)


class Penalised(A2C):
    memory = "gru"

    def loss(self, experience, estimates):
        weight = self.critic.core.from_state.weight
        [slope] = torch.autograd.grad(estimates.value.sum(), weight, create_graph=True)
        return super().loss(experience, estimates).with_losses(penalty=slope.square().sum())


class TwoFaced(A2C):
    def after_update(self):
        self.value_head.bias.add_(0.0 if torch.compiler.is_compiling() else 0.001)

    def loss(self, experience, estimates):
        value = estimates.value * (0.9 if torch.compiler.is_compiling() else 1.0)
        return super().loss(experience, estimates._replace(value=value))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Hooked, "gradient hook"),
        (Penalised, "second derivatives through memory"),
        (TwoFaced, "its graph (gave other results|wrote other values)"),
    ],
)
def test_what_a_graph_would_get_wrong_runs_eagerly(kind, reason):
    with pytest.warns(CompileWarning, match=reason):
        run = trained(make=partial(build, kind), compile=True)
    assert not run.compiled[f"{kind.__name__}.train_step"]
    assert_same_weights(run, trained(make=partial(build, kind)), 1e-4)


def test_a_core_that_borrows_parameters_trains_them():
    class Borrowing(A2C):
        memory = Adder

        def build(self):
            super().build()
            self.gain = nn.Parameter(torch.tensor(0.5))
            self.critic.core.step = lambda inputs, state: (self.gain * state + inputs,) * 2

    make = partial(build, Borrowing)
    assert_same_weights(trained(make=make, compile=True), trained(make=make), 1e-4)


def test_what_no_step_reads_may_change_freely():
    env = alfcore.make_env("CartPole-v1", 2)
    rates = [1e-3]
    agent = small_ppo(
        env,
        learning_rate=lambda _: rates[-1],
        encoders=lambda _: nn.Linear(env.observation_spec().numel, 4),
    )
    agent.notes = []
    callback = lambda run: (agent.notes.append(run.steps), rates.append(rates[-1] / 2))  # noqa: E731
    run = alfcore.train(
        agent,
        env,
        64,
        compile=True,
        log_every=1,
        eval_every=30,
        callbacks=[callback],
        progress=False,
    )
    assert all(run.compiled.values())


def test_an_eager_method_is_left_alone_without_a_warning():
    class Searching(Reinforce):
        @eager
        def rollout_step(self, time_step, state):
            time_step.reward.sum().item()
            return super().rollout_step(time_step, state)

    run = trained(make=partial(build, Searching), steps=2500, compile=True)
    assert list(run.compiled.values()) == [False, True, True]


def test_a_torch_that_cannot_compile_still_trains(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # with nothing to load
    monkeypatch.delattr("torch._inductor.compile")
    with pytest.warns(CompileWarning, match="could not be compiled"):
        run = trained(compile=True)
    assert_same_weights(run, trained())


@pytest.mark.parametrize(
    "optimizer",
    [
        "adamw",
        "rmsprop",
        "sgd",
        torch.optim.Adagrad,
        torch.optim.Adamax,
        partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1),
    ],
)
def test_optimizers_trace_down_to_a_rate_of_zero(optimizer):
    make = partial(
        build,
        A2C,
        hidden_sizes=[],
        optimizer=optimizer,
        learning_rate=LinearSchedule(0.01, until=0.6),
    )
    assert_same_weights(
        trained(make=make, steps=96, compile=True), trained(make=make, steps=96), 1e-5
    )


@pytest.mark.parametrize("heads", ["squashed", "beta", "mixture"])
def test_every_family_traces(heads):
    make = partial(small_ppo, heads=heads, kl_weight=0.1, entropy_weight=0.1)
    assert_same_weights(trained(CueTask, make, 32, compile=True), trained(CueTask, make, 32), 1e-4)


def test_images_embeddings_uneven_masks_and_vector_rewards_trace():
    pick = BoundedTensorSpec(2, torch.int64, [-1, 0], [0, 2])
    observation = {
        "image": BoundedTensorSpec((8, 8, 3), torch.uint8, 0, 255),
        "word": BoundedTensorSpec((), torch.int64, 1, 5000),
        "action_mask": TensorSpec(5, torch.bool),
    }
    env = partial(
        RandomAlfEnvironment, observation, [pick, BoundedTensorSpec(2)], TensorSpec(2), batch_size=2
    )
    make = partial(small_ppo, memory="gru", share_features=True, reward_weights=[1, -2])
    assert_same_weights(trained(env, make, 32, compile=True), trained(env, make, 32), 1e-4)


class Odd(Core):
    """A frozen weight, a weight that is no parameter, an integer state and an input's echo."""

    def __init__(self, spec, dropout=0.0):
        super().__init__(spec, spec, {"sum": spec, "age": TensorSpec((), torch.int64)})
        self.linear, self.dropout = nn.Linear(spec.numel, spec.numel), nn.Dropout(dropout)
        self.linear.bias.requires_grad_(False)
        self.decay = torch.rand(spec.numel)

    def step(self, inputs, state):
        total = self.decay * state["sum"] + self.dropout(self.linear(inputs))
        return (total / (1 + state["age"][:, None]), inputs), {
            "sum": total,
            "age": state["age"] + 1,
        }


def scan_with_gradients(core, inputs, state, first):
    with torch.enable_grad():
        inputs = inputs.clone().requires_grad_()
        results = core(inputs, state, first)
        loss = sum(leaf.sin().sum() for leaf in nest.flatten(results) if leaf.is_floating_point())
        wanted = [inputs, *(p for p in core.parameters() if p.requires_grad)]
        return nest.detach(results), torch.autograd.grad(loss, wanted)


def traced_scan(core, length, resets=True):
    function = Compiled(partial(scan_with_gradients, core), core, "scan", [], enabled=True)
    arguments = (
        torch.randn(length, 2, 3),
        sample_from_spec(core.state_spec, 2),
        torch.rand(length, 2) < 0.3 if resets else None,
    )
    results = []
    for _ in range(2):  # the first call is eager
        torch.manual_seed(1)
        with torch.no_grad():
            results.append(function(*arguments))
    return results


@pytest.mark.parametrize("resets", [True, False])
@pytest.mark.parametrize(
    "make", [partial(LSTM, size=4), partial(GRU, size=4), Adder, Odd, partial(Odd, dropout=0.5)]
)
def test_a_traced_scan_has_the_results_and_gradients_of_the_loop(make, resets):
    assert_close(*traced_scan(make(TensorSpec(3)), 6, resets), 1e-5)


def test_cores_that_differ_only_in_a_plain_tensor_do_not_share_it():
    class Twins(nn.Module):
        state_spec = ()

        def __init__(self):
            super().__init__()
            self.cores = nn.ModuleList(Odd(TensorSpec(3)) for _ in range(2))

        def forward(self, inputs, state, first):
            return [core(inputs, state, first) for core in self.cores]

    assert_close(*traced_scan(Twins(), 4), 1e-5)


def test_the_graph_does_not_grow_with_the_sequence(graphs):
    sizes = []
    for length in (4, 64):
        traced_scan(LSTM(TensorSpec(3), 4), length)
        sizes.append(len(graphs[-1].graph.nodes))
    assert sizes[0] == sizes[1]
