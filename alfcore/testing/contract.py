"""The checks of an algorithm that need no learning."""

import itertools
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from alfcore import nest
from alfcore.networks import mode
from alfcore.seeding import seeded
from alfcore.specs import ActionMasks, sample_from_spec
from alfcore.specs.distribution_spec import flatten_params, map_params, params_packer
from alfcore.steps import AlgStep, Experience
from alfcore.testing.assertions import difference, failing, require, require_same
from alfcore.testing.subject import ROWS, STEPS, Subject
from alfcore.tracing.backend import interpreting
from alfcore.tracing.watch import Watch
from alfcore.training import CompileWarning, ResumeWarning, Run
from alfcore.updates import set_progress

_PATIENCE = 100_000  # the steps of a run by default


def _check_purity(subject: Subject) -> None:
    algorithm, experience = subject.algorithm, subject.experience()
    acting = map_params(lambda leaf: leaf[3], (experience.time_step, experience.state))
    for method in (algorithm.rollout_step, algorithm.predict_step):
        _require_pure(subject, method, acting, training=False)
    for phase in subject.phases:
        if preprocess := phase.preprocessing():
            _require_pure(subject, preprocess, (experience,), training=False)
        for (step, _), training in itertools.product(phase.calls(), [False, True]):
            arguments = subject.steps_of(phase, map_params(torch.clone, experience))
            _require_pure(subject, step, arguments, training)


def _require_pure(subject: Subject, method: Any, arguments: Any, training: bool) -> None:
    """In train mode a step may write running statistics to buffers, and they are put back."""
    algorithm, buffers = subject.algorithm, list(subject.algorithm.buffers())
    name = f"{subject.name}.{getattr(method, '__name__', 'step')} is not pure:"
    before = map_params(torch.clone, (arguments, dict(algorithm.state_dict()), buffers))
    with mode(algorithm, training=training):
        watch, results = Watch([algorithm, method], tracing=True), []
        for _ in range(2):
            with seeded(0), torch.no_grad():
                results.append(method(*arguments))
                for buffer, kept in zip(buffers, before[2], strict=True) if training else ():
                    buffer.copy_(kept)
        require_same(arguments, before[0], f"{name} it writes to an argument. Argument")
        require_same(dict(algorithm.state_dict()), before[1], f"{name} it writes to self.")
        changed = watch.changed() or ""
    remedy = "Keep what changes in the state."
    if changed.endswith(".training"):
        remedy = "In place of eval() and train(), use: with networks.mode(module, training=False)."
    require(not changed, f"{name} it changes {changed}. {remedy}")
    message = f"{name} two calls with the same torch seed give different results."
    require_same(*(map_params(torch.detach, result) for result in results), message)  # type: ignore[call-arg]


def _check_episodes(subject: Subject) -> None:
    algorithm, experience = subject.algorithm, subject.experience()
    first, used = map_params(lambda leaf: leaf[2], (experience.time_step, experience.state))
    for method in (algorithm.rollout_step, algorithm.predict_step):
        results = []
        for state in (used, algorithm.initial_state(ROWS)):
            with seeded(0), torch.no_grad():
                results.append(method(first, state))
        # Evaluation may pass on the parts of the state that only training reads.
        fields = AlgStep._fields if method == algorithm.rollout_step else ["output"]
        kept, fresh = (dict(zip(fields, result, strict=False)) for result in results)
        message = f"{subject.name}.{method.__name__} leaks across episodes: a FIRST step's result"
        require_same(kept, fresh, f"{message} depends on the state. Its", 1e-6)
    _check_next_episode(subject, experience)
    later = map_params(lambda leaf: leaf[1:], experience)
    require_same(
        subject.losses(_with_other_observation(subject, later, 0)),
        subject.losses(later),
        f"{subject.name} leaks across episodes: its losses depend on the episode before.",
        1e-5,
    )


def _check_truncation(subject: Subject) -> None:
    truncated = subject.experience()
    expected = subject.losses(_terminated(truncated))
    require(
        not subject.phases or difference(subject.losses(truncated), expected, 0.0),
        f"{subject.name} treats truncation as termination: its losses are the same whether a LAST "
        "step has discount 1 or 0. Bootstrap by discount, and use step_type only to cut traces. If "
        "the method has no values to bootstrap from, pass skip=['truncation'].",
    )


def _check_termination(subject: Subject) -> None:
    terminated = _terminated(subject.experience())
    require_same(
        subject.losses(_with_other_observation(subject, terminated, 1)),
        subject.losses(terminated),
        f"{subject.name} bootstraps past a termination: its losses depend on the final "
        "observation. If they are meant to, as a model's are, pass skip=['termination'].",
        1e-5,
    )


def _terminated(experience: Experience) -> Experience:
    discount = torch.where(experience.time_step.is_last(), 0.0, 1.0)
    return experience._replace(time_step=experience.time_step._replace(discount=discount))


