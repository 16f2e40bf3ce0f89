"""A run: a collector and a learner, with their counters and records."""

import re
import time
from typing import Any

from alfcore.networks.network import device_of
from alfcore.seeding import RandomState
from alfcore.storage.forms import require_like
from alfcore.training import resources
from alfcore.training.collector import Collector
from alfcore.training.episodes import EpisodeSummary, means, summarize
from alfcore.training.learner import Learner
from alfcore.training.tracing import Compiled
from alfcore.updates import set_progress
from alfcore.updates.schedules import dials_of


class Run:
    """A training run: what callbacks get, and what `train` returns."""

    def __init__(
        self,
        collector: Collector | None,
        learner: Learner,
        total_steps: int,
        schedule_steps: int | None = None,
        offline_steps: int = 0,
    ) -> None:
        self.algorithm, self.collector, self.learner = learner.algorithm, collector, learner
        self.total_steps, self.schedule_steps = total_steps, schedule_steps or total_steps
        self.offline_steps = offline_steps
        self.rank = learner.ranks.rank
        """This process's number under torchrun, and else 0."""
        self.history: list[dict[str, float]] = []
        """The records so far, as in the metrics file."""
        self.is_stopped = False
        num_envs = collector.env.batch_size * learner.ranks.size if collector else 1
        self._length = resources.unroll_length(self.algorithm, num_envs)
        self._offline_length = resources.unroll_length(self.algorithm, 1)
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
        return self.is_stopped or self.steps >= self.total_steps

    @property
    def compiled(self) -> dict[str, bool]:
        """For each function that can be compiled, whether it is."""
        return {function.name: function.enabled for function in self._functions()}

    @property
    def compile_seconds(self) -> float:
        return sum(function.seconds for function in self._functions())

    def stop(self) -> None:
        """End the run after the current callbacks."""
        self.is_stopped = True

    def iterate(self) -> None:
        """Collect once, and learn from that; or learn from the dataset alone."""
        steps, start = self.steps, time.perf_counter() - self.compile_seconds
        set_progress(self.algorithm, min(steps / self.schedule_steps, 1.0))
        if self.collector is None or steps < self.offline_steps:
            self._results.append(self.learner.learn_offline(self._offline_length))
        else:
            is_taught = self.offline_steps or (
                self.learner.data and self.algorithm.learns_from == "data"
            )
            is_warming_up = not is_taught and steps < self.learner.warmup_steps
            experience = self.collector.collect(self._length, randomly=is_warming_up)
            self._results.append(self.learner.learn(experience))
            self._episodes += self.collector.episodes
        self._work["steps"] += self.steps - steps
        self._work["seconds"] += time.perf_counter() - self.compile_seconds - start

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
        for name, dial in dials_of(self.algorithm).items():  # an Agent has a rate for each part
            if re.fullmatch(r"(parts\.\w+\.)?learning_rate", name):
                record[name.removeprefix("parts.").replace(".", "/")] = float(dial.value)
        record |= {f"episode/{name}": value for name, value in summarize(episodes).items()}
        record |= {f"train/{name}": value for name, value in means(self._results).items()}
        self.history.append(record)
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
        updating = [part for runner in self.learner.runners for part in (runner.find, runner.apply)]
        return [self.collector.act, *updating] if self.collector else updating
