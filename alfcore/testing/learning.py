"""Whether an algorithm learns a probe."""

from collections.abc import Callable
from typing import Any

import torch

from alfcore import nest
from alfcore.algorithms import Algorithm, HasGamma, HasValue, NeedsModelError
from alfcore.environments import FunctionalEnvironment, make_env
from alfcore.environments.functional import FunctionalBatch
from alfcore.networks.network import mode
from alfcore.options.checking import check_option
from alfcore.seeding import seeded
from alfcore.testing.assertions import require
from alfcore.testing.demonstrations import demonstrations, wants_data
from alfcore.testing.probes import Probe
from alfcore.training import Run, train

AlgorithmFactory = Callable[..., Algorithm]

_EPISODES, _ENVS = 32, 8
_MAX_REGRET, _MAX_VALUE_ERROR = 0.2, 0.15


def build(make: AlgorithmFactory, world: FunctionalEnvironment) -> Algorithm:
    """An algorithm for the specs of `world`, which is also its model if it needs one."""
    try:
        return make(world.observation_spec, world.action_spec)
    except NeedsModelError:
        return make(world.observation_spec, world.action_spec, model=world)


def check_learns(
    make: AlgorithmFactory, probe: Probe, steps: int = 30_000, *, compile: bool = False
) -> None:
    """Train `make(observation_spec, action_spec)` until it solves a probe, for at most `steps`.

    Every action of `predict_step` must be near the best. If the algorithm has a method
    `value(time_step, state)`, that must be near the optimal value for its `gamma`. One that
    learns from data gets episodes in which the best action is taken.

    Args:
        make: Builds the algorithm from the two specs.
        probe: The environment to solve, such as `PolicyProbe()`.
        steps: The most that it may take. After that an `AssertionError` says what is still wrong.
        compile: Train with compiled steps.
    """
    check_option("probe", probe, Probe)
    env = make_env(probe, _ENVS, seed=0)
    algorithm, faults = build(make, probe), [""]

    def stop_if_solved(run: Run) -> None:
        faults[0] = _fault(algorithm, probe)
        if run.learner.updates and not faults[0]:
            run.stop()

    if algorithm.phases() or algorithm.fits():
        options: dict[str, Any] = {
            "progress": False,
            "log_every": 100,
            "callbacks": [stop_if_solved],
        }
        if wants_data(algorithm):
            gamma = algorithm.gamma if isinstance(algorithm, HasGamma) else 0.99
            options["data"] = demonstrations(FunctionalBatch(probe, _ENVS, seed=2), 256, gamma)
        train(algorithm, env, steps, compile=compile, **options)
    else:
        faults[0] = _fault(algorithm, probe)
    summary = (probe.__doc__ or "").partition("\n")[0]
    require(
        not faults[0],
        f"{type(algorithm).__name__} has not learned {type(probe).__name__} in {steps:,} steps: "
        f"{faults[0]}. The probe: {summary}",
    )


@torch.no_grad()
def _fault(algorithm: Algorithm, probe: Probe) -> str:
    env = FunctionalBatch(probe, _EPISODES, seed=1)
    gamma = algorithm.gamma if isinstance(algorithm, HasGamma) else 1.0
    step, state = env.reset(), algorithm.initial_state(_EPISODES)
    regret, is_live = torch.zeros(_EPISODES), torch.ones(_EPISODES, dtype=torch.bool)
    with seeded(0), mode(algorithm, training=False):
        best = probe.optimal_value(env.world.state, gamma)
        estimate = algorithm.value(step, state) if isinstance(algorithm, HasValue) else best
        while is_live.any():
            action, state, _ = algorithm.predict_step(step, state)
            clipped = nest.map_structure(
                lambda spec, leaf: spec.clip(leaf), env.action_spec(), action
            )
            regret += is_live * probe.regret(env.world.state, clipped, gamma)
            step = env.step(action)
            is_live &= ~step.is_last()
    if regret.max() > _MAX_REGRET:
        return f"it acts wrongly in {int((regret > _MAX_REGRET).sum())} of {_EPISODES} episodes"
    worst = (estimate - best).abs().argmax()
    if (estimate - best).abs()[worst] > _MAX_VALUE_ERROR:
        return f"it values a state at {estimate[worst]:.2f} that is worth {best[worst]:.2f}"
    return ""
