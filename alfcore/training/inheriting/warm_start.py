"""The first iterations of a run that starts from a parent's policy."""

import sys
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

from alfcore import nest
from alfcore.algorithms import BC, Algorithm, HasActionDistribution, HasValue, MultiAgent
from alfcore.algorithms.base.checks import require_same_specs
from alfcore.networks import Weights
from alfcore.networks.network import device_of
from alfcore.steps import Experience, TimeStep
from alfcore.training import planning
from alfcore.training.inheriting import copying, groups
from alfcore.training.inheriting.distilling import distil, widen
from alfcore.training.learning.brake import Brake
from alfcore.training.learning.learner import Learner
from alfcore.training.saving.saved import load_run

_REPLAYED_STEPS, _ROLLOUTS = 1500, 8
"""How long a critic gets to catch up: with replay, and without."""
_EXTRA_STEPS = 2000
"""With replay, it then gets as many updates again as so many steps would earn."""
_LESSONS, _LESSON_UPDATES, _LAST_LESSON_UPDATES = 4, 150, 1000
_RECORDED_WINDOWS, _RECORDED_STEPS = 256, 32
_POLICY = ("normalizer", "actor", "embeddings", "representation")
"""The parts on which an algorithm's actions depend."""


class WarmStart:
    """Hands a parent's policy to an algorithm: by copying what fits, and distilling the rest.

    Building it copies. `catch_up` then runs the first iterations, in which the actor is held.

    Attributes:
        parent_name: Says which run the parent is, for the config.
    """

    def __init__(
        self,
        source: str | PathLike[str] | Algorithm,
        child: Algorithm,
        allow_import: bool,
        init_groups: Sequence[str] = (),
    ) -> None:
        if isinstance(source, Algorithm):
            parent, self.parent_name = source, f"{type(source).__name__}, given from Python"
        else:
            saved = load_run(source, allow_import=allow_import)
            parent, place = saved.algorithm(to_act=True), Path(source).expanduser().absolute()
            self.parent_name = f"{type(parent).__name__} at step {saved.steps:,} of {place}"
        require_same_specs(child, parent.observation_spec, parent.action_spec, "The parent's")
        self._parent, self._child = parent.to(device_of(child)), child
        if (team := groups.team_in(child)) and (parents_team := groups.team_in(parent)):
            self._start_groups(parents_team, team, init_groups)
            return
        if init_groups:
            raise ValueError("init_groups is for algorithms with groups of agents.")
        self._loaded = copying.copy_alike(parent, child)
        self._fresh = [name for name, _ in copying.parts_of(child) if name not in self._loaded]
        is_whole = type(parent) is type(child) and bool(self._loaded) and not self._fresh
        # With all of the parent's weights, only a setting such as that of a search can differ.
        is_done = is_whole and not self._is_teachable()
        self._distils = not (is_done or copying.acts_alike(parent, child))
        if self._distils and not self._is_teachable():
            raise ValueError(
                f"{type(copying.controller_of(child)).__name__} has no actor to distil into, and "
                f"is not built like its parent, {self.parent_name}. Give it the parent's class and "
                "networks, or record the parent's episodes and pass those as data."
            )
        if isinstance(parent, BC) and not isinstance(child, BC):
            widen(child)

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
        for lesson in range(_LESSONS):
            while learner.steps < max(steps * lesson / (_LESSONS - 1), 1):
                self._keep(iterate(), seen, learner)
            self._teach(seen, _LESSON_UPDATES, learner)
        if steps and learner.replay_buffer and not learner.offline_steps:
            if not learner.ranks.rank:
                print(f"The critic now trains as in {_EXTRA_STEPS:,} more steps.", file=sys.stderr)
            learner.update(_EXTRA_STEPS)
        self._teach(seen, _LAST_LESSON_UPDATES, learner)
        if brake:
            brake.statistics = statistics

    def _start_groups(self, parent: MultiAgent, child: MultiAgent, wanted: Sequence[str]) -> None:
        """Groups are only copied. So is the rest, such as a mixer, if all of them are wanted."""
        if not wanted:
            copying.copy_alike(self._parent, self._child)
        self._loaded, self._distils = groups.copy_groups(parent, child, wanted), False
        self._fresh = [name for name in child.learners if name not in self._loaded]

    def _keep(self, experience: Experience | None, seen: list[TimeStep], learner: Learner) -> None:
        """Keep the steps that an iteration has collected, or offline some of the dataset's."""
        if not self._distils:
            return
        if learner.offline_steps and learner.data:
            size = _RECORDED_WINDOWS, _RECORDED_STEPS
            experience = None if seen else learner.data.sample(*size, seed=0)
        if experience is not None:
            steps = nest.index(experience.time_step._replace(env_info=()), slice(-1))
            seen.append(steps.to(device_of(self._child)))

    def _teach(self, seen: list[TimeStep], updates: int, learner: Learner) -> None:
        if self._distils:
            distil(self._parent, self._child, seen, updates)
            learner.ranks.copy_from_first(Weights(self._child).read())
            copying.renew_targets(self._child, ["actor"])

    def _is_teachable(self) -> bool:
        student = copying.controller_of(self._child)
        return isinstance(student, HasActionDistribution) and hasattr(student, "actor")

    def _report(self, steps: int) -> str:
        done = {
            "Loaded": self._loaded,
            "Distilled, as the networks differ": ["actor"] * self._distils,
            "Not loaded": [name for name in self._fresh if not (self._distils and name == "actor")],
        }
        lines = [f"{what}: {', '.join(names)}." for what, names in done.items() if names]
        if steps:
            lines.append(f"The actor waits {steps:,} steps for the critic, and then starts slowly.")
        return "\n".join([f"Starting from {self.parent_name}.", *lines])


def brake_for(algorithm: Algorithm) -> Brake | None:
    """One on the policy, if the algorithm has an actor, and a critic for that to wait for."""
    controller = copying.controller_of(algorithm)
    if not (isinstance(controller, HasValue) and hasattr(controller, "actor")):
        return None
    parts = copying.parts_of(algorithm)
    brake = Brake([part for name, part in parts if name.partition(".")[0] in _POLICY])
    # PPO would raise its rate, as the policy hardly moves.
    brake.statistics += [x for name, x in controller.named_buffers() if name == "rate_factor"]
    return brake


def catch_up_steps(algorithm: Algorithm, num_envs: int, asked: int | None) -> int:
    """The steps for which the actor waits. They cover the warm-up, in which no critic learns."""
    if asked == 0 or brake_for(algorithm) is None:
        return 0
    sources = [phase.source for phase in algorithm.phases()]
    if any(source.replay for source in sources):
        return max(asked or _REPLAYED_STEPS, *(source.warmup_steps for source in sources))
    return asked or _ROLLOUTS * num_envs * planning.unroll_length(sources, num_envs)
