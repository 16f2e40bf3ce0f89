"""`train`: it sets a run up, and takes it through its records, evaluations and checkpoints."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from types import SimpleNamespace
from typing import Any, Literal

import torch

from alfcore.algorithms import Algorithm
from alfcore.data import Dataset
from alfcore.environments import AlfEnvironment
from alfcore.networks.network import device_of
from alfcore.options import Count, Positive, Whole, checked
from alfcore.seeding import derive_seed, seeded
from alfcore.training import interrupts, reporting, resources
from alfcore.training.checks import Environment, require_acting, require_data, require_match
from alfcore.training.collector import Collector
from alfcore.training.evaluation import EVAL_SEED_OFFSET, Evaluation, evaluate
from alfcore.training.learner import Learner
from alfcore.training.ranks import Ranks, connect
from alfcore.training.run import Run
from alfcore.training.saving.directory import Which
from alfcore.training.saving.keeper import Keeper
from alfcore.training.tracing import can_compile
from alfcore.updates import set_progress


@checked
def train(
    algorithm: Algorithm,
    env: Environment | None = None,
    steps: Count = 100_000,
    *,
    data: Dataset | str | PathLike[str] | None = None,
    offline_steps: Whole | None = None,
    seed: Whole = 0,
    run_dir: str | PathLike[str] | None = None,
    resume: Literal["auto"] | Which | None = None,
    schedule_steps: Count | None = None,
    compile: Literal["auto"] | bool = "auto",
    device: str | torch.device | None = None,
    threads: Count | None = None,
    debug: bool = False,
    progress: bool = True,
    tensorboard: bool = False,
    log_every: Count = 1000,
    eval_every: Count | None = None,
    eval_episodes: Count = 10,
    eval_env: Environment | None = None,
    checkpoint_every: Count | None = None,
    checkpoint_seconds: Positive = 300.0,
    save_replay: bool = True,
    best_by: str | None = None,
    best_is: Literal["highest", "lowest"] = "highest",
    rank_timeout: Positive = 600.0,
    callbacks: Sequence[Callable[[Run], Any]] = (),
) -> Run:
    """Train an algorithm in an environment, from recorded episodes, or both.

    Args:
        algorithm: It is changed in place.
        env: It is reset first, and stays open. Without one, all steps are offline.
        steps: Transitions to collect, over all environments. The last iteration runs to its end.
        data: A dataset, its directory, or "minari:ID". Replay draws half its batches from it.
        offline_steps: So many of the first steps collect nothing, and earn their updates from the
            data alone. By default all do for BC and IQL, and else none.
        seed: Seeds exploration and shuffling, and the environment if that has no seed.
        run_dir: Keep the config, metrics and checkpoints in this directory.
        resume: "auto" starts the run in run_dir, continues it, or returns it if it is finished.
            The other choices continue from that checkpoint.
        schedule_steps: The steps that schedules span. By default those first asked for.
        compile: Trace and compile acting and updating; "auto" does if the run is long enough.
        device: Where the algorithm runs, such as cuda. By default it stays where it is.
        threads: torch's threads during the run. By default one for small networks.
        debug: Run eagerly, check each step, log each loss's gradient norm, and trace a NaN to its
            source.
        progress: Show a progress bar, or plain lines when not on a terminal.
        tensorboard: Also write the metrics for TensorBoard, in run_dir.
        log_every: Steps between records of the metrics.
        eval_every: Steps between evaluations, on a separate environment.
        eval_episodes: Episodes in each evaluation.
        eval_env: The environment for those. By default `make_env` builds another like `env`.
        checkpoint_every: Steps between checkpoints, apart from those of the timer.
        checkpoint_seconds: The longest time between checkpoints.
        save_replay: Keep the replay with the latest checkpoint. Exact resume needs it.
        best_by: The metric that chooses the best checkpoint. By default eval/return if the run
            evaluates, and else episode/return.
        best_is: Which value of that metric is best.
        rank_timeout: Under torchrun, the seconds that a rank waits for the others.
        callbacks: Each is called with the `Run` at every record, before that is logged.
    """
    options = SimpleNamespace(**locals())
    if env:
        require_match(algorithm, env)
    _require_consistent(options)
    options.dataset = data if data is None or isinstance(data, Dataset) else Dataset.load(data)
    if options.dataset:
        require_data(algorithm, options.dataset, env)
    connect(rank_timeout)
    ranks, device = Ranks(), resources.move(algorithm, device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(resources.using_threads(algorithm, env, threads))
        stack.enter_context(seeded(derive_seed(seed, ranks.rank), device))
        judge = None
        if eval_every and not ranks.rank:
            eval_env = stack.enter_context(_evaluation_env(env, eval_env))
            require_match(algorithm, eval_env)
            judge = partial(
                evaluate, algorithm, eval_env, eval_episodes, seed=seed + EVAL_SEED_OFFSET
            )
        keeper = stack.enter_context(Keeper(options, ranks)) if run_dir else None
        run = _begin(options, ranks)
        reporters = [keeper.attach(run)] if keeper else []
        if progress and not ranks.rank and not run.is_done:
            reporters.append(stack.enter_context(reporting.progress_display(steps, run.steps)))
        signals = stack.enter_context(interrupts.deferred_signals()) if keeper else []
        interrupt = 0
        while not (run.is_done or interrupt):
            interrupt = _iterate(run, options, judge, reporters, keeper, signals)
    if interrupt or signals:
        interrupts.deliver(interrupt or signals[0])
    return run


def _require_consistent(options: SimpleNamespace) -> None:
    require_acting(options.algorithm)
    if options.data is None and (options.offline_steps or not options.env):
        raise ValueError("Without data, training needs an env, and can have no offline_steps.")
    if (
        not options.env
        and options.offline_steps is not None
        and options.offline_steps < options.steps
    ):
        raise ValueError("The steps after offline_steps need an env.")
    for name in ("resume", "tensorboard", "checkpoint_every", "best_by"):
        if getattr(options, name) and not options.run_dir:
            raise ValueError(f"{name} needs a run_dir.")
    if not options.eval_every and (options.eval_env or (options.best_by or "").startswith("eval/")):
        name = "eval_env" if options.eval_env else f"best_by={options.best_by!r}"
        raise ValueError(f"{name} is given, but eval_every does not say when to evaluate.")


def _begin(options: SimpleNamespace, ranks: Ranks) -> Run:
    algorithm, env, offline_steps = options.algorithm, options.env, options.offline_steps
    if offline_steps is None:
        offline_steps = options.steps if options.data and algorithm.learns_from == "data" else 0
    if options.compile == "auto":
        num_envs = env.batch_size * ranks.size if env else 1
        options.compile = resources.is_worth_compiling(algorithm, num_envs, options.steps)
    modes = {"compile": options.compile and not options.debug and can_compile()}
    modes["debug"] = options.debug
    if env and (env.needs_seed or ranks.size > 1):
        first = options.seed if env.next_seed is None else env.next_seed
        env.seed(first + ranks.rank * env.batch_size)
    set_progress(algorithm, 0.0)
    learner = Learner(algorithm, data=options.dataset, **modes)
    collector = env and Collector(algorithm, env, **modes)
    return Run(collector, learner, options.steps, options.schedule_steps, offline_steps)


def _iterate(
    run: Run,
    options: SimpleNamespace,
    judge: Callable[[], Evaluation] | None,
    reporters: list[reporting.Reporter],
    keeper: Keeper | None,
    signals: list[int],
) -> int:
    """One iteration and whatever falls due after it. Returns the signal that any rank has had."""
    before, graphs = run.steps, run.compiled
    run.iterate()

    def is_due(every: int | None) -> bool:
        return bool(every and (run.is_done or run.steps // every > before // every))

    if (evaluates := is_due(options.eval_every)) or is_due(options.log_every):
        _record(run, judge if evaluates else None, options.callbacks)
        for report in reporters:
            report(run.metrics)
    # A signal also kills the C++ compiler. The fall back to eager must not enter the saved run.
    is_spoilt = bool(signals) and run.compiled != graphs
    wishes = [run.is_stopped, max(signals, default=0), bool(keeper and keeper.is_overdue)]
    stops, interrupt, is_overdue, spoilt = run.learner.ranks.largest([*wishes, is_spoilt])
    run.is_stopped = bool(stops)
    wants_saving = run.is_done or interrupt or is_overdue or is_due(options.checkpoint_every)
    if keeper and wants_saving and not spoilt:
        keeper.save()
    return interrupt


def _record(
    run: Run, judge: Callable[[], Evaluation] | None, callbacks: Sequence[Callable[[Run], Any]]
) -> None:
    run.record()
    if judge:
        run.metrics.update({f"eval/{name}": value for name, value in judge().metrics.items()})
    # Callbacks run on every rank and see one record, so that they change all ranks alike.
    run.history[-1] = run.learner.ranks.gather(run.metrics)[0]
    with seeded(None, device_of(run.algorithm)):  # whatever they draw, it is one run
        for callback in callbacks:
            callback(run)
    run.history[-1] = reporting.plain_numbers(run.metrics)


def _evaluation_env(
    env: AlfEnvironment | None, eval_env: AlfEnvironment | None
) -> contextlib.AbstractContextManager[AlfEnvironment]:
    """The caller's own stays open; one that is built here is closed."""
    if env and eval_env is env:
        raise ValueError("eval_env must be a separate environment from the one that is trained in.")
    if eval_env is not None:
        return contextlib.nullcontext(eval_env)
    if env is None or env.remake is None:
        raise ValueError(
            "eval_every needs an eval_env, unless make_env built env from an id or a factory."
        )
    return env.remake()
