"""Bringing a new run to the state of a saved one, with a note on all that is not the same."""

from collections.abc import Iterator, Sequence
from typing import Any

from alfcore.environments.base import NotResumableError
from alfcore.seeding import derive_seed
from alfcore.storage import Stateful, UnreadableFileError
from alfcore.storage.shelf import Shelf
from alfcore.training.running.run import Run
from alfcore.training.saving.config import Config, assigned_options, differences, with_later_options
from alfcore.training.saving.references import NeedsCodeError, rebuild
from alfcore.training.saving.saved import SavedRun
from alfcore.training.saving.settings import TrainConfig
from alfcore.updates.schedules import dials_of

# Changing these leaves the weights as they would have been.
_HARMLESS = (
    "format",
    "run.progress",
    "run.data",
    "run.init_from",
    "parent",
    "origin.",
    "run.trackers",
    "run.actor_resources",
    "run.actor_timeout",
    "environment.seed",
    "environment.worker_timeout",
    "specs.",
    "normalized_by_wrapper",
    "chosen_because",
)
_SAME_EPISODES = ("environment.workers", "environment.start_method")


def checkpoint_of(run: Run, config: Config, callbacks: Sequence[Any]) -> dict[str, Any]:
    """What `restore` reads, apart from the replay. All ranks must call this together."""
    return {
        "config": config,
        "state": run.state_dict(),
        "is_stopped": run.is_stopped,
        "record": run.metrics if run.history else {},
        "records": len(run.history),
        "assigned": assigned_options(run.algorithm),
        "callbacks": {name: one.state_dict() for name, one in _stateful(callbacks).items()},
    }


def weights_of(run: Run, config: Config) -> dict[str, Any]:
    """What a `SavedRun` reads. It needs no other rank, and no environment or callback."""
    state = {"weights": run.algorithm.state_dict(), "learner": {"steps": run.steps}}
    return {"config": config, "state": state}


def restore(
    run: Run, saved: SavedRun, config: Config, options: TrainConfig, shelf: Shelf
) -> list[str]:
    """Load `saved` into a run that was built from `options`, as `config` describes them."""
    contents = saved.contents
    saved.algorithm(run.algorithm)
    changed = differences(with_later_options(saved.config, run.algorithm), config)
    changed = {path: pair for path, pair in changed.items() if not path.startswith(_HARMLESS)}
    for name, setting in assigned_options(run.algorithm).items():
        if setting == contents["assigned"].get(name):  # the saved run has come to this value too
            changed = {path: pair for path, pair in changed.items() if path not in _paths(name)}
    notes = [f"{path} was {was}, and is {now}" for path, (was, now) in changed.items()]
    # What a callback has ended stays ended, until the call asks for something else.
    run.is_stopped = contents["is_stopped"] and changed.keys().isdisjoint(
        ["run.steps", "run.callbacks"]
    )
    goes_on = saved.steps < run.total_steps and not run.is_stopped
    has_collected = saved.steps > contents["state"]["learner"]["offline_steps"]
    # The episodes come first, as an environment may set torch's generator.
    if goes_on and run.offline_steps < run.total_steps:
        seed = derive_seed(options.seed, run.rank, saved.steps)
        notes += _episodes(run, contents["state"]["ranks"], list(changed), seed)
    run.load_state_dict(contents["state"])
    notes += _callbacks_work(run, contents, options.callbacks, list(changed))
    if goes_on and has_collected:
        replay = contents.get("replay") if options.save_replay else None
        has_other_streams = "run.actors" in changed or (
            options.actors > 0 and "environment.num_envs" in changed
        )
        notes += _replay(run, replay, shelf, has_other_streams)
    return [*notes, *ended_schedules(run)] if goes_on else notes


def _episodes(run: Run, states: list[Any], changed: list[str], seed: int) -> Iterator[str]:
    if run.collector is None:
        return
    ranks, obstacle = run.learner.ranks, None
    try:
        if len(states) != ranks.size:
            raise NotResumableError("the number of ranks has changed")
        if "run.actors" in changed:
            raise NotResumableError("the number of actors has changed")
        is_comparable = "environment" not in changed  # or one of the two has no recipe
        for path in changed:
            if is_comparable and path.startswith("environment.") and path not in _SAME_EPISODES:
                raise NotResumableError(f"{path} has changed")
        run.collector.load_state_dict(states[run.rank]["collector"])
    except NotResumableError as error:
        obstacle = str(error)
        run.collector.restart(seed)
    for reason in dict.fromkeys(filter(None, ranks.gather(obstacle))):
        yield f"new episodes start, so it is not exactly the same run: {reason}"


def _replay(
    run: Run, replay: dict[str, Any] | None, shelf: Shelf, has_other_streams: bool
) -> Iterator[str]:
    learner = run.learner
    if learner.replay_buffer is None or run.collector is None:
        return
    try:
        like = learner.ranks.join(run.collector.example())
        is_loaded = learner.replay_buffer.load(None if has_other_streams else replay, shelf, like)
    except (UnreadableFileError, FileNotFoundError) as error:
        error.add_note("To go on without the replay, give save_replay=False or --no-save-replay.")
        raise
    if not is_loaded:
        learner.wait_again()
        why = "its rows have changed" if replay else "it was left out"
        yield f"the replay starts empty, as {why}; updates wait for it to fill"


def _callbacks_work(
    run: Run, contents: dict[str, Any], callbacks: Sequence[Any], changed: list[str]
) -> Iterator[str]:
    """Their own state, and the scheduled options that they have assigned."""
    stateful, dials = _stateful(callbacks), dials_of(run.algorithm)
    for name, state in contents["callbacks"].items():
        if name in stateful:
            stateful[name].load_state_dict(state)
        else:
            yield f"no callback takes up the saved state of {name}"
    for name, setting in contents["assigned"].items():
        try:
            if _paths(name).isdisjoint(changed):
                dials[name].setting, dials[name].is_reassigned = rebuild(setting, False), True
        except NeedsCodeError:
            yield f"{name} was assigned a function, which is not restored"


def _paths(option: str) -> set[str]:
    """Where a config may hold a scheduled option."""
    return {f"options.{option}", f"assigned.{option}"}


def ended_schedules(run: Run) -> Iterator[str]:
    dials = dials_of(run.algorithm).items()
    ends = [f"{name} at {dial.setting(1.0):g}" for name, dial in dials if callable(dial.setting)]
    if ends and run.total_steps > run.schedule_steps:
        yield (
            f"schedules end at step {run.schedule_steps:,} and then hold {', '.join(ends)}; "
            f"to stretch them, give schedule_steps={run.total_steps} or "
            f"--schedule-steps {run.total_steps}"
        )


def _stateful(callbacks: Sequence[Any]) -> dict[str, Any]:
    """By class, and by number among those of their class."""
    stateful = [callback for callback in callbacks if isinstance(callback, Stateful)]
    kinds = [type(callback).__name__ for callback in stateful]
    return {f"{kind} {kinds[: i + 1].count(kind)}": stateful[i] for i, kind in enumerate(kinds)}
