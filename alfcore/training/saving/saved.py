"""Reading a run back: its config, its algorithm and its environment."""

import importlib
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium

from alfcore.algorithms import Algorithm
from alfcore.algorithms.base.algorithm import current_weights
from alfcore.algorithms.base.checks import require_same_specs
from alfcore.algorithms.base.defaults import building_with
from alfcore.environments import AlfEnvironment, make_env
from alfcore.environments.blueprint import map_sources, merge_kwargs
from alfcore.environments.suites.packages import import_suite, imports_by_argument
from alfcore.nest import Nest
from alfcore.options.checking import check_option, checked
from alfcore.specs import spec_from_json
from alfcore.specs.values import require_tensor_specs
from alfcore.storage import UnreadableFileError, files
from alfcore.storage.forms import explaining_misfit, require_like
from alfcore.training.saving.config import Config, edition_of, without_omitted
from alfcore.training.saving.directory import RunDirectory
from alfcore.training.saving.references import NeedsCodeError, import_trusted, rebuild
from alfcore.training.saving.settings import Which
from alfcore.updates import Scheduled
from alfcore.updates.schedules import dials_of

_RUN = {"seed": 0, "schedule_steps": 0, "compile": False, "eval_episodes": 0}
_FORM = {
    "config": {
        "algorithm": {},
        "options": {},
        "environment": None,
        "run": _RUN | dict.fromkeys(["data", "eval_env", "eval_every"]),
        "specs": {"observation": {}, "action": {}},
    },
    "state": {"weights": {}, "learner": {"steps": 0}},
}


class SavedRun:
    """A checkpoint that has been read and verified. `load_run` gives one.

    Attributes:
        config: All that the run was built from, as in its config.json.
        steps: The steps that the run had taken.
    """

    def __init__(self, contents: Any, source: str, allow_import: bool = False) -> None:
        if not isinstance(contents, dict) or not {"config", "state"} <= contents.keys():
            raise UnreadableFileError(f"{source} is no checkpoint of a run.")
        with explaining_misfit(source):
            require_like(contents, _FORM)
            for env in (contents["config"]["environment"], contents["config"]["run"]["eval_env"]):
                require_like({} if env is None else env, {}, "its environment")
        self.contents, self._source, self._allow_import = contents, source, allow_import
        self.config: Config = contents["config"]
        self.steps: int = contents["state"]["learner"]["steps"]

    def specs(self) -> tuple[Nest, Nest]:
        """The specs of the observation and of the action."""
        with explaining_misfit(self._source):
            seen, done = (
                spec_from_json(json.dumps(self.config["specs"][name]))
                for name in ("observation", "action")
            )
            require_tensor_specs(seen, "observation_spec")
            require_tensor_specs(done, "action_spec")
        return seen, done

    def algorithm(self, algorithm: Algorithm | None = None, *, to_act: bool = False) -> Algorithm:
        """The algorithm with the saved weights: built anew, or else the one that is passed.

        With `to_act`, options that only training needs get their defaults if they need code.
        """
        if to_act:
            self._warn_of_what_is_missing()
        if algorithm is None:
            with self.explaining("algorithm"):
                kind, options = self._algorithm(to_act)
                edition = edition_of(self.config)
            with building_with(edition):
                algorithm = kind(*self.specs(), **options)
            algorithm.chosen_because = str(self.config.get("chosen_because", ""))
            if not to_act:
                with self.explaining("algorithm"):
                    self._assign_to_parts(algorithm)
        require_same_specs(
            check_option("algorithm", algorithm, Algorithm), *self.specs(), "The saved run's"
        )
        weights = current_weights(algorithm, self.contents["state"]["weights"])
        ours, theirs = _shapes(algorithm.state_dict()), _shapes(weights)
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise ValueError(
                    f"The algorithm is not built like that of {self._source}: its {name} is "
                    f"{ours.get(name, 'absent')}, and the saved one {theirs.get(name, 'absent')}."
                )
        with explaining_misfit(self._source):
            algorithm.load_state_dict(weights)
        return algorithm

    def env(self, **changes: Any) -> AlfEnvironment:
        """Build the run's environment, with options of `make_env` changed.

        `env_kwargs` add to the saved ones.
        """
        return self._env("env", changes)

    def eval_env(self, **changes: Any) -> AlfEnvironment:
        """Build the environment that the run evaluates in, with options of `make_env` changed."""
        return self._env("eval_env" if self.config["run"]["eval_env"] else "env", changes)

    def _warn_of_what_is_missing(self) -> None:
        if not self.steps:
            message = f"The checkpoint of {self._source} is from step 0, before any training."
            warnings.warn(message, stacklevel=3)
        # Older configs show the wrapper only among the arguments of make_env.
        is_named = "NormalizeObservation" in json.dumps(self.config["environment"])
        if is_named or self.config.get("normalized_by_wrapper"):
            message = (
                f"The policy of {self._source} was trained behind NormalizeObservation, and does "
                "not hold that wrapper's statistics. Give it observations that are scaled as they "
                "were, or train again without the wrapper."
            )
            warnings.warn(message, stacklevel=3)

    def _env(self, which: str, changes: dict[str, Any]) -> AlfEnvironment:
        document = self.config["environment"] if which == "env" else self.config["run"][which]
        if document is None and "env" in changes:
            return make_env(**changes)
        with self.explaining("env" if changes else which):
            if document is None:
                raise NeedsCodeError("it learned from data alone", False)
            # What the caller replaces need not be built, nor trusted.
            replaced = {"env": None} if "env" in changes else {}
            recipe = rebuild(document | replaced, self._allow_import)
            vetted = partial(vetted_source, self._allow_import)
            recipe["env"] = map_sources(vetted, recipe["env"])
            recipe["wrappers"] = tuple(map(vetted, recipe["wrappers"]))
            env_kwargs = merge_kwargs(recipe["env_kwargs"], given := changes.get("env_kwargs"))
        changed = set(given if isinstance(given, Mapping) else ()) - {"render_mode"}
        if changed and self.config["options"].get("model"):
            warnings.warn(
                f"The environment's {sorted(changed)} change, but the agent still plans with the "
                "rules that it was trained with.",
                stacklevel=3,
            )
        return make_env(**recipe | changes | {"env_kwargs": env_kwargs})

    def _algorithm(self, to_act: bool) -> tuple[type[Algorithm], dict[str, Any]]:
        kind, options = rebuild(self.config["algorithm"], self._allow_import), {}
        if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
            raise UnreadableFileError(f"{self._source} names {kind!r}, which is no Algorithm.")
        for name, document in without_omitted(self.config["options"], kind).items():
            try:
                options[name] = rebuild(document, self._allow_import)
            except NeedsCodeError:
                is_scheduled = isinstance(getattr(kind, name, None), Scheduled)
                if not (to_act and (is_scheduled or name in kind.only_for_training)):
                    raise
        return kind, options

    def _assign_to_parts(self, algorithm: Algorithm) -> None:
        dials = dials_of(algorithm)
        for name, document in self.config.get("assigned", {}).items():
            dials[name].assign(rebuild(document, self._allow_import))

    @contextmanager
    def explaining(self, argument: str) -> Iterator[None]:
        try:
            with explaining_misfit(self._source):
                yield
        except NeedsCodeError as error:
            error.argument = argument
            error.args = (f"Cannot build the {argument} of {self._source}: {error.args[0]}.",)
            raise


