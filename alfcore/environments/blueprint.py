"""Building the single copies of a batch from the arguments of `make_env`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv

from alfcore.environments.agents.parallel_api import ParallelAgents, is_pettingzoo
from alfcore.environments.agents.tuples import TupleAgents, may_have_agents, pays_each_agent
from alfcore.environments.base import AlfEnvironment, call_text
from alfcore.environments.builtin.games import build_any
from alfcore.environments.functional import FunctionalEnvironment
from alfcore.environments.naming import built_in, import_object, names_factory
from alfcore.environments.suites import atari, envpool
from alfcore.environments.suites.packages import import_suite
from alfcore.environments.tensor import contract
from alfcore.seeding import GlobalGenerators, derive_seed

EnvKwargs: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
MAX_ENVS = 2**24


@dataclass(frozen=True)
class Blueprint:
    """How to build each copy. A worker gets this, and builds its own."""

    copies: list[tuple[Any, Mapping[str, Any]]]
    """The sources with their arguments, which the rows take in turn."""
    wrappers: Sequence[str | Callable[..., Any]]
    max_episode_steps: int | None
    seed: int | None
    outer_wrappers: Sequence[Callable[..., Any]] = ()
    """Our own, which come last. They see several agents as one environment."""
    agent_options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for `ParallelAgents`."""

    def build(self, row: int) -> Any:
        """One copy."""
        source, kwargs = self.copies[row % len(self.copies)]
        try:
            env = self._wrapped(row, source, kwargs)
        except Exception as error:
            error.add_note(f"Raised while building {call_text(source, kwargs)}.")
            raise
        is_one_row = isinstance(env, gymnasium.Env) and not isinstance(env, VectorEnv)
        if len(self.copies) > 1 and not is_one_row:
            raise ValueError(
                f"With a list, each item must give one gymnasium.Env, not {env!r:.100}."
            )
        return env

    def _wrapped(self, row: int, source: Any, kwargs: Mapping[str, Any]) -> Any:
        def build() -> Any:
            """A constructor may draw from the global generators too, such as for a map."""
            with GlobalGenerators(None if self.seed is None else derive_seed(self.seed + row, 1)):
                return _build(self, source, kwargs)

        env = build()
        # The trial steps it, so one that cannot be built again must say that it has agents.
        is_given = exists_already(source)
        if may_have_agents(env) and (not is_given or env.has_wrapper_attr("n_agents")):
            with GlobalGenerators(0):
                has_agents = pays_each_agent(env)
            if not is_given:
                env.close()
                env = build()
            if has_agents:
                env = TupleAgents(env, self.agent_options.get("has_info_masks", False))
        for wrapper in self.outer_wrappers:
            env = wrapper(env)
        return env

    def specialized(self, num_envs: int, workers: int, is_atari: bool) -> "Blueprint":
        """With what EnvPool, the Atari preset or a simulator's class asks for."""
        [(source, kwargs), *others] = self.copies
        if any(envpool.names_task(each) for each, _ in self.copies):
            if workers or self.wrappers or self.outer_wrappers or others:
                raise ValueError(envpool.NO_COPIES)
            limit = {"max_episode_steps": self.max_episode_steps} if self.max_episode_steps else {}
            kwargs = {**(envpool.atari_kwargs(source) if is_atari else {}), **limit, **kwargs}
            return Blueprint([(envpool.factory(source, num_envs), kwargs)], (), None, self.seed)
        if is_atari:
            games = [(atari.factory(name), arguments) for name, arguments in self.copies]
            return replace(self, copies=games, wrappers=[*atari.WRAPPERS, *self.wrappers])
        if num_envs > 1 and not others and _takes_size(source):
            return replace(self, copies=[(source, {"num_envs": num_envs, **kwargs})])
        return self


