"""`train`: it sets a run up, and takes it through its records, evaluations and checkpoints."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Literal

import torch

from alfcore.algorithms import Algorithm
from alfcore.data import Dataset
from alfcore.environments import AlfEnvironment
from alfcore.environments.base import generators_of
from alfcore.networks.network import device_of
from alfcore.options import Count, NonNegative, Positive, Whole
from alfcore.options.checking import checked
from alfcore.seeding import derive_seed, seeded
from alfcore.tracing import can_compile
from alfcore.training import planning, reporting, resources
from alfcore.training.acting.collector import Collector
from alfcore.training.acting.evaluation import EVAL_SEED_OFFSET, Evaluation, evaluate
from alfcore.training.checks import (
    Environment,
    require_data,
    require_match,
    require_separate,
    warn_of_privileged_group,
    warn_of_wrapper_statistics,
)
from alfcore.training.distributed.dispatching import ActorError, DispatchOptions
from alfcore.training.distributed.fleet import Fleet, warn_unless_corrected
from alfcore.training.inheriting.warm_start import WarmStart, brake_for, catch_up_steps
from alfcore.training.learning.learner import Learner
from alfcore.training.ranks import Ranks, connect
from alfcore.training.running import interrupts
from alfcore.training.running.continuing import continued
from alfcore.training.running.keeper import Checkpointer
from alfcore.training.running.run import Run
from alfcore.training.saving.settings import TrainConfig, Which
from alfcore.training.trackers import Tracker
from alfcore.updates import set_progress


@checked
def train(
    algorithm: Algorithm,
    env: Environment | None = None,
    steps: Count = 100_000,
    *,
    data: Dataset | str | PathLike[str] | None = None,
    offline_steps: Whole | None = None,
    init_from: str | PathLike[str] | Algorithm | None = None,
    init_groups: Sequence[str] = (),
    catch_up_steps: Whole | None = None,
    allow_import: bool = False,
    seed: Whole = 0,
    run_dir: str | PathLike[str] | None = None,
    resume: Literal["auto"] | Which | Run | None = None,
    schedule_steps: Count | None = None,
    compile: Literal["auto"] | bool = "auto",
    autocast: bool = False,
    device: str | torch.device | None = None,
    threads: Count | None = None,
    debug: bool = False,
    progress: bool = True,
    tensorboard: bool = False,
    trackers: Sequence[Tracker] = (),
    log_every: Count = 1000,
    eval_every: Count | None = None,
    eval_episodes: Count = 10,
    eval_env: Environment | None = None,
    eval_shares_env: bool = False,
    checkpoint_every: Count | None = None,
    checkpoint_seconds: Positive = 300.0,
    save_replay: bool = True,
    best_by: str | None = None,
    best_is: Literal["highest", "lowest"] = "highest",
    rank_timeout: Positive = 600.0,
    actors: Whole = 0,
    ray_address: str | None = None,
    actor_resources: Mapping[str, NonNegative] | None = None,
    actor_timeout: Positive = 300.0,
    max_lag: Count = 1,
    epsilon_ladder: bool = True,
    callbacks: Sequence[Callable[[Run], Any]] = (),
) -> Run:
    """Train an algorithm in an environment, from recorded episodes, or both.

    Args:
        algorithm: It is changed in place.
        env: It is reset first, and stays open. Without one, all steps are offline.
        steps: Transitions to collect, over all environments. The last iteration runs to its end.
        data: A dataset, its directory, or "minari:ID". Replay draws half its batches from it.
        offline_steps: So many of the first steps collect nothing, and earn their updates from the
            data alone. By default all do for offline algorithms, such as BC, and else none.
        init_from: Start from the policy of this run, checkpoint file or, from Python, algorithm.
            Its class and networks may differ, as long as its specs fit.
        init_groups: With several agents, the groups that start from it. By default all do. Each
            must be built like the parent's.
        catch_up_steps: With init_from, the steps for which only the critic learns. By default 1,500
            with replay, and else 8 rollouts.
        allow_import: Import the modules that the run of init_from names, if you trust it.
        seed: Seeds exploration and shuffling, and the environment if that has no seed.
        run_dir: Keep the config, metrics and checkpoints in this directory.
        resume: "auto" starts the run in run_dir, continues it, or returns it if it is finished.
            The other words continue from that checkpoint. Without a run_dir, the `Run` that an
            earlier call returned goes on, with its replay, optimizer state and compiled graphs.
            Either way, steps is the new total.
        schedule_steps: The steps that schedules span. By default those first asked for.
        compile: Trace and compile acting and updating; "auto" does if the run is long enough.
        autocast: Let convolutions and wide layers multiply in bfloat16 during updates. It pays for
            large networks, on hardware that has bfloat16.
        device: Where the algorithm runs, such as cuda. By default it stays where it is.
        threads: torch's threads during the run. By default one for small networks.
        debug: Run eagerly, check each step, log each loss's gradient norm, and trace a NaN to its
            source.
        progress: Show a progress bar, or plain lines when not on a terminal.
        tensorboard: Also write the metrics for TensorBoard, in run_dir.
        trackers: Also send the config and the metrics to these. One that fails stops no run.
        log_every: Steps between records of the metrics.
        eval_every: Steps between evaluations, on a separate environment.
        eval_episodes: Episodes in each evaluation.
        eval_env: The environment for those. By default `make_env` builds another like `env`.
        eval_shares_env: Evaluate in `env` itself, where there can be only one simulator. Each
            evaluation cuts off the episodes under way.
        checkpoint_every: Steps between checkpoints, apart from those of the timer.
        checkpoint_seconds: The longest time between checkpoints.
        save_replay: Keep the replay with the latest checkpoint. Exact resume needs it.
        best_by: The metric that chooses the best checkpoint. By default eval/return if the run
            evaluates, and else episode/return.
        best_is: Which value of that metric is best.
        rank_timeout: Under torchrun, the seconds that a rank waits for the others.
        actors: Collect in so many processes on Ray, while this one learns. They share the num_envs.
        ray_address: That of a Ray cluster, or "auto". By default a private Ray is started here.
        actor_resources: What each actor reserves, in Ray's names. On a cluster, by default CPU=1.
        actor_timeout: Seconds that an actor may take to start, or over an unroll.
        max_lag: By how many iterations an actor's weights may be behind. Above 1, quick actors do
            not wait for slow ones, and a run no longer repeats exactly.
        epsilon_ladder: With replay, let each actor explore with its own power of epsilon.
        callbacks: Each is called with the `Run` at every record, before that is logged.

    Returns:
        The finished `Run`, with its history of metrics.

    Examples:
        >>> import alfcore
        >>> from alfcore.algorithms import A2C
        >>> env = alfcore.make_env("CartPole-v1", num_envs=8, seed=0)
        >>> agent = A2C(env.observation_spec(), env.action_spec())
        >>> run = train(agent, env, steps=64, run_dir="runs/example", progress=False)
        >>> run.steps, run.learner.updates
        (64, 1)
    """
    return run_training(TrainConfig(**locals()))


def run_training(config: TrainConfig, make_learner: Callable[..., Learner] = Learner) -> Run:
    """The body of `train`. `make_learner` is called as `Learner` is."""
    algorithm, env = config.algorithm, config.env
    if env:
        require_match(algorithm, env)
        warn_of_wrapper_statistics(env)
        warn_of_privileged_group(algorithm, env)
    data = config.data
    dataset = data if data is None or isinstance(data, Dataset) else Dataset.load(data)
    if dataset:
        require_data(algorithm, dataset, env)
    connect(config.rank_timeout)
    ranks, device = Ranks(), resources.move(algorithm, config.device)
    if config.actors and ranks.size > 1:
        raise ValueError("actors feed one learner, but torchrun has started several. Choose one.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(resources.using_threads(algorithm, env, config.threads))
        stack.enter_context(seeded(derive_seed(config.seed, ranks.rank), device))
        stack.enter_context(generators_of(env))
        evaluator = None
        if config.eval_every and not ranks.rank:
            eval_env = stack.enter_context(_evaluation_env(config))
            require_match(algorithm, eval_env)
            seed = config.seed + EVAL_SEED_OFFSET
            evaluator = partial(evaluate, algorithm, eval_env, config.eval_episodes, seed=seed)
        checkpointer = stack.enter_context(Checkpointer(config, ranks)) if config.run_dir else None
        warm_start = None
        if isinstance(config.resume, Run):
            run = continued(config.resume, config, dataset)
        else:
            config = _settled(
                checkpointer.with_saved_choices(config) if checkpointer else config, ranks
            )
            if config.init_from and not (checkpointer and checkpointer.saved_steps):
                warm_start = WarmStart(
                    config.init_from, algorithm, config.allow_import, config.init_groups
                )
            run = _begin(config, dataset, ranks, make_learner)
        stack.callback(run._pause)
        if isinstance(run.collector, Fleet):
            options = DispatchOptions(config.actor_resources, config.actor_timeout, config.max_lag)
            stack.enter_context(run.collector.running(config.ray_address, options))
        parent = warm_start.parent_name if warm_start else None
        reporters = [checkpointer.attach(run, config, parent)] if checkpointer else []
        if config.progress and not ranks.rank and not run.is_done:
            display = reporting.progress_display(config.steps, run.steps)
            reporters.append(stack.enter_context(display))
        signals = stack.enter_context(interrupts.deferred_signals()) if checkpointer else []
        interrupt = 0
        while not (run.is_done or interrupt):
            before = run.steps, run.compiled
            # The catching up counts as one iteration, as no checkpoint holds what it has seen.
            if warm_start and not run.steps:
                steps = min(run.catch_up_steps or 0, run.total_steps)
                warm_start.catch_up(run.iterate, run.learner, steps)
            else:
                _iterate(run, checkpointer)
            interrupt = _follow_up(run, before, config, evaluator, reporters, checkpointer, signals)
    if interrupt or signals:
        interrupts.deliver(interrupt or signals[0])
    return run


def _iterate(run: Run, checkpointer: Checkpointer | None) -> None:
    try:
        run.iterate()
    except ActorError as error:  # the learner is between iterations, so all of it can be saved
        if checkpointer and run.steps:
            if checkpointer.is_behind:  # or the actors' saved episodes would be lost for nothing
                checkpointer.save()
            error.add_note(f"The run is saved at step {run.steps:,}.")
        raise


def _settled(config: TrainConfig, ranks: Ranks) -> TrainConfig:
    """With the choices that are left to `train` made. A saved run keeps them."""
    compile = config.compile
    if compile == "auto":
        compile = planning.is_worth_compiling(
            config.algorithm, config.env, config.steps, ranks.size
        )
    if config.init_from:
        rows = config.env.batch_size * ranks.size if config.env else 1
        wait = catch_up_steps(config.algorithm, rows, config.catch_up_steps)
        config = replace(config, catch_up_steps=wait)
    return replace(config, compile=compile, schedule_steps=config.schedule_steps or config.steps)


def _begin(
    config: TrainConfig, data: Dataset | None, ranks: Ranks, make_learner: Callable[..., Learner]
) -> Run:
    algorithm, env, offline_steps = config.algorithm, config.env, config.offline_steps
    modes = {"compile": bool(config.compile) and not config.debug and can_compile()}
    modes["debug"] = config.debug
    if env and (env.needs_seed or ranks.size > 1):
        first = config.seed if env.next_seed is None else env.next_seed
        env.seed(first + ranks.rank * env.batch_size)
    set_progress(algorithm, 0.0)
    brake = brake_for(algorithm) if config.catch_up_steps else None
    options = {"autocast": config.autocast, "brake": brake, "streams": config.actors or 1}
    learner = make_learner(algorithm, data=data, env=env, **options, **modes)
    if offline_steps is None:
        offline_steps = config.steps if learner.learns_from_data else 0
    collector: Collector | Fleet | None = None
    if env and config.actors:
        warn_unless_corrected(algorithm)
        collector = Fleet(
            algorithm, env, config.actors, config.seed, config.epsilon_ladder, **modes
        )
    elif env:
        collector = Collector(algorithm, env, **modes)
    totals = config.steps, config.schedule_steps, offline_steps, config.catch_up_steps
    return Run(collector, learner, *totals)


def _follow_up(
    run: Run,
    start: tuple[int, dict[str, bool]],
    config: TrainConfig,
    evaluator: Callable[[], Evaluation] | None,
    reporters: list[reporting.Reporter],
    checkpointer: Checkpointer | None,
    signals: list[int],
) -> int:
    """Do what falls due after an iteration, and return the signal that any rank has had.

    `start` is the run's `steps` and `compiled` before the iteration.
    """
    before, graphs = start

    def is_due(every: int | None) -> bool:
        return bool(every and (run.is_done or run.steps // every > before // every))

    if (evaluates := is_due(config.eval_every)) or is_due(config.log_every):
        _record(run, evaluator if evaluates else None, config)
        for report in reporters:
            report(run.metrics)
    # A signal also kills the C++ compiler. The fall back to eager must not enter the saved run.
    lost_compiler = bool(signals) and run.compiled != graphs
    wishes = [
        run.is_stopped,
        max(signals, default=0),
        bool(checkpointer and checkpointer.is_overdue),
    ]
    stops, interrupt, is_overdue, any_lost_compiler = run.learner.ranks.largest(
        [*wishes, lost_compiler]
    )
    run.is_stopped = bool(stops)
    wants_saving = run.is_done or interrupt or is_overdue or is_due(config.checkpoint_every)
    if checkpointer and wants_saving and not any_lost_compiler:
        checkpointer.save()
    return interrupt


def _record(run: Run, evaluator: Callable[[], Evaluation] | None, config: TrainConfig) -> None:
    run.record()
    if evaluator and config.eval_every:
        # Iterations overshoot by a number of steps that depends on the seed.
        due_at = run.steps // config.eval_every * config.eval_every
        run.metrics["eval/steps"] = config.steps if run.steps >= config.steps else due_at
        run.metrics.update({f"eval/{name}": value for name, value in evaluator().metrics.items()})
        if config.eval_shares_env and run.collector:
            run.collector.restart(derive_seed(config.seed, run.rank, run.steps))
    # Callbacks run on every rank and see one record, so that they change all ranks alike.
    run.history[-1] = run.learner.ranks.gather(run.metrics)[0]
    with seeded(None, device_of(run.algorithm)):  # whatever they draw, it is one run
        for callback in config.callbacks:
            with generators_of(run.collector.env if run.collector else None).paused():
                callback(run)
    run.history[-1] = reporting.plain_numbers(run.metrics)


def _evaluation_env(config: TrainConfig) -> contextlib.AbstractContextManager[AlfEnvironment]:
    """The caller's own stays open; one that is built here is closed."""
    env, eval_env = config.env, config.eval_env
    if env and config.eval_shares_env:
        return contextlib.nullcontext(env)
    if eval_env is not None:
        return contextlib.nullcontext(require_separate(env, eval_env))
    if env is None or env.remake is None:
        raise ValueError(
            "eval_every needs an eval_env, unless make_env built env from an id or a factory. "
            "With a single simulator, pass eval_shares_env=True."
        )
    return require_separate(env, env.remake())
