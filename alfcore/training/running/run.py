"""A run: a collector and a learner, with their counters and records."""

import time
from typing import Any

from alfcore.environments.tensor.simulator import TensorSimulator
from alfcore.networks.network import device_of
from alfcore.seeding import RandomState
from alfcore.steps import Experience
from alfcore.storage.forms import require_like
from alfcore.tracing import Compiled
from alfcore.training import planning
from alfcore.training.acting.collector import Collector
from alfcore.training.distributed.fleet import Fleet
from alfcore.training.episodes import EpisodeSummary, means, summarize
from alfcore.training.learning.learner import Learner
from alfcore.training.running.health import Health
from alfcore.updates import set_progress

_RELEASE = 3
"""After a warm start, the actor takes this many times its wait to reach its full pace."""


class Run:
    """A training run: what callbacks get, and what `train` returns.

    Attributes:
        algorithm: The algorithm that is being trained.
        collector: Its `Collector`, what stands for that with `actors`, or None with data alone.
        learner: Its `Learner`.
        history: The records of metrics so far, as in the metrics file.
        rank: This process's number under torchrun, and else 0.
    """

    def __init__(
        self,
        collector: Collector | Fleet | None,
        learner: Learner,
        total_steps: int,
        schedule_steps: int | None = None,
        offline_steps: int = 0,
        catch_up_steps: int | None = None,
    ) -> None:
        self.algorithm, self.collector, self.learner = learner.algorithm, collector, learner
        self.total_steps, self.schedule_steps = total_steps, schedule_steps or total_steps
        self.offline_steps, self.catch_up_steps = offline_steps, catch_up_steps
        self.rank = learner.ranks.rank
        self.history: list[dict[str, float]] = []
        self.is_stopped = False
        self._noise = RandomState(device_of(self.algorithm))
        """torch's generators, as they were when the run was paused."""
        self._paused_at = 0.0
        num_envs = collector.env.batch_size * learner.ranks.size if collector else 1
        is_simulator = bool(collector and isinstance(collector.env, TensorSimulator))
        self._length = (
            planning.unroll_length_of_actors(learner.sources, collector.batch_size, is_simulator)
            if isinstance(collector, Fleet)
            else planning.unroll_length(learner.sources, num_envs, is_simulator)
        )
        self._offline_length = planning.unroll_length(learner.sources, 1)
        self._health = Health(learner, collector.env if collector else None)
        self._start, self._episode_count = time.perf_counter(), 0
        # What has happened since the last record.
        self._episodes: list[EpisodeSummary] = []
        self._results: list[dict[str, float]] = []
        self._work = {"steps": 0, "seconds": 0.0}

    @property
    def steps(self) -> int:
        """The valid transitions collected so far, over all ranks, and the offline steps."""
        return self.learner.steps

    @property
    def metrics(self) -> dict[str, float]:
        """The latest record. What a callback adds to it is logged."""
        return self.history[-1]

    @property
    def is_done(self) -> bool:
        """Whether the run has all its steps, or has been stopped."""
        return self.is_stopped or self.steps >= self.total_steps

    @property
    def compiled(self) -> dict[str, bool]:
        """For acting and for each part of an update, whether it is compiled."""
        return {function.name: function.enabled for function in self._steps()}

    @property
    def compile_seconds(self) -> float:
        """The time that tracing and compiling have taken in this process."""
        return sum(function.seconds for function in self._functions())

    def stop(self) -> None:
        """End the run after the current callbacks."""
        self.is_stopped = True

    def _pause(self) -> None:
        """Keep what a later call of `train` needs to go on as if there had been no break."""
        self._noise.capture()
        self._paused_at = time.perf_counter()

    def _go_on(self, total_steps: int, schedule_steps: int | None) -> None:
        self._noise.restore()
        self._start += time.perf_counter() - self._paused_at
        self.total_steps, self.is_stopped = total_steps, False
        self.schedule_steps = schedule_steps or self.schedule_steps

    def iterate(self) -> Experience | None:
        """Collect once, learn from that and return it; or learn from the dataset alone."""
        steps, start = self.steps, time.perf_counter() - self.compile_seconds
        set_progress(self.algorithm, min(steps / self.schedule_steps, 1.0))
        if self.learner.brake and (wait := self.catch_up_steps):
            released = min(max(steps - wait, 0) / (_RELEASE * wait), 1.0)
            self.learner.brake.pace.fill_(released**2)
        experience = None
        if self.collector is None or steps < self.offline_steps:
            self._results.append(self.learner.learn_offline(self._offline_length))
        else:
            is_warm = self.catch_up_steps is not None
            has_policy = is_warm or self.offline_steps or self.learner.learns_from_data
            is_warming_up = not has_policy and steps < self.learner.warmup_steps
            experience = self.collector.collect(self._length, randomly=is_warming_up)
            self._health.observe(experience, self.collector.episodes)
            try:
                self._results.append(self._learn(experience))
            except FloatingPointError as error:
                for note in self._health.huge_values():
                    error.add_note(note)
                raise
            self._episodes += self.collector.episodes
        self._work["steps"] += self.steps - steps
        self._work["seconds"] += time.perf_counter() - self.compile_seconds - start
        return experience

    def _learn(self, experience: Experience) -> dict[str, float]:
        if not isinstance(self.collector, Fleet):
            return self.learner.learn(experience)
        for stream, unroll in self.collector.streams:
            self.learner.observe(unroll, stream)
        return self.learner.update()

    def record(self) -> None:
        """Add a record of the iterations since the last one to the history."""
        each = self.learner.ranks.gather(list(map(tuple, self._episodes)))
        episodes = [EpisodeSummary(*episode) for of_rank in each for episode in of_rank]
        self._episode_count += len(episodes)
        record: dict[str, float] = {
            "steps": self.steps,
            "updates": self.learner.updates,
            "episodes": self._episode_count,
            "seconds": time.perf_counter() - self._start,
            "steps_per_second": self._work["steps"] / self._work["seconds"],
            "compiled": any(self.compiled.values()),
        }
        record |= self.algorithm.logged_learning_rates()
        record |= {f"episode/{name}": value for name, value in summarize(episodes).items()}
        record |= self.collector.take_metrics() if self.collector else {}
        record |= {f"train/{name}": value for name, value in means(self._results).items()}
        self.history.append(record)
        if not self.rank:
            self._health.check(self.history, is_finished=self.steps >= self.total_steps)
        self._episodes, self._results, self._work = [], [], dict.fromkeys(self._work, 0)

    def state_dict(self) -> dict[str, Any]:
        """Everything that the rest of the run depends on. All ranks must call this together."""
        own = {
            "collector": self.collector and self.collector.state_dict(),
            "noise": RandomState(device_of(self.algorithm)).state_dict(),
            "episodes": list(map(tuple, self._episodes)),
            "graphs": [function.state_dict() for function in self._functions()],
        }
        return {
            "weights": self.algorithm.state_dict(),
            "learner": self.learner.state_dict(),
            "ranks": self.learner.ranks.gather(own),
            "seconds": time.perf_counter() - self._start,
            "episode_count": self._episode_count,
            "results": self._results,
            "work": self._work,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a state, apart from the collector's, which may not fit the environment."""
        require_like(state, {"seconds": 0, "episode_count": 0, "results": [], "work": self._work})
        require_like(state["results"], [dict.fromkeys(each, 0) for each in state["results"]])
        self.algorithm.load_state_dict(state["weights"])
        self.learner.load_state_dict(state["learner"])
        self._start = time.perf_counter() - state["seconds"]
        self._episode_count = state["episode_count"]
        self._results, self._work = state["results"], state["work"]
        if self.rank < len(state["ranks"]):
            own, noise = state["ranks"][self.rank], RandomState(device_of(self.algorithm))
            noise.load_state_dict(own["noise"])
            noise.restore()
            self._episodes = [EpisodeSummary(*episode) for episode in own["episodes"]]
            for function, saved in zip(self._functions(), own["graphs"], strict=False):
                function.load_state_dict(saved)

    def _functions(self) -> list[Compiled]:
        return [*self._steps(), *self.learner.preprocessing]

    def _steps(self) -> list[Compiled]:
        updating = [graph for runner in self.learner.runners for graph in runner.graphs]
        if not isinstance(self.collector, Collector):
            return updating
        return [self.collector.act, *updating, *self.collector.inner.graphs]
