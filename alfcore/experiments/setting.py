"""All that one run is built from, as the command takes it."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

from alfcore.algorithms import Agent, AgentOptions, Algorithm, MultiAgent, Part, RewardPart
from alfcore.algorithms.composed.agent import ROLES
from alfcore.algorithms.naming import built_in, is_algorithm
from alfcore.data import Dataset
from alfcore.data.datasets.minari_format import PREFIX
from alfcore.environments import AlfEnvironment, FunctionalEnvironment, make_env
from alfcore.environments.blueprint import map_sources
from alfcore.environments.functional import FunctionalBatch
from alfcore.environments.naming import BUILT_IN, import_object
from alfcore.experiments import choosing
from alfcore.nest import Nest
from alfcore.options import options_of
from alfcore.options.checking import check_option, suggest
from alfcore.options.declared import Option
from alfcore.training import auto, train
from alfcore.training.saving.references import describe, import_trusted, rebuild
from alfcore.training.saving.saved import vetted_source

USUAL_NUM_ENVS = 8
_OF_THE_AGENT = ("controller", "controller_options", "memory", *options_of(AgentOptions))


def built_in_algorithms() -> dict[str, type[Algorithm]]:
    """Those that act, and the reward parts, which get a controller."""
    kinds = built_in().items()
    return {n: k for n, k in kinds if issubclass(k, RewardPart) or not issubclass(k, Part)}


def find_algorithm(name: str | type[Algorithm]) -> type[Algorithm] | None:
    """The class of a built-in name or of "module:Class". None stands for "auto"."""
    kind: Any = name
    if isinstance(name, str):
        known = built_in_algorithms()
        if name.lower() == "auto":
            return None
        if ":" not in name and name.lower() not in known:
            raise ValueError(f"There is no algorithm {name!r}. {suggest(name, ['auto', *known])}")
        kind = import_object(name) if ":" in name else known[name.lower()]
    if not is_algorithm(kind):
        raise ValueError(f"{name!r} is not an Algorithm that defines all its steps.")
    return kind


@dataclass(frozen=True)
class Setting:
    """An algorithm's class, or None for `auto`; an environment's source; and their options."""

    kind: type[Algorithm] | None
    env: Any
    options: dict[str, Any] = field(default_factory=dict)
    env_options: dict[str, Any] = field(default_factory=dict)
    run_options: dict[str, Any] = field(default_factory=dict)
    """Those of `train`. Its `seed` is also that of the weights and the environment."""

    def known_options(self) -> dict[str, dict[str, Option]]:
        """By the field that holds them."""
        kinds = [self.kind] if self.kind else choosing.CANDIDATES.values()
        own = {
            name: option
            for kind in (AgentOptions, *kinds)
            for name, option in options_of(kind).items()
        }
        if self.kind and issubclass(self.kind, RewardPart):
            own |= {k: x for k, x in options_of(Agent).items() if k in _OF_THE_AGENT}
        of_run = {k: v for k, v in options_of(train).items() if k not in ("algorithm", "env")}
        return {"run_options": of_run, "env_options": options_of(make_env), "options": own}

    def with_options(self, **changes: Any) -> Self:
        """A copy with options of any of the three changed, or the `env` or the `algorithm`."""
        kind = find_algorithm(changes.pop("algorithm")) if "algorithm" in changes else self.kind
        new = dataclasses.replace(self, kind=kind, env=changes.pop("env", self.env))
        known = new.known_options()
        fields = {group: dict(getattr(new, group)) for group in known}
        for name, value in changes.items():
            if not (group := next((group for group in known if name in known[group]), None)):
                names = [each for options in known.values() for each in options]
                raise TypeError(f"There is no option {name!r}. {suggest(name, names)}")
            fields[group][name] = value
        return dataclasses.replace(new, **fields)  # type: ignore[arg-type]

    def of_run(self, name: str) -> Any:
        """The value of one of `train`'s options."""
        return self.run_options.get(name, options_of(train)[name].default)

    def build(self, stack: contextlib.ExitStack) -> tuple[Algorithm, AlfEnvironment | None]:
        """The algorithm and the environment, which `stack` will close."""
        if not (self.env or self.of_run("data")):
            raise ValueError("Name an environment, or a dataset with data= or --data.")
        return self._named(self.kind, stack) if self.kind else self._chosen(stack)

    def to_json(self) -> Any:
        return describe(vars(self))

    @classmethod
    def from_json(cls, document: Any, allow_import: bool) -> Self:
        """The inverse of `to_json`. Unless it is allowed, nothing in it imports a user's module."""
        setting = cls(**rebuild(document, allow_import))
        for role in (*ROLES, "learner"):
            if isinstance(name := setting.options.get(role), str) and ":" in name:
                import_trusted(name, allow_import)
        for sources in (setting.env, list(setting.env_options.get("wrappers", ()))):
            map_sources(partial(vetted_source, allow_import), sources)
        return setting.with_options(allow_import=allow_import)

    def for_a_plan(self) -> Self:
        """With absolute paths and no ray_address. A bad option is refused now, not in each run."""
        for group, known in self.known_options().items():
            for name, value in getattr(self, group).items():
                if name not in known:
                    owner = self.kind.__name__ if self.kind else "auto"
                    raise TypeError(f"{owner} has no option {name!r}. {suggest(name, known)}")
                if self.kind or group != "options":
                    check_option(name, value, known[name].annotation)
        paths = {
            name: str(Path(path).expanduser().absolute())
            for name in ("data", "init_from")
            if isinstance(path := self.of_run(name), str | PathLike)
            and not str(path).startswith(PREFIX)
        }
        kept = {name: value for name, value in self.run_options.items() if name != "ray_address"}
        return dataclasses.replace(self, run_options=kept | paths)

    def chosen(self) -> Self:
        """With what `auto` chooses written out."""
        if self.kind:
            return self
        with contextlib.ExitStack() as stack:
            algorithm, env = self.build(stack)
        known = options_of(type(algorithm))
        options = {
            k: v for k, v in algorithm.options.items() if v != known[k].default and k != "seed"
        }
        kind, options = choosing.as_given(type(algorithm), options)
        setting = dataclasses.replace(self, kind=kind, options=options)
        return setting.with_options(num_envs=env.batch_size) if env else setting

    def _named(
        self, kind: type[Algorithm], stack: contextlib.ExitStack
    ) -> tuple[Algorithm, AlfEnvironment | None]:
        options, env = dict(self.options), None
        if issubclass(kind, RewardPart):
            of_agent = {name: options.pop(name) for name in _OF_THE_AGENT if name in options}
            kind, options = Agent, of_agent | {"reward": kind, "reward_options": options}
        if issubclass(kind, Agent | MultiAgent):
            for role in (*ROLES, "learner"):
                if isinstance(name := options.get(role), str) and ":" in name:
                    options[role] = find_algorithm(name)
        if self.env:
            usual = choosing.shared_by(self.of_run("actors"), USUAL_NUM_ENVS)
            settings = {"num_envs": usual, **self.env_options, "seed": self.of_run("seed")}
            env = stack.enter_context(make_env(self.env, **settings))
        model = options_of(kind).get("model")
        if isinstance(env, FunctionalBatch) and model and not options.get("model", model.default):
            options["model"] = self._rules()
        return kind(*self._specs(env), seed=self.of_run("seed"), **options), env

    def _chosen(self, stack: contextlib.ExitStack) -> tuple[Algorithm, AlfEnvironment | None]:
        run, options, env = {n: self.of_run(n) for n in options_of(train)}, dict(self.options), None
        saved = choosing.saved_choice(run, options)
        if self.env:
            settings = self.env_options | {"seed": run["seed"]}
            if saved:
                settings = {"num_envs": saved.num_envs} | settings
            if "num_envs" in settings:
                env = make_env(self.env, **settings)
            else:
                env = choosing.make_chosen_env(self.env, settings, run, options)
            stack.enter_context(env)
        if isinstance(env, FunctionalBatch) and env.players == 2 and not run["data"]:
            options.setdefault("model", self._rules())
        if saved is None:
            options |= {name: run[name] for name in ("data", "device", "init_from", "seed")}
            return auto(env, run["steps"], **options), env
        algorithm = saved.algorithm(*self._specs(env), **saved.options | options)
        algorithm.chosen_because = saved.reason
        return algorithm, env

    def _specs(self, env: AlfEnvironment | None) -> tuple[Nest, Nest]:
        if env:
            return env.observation_spec(), env.action_spec()
        data = self.of_run("data")
        data = data if isinstance(data, Dataset) else Dataset.load(data, verify=False)
        return data.observation_spec, data.action_spec

    def _rules(self) -> Any:
        """Those of a functional environment, in a form that the run can save."""
        factory = self.env
        if isinstance(factory, str):
            factory = BUILT_IN.get(factory) or import_object(factory)
        arguments: Mapping[str, Any] = self.env_options.get("env_kwargs") or {}
        is_built = isinstance(factory, FunctionalEnvironment)
        return factory if is_built else partial(factory, **arguments)
