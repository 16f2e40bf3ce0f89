"""`train`: the loop that joins a collector and a learner."""

import contextlib
import time
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch

from alfcore.algorithms import Algorithm
from alfcore.environments import AlfEnvironment
from alfcore.options import Count, Whole, checked
from alfcore.seeding import seeded
from alfcore.training import reporting, resources
from alfcore.training.checks import Environment, require_match
from alfcore.training.collector import Collector
from alfcore.training.episodes import Episode, means, summarize
from alfcore.training.evaluation import evaluate
from alfcore.training.learner import Learner
from alfcore.training.tracing import Compiled, can_compile
from alfcore.updates import set_progress

EVAL_SEED_OFFSET = 1_000_000
"""Added to a run's seed for evaluation, so that its episodes are not those of training."""


class Run:
    """A training run: what callbacks get, and what `train` returns."""

    def __init__(self, collector: Collector, learner: Learner, total_steps: int) -> None:
        self.algorithm, self.collector, self.learner = learner.algorithm, collector, learner
        self.total_steps = total_steps
        self.history: list[dict[str, float]] = []
        """The records so far, as in the metrics file."""
        self._length = resources.unroll_length(self.algorithm, collector.env.batch_size)
        self._is_stopped, self._start = False, time.perf_counter()

    @property
    def steps(self) -> int:
        """The valid transitions collected so far."""
        return self.collector.steps

    @property
    def metrics(self) -> dict[str, float]:
        """The latest record. What a callback adds to it is logged."""
        return self.history[-1]

    @property
    def is_done(self) -> bool:
        return self._is_stopped or self.steps >= self.total_steps

    @property
    def compiled(self) -> dict[str, bool]:
        """For each function that can be compiled, whether it is."""
        return {function.name: function.enabled for function in self._functions()}

    @property
    def compile_seconds(self) -> float:
        return sum(function.seconds for function in self._functions())

    def stop(self) -> None:
        """End the run after the current callbacks."""
        self._is_stopped = True

    def advance(self, until: int) -> None:
        """Train until there are `until` steps, and add one record of that stretch."""
        episodes: list[Episode] = []
        results = []
        steps, start = self.steps, time.perf_counter() - self.compile_seconds
        while self.steps < until:
            set_progress(self.algorithm, self.steps / self.total_steps)
            results.append(self.learner.learn(self.collector.collect(self._length)))
            episodes += self.collector.episodes
        now = time.perf_counter()
        record: dict[str, float] = {
            "steps": self.steps,
            "updates": self.learner.updates,
            "episodes": (self.metrics["episodes"] if self.history else 0) + len(episodes),
            "seconds": now - self._start,
            "steps_per_second": (self.steps - steps) / (now - self.compile_seconds - start),
            "compiled": any(self.compiled.values()),
            "learning_rate": float(self.algorithm.learning_rate),
        }
        record |= {f"episode/{name}": value for name, value in summarize(episodes).items()}
        self.history.append(
            record | {f"train/{name}": value for name, value in means(results).items()}
        )

    def _functions(self) -> list[Compiled]:
        updating = [part for runner in self.learner.runners for part in (runner.find, runner.apply)]
        return [self.collector.act, *updating]


@checked
def train(
    algorithm: Algorithm,
    env: Environment,
    steps: Count,
    *,
    seed: Whole = 0,
    run_dir: str | PathLike[str] | None = None,
    compile: Literal["auto"] | bool = "auto",
    device: str | torch.device | None = None,
    threads: Count | None = None,
    debug: bool = False,
    progress: bool = True,
    log_every: Count = 1000,
    eval_every: Count | None = None,
    eval_episodes: Count = 10,
    eval_env: Environment | None = None,
    callbacks: Sequence[Callable[[Run], Any]] = (),
) -> Run:
    """Train an algorithm in an environment.

    Args:
        algorithm: It is changed in place.
        env: It is reset first, and stays open.
        steps: Transitions to collect, over all environments. The last iteration runs to its end.
        seed: Seeds exploration and shuffling, and the environment if that has no seed.
        run_dir: Write metrics.jsonl to this directory.
        compile: Trace and compile acting and updating; "auto" does if the run is long enough.
        device: Where the algorithm runs, such as cuda. By default it stays where it is.
        threads: torch's threads during the run. By default one for small networks.
        debug: Run eagerly, check each step, log each loss's gradient norm, and trace a NaN to its
            source.
        progress: Show a progress bar, or plain lines when not on a terminal.
        log_every: Steps between records of the metrics.
        eval_every: Steps between evaluations, on a separate environment.
        eval_episodes: Episodes in each evaluation.
        eval_env: The environment for those. By default `make_env` builds another like `env`.
        callbacks: Each is called with the `Run` at every record, before that is logged.
    """
    require_match(algorithm, env)
    device = resources.move(algorithm, device)
    if compile == "auto":
        compile = resources.is_worth_compiling(algorithm, env.batch_size, steps)
    compile = compile and not debug and can_compile()
    with contextlib.ExitStack() as stack:
        stack.enter_context(resources.using_threads(algorithm, env, threads))
        stack.enter_context(seeded(seed, device))
        if eval_every or eval_env:
            eval_env = stack.enter_context(_evaluation_env(env, eval_env, eval_every))
            require_match(algorithm, eval_env)
        reporters = [stack.enter_context(reporting.metrics_file(Path(run_dir)))] if run_dir else []
        if env.needs_seed:
            env.seed(seed)
        set_progress(algorithm, 0.0)
        learner = Learner(algorithm, compile=compile, debug=debug)
        run = Run(Collector(algorithm, env, compile=compile, debug=debug), learner, steps)
        if progress:
            reporters.append(stack.enter_context(reporting.progress_display(steps)))
        while not run.is_done:
            next_eval = _next_multiple(run.steps, eval_every or steps)
            run.advance(min(_next_multiple(run.steps, log_every), next_eval, steps))
            if eval_env and run.steps >= min(next_eval, steps):
                result = evaluate(algorithm, eval_env, eval_episodes, seed=seed + EVAL_SEED_OFFSET)
                run.metrics.update(
                    {f"eval/{name}": value for name, value in result.metrics.items()}
                )
            with seeded(None, device):  # whatever they draw, the run is the same
                for callback in callbacks:
                    callback(run)
            run.history[-1] = reporting.plain_numbers(run.metrics)
            for report in reporters:
                report(run.metrics)
    return run


def _next_multiple(steps: int, interval: int) -> int:
    return (steps // interval + 1) * interval


def _evaluation_env(
    env: AlfEnvironment, eval_env: AlfEnvironment | None, every: int | None
) -> contextlib.AbstractContextManager[AlfEnvironment]:
    """The caller's own stays open; one that is built here is closed."""
    if every is None:
        raise ValueError("eval_env is given, but eval_every does not say when to evaluate.")
    if eval_env is env:
        raise ValueError("eval_env must be a separate environment from the one that is trained in.")
    if eval_env is not None:
        return contextlib.nullcontext(eval_env)
    if env.remake is None:
        raise ValueError(
            "eval_every needs an eval_env, unless make_env built env from an id or a factory."
        )
    return env.remake()
