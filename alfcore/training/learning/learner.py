"""Carrying out the phases that an algorithm declares."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfcore.algorithms import Algorithm
from alfcore.algorithms.base.algorithm import current_weight_name
from alfcore.data import Dataset, Ring
from alfcore.data.replay.buffer import MAIN_STREAM, ReplayBuffer
from alfcore.environments import AlfEnvironment
from alfcore.networks import ReturnScale, Weights, mode
from alfcore.networks.network import device_of
from alfcore.options import Whole
from alfcore.options.checking import check_option
from alfcore.steps import Experience
from alfcore.storage.forms import require_like
from alfcore.tracing import Compiled, can_compile
from alfcore.tracing.watch import may_run_users_code
from alfcore.training.checks import require_complete, require_phases, require_usable_data
from alfcore.training.learning.annotating import AsIfActed
from alfcore.training.learning.autocast import warn_unless_native
from alfcore.training.learning.brake import Brake, slowed
from alfcore.training.learning.fitter import Fitter
from alfcore.training.learning.phase_runner import PhaseRunner
from alfcore.training.learning.update_step import Execution
from alfcore.training.ranks import Ranks
from alfcore.updates import Feed, FeedContext, Fit, Iteration, Phase, Replay, UpdateRule
from alfcore.updates.phases import Preprocess
from alfcore.updates.rollout_feed import joined_by_length

# Normalisers start from this many batches of a dataset, of this many steps.
_SURVEYED_BATCHES, _SURVEYED_STEPS = 32, 1024


class Learner:
    """Trains an algorithm on experience. It owns the replay buffer, counters and optimizer state.

    Build it after the algorithm is on its device.

    Args:
        algorithm: It is changed in place.
        data: A dataset that replayed batches draw from too.
        compile: Trace and compile the updates.
        debug: Run eagerly, report each loss's gradient norm, and trace a NaN to its source.
        autocast: Let the wide layers of each training step multiply in bfloat16.
        distributed: Join the default process group of `torch.distributed`, if there is one. Each
            rank then observes the experience of all, and works out its share of each minibatch.
        phases: Run these in place of the algorithm's own.
        fits: The same for its fits.
        env: The replay takes from it what the algorithm leaves open: its `frame_stacks`, and the
            reward function for hindsight. The learner never steps it.
        brake: Slows some parameters down, as a warm start does with the actor's.
        streams: So many streams share the `replay_size` equally. By default each has all of it.

    Attributes:
        steps: The valid transitions observed so far, from all ranks, and the offline steps.
        warmup_steps: The steps to collect with random actions, unless it has learned from data.

    Examples:
        >>> import alfcore
        >>> from alfcore.algorithms import DQN
        >>> from alfcore.training import Collector
        >>> envs = {"a": alfcore.make_env("CartPole-v1", 2), "b": alfcore.make_env("CartPole-v1")}
        >>> agent = DQN(envs["a"].observation_spec(), envs["a"].action_spec(), warmup_steps=0)
        >>> learner = Learner(agent)
        >>> for name, env in envs.items():
        ...     learner.observe(Collector(agent, env).collect(4), stream=name)
        >>> metrics = learner.update()
        >>> learner.steps, learner.updates
        (12, 3)
    """

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        data: Dataset | None = None,
        compile: bool = False,
        debug: bool = False,
        autocast: bool = False,
        distributed: bool = True,
        phases: Sequence[Phase] | None = None,
        fits: Sequence[Fit] | None = None,
        env: AlfEnvironment | None = None,
        brake: Brake | None = None,
        streams: int = 1,
    ) -> None:
        compile = compile and not debug and can_compile()
        execution = Execution(compile, debug, autocast, brake)
        if autocast:
            warn_unless_native(device_of(algorithm))
        self.algorithm, self.data, self.ranks = algorithm, data, Ranks(alone=not distributed)
        self.steps = self.offline_steps = self.iterations = 0
        self.brake = brake
        self.ranks.copy_from_first(Weights(algorithm).read())
        # All ranks cut the same minibatches.
        self._random = np.random.default_rng(self.ranks.gather(int(torch.randint(2**62, ())))[0])
        self._buffers = Weights(algorithm, list(algorithm.buffers()))
        self._observed: list[Experience] = []
        self._new_steps, self._env = 0, env

        phases = require_phases(algorithm.phases() if phases is None else phases)
        fits = algorithm.fits() if fits is None else fits
        self.sources = [*(phase.source for phase in phases), *(fit.source for fit in fits)]
        replays = [source.replay for source in self.sources if source.replay]
        require_usable_data(algorithm, data, replays)
        self.replay_buffer = _shared_buffer(replays, env, streams)
        self.warmup_steps = max((source.warmup_steps for source in self.sources), default=0)
        self._as_if_acted = AsIfActed(algorithm, data) if data else None
        # An algorithm that compares the data with its own steps must not take the data for its own.
        self._mixes_data = data is not None and algorithm.learns_from != "both"
        self.preprocessing: list[Compiled] = []
        self.runners = [
            PhaseRunner(algorithm, phase, self._open(phase, compile), self.ranks, execution)
            for phase in phases
        ]
        fitted_data = data if self._mixes_data else None
        self.fitters = [
            Fitter(algorithm, fit, self.replay_buffer, fitted_data, self.ranks) for fit in fits
        ]
        trained = {name for r in self.runners for group in r.groups for name in group.names}
        require_complete(algorithm, phases, fits, trained)

    @property
    def updates(self) -> int:
        """The updates so far, over all phases. A fit counts as one."""
        return sum(r.updates for r in self.runners) + sum(f.updates for f in self.fitters)

    @property
    def learns_from_data(self) -> bool:
        """Whether it has a dataset, and an algorithm that is made to learn from that alone."""
        return self.data is not None and self.algorithm.learns_from == "data"

    @property
    def ring(self) -> Ring | None:
        """The replay buffer's ring for the unnamed stream, if any phase draws from that buffer."""
        return self.replay_buffer.ring(MAIN_STREAM) if self.replay_buffer else None

    def observe(self, experience: Experience, stream: str = MAIN_STREAM) -> None:
        """Take in new experience, and change no weights. It is held until the next `update`.

        Args:
            experience: What `Collector.collect` gave.
            stream: Names the collector, where there are several. Each stream has its own ring in
                the replay buffer, and may have any number of environments.
        """
        check_option("stream", stream, str)
        experience = self.ranks.join(check_option("experience", experience, Experience))
        if self.replay_buffer:
            self.replay_buffer.add(experience, stream)
        for runner in self.runners:
            runner.feed.observe(experience, stream)
        steps = int(experience.valid.sum())
        self._observed.append(experience)
        self._new_steps, self.steps = self._new_steps + steps, self.steps + steps

    def update(self, steps: int | None = None) -> dict[str, float]:
        """One iteration: run the phases, and then let the normalisers see the new experience.

        On-policy phases train on all that has been observed since the last call.

        Args:
            steps: Replay makes the updates that so many steps earn. By default these are the steps
                observed since the last call.

        Returns:
            The mean losses and metrics of the updates.
        """
        steps = self._new_steps if steps is None else check_option("steps", steps, Whole)
        iteration = Iteration(steps, joined_by_length(self._observed), self._new_steps)
        self._observed, self._new_steps = [], 0
        with mode(self.algorithm, training=False), torch.no_grad(), self._braking():
            metrics = self._run_phases(iteration)
            for experience in iteration.rollouts:
                self.algorithm.after_iteration(experience)
        self._end_iteration()
        return metrics

    def learn(self, experience: Experience) -> dict[str, float]:
        """`observe` the experience and `update`. Returns the mean losses and metrics."""
        self.observe(experience)
        return self.update()

    def learn_offline(self, steps: int) -> dict[str, float]:
        """One iteration on the dataset alone, with the updates that so many steps would earn."""
        algorithm, data = self.algorithm, self.data
        if data is None or self._as_if_acted is None:
            raise ValueError("Learning offline needs a dataset. Give one as data= or --data.")
        if not (self._mixes_data and all(source.replay for source in self.sources)):
            raise ValueError(
                f"{type(algorithm).__name__} cannot learn from data alone: it needs its own "
                "experience too. Give it an environment, and no offline_steps."
            )
        with mode(algorithm, training=False), torch.no_grad(), self._braking():
            if not self.offline_steps:
                # The size of returns shows only in long runs of successive steps.
                needs_runs = any(isinstance(part, ReturnScale) for part in algorithm.modules())
                window = min(int(data.lengths.max()), _SURVEYED_STEPS) if needs_runs else 1
                batches = data.batches(_SURVEYED_STEPS // window, window, seed=self._random)
                for batch in itertools.islice(batches, _SURVEYED_BATCHES):
                    algorithm.after_iteration(self._as_if_acted(batch))
                self.ranks.copy_from_first(self._buffers.read())
            metrics = self._run_phases(Iteration(steps, (), steps, is_offline=True))
        self.offline_steps, self.steps = self.offline_steps + steps, self.steps + steps
        self._end_iteration()
        return metrics

    def wait_again(self) -> None:
        """Repeat the warm-up, as a run has been resumed without its replay buffer."""
        for runner in self.runners:
            runner.feed.wait_again()
        for fitter in self.fitters:
            fitter.wait_again()

    def state_dict(self) -> dict[str, Any]:
        """Its counters and the state of its optimizers and feeds, without the replay buffer."""
        if self._observed:
            raise RuntimeError("Experience has been observed but not learned. Call update() first.")
        return {
            "steps": self.steps,
            "offline_steps": self.offline_steps,
            "iterations": self.iterations,
            "random": self._random.bit_generator.state,
            "phases": [runner.state_dict() for runner in self.runners],
            "fits": [fitter.state_dict() for fitter in self.fitters],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` gave, for an algorithm that trains the same parameters."""
        require_like(
            state, self.state_dict() | {"phases": [{"updates": 0}] * len(self.runners)}, "learner"
        )
        self.steps, self.iterations = state["steps"], state["iterations"]
        self.offline_steps = state["offline_steps"]
        self._random.bit_generator.state = state["random"]
        phases = [phase | {"trains": self._renamed(phase["trains"])} for phase in state["phases"]]
        ours = [[sorted(group.names) for group in runner.groups] for runner in self.runners]
        if ours != [list(map(sorted, phase["trains"])) for phase in phases]:
            raise ValueError(
                "The saved run trained other parameters, or in other phases. To go on from its "
                "weights, start a new run with load_run(run_dir).algorithm()."
            )
        for runner, saved in zip(self.runners, phases, strict=True):
            runner.load_state_dict(saved)
        for fitter, saved in zip(self.fitters, state["fits"], strict=False):
            fitter.load_state_dict(saved)

    def _renamed(self, groups: list[list[str]]) -> list[list[str]]:
        return [[current_weight_name(self.algorithm, name) for name in names] for names in groups]

    def _open(self, phase: Phase, compile: bool) -> Feed:
        # The gradients of shares add up to that of the whole. Other directions need the whole.
        splits = all(type(u.rule).direction is UpdateRule.direction for u in phase.updates)
        preprocess = phase.preprocessing()
        context = FeedContext(
            preprocess=preprocess,
            preprocess_rollout=self._as_graph(preprocess) if compile and preprocess else None,
            random=self._random,
            device=device_of(self.algorithm),
            ranks=self.ranks if splits else Ranks(alone=True),
            replay_buffer=self.replay_buffer,
            dataset=self.data,
            as_if_acted=self._as_if_acted,
            data_share=0.5 if self._mixes_data else 0.0,
            env=self._env,
        )
        if not isinstance(feed := phase.source.open(context), Feed):
            name = type(phase.source).__name__
            raise TypeError(f"{name}.open must return a Feed, but returned {feed!r:.100}.")
        return feed

    def _as_graph(self, preprocess: Preprocess) -> Preprocess | None:
        # A user's may count, log or train something, and could not be tried out without harm.
        if may_run_users_code([self.algorithm, preprocess]):
            return None
        graph = Compiled(
            preprocess, self.algorithm, "Preprocessing", [preprocess], True, may_be_impure=True
        )
        self.preprocessing.append(graph)

        def refreshed(experience: Experience) -> Experience:
            graph.refresh()
            return graph(experience)  # type: ignore[no-any-return]

        return refreshed

    def _run_phases(self, iteration: Iteration) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for fitter in self.fitters:
            metrics |= fitter.run(iteration)
        if any(fitter.is_late for fitter in self.fitters):
            return metrics
        for runner in self.runners:
            if self.iterations % runner.phase.every == 0:
                prefix = f"{runner.phase.name}/" if runner.phase.name else ""
                metrics |= {prefix + name: x for name, x in runner.run(iteration).items()}
        return metrics

    def _braking(self) -> contextlib.AbstractContextManager[None]:
        if self.brake is None:
            return contextlib.nullcontext()
        return slowed(self.brake.statistics, self.brake.pace)

    def _end_iteration(self) -> None:
        self.ranks.copy_from_first(self._buffers.read())  # BatchNorm has seen only a share
        self.iterations += 1


def _shared_buffer(
    replays: list[Replay], env: AlfEnvironment | None, streams: int
) -> ReplayBuffer | None:
    layouts = [(replay.replay_size, replay.state_stride, replay.frame_stacks) for replay in replays]
    if not layouts:
        return None
    if layouts.count(layouts[0]) < len(layouts):
        raise ValueError(
            "Phases share one replay, so they need the same replay_size, state_stride and "
            f"frame_stacks, but have {layouts}."
        )
    size, stride, stacks = layouts[0]
    stacks = env.frame_stacks if env and stacks is None else stacks
    return ReplayBuffer(size, stride, stacks, streams)
