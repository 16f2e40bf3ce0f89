"""Keeping every actor at work on one unroll, and replacing those that fail."""

import contextlib
import copy
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from alfcore.training.distributed.actor import Request, Unroll
from alfcore.training.distributed.cluster import Cluster
from alfcore.training.distributed.launching import Launcher

_MOST_FAILURES = 4
"""An actor that fails so many times without recovering in between ends the run."""
_LEAST_PATIENCE, _CLOSING_SECONDS = 1.0, 5.0


class ActorWarning(UserWarning):
    """Warns that an actor has been replaced, or that actors do not suit the run."""


class ActorError(RuntimeError):
    """Raised if an actor fails again and again. The message holds its last traceback."""


class DispatchOptions(NamedTuple):
    """`train`'s `actor_resources`, `actor_timeout` and `max_lag`."""

    resources: Mapping[str, float] | None
    timeout: float
    max_lag: int


@dataclass
class _Post:
    """An actor's place in the run, which a replacement takes over."""

    number: int
    handle: Any = None
    future: Any = None
    """Of the one call that is under way: its start, or an unroll."""
    is_starting: bool = True
    asked_at: float = 0.0
    due: int = 0
    """The last version of the learner that may train on the unroll under way."""
    failures: int = 0
    has_raised: bool = False
    """Whether the last was an error, which may come again at the same point of each episode."""
    assigned: dict[str, list[Any]] = field(default_factory=dict)
    """What it has been told of `set_attr`."""


