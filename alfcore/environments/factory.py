"""`make_env`, which picks the right adapter for whatever it is given."""

import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import gymnasium
from gymnasium.vector import VectorEnv

from alfcore.environments.base import AlfEnvironment
from alfcore.environments.boards import ConnectFour, TicTacToe
from alfcore.environments.classic import CartPole, Pendulum
from alfcore.environments.exchange import GymOptions
from alfcore.environments.functional import FunctionalBatch, FunctionalEnvironment
from alfcore.environments.games import OpenSpiel, build_any
from alfcore.environments.gym_wrapper import AlfGymWrapper
from alfcore.environments.parallel import ParallelAlfEnvironment
from alfcore.options import Count, Positive, Whole, checked, suggest

BUILT_IN: dict[str, type[FunctionalEnvironment]] = {
    f"alfcore/{kind.__name__}": kind
    for kind in (CartPole, Pendulum, TicTacToe, ConnectFour, OpenSpiel)
}


@checked
def make_env(
    env: Any,
    num_envs: Count = 1,
    seed: Whole | None = None,
    *,
    workers: Whole = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[str | Callable[..., Any]] = (),
    max_episode_steps: Count | None = None,
    worker_timeout: Positive = 120.0,
    start_method: Literal["fork", "forkserver", "spawn"] | None = None,
    **options: Annotated[Any, GymOptions],
) -> AlfEnvironment:
    """Build a batch of environments.

    Args:
        env: An id (Gymnasium's, or ours such as "alfcore/CartPole"), "module:factory", a factory
            such as a class (that of a Game too), or an environment that exists already:
            Gymnasium's, a VectorEnv, a FunctionalEnvironment or an AlfEnvironment.
        num_envs: How many copies are stepped together.
        seed: Copy i is seeded with seed + i.
        workers: Processes to spread the copies over. With 0 they run in this process.
        env_kwargs: Arguments for the environment's constructor.
        wrappers: Gymnasium wrappers for each copy, innermost first: callables or "module:Wrapper".
        max_episode_steps: Truncate episodes after this many steps, in place of an id's own limit.
        worker_timeout: Seconds that a worker may take over a step.
        start_method: How worker processes are started; by default as the platform does.
        options: See `GymOptions`.
    """
    recipe = {name: value for name, value in locals().items() if name != "options"} | options
    is_built = isinstance(env, gymnasium.Env | VectorEnv | AlfEnvironment)
    is_single = num_envs > 1 and isinstance(env, gymnasium.Env)
    if (is_built or isinstance(env, FunctionalEnvironment)) and (
        workers or env_kwargs or is_single
    ):
        raise ValueError(
            f"num_envs, workers and env_kwargs need an id or a factory, but {env} exists already."
        )
    build = functools.partial(_build, env, env_kwargs or {}, wrappers, max_episode_steps)
    made: AlfEnvironment
    if workers:
        made = ParallelAlfEnvironment(
            [build] * num_envs,
            workers,
            seed,
            worker_timeout=worker_timeout,
            start_method=start_method,
            **options,
        )
    elif isinstance(first := build(), FunctionalEnvironment):
        _refuse_gym_options(first, options)
        made = FunctionalBatch(first, num_envs, seed, max_episode_steps)
    elif isinstance(first, VectorEnv | AlfEnvironment):
        made = _adopt_batch(first, num_envs, seed, options)
    else:
        made = AlfGymWrapper([first, *(build() for _ in range(num_envs - 1))], seed, **options)
    if not is_built:
        made.remake = functools.partial(make_env, **recipe)
    return made


def built_in(name: str) -> type[FunctionalEnvironment]:
    """The class behind one of our ids."""
    if name not in BUILT_IN:
        raise ValueError(f"There is no environment {name!r}. {suggest(name, BUILT_IN)}")
    return BUILT_IN[name]


def _build(
    source: Any,
    kwargs: Mapping[str, Any],
    wrappers: Sequence[str | Callable[..., Any]],
    max_episode_steps: int | None,
) -> Any:
    if isinstance(source, str) and source.startswith("alfcore/"):
        source = built_in(source)
    if isinstance(source, str) and not _names_factory(source):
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
        if isinstance(env, FunctionalEnvironment) and not wrappers:
            return env
        if not isinstance(env, gymnasium.Env) and (wrappers or max_episode_steps):
            raise ValueError(f"wrappers and max_episode_steps need a gymnasium.Env, not {env!r}.")
        if max_episode_steps:
            env = gymnasium.wrappers.TimeLimit(env, max_episode_steps)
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


def _adopt_batch(
    env: VectorEnv | AlfEnvironment,
    num_envs: int,
    seed: int | None,
    options: dict[str, Any],
) -> AlfEnvironment:
    if isinstance(env, VectorEnv):
        env = AlfGymWrapper(env, **options)
    else:
        _refuse_gym_options(env, options)
    if num_envs not in (1, env.batch_size):
        raise ValueError(
            f"num_envs is {num_envs}, but the environment is a batch of {env.batch_size}."
        )
    if seed is not None:
        env.seed(seed)
    return env


def _refuse_gym_options(env: Any, options: dict[str, Any]) -> None:
    if changed := [name for name, value in options.items() if value != getattr(GymOptions, name)]:
        raise ValueError(f"{changed[0]} is for Gymnasium environments, but got {env!r}.")


def _names_factory(text: str) -> bool:
    """Tell "module:factory" from an id, which Gymnasium also lets start with "module:"."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", text):
        return False
    module, _, name = text.partition(":")
    is_attribute = hasattr(_import_module(module), name.partition(".")[0])
    return is_attribute or all(spec.name != name for spec in gymnasium.registry.values())


def _import_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if name.endswith(".py"):
            error.add_note("Name the module as an import would, without .py.")
        raise


def import_object(text: str) -> Any:
    """The object that "module:name" refers to."""
    module, _, path = text.partition(":")
    if not module or not path:
        raise ValueError(f'Expected "module:name", but got {text!r}.')
    found: Any = _import_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            public = (known for known in dir(found) if not known.startswith("_"))
            raise ValueError(f"Cannot find {text!r}. {suggest(name, public)}")
        found = getattr(found, name)
    return found
