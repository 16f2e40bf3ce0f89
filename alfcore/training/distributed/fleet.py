"""Many actors in the place of one `Collector`."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.environments import AlfEnvironment
from alfcore.environments.base import NotResumableError
from alfcore.networks.network import device_of
from alfcore.specs import params_packer
from alfcore.steps import Experience
from alfcore.training.acting.collector import Collector, with_validity
from alfcore.training.distributed.actor import Request, Unroll
from alfcore.training.distributed.cluster import connected
from alfcore.training.distributed.dispatching import ActorWarning, Dispatcher, DispatchOptions
from alfcore.training.distributed.launching import Launcher
from alfcore.training.distributed.shares import epsilon_exponents, shares_of
from alfcore.training.distributed.traffic import Traffic
from alfcore.training.episodes import EpisodeSummary, means
from alfcore.updates.rollout_feed import side_by_side


class Fleet:
    """Collects on Ray. While the learner trains on some unrolls, the actors gather the next.

    `env` itself is never stepped. It shows the form of the experience, and keeps what `set_attr`
    has assigned. The actors start at the first `collect` in a `running` block.

    Attributes:
        steps: The valid transitions that have been handed over so far.
        episodes: Those that ended in the latest `collect`.
        streams: The unrolls of the latest `collect`, each with the name of its actor's stream.
        batch_size: The rows of all actors' environments.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        env: AlfEnvironment,
        actors: int,
        seed: int,
        has_ladder: bool,
        **modes: bool,
    ) -> None:
        shares = shares_of(env, actors)
        is_off_policy = any(phase.source.replay for phase in algorithm.phases())
        exponents = epsilon_exponents(actors) if has_ladder and is_off_policy else [1.0] * actors
        self.has_ladder = has_ladder
        self._launcher = Launcher(algorithm, env, shares, exponents, seed, modes)
        self._stand_in = Collector(algorithm, env)
        self.algorithm, self.env, self.size = algorithm, env, actors
        self.batch_size = actors * self._launcher.width
        self.steps = self._version = 0
        self.episodes: list[EpisodeSummary] = []
        self.streams: list[tuple[str, Experience]] = []
        self._pack = params_packer(self.example())
        self._traffic, self._logs = Traffic(), list[dict[str, float]]()
        self._dispatcher: Dispatcher | None = None
        self._saved: list[Any] | None = []
        """The states that the actors start from: none at first, and None if they are lost."""
        self._assigned_by_then: dict[str, list[Any]] = {}

    @contextlib.contextmanager
    def running(self, address: str | None, options: DispatchOptions) -> Iterator[None]:
        """No actor outlives the block. A later one goes on from where this has ended."""
        if called := ", ".join(sorted(self.env._called)):
            message = f"Actors build their own environments, in which {called} has not been called."
            warnings.warn(f"{message} Use set_attr or env_kwargs.", ActorWarning, stacklevel=1)
        with contextlib.ExitStack() as self._stack, self.env._standing_in():
            self._address, self._options = address, options
            try:
                yield
                self._keep(self._states_of_actors())
            except BaseException:
                self._saved = None
                raise
            finally:
                self._dispatcher = None

    @property
    def was_disturbed(self) -> bool:
        """Whether the episodes under way are lost."""
        return self._saved is None

    def restart(self, seed: int) -> None:
        """Let all actors begin with new episodes, from `seed`."""
        self._launcher.first_seed, self._saved = seed, []

    def example(self) -> Experience:
        """One row, `[1, B]`, like those of an unroll. Nothing is stepped."""
        return self._stand_in.example()

    def collect(self, unroll_length: int, *, randomly: bool = False) -> Experience:
        """As many unrolls as there are actors, side by side: `[unroll_length + 1, batch_size]`.

        The arguments, and the algorithm's present weights, apply to the unrolls that begin now.
        """
        dispatcher = self._dispatcher or self._connect()
        request = Request(self._version, unroll_length, randomly)
        with self._traffic.waiting():
            unrolls = dispatcher.gather(request, nest.tensor_to_array(self.algorithm.state_dict()))
        self.streams = [(f"actor {number}", self._unpacked(each)) for number, each in unrolls]
        self.episodes = [
            EpisodeSummary(number * self._launcher.width + row, *rest)
            for number, unroll in unrolls
            for row, *rest in unroll.episodes
        ]
        self._logs += [unroll.logs for _, unroll in unrolls if unroll.logs]
        experience = side_by_side([each for _, each in self.streams])
        steps = int(experience.valid.sum())
        self._traffic.note([unroll for _, unroll in unrolls], self._version, steps)
        self.steps, self._version = self.steps + steps, self._version + 1
        return experience

    def take_metrics(self) -> dict[str, float]:
        """The environments' logs and the figures of the actors, since the last call."""
        if self._dispatcher is None:
            return {}
        logs, self._logs = means(self._logs), []
        figures = self._traffic.take()
        figures |= {"running": self._dispatcher.running, "replaced": self._launcher.replaced}
        metrics = {f"env/{name}": value for name, value in logs.items()}
        return metrics | {f"actors/{name}": value for name, value in figures.items()}

    def state_dict(self) -> dict[str, Any]:
        """It waits for the unrolls under way, and holds them too."""
        stand_in = self._stand_in.state_dict()
        return {
            "steps": self.steps,
            "version": self._version,
            "replaced": self._launcher.replaced,
            "stand_in": stand_in,
            "actors": None if "obstacle" in stand_in else self._states_of_actors(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on with the saved episodes, or raise a `NotResumableError`."""
        self.steps, self._version = int(state["steps"]), int(state["version"])
        self._launcher.replaced = int(state["replaced"])
        self._stand_in.load_state_dict(state["stand_in"])
        if state["actors"] is None:
            raise NotResumableError("an actor had failed when the run was saved")
        self._keep(state["actors"])

    def _keep(self, states: list[Any] | None) -> None:
        self._saved, self._assigned_by_then = states, self._launcher.assigned()

    def _states_of_actors(self) -> list[Any] | None:
        if self._dispatcher:
            return self._dispatcher.states()
        later = list(self._launcher.assigned_since(self._assigned_by_then))
        return self._saved and [each | {"untold": each["untold"] + later} for each in self._saved]

    def _connect(self) -> Dispatcher:
        states = self._states_of_actors() or []
        cluster = self._stack.enter_context(connected(self._address))
        dispatcher = Dispatcher(cluster, self._launcher, self._options)
        self._dispatcher = self._stack.enter_context(contextlib.closing(dispatcher))
        dispatcher.start(states)
        self._traffic = Traffic()  # starting is no part of the waits
        return dispatcher

    def _unpacked(self, unroll: Unroll) -> Experience:
        device = device_of(self.algorithm)
        # Copied, as arrays in Ray's store are read-only.
        return with_validity(self._pack(torch.tensor(x, device=device) for x in unroll.leaves))


def warn_unless_corrected(algorithm: Algorithm) -> None:
    """An on-policy algorithm takes its data for that of the present policy, unless it says not."""
    is_on_policy = not all(phase.source.replay for phase in algorithm.phases())
    parts = (module for module in algorithm.modules() if isinstance(module, Algorithm))
    if is_on_policy and not any(part.corrects_for_lag for part in parts):
        warnings.warn(
            f"Actors collect with the weights of an earlier iteration, and "
            f"{type(algorithm).__name__} does not correct for that, so it may learn worse. PPO, "
            "IMPALA and the algorithms with replay do. If yours does, set corrects_for_lag = True.",
            ActorWarning,
            stacklevel=1,
        )