def _check_next_episode(subject: Subject, experience: Experience) -> None:
    """Train on row 0 alone, whose episode ends at row 1, and replace all that follows."""
    rows = torch.arange(len(experience.valid))
    experience = experience._replace(valid=experience.valid & (rows == 0)[:, None])
    other = subject.experience()._replace(valid=experience.valid)
    leaves = nest.where(rows < 2, flatten_params(experience), flatten_params(other))
    require_same(
        subject.losses(params_packer(experience)(iter(leaves))),
        subject.losses(experience),
        f"{subject.name} leaks across episodes: its losses depend on the episode after. Bootstrap "
        "from the LAST step, and add no reward past it.",
        1e-5,
    )


def _with_other_observation(subject: Subject, experience: Experience, row: int) -> Experience:
    steps = experience.time_step
    others = sample_from_spec(subject.env.observation_spec(), tuple(steps.step_type.shape))
    observation = nest.where(torch.arange(len(steps.step_type)) == row, others, steps.observation)
    return experience._replace(time_step=steps._replace(observation=observation))


def _check_masks(subject: Subject) -> None:
    algorithm, env = subject.algorithm, subject.env
    masks = ActionMasks(env.observation_spec(), env.action_spec())
    for method in (algorithm.rollout_step, algorithm.predict_step) if masks else ():
        step, state = env.reset(), algorithm.initial_state(ROWS)
        for progress in np.linspace(0, 1, 30):  # exploration depends on it
            set_progress(algorithm, progress)
            with torch.no_grad():
                action, state, _ = method(step, state)
            leaves = nest.flatten_with_path({"action": action}), nest.flatten(env.action_spec())
            for (path, leaf), spec, mask in zip(*leaves, masks(step.observation), strict=True):
                if mask is not None:
                    index = (leaf.long() - torch.tensor(spec.minimum).long()).unsqueeze(-1)
                    require(
                        mask.gather(-1, index).all(),
                        f"{subject.name}.{method.__name__} ignores action_mask: it chose {path} = "
                        f"{leaf.tolist()} under the mask {mask.tolist()}.",
                    )
            step = env.step(action)


def _check_gradients(subject: Subject) -> None:
    named = {name: p for name, p in subject.algorithm.named_parameters() if p.requires_grad}
    before = {name: parameter.detach().clone() for name, parameter in named.items()}
    moved: set[str] = set()

    def note_moves(*_: Any) -> None:
        """By layer, as a bias before a BatchNorm rightly has a gradient of 0."""
        moved.update(n.rpartition(".")[0] for n, p in named.items() if not p.equal(before[n]))

    # After each step too: on noise, a fit that stops early rightly goes back to its first weights.
    with failing(f"{subject.name} does not train:"), register_optimizer_step_post_hook(note_moves):
        run = subject.train(debug=True)
    note_moves()
    require(run.learner.updates or not named, f"{subject.name} made no update in {STEPS} steps.")
    idle = [name for name in named if name.rpartition(".")[0] not in moved]
    require(not idle, f"Training {subject.name} leaves {idle} as they were. Their gradient is 0.")


def _check_schedule(subject: Subject) -> None:
    """The other checks shrink the phases. This one runs them as they are, until each has run."""

    def waiting(run: Run) -> list[str]:
        names = [f"the fit {fitter.name!r}" for fitter in run.learner.fitters if not fitter.updates]
        for runner in run.learner.runners:
            phase = runner.phase
            label = f"the phase {phase.name!r}" if phase.name else "its phase"
            late = [i for i, update in enumerate(phase.updates) if runner.batches < update.every]
            names += [f"update {index} of {label}" for index in late]
        return names

    def stop(run: Run) -> None:
        if not waiting(run):
            run.stop()

    with failing(f"{subject.name} fails on its own schedule:"):
        run = subject.train_as_declared(_PATIENCE, callbacks=[stop])
    never = " and ".join(waiting(run))
    require(
        not never, f"In {_PATIENCE:,} steps of its own schedule, {subject.name} never ran {never}."
    )


def _check_tracing(subject: Subject) -> None:
    with (
        failing(f"{subject.name} cannot be compiled:"),
        warnings.catch_warnings(action="error", category=CompileWarning),
        interpreting(),
    ):
        subject.train(compile=True)


def _check_resume(subject: Subject) -> None:
    def stop(run: Run) -> None:
        if run.learner.updates or not (subject.phases or run.learner.fitters):
            run.stop()

    whole, resumed = subject.train().algorithm, subject.another()
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore", category=ResumeWarning),
    ):
        subject.another().train(run_dir=folder, callbacks=[stop])
        resumed.train(run_dir=folder, resume="auto")
    require_same(
        dict(resumed.algorithm.state_dict()),
        dict(whole.state_dict()),
        f"A resumed run of {subject.name} is not the same run. Keep all that changes in buffers or "
        "the state, and draw random numbers from torch.",
    )


CHECKS: dict[str, Callable[[Subject], None]] = {
    "purity": _check_purity,
    "episodes": _check_episodes,
    "truncation": _check_truncation,
    "termination": _check_termination,
    "masks": _check_masks,
    "gradients": _check_gradients,
    "schedule": _check_schedule,
    "tracing": _check_tracing,
    "resume": _check_resume,
}
