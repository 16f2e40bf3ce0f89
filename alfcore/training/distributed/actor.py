"""What runs in an actor's process: a `Collector`, with a copy of the algorithm."""

import contextlib
import pickle
import time
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from alfcore import nest
from alfcore.environments import make_env
from alfcore.environments.base import NotResumableError, generators_of
from alfcore.seeding import RandomState, derive_seed, seeded
from alfcore.specs import flatten_params
from alfcore.storage import files
from alfcore.tracing import Compiled
from alfcore.training.acting.collector import Collector
from alfcore.updates.schedules import dials_of


class Start(NamedTuple):
    """What an actor is built from, apart from the algorithm and the environment's recipe."""

    seed: int
    """Of its first environment. Its own noise derives from this and the run's."""
    run_seed: int
    device: str
    modes: dict[str, bool]
    """The `compile` and `debug` of its collector."""
    epsilon_exponent: float
    attributes: dict[str, list[Any]]
    """What `set_attr` has given to its rows."""
    state: bytes | None
    """What `Actor.state` gave, in a run that resumes."""


class Request(NamedTuple):
    version: int
    """Of the weights: how many iterations the learner had made."""
    length: int
    randomly: bool


class Unroll(NamedTuple):
    """An actor's answer to a `Request`. Ray moves arrays without pickling them."""

    version: int
    leaves: list[np.ndarray]
    """Of the `[T + 1, B]` experience, without `valid` and `weight`."""
    episodes: list[tuple[Any, ...]]
    logs: dict[str, float]
    busy_seconds: float
    idle_seconds: float


class Actor:
    """Ray calls its methods one at a time, in the order in which they were asked for."""

    def start(self, code: bytes, start: Start) -> str | None:
        """Build it. If its saved episodes cannot go on, it starts new ones and returns why."""
        # Unpickled here, so that a missing module is reported with a traceback like any error.
        algorithm, recipe, registered = pickle.loads(code)
        gymnasium.registry.update({spec.id: spec for spec in registered})
        torch.set_num_threads(1)
        self._device, self._exponent = torch.device(start.device), start.epsilon_exponent
        self._version = -1
        self._idle_since: float | None = None
        self._stack = contextlib.ExitStack()  # it stays open for the life of the process
        self._stack.enter_context(seeded(derive_seed(start.run_seed, start.seed), self._device))
        self._env = self._stack.enter_context(make_env(**recipe, seed=start.seed))
        self._stack.enter_context(generators_of(self._env))
        self._assign(start.attributes)
        self._collector = Collector(algorithm.to(self._device), self._env, **start.modes)
        if start.state:
            try:
                self._load(files.loads(start.state))
            except NotResumableError as error:
                self._collector.restart(derive_seed(start.seed, self._collector.steps))
                return str(error)
        return None

    def collect(
        self, request: Request, weights: dict[str, Any], attributes: dict[str, list[Any]]
    ) -> Unroll:
        started = time.perf_counter()
        idle = started - (self._idle_since or started)
        if request.version != self._version:
            self._take(weights)
            self._version = request.version
        self._assign(attributes)
        experience = self._collector.collect(request.length, randomly=request.randomly)
        sent = flatten_params(experience._replace(valid=(), weight=()))
        leaves = [leaf.numpy(force=True) for leaf in sent]
        episodes, logs = list(map(tuple, self._collector.episodes)), self._env.take_logs()
        self._idle_since = time.perf_counter()
        return Unroll(request.version, leaves, episodes, logs, self._idle_since - started, idle)

    def state(self) -> bytes:
        """All that its later unrolls depend on, apart from the weights."""
        graphs = [graph.state_dict() for graph in self._graphs()]
        noise = RandomState(self._device).state_dict()
        return files.dumps(
            {"collector": self._collector.state_dict(), "noise": noise, "graphs": graphs}
        )

    def close(self) -> None:
        self._stack.close()

    def _load(self, state: dict[str, Any]) -> None:
        self._collector.load_state_dict(state["collector"])
        noise = RandomState(self._device)
        noise.load_state_dict(state["noise"])
        noise.restore()
        for graph, saved in zip(self._graphs(), state["graphs"], strict=False):
            graph.load_state_dict(saved)

    def _graphs(self) -> list[Compiled]:
        return [self._collector.act, *self._collector.inner.graphs]

    def _take(self, weights: dict[str, Any]) -> None:
        algorithm = self._collector.algorithm
        algorithm.load_state_dict(nest.array_to_tensor(weights))
        for name, dial in dials_of(algorithm).items():
            if name.rpartition(".")[2] == "epsilon":
                dial.value.pow_(self._exponent)

    def _assign(self, attributes: dict[str, list[Any]]) -> None:
        for name, values in attributes.items():
            self._env.set_attr(name, values)
