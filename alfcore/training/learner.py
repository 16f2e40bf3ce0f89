"""Carrying out the phases that an algorithm declares."""

import itertools
from typing import Any

import numpy as np
import torch

from alfcore.algorithms import Algorithm
from alfcore.data import Dataset, Ring
from alfcore.networks.network import mode
from alfcore.networks.weights import Weights
from alfcore.steps import Experience
from alfcore.storage.forms import require_like
from alfcore.storage.shelf import Shelf
from alfcore.training.annotating import AsIfActed
from alfcore.training.checks import require_data
from alfcore.training.fitter import Fitter
from alfcore.training.phase_runner import PhaseRunner
from alfcore.training.ranks import Ranks
from alfcore.training.replay_feed import ReplayFeed
from alfcore.training.resources import sources_of
from alfcore.training.tracing import can_compile
from alfcore.updates import Replay

# Normalisers start from this many batches of a dataset, of this many steps.
_SURVEYED_BATCHES, _SURVEYED_STEPS = 32, 1024


class Learner:
    """Trains an algorithm on experience. It owns the counters and the state of the optimizers.

    Build it after the algorithm is on its device. In a process group of `torch.distributed`, each
    rank learns from the experience of all, and works out its share of each minibatch.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        data: Dataset | None = None,
        compile: bool = False,
        debug: bool = False,
    ) -> None:
        compile = compile and not debug and can_compile()
        self.algorithm, self.ranks, self.iterations = algorithm, Ranks(), 0
        self.steps = 0
        """The valid transitions taken in so far, from all ranks, and the offline steps."""
        self.data, self.offline_steps = data, 0
        self.ranks.copy_from_first(Weights(algorithm).read())
        # All ranks cut the same minibatches.
        self._random = np.random.default_rng(self.ranks.gather(int(torch.randint(2**62, ())))[0])
        self._buffers = Weights(algorithm, list(algorithm.buffers()))
        phases, fits = algorithm.phases(), algorithm.fits()
        replays = [source for source in sources_of(algorithm) if isinstance(source, Replay)]
        if data:
            require_data(algorithm, data)
        if data and not replays:
            raise ValueError(
                f"{type(algorithm).__name__} learns only from its own rollouts, and would ignore "
                "the data. Use BC, IQL, GAIL or an algorithm with replay, such as SAC."
            )
        self.ring = _shared_ring(replays)
        """The replay, if any phase draws from one."""
        self.warmup_steps = max((source.warmup_steps for source in replays), default=0)
        """The steps to collect with random actions, unless it has learned from data."""
        self.runners = [
            PhaseRunner(algorithm, phase, self.ring, data, self.ranks, compile, debug)
            for phase in phases
        ]
        self.fitters = [Fitter(algorithm, fit, self.ring, data, self.ranks) for fit in fits]
        names = [*(phase.name for phase in phases), *(fit.name for fit in fits)]
        if len(set(names)) < len(names):
            raise ValueError(f"Each phase needs a name of its own, but they are {names}.")
        trained = {
            name for runner in self.runners for group in runner.groups for name in group.names
        }
        fitted = {p for fit in fits for module in fit.trains for p in module.parameters()}
        named = algorithm.named_parameters()
        trainable = (name for name, p in named if p.requires_grad and p not in fitted)
        if idle := [name for name in trainable if name not in trained]:
            raise ValueError(
                f"No phase trains {idle}. Add them to an Update, or freeze them with "
                "requires_grad_(False)."
            )

    @property
    def updates(self) -> int:
        """The updates so far, over all phases. A fit counts as one."""
        return sum(r.updates for r in self.runners) + sum(f.updates for f in self.fitters)

    def learn(self, experience: Experience) -> dict[str, float]:
        """One iteration on new experience. Returns the mean losses and metrics of its updates."""
        experience = self.ranks.join(experience)
        if self.ring is not None:
            self.ring.add(experience)
        with mode(self.algorithm, training=False), torch.no_grad():
            metrics = self._run_phases(experience)
            self.algorithm.after_iteration(experience)
        self._count(int(experience.valid.sum()))
        return metrics

    def learn_offline(self, steps: int) -> dict[str, float]:
        """One iteration on the dataset alone, with the updates that so many steps would earn."""
        algorithm, data = self.algorithm, self.data
        if data is None:
            raise ValueError("Learning offline needs a dataset. Give one as data= or --data.")
        if algorithm.learns_from == "both" or len(self._replay_feeds()) < len(self.runners):
            raise ValueError(
                f"{type(algorithm).__name__} cannot learn from data alone: it needs its own "
                "experience too. Give it an environment, and no offline_steps."
            )
        with mode(algorithm, training=False), torch.no_grad():
            if not self.offline_steps:
                batches = data.batches(_SURVEYED_STEPS, seed=self._random)
                surveyed = itertools.islice(batches, _SURVEYED_BATCHES)
                for batch in map(AsIfActed(algorithm, data), surveyed):
                    algorithm.after_iteration(batch)
                self.ranks.copy_from_first(self._buffers.read())
            metrics = self._run_phases(steps)
        self.offline_steps += steps
        self._count(steps)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Without the replay, which is saved apart."""
        return {
            "steps": self.steps,
            "offline_steps": self.offline_steps,
            "iterations": self.iterations,
            "random": self._random.bit_generator.state,
            "phases": [runner.state_dict() for runner in self.runners],
            "fits": [fitter.state_dict() for fitter in self.fitters],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_like(
            state, self.state_dict() | {"phases": [{"updates": 0}] * len(self.runners)}, "learner"
        )
        self.steps, self.iterations = state["steps"], state["iterations"]
        self.offline_steps = state["offline_steps"]
        self._random.bit_generator.state = state["random"]
        trained = [[group.names for group in runner.groups] for runner in self.runners]
        if trained != [phase["trains"] for phase in state["phases"]]:
            raise ValueError(
                "The saved run trained other parameters, or in other phases. To go on from its "
                "weights, start a new run with load_run(run_dir).algorithm()."
            )
        for runner, saved in zip(self.runners, state["phases"], strict=True):
            runner.load_state_dict(saved)
        for fitter, saved in zip(self.fitters, state["fits"], strict=False):
            fitter.load_state_dict(saved)

    def save_replay(self, shelf: Shelf) -> dict[str, Any] | None:
        """Put what is new in the replay on a shelf. The result lists all its "files"."""
        if self.ring is None or not self.ring.stop:
            return None
        ring = self.ring.save(shelf)
        samplers = shelf.put([feed.sampler.state_dict() for feed in self._replay_feeds()])
        names = [samplers, *(name for *_, name in ring["pieces"])]
        return {"ring": ring, "samplers": samplers, "files": names}

    def load_replay(self, saved: dict[str, Any] | None, shelf: Shelf, like: Experience) -> bool:
        """Fill the ring, for rows `like` these. Failing that, updates wait for new data."""
        feeds = self._replay_feeds()
        if self.ring is None:
            return True
        self.ring.prepare(self.ranks.join(like))
        if saved and self.ring.load(saved["ring"], shelf):
            for feed, state in zip(feeds, shelf.get(saved["samplers"]), strict=True):
                feed.sampler.load_state_dict(state)
            return True
        for feed in feeds:
            feed.wait_again()
        for fitter in self.fitters:
            fitter.wait_again()
        return False

    def _run_phases(self, new: Experience | int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for fitter in self.fitters:
            metrics |= fitter.run(new)
        if any(fitter.is_late for fitter in self.fitters):
            return metrics
        for runner in self.runners:
            if self.iterations % runner.phase.every == 0:
                prefix = f"{runner.phase.name}/" if runner.phase.name else ""
                metrics |= {prefix + name: x for name, x in runner.run(new, self._random).items()}
        return metrics

    def _count(self, steps: int) -> None:
        self.ranks.copy_from_first(self._buffers.read())  # BatchNorm has seen only a share
        self.iterations += 1
        self.steps += steps

    def _replay_feeds(self) -> list[ReplayFeed]:
        return [runner.feed for runner in self.runners if isinstance(runner.feed, ReplayFeed)]


def _shared_ring(sources: list[Replay]) -> Ring | None:
    layouts = [(source.replay_size, source.state_stride, source.frame_stacks) for source in sources]
    if not layouts:
        return None
    if layouts.count(layouts[0]) < len(layouts):
        raise ValueError(
            "Phases share one replay, so they need the same replay_size, state_stride and "
            f"frame_stacks, but have {layouts}."
        )
    replay_size, state_stride, frame_stacks = layouts[0]
    return Ring(replay_size, state_stride=state_stride, frame_stacks=frame_stacks)
