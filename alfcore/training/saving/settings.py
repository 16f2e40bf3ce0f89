"""The arguments of `train`, as one frozen object."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypeAlias

import torch

from alfcore.algorithms import Algorithm
from alfcore.data import Dataset
from alfcore.environments import AlfEnvironment
from alfcore.extras import require
from alfcore.training.checks import require_acting
from alfcore.updates.schedules import dials_of

Which: TypeAlias = Literal["latest", "previous", "best"]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """`train` describes each field. A step that settles one makes a copy with `replace`."""

    algorithm: Algorithm
    env: AlfEnvironment | None
    steps: int
    data: Dataset | str | PathLike[str] | None
    offline_steps: int | None
    init_from: str | PathLike[str] | Algorithm | None
    init_groups: Sequence[str]
    catch_up_steps: int | None
    allow_import: bool
    seed: int
    run_dir: str | PathLike[str] | None
    resume: Any
    """The word "auto", a `Which`, a `Run` or None."""
    schedule_steps: int | None
    compile: Literal["auto"] | bool
    autocast: bool
    device: str | torch.device | None
    threads: int | None
    debug: bool
    progress: bool
    tensorboard: bool
    trackers: Sequence[str]
    log_every: int
    eval_every: int | None
    eval_episodes: int
    eval_env: AlfEnvironment | None
    eval_shares_env: bool
    checkpoint_every: int | None
    checkpoint_seconds: float
    save_replay: bool
    best_by: str | None
    best_is: Literal["highest", "lowest"]
    rank_timeout: float
    actors: int
    ray_address: str | None
    actor_resources: Mapping[str, float] | None
    actor_timeout: float
    max_lag: int
    epsilon_ladder: bool
    callbacks: Sequence[Callable[[Any], Any]]

    def __post_init__(self) -> None:
        require_acting(self.algorithm)
        if self.data is None and (self.offline_steps or not self.env):
            raise ValueError("Without data, training needs an env, and can have no offline_steps.")
        if not self.env and self.offline_steps is not None and self.offline_steps < self.steps:
            raise ValueError("The steps after offline_steps need an env.")
        if self.init_from is self.algorithm:
            raise ValueError("init_from is the algorithm itself. Pass a copy.deepcopy of it.")
        if not self.resume:
            self.require_same_start(is_new=True, has_parent=False)
        self._check_run_dir()
        self._check_evaluation()
        self._check_actors()
        for tracker in self.trackers:  # one that is not installed has not failed, and is an error
            require(tracker, tracker)
        if self.schedule_steps:
            for dial in dials_of(self.algorithm).values():
                dial.require_valid_until(min((self.steps - 1) / self.schedule_steps, 1.0))

    def require_same_start(self, is_new: bool, has_parent: bool) -> None:
        """Refuse the options of a warm start for a run that is not one."""
        if self.init_from and not (is_new or has_parent):
            raise ValueError("init_from starts a new run, but the resumed one has no parent.")
        if self.catch_up_steps is not None and not (self.init_from or has_parent):
            raise ValueError("catch_up_steps is for a warm start, and needs init_from.")
        if self.init_groups and not (self.init_from or has_parent):
            raise ValueError("init_groups is for a warm start, and needs init_from.")

    def _check_run_dir(self) -> None:
        resumes_from_disk = isinstance(self.resume, str)
        if self.run_dir and self.resume and not resumes_from_disk:
            raise ValueError('A run with a run_dir goes on with resume="auto", and not a Run.')
        needs = {
            "resume": resumes_from_disk,
            "tensorboard": self.tensorboard,
            "trackers": self.trackers,
            "checkpoint_every": self.checkpoint_every,
            "best_by": self.best_by,
        }
        if not self.run_dir:
            _refuse_given(needs, "needs a run_dir.")

    def _check_evaluation(self) -> None:
        if self.eval_shares_env and (self.eval_env or not self.env):
            raise ValueError("eval_shares_env needs an env, and leaves no use for an eval_env.")
        needs = {
            "eval_env": self.eval_env is not None,
            "eval_shares_env": self.eval_shares_env,
            f"best_by={self.best_by!r}": (self.best_by or "").startswith("eval/"),
        }
        if not self.eval_every:
            _refuse_given(needs, "is given, but eval_every does not say when to evaluate.")

    def _check_actors(self) -> None:
        if self.actors:
            require("ray", "ray")
            if not self.env or self.eval_shares_env:
                raise ValueError("actors need an env, and leave no use for eval_shares_env.")
        needs = {
            "ray_address": self.ray_address,
            "actor_resources": self.actor_resources,
            "max_lag": self.max_lag > 1,
        }
        if not self.actors:
            _refuse_given(needs, "is given, but actors does not say how many to start.")


def _refuse_given(options: Mapping[str, Any], reason: str) -> None:
    for name, is_given in options.items():
        if is_given:
            raise ValueError(f"{name} {reason}")
