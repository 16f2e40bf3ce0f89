import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from alfcore import Experience, TimeStep
from alfcore.steps import valid_mask
from alfcore.updates import CosineSchedule, ExponentialSchedule, LinearSchedule, Optimize, Rollout
from tests.toys import assert_close


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (LinearSchedule(4), [4, 3, 2, 0]),
        (LinearSchedule(1, 3, until=0.5), [1, 2, 3, 3]),
        (CosineSchedule(2), [2, 1 + 0.5**0.5, 1, 0]),
        (ExponentialSchedule(16, 1), [16, 8, 4, 1]),
    ],
)
def test_schedules(schedule, values):
    assert [schedule(progress) for progress in (0, 0.25, 0.5, 1)] == pytest.approx(values)


RANDOM = np.random.default_rng(0)


def numbered(length, width, last_share=0.2):
    """An experience whose observation is `100 * time + column`."""
    step_type = torch.where(torch.rand(length + 1, width) < last_share, 2, 1)
    number = 100 * torch.arange(length + 1)[:, None] + torch.arange(width)
    return Experience(TimeStep(step_type, observation=number), valid=valid_mask(step_type))


@pytest.mark.parametrize("bootstrap", [False, True])
@pytest.mark.parametrize(
    ("batch_size", "window"), [(None, None), (8, 1), (8, 4), (9, 3), (4, None), (999, 99)]
)
def test_an_epoch_trains_on_each_valid_transition_once(batch_size, window, bootstrap):
    experience = numbered(10, 3)
    source = Rollout(epochs=2, batch_size=batch_size, window=window, bootstrap=bootstrap)
    batches = [windows.cut(experience) for windows in source.batches(experience, RANDOM)]
    seen = torch.cat([batch.time_step.observation[batch.valid] for batch in batches]).tolist()
    expected = experience.time_step.observation[experience.valid].tolist()
    assert sorted(seen[: len(expected)]) == sorted(seen[len(expected) :]) == expected
    assert len({batch.valid.shape for batch in batches}) == 1
    for batch in batches:
        assert 0 < batch.valid.sum() <= (batch_size or 30)
        assert (batch.time_step.observation.diff(dim=0) == 100).all()
        assert not (bootstrap and batch.valid[-1].any())


def test_minibatches_are_even_and_shuffled():
    experience = numbered(9, 1, last_share=0)
    batches = list(Rollout(epochs=2, batch_size=8, window=1).batches(experience, RANDOM))
    assert [int(batch.valid.sum()) for batch in batches] == [5, 4, 5, 4]
    assert not torch.equal(batches[0].places, batches[2].places)
    assert list(Rollout().batches(numbered(1, 2, last_share=1), RANDOM)) == []


@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.Adam,
        torch.optim.Adagrad,
        partial(torch.optim.SGD, momentum=0.9),
        partial(torch.optim.AdamW, fused=True),
    ],
)
def test_optimize_equals_the_usual_torch_loop(optimizer):
    ours = nn.Linear(3, 2)
    theirs, rate = copy.deepcopy(ours), torch.tensor(0.5)
    rule, reference = (
        Optimize(rate, optimizer, max_grad_norm=1.0),
        optimizer(theirs.parameters(), lr=0.5),
    )
    state = rule.initial_state(list(ours.parameters()))
    for scale in (5, 0.1, 3):
        gradients = [scale * torch.randn(3, 2).T, scale * torch.randn(2)]
        with torch.no_grad():
            rule.apply(list(ours.parameters()), gradients, state)
        theirs.weight.grad, theirs.bias.grad = (gradient.contiguous() for gradient in gradients)
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        reference.step()
        reference.param_groups[0]["lr"] = rate.div_(2).item()
    assert_close(ours.state_dict(), theirs.state_dict(), 1e-6)


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(ValueError, match="LBFGS"):
        Optimize(0.1, torch.optim.LBFGS).initial_state([nn.Parameter(torch.ones(1))])


def test_a_schedule_between_no_numbers_is_refused():
    with pytest.raises(ValueError, match="start must be a number"):
        LinearSchedule("1e-3")


@pytest.mark.parametrize(
    ("name", "kind"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]
)
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_built_in_adam_steps_as_torchs_does_and_runs_its_hooks(name, kind, is_hooked):
    ours, theirs, calls = [torch.ones(3)], [torch.ones(3)], []
    rule, reference = Optimize(0.1, name, max_grad_norm=1.0), kind(theirs, lr=0.1, eps=1e-5)
    state = rule.initial_state(ours)
    if is_hooked:
        state.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    for scale, beta in [(5, 0.9), (0.1, 0.9), (3, 0.5)]:
        for optimizer in (state.optimizer, reference):
            optimizer.param_groups[0]["betas"] = beta, 0.99
        theirs[0].grad = scale * torch.randn(3)
        rule.apply(ours, [theirs[0].grad], state)
        nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()
    assert_close(ours, theirs, 1e-6)
    assert len(calls) == 3 * is_hooked