def vetted_source(allow_import: bool, source: Any) -> Any:
    """`make_env` and Gymnasium both import what stands before a colon."""
    if isinstance(source, str) and imports_by_argument(source) and not allow_import:
        raise NeedsCodeError(f"{source} imports the module that its arguments name", True)
    if not isinstance(source, str) or ":" not in source:
        return source
    import_suite(source)  # these few packages are trusted as Gymnasium is
    module, _, name = source.partition(":")
    if allow_import:
        importlib.import_module(module)
    if ":" not in name and name in gymnasium.registry:
        return name
    if allow_import and re.search(r"-v\d+$", name):
        raise NeedsCodeError(f"importing {module} does not register {name}", False)
    return source if allow_import else import_trusted(source, False)


def _shapes(weights: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(getattr(value, "shape", ())) for name, value in weights.items()}


@checked
def load_run(
    run_dir: str | PathLike[str], *, checkpoint: Which = "latest", allow_import: bool = False
) -> SavedRun:
    """Read a checkpoint of a run.

    If an error ended the run, "latest" gives the weights that it had then, with a warning.

    Args:
        run_dir: The run's directory, or one of its checkpoint files.
        checkpoint: Which of the directory's checkpoints.
        allow_import: Import the modules that the run names. Allow that only for runs you trust.
    """
    rescued = RunDirectory(run_dir).checkpoint("rescued")
    if checkpoint != "latest" or not rescued.is_file():
        return load_checkpoint(run_dir, checkpoint, allow_import)
    saved = SavedRun(files.load(rescued), repr(str(run_dir)), allow_import)
    message = f"An error ended the run in {str(run_dir)!r} at step {saved.steps:,}."
    warnings.warn(f"{message} These are the weights that it had then.", stacklevel=3)
    return saved


def load_checkpoint(run_dir: str | PathLike[str], which: Which, allow_import: bool) -> SavedRun:
    """As `load_run`, but never the rescued weights, from which no run can be resumed."""
    path = Path(check_option("run_dir", run_dir, str | PathLike[str])).expanduser()
    which = check_option("checkpoint", which, Which)
    contents = files.load(path) if path.is_file() else RunDirectory(path).load(which)
    return SavedRun(contents, repr(str(run_dir)), allow_import)