def copies_of(
    env: Any, env_kwargs: EnvKwargs, num_envs: int
) -> list[tuple[Any, Mapping[str, Any]]]:
    """The sources with their arguments, which the rows take in turn."""
    if num_envs > MAX_ENVS:  # or building them one by one would fill the memory
        raise ValueError(f"num_envs must be at most {MAX_ENVS:,}, but got {num_envs:,}.")
    sources = env if isinstance(env, list | tuple) else [env]
    each = env_kwargs if isinstance(env_kwargs, Sequence) else [env_kwargs or {}]
    if not (sources and each):
        raise ValueError(f"{'env_kwargs' if sources else 'env'} is an empty list.")
    count = max(len(sources), len(each))
    if {len(sources), len(each)} - {1, count}:
        raise ValueError(f"env has {len(sources)} items, but env_kwargs has {len(each)}.")
    if num_envs > 1 and num_envs % count:
        raise ValueError(
            f"num_envs must be a multiple of the {count} items of the list, but is {num_envs}."
        )
    return [(sources[row % len(sources)], each[row % len(each)]) for row in range(count)]


def exists_already(source: Any) -> bool:
    """Whether `make_env` is given an environment, and not a way to build one."""
    is_env = isinstance(source, gymnasium.Env | VectorEnv | AlfEnvironment)
    is_of_agents = is_pettingzoo(source) and not isinstance(source, type)
    return is_env or is_of_agents or contract.is_batch(source)


def merge_kwargs(env_kwargs: EnvKwargs, changes: EnvKwargs = None) -> Any:
    """`env_kwargs` with `changes` made for every copy. A list of changes replaces them."""
    if isinstance(changes, Sequence):
        env_kwargs, changes = changes, None
    each = env_kwargs if isinstance(env_kwargs, Sequence) else [env_kwargs or {}]
    merged = [{**kwargs, **(changes or {})} for kwargs in each]
    return merged[0] if len(merged) == 1 else merged


def map_sources(function: Callable[[Any], Any], env: Any) -> Any:
    """Apply a function to `make_env`'s first argument, or to each item if that is a list."""
    return list(map(function, env)) if isinstance(env, list | tuple) else function(env)


def _build(blueprint: Blueprint, source: Any, kwargs: Mapping[str, Any]) -> Any:
    """A copy with the user's wrappers and the time limit."""
    max_episode_steps, wrappers = blueprint.max_episode_steps, blueprint.wrappers
    if isinstance(source, str) and source.startswith("alfcore/"):
        source = built_in(source)
    if isinstance(source, str) and not names_factory(source):
        import_suite(source)
        # The adapter checks every step, so Gymnasium's checker would only cost time.
        defaults: dict[str, Any] = {
            "max_episode_steps": max_episode_steps,
            "disable_env_checker": True,
        }
        env = _construct(functools.partial(gymnasium.make, source, **defaults), kwargs)
    else:
        source = import_object(source) if isinstance(source, str) else source
        is_factory = callable(source) and not isinstance(source, FunctionalEnvironment)
        env = _construct(source, kwargs) if is_factory else source
        if is_pettingzoo(env):  # whose wrappers are PettingZoo's
            env, wrappers = ParallelAgents(_wrap(env, wrappers), **blueprint.agent_options), ()
        has_wrappers = bool(wrappers or blueprint.outer_wrappers)
        if isinstance(env, FunctionalEnvironment) and not has_wrappers:
            return env
        if not isinstance(env, gymnasium.Env) and (has_wrappers or max_episode_steps):
            raise ValueError(
                f"wrappers and max_episode_steps need a gymnasium.Env, not {env!r}. So do "
                "action_repeat, reset_options and step_index."
            )
        if max_episode_steps:
            env = gymnasium.wrappers.TimeLimit(env, max_episode_steps)
    return _wrap(env, wrappers)


def _wrap(env: Any, wrappers: Sequence[str | Callable[..., Any]]) -> Any:
    for wrapper in wrappers:
        env = (import_object(wrapper) if isinstance(wrapper, str) else wrapper)(env)
    return env


def _construct(factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return build_any(functools.partial(factory, **kwargs))
    except (gymnasium.error.NameNotFound, gymnasium.error.NamespaceNotFound) as error:
        error.add_note('Write "package:id" if a package registers it, or "module:Class".')
        raise
    except TypeError as error:
        for name in kwargs:
            if f"unexpected keyword argument {name!r}" in str(error):
                raise TypeError(f"The environment takes no argument {name!r}.") from error
        raise


def _takes_size(source: Any) -> bool:
    is_named = isinstance(source, str) and names_factory(source)
    return contract.takes_size(import_object(source) if is_named else source)
