"""The first iterations of a run that starts from a parent's policy."""

import sys
from collections.abc import Callable
from os import PathLike
from pathlib import Path

from alfcore import nest
from alfcore.algorithms import Algorithm, HasActionDistribution, HasValue
from alfcore.algorithms.base.checks import require_same_specs
from alfcore.networks import Weights
from alfcore.networks.network import device_of
from alfcore.steps import Experience, TimeStep
from alfcore.training import planning
from alfcore.training.inheriting import copying
from alfcore.training.inheriting.distilling import distil
from alfcore.training.learning.brake import Brake
from alfcore.training.learning.learner import Learner
from alfcore.training.saving.saved import load_run

_REPLAYED_STEPS, _ROLLOUTS = 1000, 8
"""How long a critic gets to catch up: with replay, and without."""
_EXTRA_STEPS = 2000
"""With replay, it then gets as many updates again as so many steps would earn."""
_LESSONS, _LESSON_UPDATES, _LAST_LESSON_UPDATES = 4, 150, 1000
_RECORDED_WINDOWS, _RECORDED_STEPS = 256, 32


class WarmStart:
    """Hands a parent's policy to an algorithm: by copying what fits, and distilling the rest.

    Building it copies. `catch_up` then runs the first iterations, in which the actor is held.

    Attributes:
        parent_name: Says which run the parent is, for the config.
    """

    def __init__(
        self, source: str | PathLike[str] | Algorithm, child: Algorithm, allow_import: bool
    ) -> None:
        if isinstance(source, Algorithm):
            parent, self.parent_name = source, f"a {type(source).__name__} from Python"
        else:
            saved = load_run(source, allow_import=allow_import)
            parent, place = saved.algorithm(to_act=True), Path(source).expanduser().absolute()
            self.parent_name = f"{type(parent).__name__} at step {saved.steps:,} of {place}"
        require_same_specs(child, parent.observation_spec, parent.action_spec, "The parent's")
        self._parent, self._child = parent.to(device_of(child)), child
        self._copied = copying.copy_alike(parent, child)
        copying.renew_targets(child)
        self._distils = not copying.acts_alike(parent, child)
        if self._distils:
            self._require_teachable()

    def catch_up(
        self, iterate: Callable[[], Experience | None], learner: Learner, steps: int
    ) -> None:
        """Iterate until the learner has `steps`, and distil on the way from what has been seen."""
        if not learner.ranks.rank:
            print(self._report(steps), file=sys.stderr)
        brake, seen = learner.brake, list[TimeStep]()
        statistics = brake.statistics if brake else []
        if brake and self._distils:  # they may settle, as each lesson makes up for that
            brake.statistics = []
        for lesson in range(1, _LESSONS + 1):
            while not seen or learner.steps < steps * (lesson - 1) / (_LESSONS - 1):
                seen.append(_steps_of(iterate(), learner))
            self._teach(seen, _LESSON_UPDATES, learner)
        if steps and learner.replay_buffer and not learner.offline_steps:
            learner.update(_EXTRA_STEPS)
        self._teach(seen, _LAST_LESSON_UPDATES, learner)
        if brake:
            brake.statistics = statistics

    def _teach(self, seen: list[TimeStep], updates: int, learner: Learner) -> None:
        if self._distils:
            distil(self._parent, self._child, seen, updates)
            learner.ranks.copy_from_first(Weights(self._child).read())
            copying.renew_targets(self._child)

    def _require_teachable(self) -> None:
        student = copying.controller_of(self._child)
        if not (isinstance(student, HasActionDistribution) and hasattr(student, "actor")):
            raise ValueError(
                f"{type(student).__name__} has no actor to distil into, and is not built like its "
                f"parent, {self.parent_name}. Give it the parent's class and networks, or record "
                "the parent's episodes and pass those as data."
            )

    def _report(self, steps: int) -> str:
        others = [name for name, _ in copying.parts_of(self._child) if name not in self._copied]
        done = {
            "Loaded": self._copied,
            "Distilled, as the networks differ": ["actor"] * self._distils,
            "Not loaded": [name for name in others if not (self._distils and name == "actor")],
        }
        lines = [f"{what}: {', '.join(names)}." for what, names in done.items() if names]
        if steps:
            lines.append(f"The actor waits {steps:,} steps for the critic, and then starts slowly.")
        return "\n".join([f"Starting from {self.parent_name}.", *lines])


def brake_for(algorithm: Algorithm) -> Brake | None:
    """One on the actor and its normaliser, if the algorithm has a critic to wait for."""
    controller = copying.controller_of(algorithm)
    if not (isinstance(controller, HasValue) and hasattr(controller, "actor")):
        return None
    parts = copying.parts_of(algorithm)
    return Brake([part for name, part in parts if name in ("normalizer", "actor")])


def usual_catch_up_steps(algorithm: Algorithm, num_envs: int) -> int:
    if brake_for(algorithm) is None:
        return 0
    sources = [phase.source for phase in algorithm.phases()]
    if any(source.replay for source in sources):
        return max(_REPLAYED_STEPS, *(source.warmup_steps for source in sources))
    return _ROLLOUTS * num_envs * planning.unroll_length(sources, num_envs)


def _steps_of(experience: Experience | None, learner: Learner) -> TimeStep:
    """Those that an iteration has collected, or offline some of the dataset's."""
    if experience is None:
        data = learner.data
        experience = data.sample(_RECORDED_WINDOWS, _RECORDED_STEPS, seed=learner.iterations)
    steps = nest.index(experience.time_step._replace(env_info=()), slice(-1))
    return steps.to(device_of(learner.algorithm))  # type: ignore[no-any-return]