class Dispatcher:
    """Each iteration takes as many unrolls as there are actors: those due, and then the quickest.

    An actor is asked for its next unroll as soon as its last is taken. With a `max_lag` of 1, every
    actor's is due in every iteration, so their timing changes nothing.
    """

    def __init__(self, cluster: Cluster, launcher: Launcher, options: DispatchOptions) -> None:
        self._cluster, self._ray, self._launcher = cluster, cluster.ray, launcher
        self._timeout, self._max_lag = options.timeout, options.max_lag
        # A private Ray has one machine, on which actors that wait may well outnumber the cores.
        self._resources = {"CPU": 0 if cluster.is_private else 1, **(options.resources or {})}
        self._posts = [_Post(number) for number in range(launcher.size)]

    @property
    def running(self) -> int:
        return sum(not post.is_starting for post in self._posts)

    def start(self, states: Sequence[Any]) -> None:
        """Start all actors, from what `states` gave if that is not empty, and wait for them."""
        self._warn_of_missing_resources()
        for post in self._posts:
            self._launch(post, states[post.number]["actor"].tobytes() if states else None)
        while starting := [post for post in self._posts if post.is_starting]:
            if answer := self._next_answer(starting, may_be_short=False):
                self._note_start(*answer)
        for post, saved in zip(self._posts, states, strict=False):
            unroll = Unroll(*saved["unroll"])
            post.future, post.due = self._ray.put(unroll), unroll.version + self._max_lag
            post.assigned = {k: v for k, v in post.assigned.items() if k not in saved["untold"]}

    def gather(self, request: Request, weights: dict[str, Any]) -> list[tuple[int, Unroll]]:
        """The unrolls of one iteration, each with its actor's number, and in the order of those."""
        version, stored = request.version, self._ray.put(weights)
        for post in self._posts:
            if post.future is None:
                self._ask(post, request, stored, due=version)
        unrolls: list[tuple[int, Unroll]] = []
        while room := len(self._posts) - len(unrolls):
            starting = [post for post in self._posts if post.is_starting]
            working = sorted((p for p in self._posts if not p.is_starting), key=lambda p: p.due)
            due = [post for post in working if post.due <= version]
            awaited = [*starting, *(due if len(due) >= room else working)]
            if answer := self._next_answer(awaited, may_be_short=bool(working)):
                post, result = answer
                if post.is_starting:
                    self._note_start(post, result)
                elif len(result.leaves[0]) == request.length + 1:  # a resume may have changed it
                    unrolls.append((post.number, result))
                    if result.episodes or not post.has_raised:
                        post.failures = 0
                self._ask(post, request, stored, due=version + self._max_lag)
        return sorted(unrolls, key=lambda pair: pair[0])

    def states(self) -> list[Any] | None:
        """Each actor's unroll under way, and its state after that. None if any has failed."""
        if any(post.is_starting or post.future is None for post in self._posts):
            return None
        futures = [post.handle.state.remote() for post in self._posts]
        patience = max(self._time_left(post) for post in self._posts) + _CLOSING_SECONDS
        try:
            states = self._ray.get(futures, timeout=max(patience, _CLOSING_SECONDS))
            unrolls = self._ray.get([post.future for post in self._posts], timeout=self._timeout)
        except self._ray.exceptions.RayError:
            return None  # the next `gather` finds the fault too, and reports it
        return [
            {
                "actor": np.frombuffer(state, np.uint8),
                "unroll": tuple(copy.deepcopy(unroll)),  # out of Ray's store
                "untold": list(self._launcher.assigned_since(post.assigned)),
            }
            for post, state, unroll in zip(self._posts, states, unrolls, strict=True)
        ]

    def close(self) -> None:
        """Let the actors close their environments, and end those that take too long."""
        posts = [post for post in self._posts if post.handle is not None]
        closing = [post.handle.close.remote() for post in posts if not post.is_starting]
        with contextlib.ExitStack() as stack:
            for post in posts:
                stack.callback(self._ray.kill, post.handle)
            if closing:
                self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)

    def _launch(self, post: _Post, state: bytes | None = None) -> None:
        post.handle, post.future = self._launcher.launch(
            self._cluster, post.number, self._resources, state, post.handle is not None
        )
        post.is_starting, post.asked_at = True, time.monotonic()
        post.assigned = self._launcher.assigned()

    def _note_start(self, post: _Post, obstacle: str | None) -> None:
        post.is_starting, post.future = False, None
        if obstacle:
            _warn(f"Actor {post.number} starts new episodes, as {obstacle}.")

    def _ask(self, post: _Post, request: Request, weights: Any, due: int) -> None:
        attributes = self._launcher.rows_of(
            post.number, self._launcher.assigned_since(post.assigned)
        )
        post.future = post.handle.collect.remote(request, weights, attributes)
        post.asked_at, post.due, post.assigned = time.monotonic(), due, self._launcher.assigned()

    def _time_left(self, post: _Post) -> float:
        return post.asked_at + self._timeout - time.monotonic()

    def _next_answer(self, posts: list[_Post], may_be_short: bool) -> tuple[_Post, Any] | None:
        """The first of these to answer, and its answer. Or None, if one fails and is replaced.

        With `may_be_short`, the run goes on without an actor for which the cluster has no room.
        """
        futures, slowest = [post.future for post in posts], min(posts, key=self._time_left)
        # An unroll that has waited for the learner on another node is in time, though not yet here.
        patience = max(self._time_left(slowest), _LEAST_PATIENCE)
        ready, _ = self._ray.wait(futures, timeout=patience, fetch_local=False)
        if not ready:
            task = f"started, with {self._resources}," if slowest.is_starting else "answered"
            fault = f"It has not {task} within actor_timeout, {self._timeout:g} seconds."
            self._replace(slowest, fault, counts=not (slowest.is_starting and may_be_short))
            return None
        post = posts[futures.index(ready[0])]
        try:
            return post, self._ray.get(post.future)
        except self._ray.exceptions.RayTaskError as error:
            _, first, frames = str(error).partition('  File "')  # Ray's own heading comes before
            self._replace(post, first + frames.rstrip() or str(error), has_raised=True)
        except self._ray.exceptions.RayError as error:
            self._replace(post, f"Its process or its node is lost. {error}")
        return None

    def _replace(
        self, post: _Post, fault: str, counts: bool = True, has_raised: bool = False
    ) -> None:
        self._ray.kill(post.handle)
        post.failures, post.is_starting, post.has_raised = post.failures + counts, True, has_raised
        if post.failures >= _MOST_FAILURES:
            message = f"Actor {post.number} has failed {post.failures} times in a row:\n{fault}"
            raise ActorError(message) from None
        which = f"replacement {self._launcher.replaced + 1} of the run"
        _warn(f"Actor {post.number} starts anew ({which}), and its episodes are cut off:\n{fault}")
        self._launch(post)

    def _warn_of_missing_resources(self) -> None:
        present = self._ray.cluster_resources()
        for name, amount in self._resources.items():
            needed, there = amount * len(self._posts), present.get(name, 0)
            if needed > there:
                message = f"The actors need {needed:g} {name}, but Ray has {there:g}."
                if self._cluster.is_private:
                    raise ValueError(f"{message} Lower actor_resources, or give a ray_address.")
                _warn(f"{message} Unless the cluster grows, lower actors or actor_resources.")


def _warn(message: str) -> None:
    warnings.warn(message, ActorWarning, stacklevel=1)
