"""`check_algorithm`: it picks the specs, and runs the checks on each."""

import contextlib
from collections.abc import Collection
from functools import partial

import torch

from alfcore import nest
from alfcore.algorithms import HasMemory, UnsupportedSpecError
from alfcore.nest import Nest
from alfcore.options.checking import suggest
from alfcore.seeding import seeded
from alfcore.specs import Agents, BoundedTensorSpec, TensorSpec
from alfcore.specs.agents import kinds_in
from alfcore.testing import probes
from alfcore.testing.agent_probes import CreditProbe, DeathProbe
from alfcore.testing.assertions import require
from alfcore.testing.contract import CHECKS
from alfcore.testing.learning import AlgorithmFactory, build, check_learns
from alfcore.testing.subject import StillWorld, Subject

_DISCRETE = BoundedTensorSpec((), torch.int64, 0, 3)
_CONTINUOUS = BoundedTensorSpec(2, torch.float32, -2, 2)
_MASKED = {"seen": TensorSpec(3), "action_mask": TensorSpec(4, torch.bool)}
_SPECS = [
    (_MASKED, _DISCRETE),
    (TensorSpec(3), _CONTINUOUS),
    (_MASKED, {"a": _DISCRETE, "b": _CONTINUOUS}),
]
_NAMES = ["red_0", "red_1", "blue_0"]
_SPECS_OF_AGENTS = [
    Agents.specs(
        _NAMES, TensorSpec(3), _DISCRETE, masks=_MASKED["action_mask"], state=TensorSpec(2)
    ),
    Agents.specs(_NAMES, TensorSpec(3), _CONTINUOUS),
]


def check_algorithm(
    make: AlgorithmFactory,
    observation_spec: Nest = None,
    action_spec: Nest = None,
    *,
    agents: bool = False,
    skip: Collection[str] = (),
    steps: int = 30_000,
) -> None:
    """Raise an `AssertionError` that names the first way in which an algorithm breaks the contract.

    The checks are "purity", "episodes", "truncation", "termination", "masks", "gradients",
    "schedule", "tracing", "resume" and "learning". "schedule" and "learning" run the algorithm's
    own phases, and the others a miniature of them.

    Args:
        make: Called as `make(observation_spec, action_spec)`, such as the class. If that raises a
            `NeedsModelError`, it also gets `model=`.
        observation_spec: The specs to check with. By default those of a masked discrete, a
            continuous and a mixed action, apart from any that raise an `UnsupportedSpecError`.
        action_spec: Goes with `observation_spec`.
        agents: Check it with several agents, which come and go, and on the probes of those. That
            is the default for an algorithm that refuses the specs of one.
        skip: Checks to leave out, beside the algorithm's `skipped_checks`. "truncation" leaves out
            its probe too, for a method that has no values to bootstrap from.
        steps: The most that learning a probe may take.

    Examples:
        >>> from functools import partial
        >>> from alfcore.algorithms import DQN
        >>> check_algorithm(partial(DQN, backbone="residual"), skip=["learning", "tracing"])
    """
    skip = [skip] if isinstance(skip, str) else skip
    for name in set(skip) - {*CHECKS, "learning"}:
        raise ValueError(f"There is no check {name!r}. {suggest(name, [*CHECKS, 'learning'])}")
    if (observation_spec is None) != (action_spec is None):
        raise ValueError("Give both observation_spec and action_spec, or neither.")
    cases = [(observation_spec, action_spec)]
    if action_spec is None:
        cases = [specs for specs in _SPECS if not agents and _supports(make, *specs)]
        cases = cases or [specs for specs in _SPECS_OF_AGENTS if _supports(make, *specs)]
        require(cases, "The algorithm refuses all the usual specs. Pass some that it takes.")
    skip = {*skip, *build(make, StillWorld(*cases[0])).skipped_checks}
    for specs in cases:
        for name, check in CHECKS.items():
            try:
                with seeded(0):
                    if name not in skip:
                        check(Subject(make, *specs))
            except Exception as error:
                error.add_note(f"In the check {name!r}, with observation and action {specs}.")
                raise
    if "learning" not in skip:
        supports = partial(_supports, make)
        if kinds_in(cases[0][0]):
            chosen = _probes_of_agents(supports)
        else:
            chosen = _probes("truncation" not in skip, _has_memory(make, *cases[0]), supports)
        for probe in chosen:
            check_learns(make, probe, steps)


def _supports(make: AlgorithmFactory, observation_spec: Nest, action_spec: Nest) -> bool:
    with contextlib.suppress(UnsupportedSpecError):
        build(make, StillWorld(observation_spec, action_spec))
        return True
    return False


def _has_memory(make: AlgorithmFactory, *specs: Nest) -> bool:
    algorithm = build(make, StillWorld(*specs))
    return bool(
        isinstance(algorithm, HasMemory) and algorithm.memory and nest.flatten(algorithm.state_spec)
    )


def _probes(truncation: bool, memory: bool, supports: partial[bool]) -> list[probes.Probe]:
    continuous = not supports(probes.Probe.observation_spec, probes.PolicyProbe().action_spec)
    chosen = [probes.ValueProbe(continuous), probes.PolicyProbe(), probes.PolicyProbe(True)]
    chosen += [probes.DiscountProbe(continuous), *[probes.TruncationProbe(continuous)] * truncation]
    chosen += [
        probes.MixedActionProbe(),
        probes.MaskProbe(),
        *[probes.MemoryProbe(continuous)] * memory,
    ]
    return [probe for probe in chosen if supports(probe.observation_spec, probe.action_spec)]


def _probes_of_agents(supports: partial[bool]) -> list[probes.Probe]:
    continuous = not supports(CreditProbe().observation_spec, CreditProbe().action_spec)
    return [CreditProbe(continuous), DeathProbe(continuous)]
