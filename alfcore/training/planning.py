"""How long a rollout and a horizon are, and whether to compile. None of it goes by a clock."""

from collections.abc import Sequence
from typing import TypeGuard

from alfcore.algorithms import Algorithm, Searching
from alfcore.environments import AlfEnvironment
from alfcore.environments.functional import FunctionalBatch
from alfcore.environments.tensor.simulator import TensorSimulator
from alfcore.networks import Core
from alfcore.search import Planner
from alfcore.steps import is_eager
from alfcore.training.checks import require_phases
from alfcore.updates import Replay, Source

# What compiling costs, and what it saves on each call, in seconds on a two-core machine.
_COMPILING = 5.0
_SAVED_ACTING = 0.0002
_SAVED_ADVANCING = 0.0003
_SAVED_UPDATING = 0.003
_SAVED_PLANNING = 0.002
_SAVED_SIMULATING = 0.0005
_SAVED_RECURRING = 0.0003
# With thousands of rows, the usual length would leave a run only a few iterations.
_SIMULATOR_LENGTH, _SIMULATOR_STEPS = 24, 16_384
_ACTOR_LENGTH = 8
_LOWEST_GAMMA = 0.95


def gamma_for(time_limit: int) -> float:
    """A discount that looks as far ahead as an episode lasts, but at least 20 steps."""
    return round(max(1 - 1 / time_limit, _LOWEST_GAMMA), 3)


def unroll_length(sources: Sequence[Source], num_envs: int, is_simulator: bool = False) -> int:
    """The steps of each environment in an iteration."""
    sources = sources or [Replay()]  # with nothing to learn, short ones do
    deciding = [source for source in sources if source.needs_own_length] or sources
    lengths = {source.length_for(num_envs) for source in deciding}
    if len(lengths) != 1:
        raise ValueError(f"The phases must ask for one rollout length, but ask for {lengths}.")
    if is_simulator and not any(source.unroll_length for source in deciding):
        return min(lengths.pop(), max(_SIMULATOR_LENGTH, _SIMULATOR_STEPS // num_envs))
    return lengths.pop()


def unroll_length_of_actors(sources: Sequence[Source], num_envs: int, is_simulator: bool) -> int:
    """The same, but long enough to be worth a message unless the algorithm has set it."""
    length = unroll_length(sources, num_envs, is_simulator)
    return length if any(x.unroll_length for x in sources) else max(length, _ACTOR_LENGTH)


def is_worth_compiling(
    algorithm: Algorithm, env: AlfEnvironment | None, steps: int, ranks: int = 1
) -> bool:
    """Whether a run of this size saves more time than compiling takes."""
    num_envs = env.batch_size * ranks if env else 1
    phases = require_phases(algorithm.phases())
    sources = [*(phase.source for phase in phases), *(fit.source for fit in algorithm.fits())]
    length = unroll_length(sources, num_envs, isinstance(env, TensorSimulator))
    cores = sum(isinstance(module, Core) for module in algorithm.modules())
    planned = sum(module.horizon for module in algorithm.modules() if isinstance(module, Planner))
    searched = sum(part.simulations for part in algorithm.modules() if _compiles_search(part))
    saved = length * (_SAVED_ACTING + planned * _SAVED_PLANNING + searched * _SAVED_SIMULATING)
    saved += length * _SAVED_ADVANCING * isinstance(env, FunctionalBatch)
    for phase in phases:
        source = phase.source
        each = _SAVED_UPDATING + _SAVED_RECURRING * cores * (source.window or length)
        calls = sum(1 / min(phase.updates[i].every for i in served) for _, served in phase.calls())
        saved += source.updates_per_iteration(length, num_envs) * calls * each / phase.every
    return saved * steps / (length * num_envs) > _COMPILING * (2 if cores else 1)


def _compiles_search(module: object) -> TypeGuard[Searching]:
    return isinstance(module, Searching) and not is_eager(module.successor)
